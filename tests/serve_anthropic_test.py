"""Anthropic's official client against the real server."""

import json

import anthropic
import httpx2
import pydantic
import pytest
from anthropic.types import ErrorResponse, RawMessageStreamEvent
from dialects import (
    ANSWER,
    CONTEXT,
    ITEM,
    KEY,
    PRICE,
    PRICES,
    THOUGHT,
    TOKENS_TO_CUT,
    chat_call,
    chat_prompt,
    read_events,
    shop_server,
)
from serving import POISON

TOOLS = [{"name": "price", "description": PRICE["description"], "input_schema": ITEM}]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with shop_server(tmp_path_factory.mktemp("m")) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with anthropic.Anthropic(
        base_url=server.url,
        api_key=KEY,
        max_retries=0,
        timeout=90,
        http_client=httpx2.Client(trust_env=False),
        _strict_response_validation=True,
    ) as connected:
        yield connected


def text(words, **more):
    return {"type": "text", "text": words, **more}


def user(content):
    return {"role": "user", "content": content}


def use(call_id, item):
    return {"type": "tool_use", "id": call_id, "name": "price", "input": {"item": item}}


def result(call_id, content, **more):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **more}


def request(messages, **options):
    messages = [user(messages)] if isinstance(messages, str) else messages
    return {"model": "any", "max_tokens": 100, "messages": messages} | options


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    def streamed(**options):
        with client.messages.stream(**options) as stream:
            return stream.get_final_message()

    return client.messages.create if request.param == "whole" else streamed


def prompt_of(server, messages, **options):
    response = server.http.post("/v1/messages", json=request(messages, max_tokens=1, **options))
    assert response.status_code == 200, response.text
    usage = response.json()["usage"]
    return usage["input_tokens"] + usage["cache_read_input_tokens"], usage["cache_read_input_tokens"]


def events_of(server, messages, **options):
    events = read_events(server.http.post("/v1/messages", json=request(messages, stream=True, **options)))
    events = [event for event in events if event["type"] != "ping"]
    for event in events:
        pydantic.TypeAdapter(RawMessageStreamEvent).validate_python(event, strict=True, extra="forbid")
    return events


def test_a_whole_tool_loop(ask):
    history = [user("shop")]
    first = ask(**request(history, tools=TOOLS))
    thinking, said, *calls = first.content
    assert (thinking.thinking, said.text, first.stop_reason) == (THOUGHT, "Looking.", "tool_use")
    assert thinking.signature
    assert [(call.name, call.input) for call in calls] == [("price", {"item": item}) for item in PRICES]
    assert calls[0].id != calls[1].id
    assert first.usage.output_tokens == 9 and first.usage.output_tokens_details.thinking_tokens > 0

    history.append({"role": "assistant", "content": first.content})
    history.append(user([result(call.id, PRICES[call.input["item"]]) for call in calls]))
    second = ask(**request(history, tools=TOOLS))
    assert ([block.text for block in second.content], second.stop_reason) == ([ANSWER], "end_turn")
    assert second.usage.cache_read_input_tokens > 100


def test_the_clients_own_runner_drives_the_loop(client):
    asked = []

    @anthropic.beta_tool
    def price(item: str) -> str:
        """Of an item."""
        asked.append(item)
        return PRICES[item]

    last = client.beta.messages.tool_runner(**request("shop", tools=[price])).until_done()
    assert (asked, last.content[0].text) == (list(PRICES), ANSWER)


def test_events_come_in_order(server):
    events = events_of(server, "shop", tools=TOOLS)
    steps = [(event.get("index"), event.get("delta", {}).get("type", event["type"])) for event in events]
    blocks = [
        ["thinking_delta", "signature_delta"],
        ["text_delta"],
        ["input_json_delta"],
        ["input_json_delta"],
    ]
    assert list(dict.fromkeys(steps)) == [
        (None, "message_start"),
        *(
            (i, step)
            for i, own in enumerate(blocks)
            for step in ["content_block_start", *own, "content_block_stop"]
        ),
        (None, "message_delta"),
        (None, "message_stop"),
    ]
    assert steps.count((3, "input_json_delta")) > 1


def test_a_call_that_is_cut_off_is_never_finished(server, client):
    options = {"tools": TOOLS, "max_tokens": TOKENS_TO_CUT}
    whole = client.messages.create(**request("shop", **options))
    assert whole.stop_reason == "max_tokens"
    assert [block.input for block in whole.content if block.type == "tool_use"] == [{"item": "tea"}]

    events = events_of(server, "shop", **options)
    assert [event["index"] for event in events if event["type"] == "content_block_start"] == [0, 1, 2, 3]
    assert [event["index"] for event in events if event["type"] == "content_block_stop"] == [0, 1, 2]
    assert events[-2]["delta"]["stop_reason"] == "max_tokens"


def test_tool_choice(client):
    def names(word, choice):
        clock = {"name": "clock", "input_schema": {"type": "object", "additionalProperties": False}}
        tools = [clock] if choice["type"] == "any" else [*TOOLS, clock]
        options = request(
            word, tools=tools, tool_choice=choice, max_tokens=300, extra_body={"temperature": 0}
        )
        return [block.name for block in client.messages.create(**options).content if block.type == "tool_use"]

    assert names("shop", {"type": "auto"}) == ["price", "price"]
    assert names("shop", {"type": "auto", "disable_parallel_tool_use": True}) == ["price"]
    assert names("shop", {"type": "none"}) == []
    assert set(names("shop", {"type": "any"})) == {"clock"}
    assert set(names("shop", {"type": "tool", "name": "clock"})) == {"clock"}


def test_output_fits_a_format(client):
    class Bill(pydantic.BaseModel):
        total: int

    assert client.messages.parse(**request("record", output_format=Bill)).parsed_output == Bill(total=42)
    only = {"type": "json_schema", "schema": {"enum": ["yes"]}}
    message = client.messages.create(**request("shop", output_config={"format": only}))
    assert json.loads(message.content[-1].text) == "yes"


def test_names_the_stop_sequence(ask):
    message = ask(**request("hello", stop_sequences=["never", "2. Good"]))
    assert (message.content[0].text, message.stop_reason) == ("It costs 4", "stop_sequence")
    assert message.stop_sequence == "2. Good"


def test_a_final_assistant_message_is_continued(server, ask):
    history = [user("hello"), {"role": "assistant", "content": "It costs 42. "}]
    assert ask(**request(history)).content[0].text == "Goodbye."
    assert ask(**request([user("hello"), {"role": "assistant", "content": ""}])).content[0].text == ANSWER


def test_a_history_gives_the_prompt_of_the_same_chat(server, client):
    calls = [chat_call("toolu_1", "price", {"item": "tea"}), chat_call("toolu_2", "price", {"item": "é\n"})]
    chat = [
        {"role": "system", "content": "Be brief.\nBe kind."},
        user("One\nMenu\nTea: 2\nTwo"),
        {"role": "assistant", "reasoning_content": "So.", "content": "Looking.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "toolu_1", "content": "2\neuros"},
        {"role": "tool", "tool_call_id": "toolu_2", "content": "Error: no such item"},
        user("Go on."),
        {"role": "system", "content": "It is late."},
    ]
    menu = {"type": "document", "title": "Menu", "source": {"type": "text", "data": "Tea: 2"}}
    thoughts = [
        {"type": "redacted_thinking", "data": "x"},
        {"type": "thinking", "thinking": "So.", "signature": "x"},
    ]
    history = [
        user([text("One"), menu]),
        user("Two"),
        {
            "role": "assistant",
            "content": [*thoughts, text("Looking."), use("toolu_1", "tea"), use("toolu_2", "é\n")],
        },
        user(
            [
                result("toolu_1", [text("2"), text("euros")]),
                text("Go on."),
                result("toolu_2", "no such item", is_error=True),
            ]
        ),
        {"role": "system", "content": [text("It is late.", cache_control={"type": "ephemeral"})]},
    ]
    options = {"system": [text("Be brief."), text("Be kind.")], "tools": TOOLS}
    expected = chat_prompt(server, chat, [PRICE])
    assert prompt_of(server, history, **options) == expected
    assert client.messages.count_tokens(model="any", messages=history, **options).input_tokens == expected[0]


@pytest.mark.parametrize(
    ("options", "variables"),
    [
        ({"thinking": {"type": "disabled"}}, {"enable_thinking": False}),
        (
            {"thinking": {"type": "enabled", "budget_tokens": 1024}},
            {"enable_thinking": True, "thinking_budget": 1024},
        ),
        (
            {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}},
            {"enable_thinking": True, "reasoning_effort": "low"},
        ),
    ],
)
def test_thinking_settings_reach_the_template(server, options, variables):
    expected = chat_prompt(server, "hello", extra_body={"chat_template_kwargs": variables})
    assert prompt_of(server, "hello", **options) == expected


def test_claude_codes_changing_header_keeps_the_cache(client):
    def usage(stamp):
        system = [
            text(f"x-anthropic-billing-header: cc_version=2.1; cch={stamp};"),
            text("You are an agent. " * 9),
        ]
        edits = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
        options = request("hello", system=system, metadata={"user_id": stamp}, context_management=edits)
        return client.beta.messages.create(**options | {"max_tokens": 128000}).usage

    assert usage("1a2b3").input_tokens > 50
    assert usage("9f8e7").input_tokens == 1


def test_tools_may_come_and_go(server):
    def change(kind, tool):
        return {"role": "system", "content": [{"type": kind, "tool": tool}]}

    clock = {"name": "clock", "input_schema": ITEM, "defer_loading": True}
    history = [
        user("hello"),
        change("tool_addition", {"type": "tool_definition", "definition": TOOLS[0]}),
        change("tool_removal", {"type": "tool_reference", "name": "clock"}),
    ]
    news = {
        "role": "system",
        "content": "The tool price is available.\nThe tool clock is no longer available.",
    }
    expected = chat_prompt(server, [user("hello"), news], [PRICE])
    search = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    assert prompt_of(server, history, tools=[search, clock, TOOLS[0] | {"description": "Old"}]) == expected


def test_the_model_is_told_of_an_image_that_a_tool_returned(server):
    def length(*content):
        return prompt_of(
            server, [user("a"), {"role": "assistant", "content": [use("a", "tea")]}, user(content)]
        )[0]

    assert length(result("a", [text("A photo"), IMAGE])) > length(result("a", "A photo")) + 20
    assert length(result("a", "A photo"), IMAGE) > length(result("a", "A photo")) + 20


def test_a_full_context(client):
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 4095 maximum"):
        client.messages.create(**request("x " * CONTEXT, stream=True))
    assert client.messages.count_tokens(model="any", messages=[user("x " * CONTEXT)]).input_tokens > CONTEXT
    message = client.messages.create(**request("loop", system="x" * (CONTEXT - 100), max_tokens=128000))
    usage = message.usage
    assert message.stop_reason == "max_tokens"
    assert usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens == CONTEXT


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"messages": []}, "'messages' must be"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].role"),
        ({"messages": [user([IMAGE])]}, "'image'"),
        ({"messages": [user([use("a", "tea")])]}, "messages[0].content[0].type"),
        ({"system": 5}, "'system' must be"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "other"),
        ({"thinking": {"type": "enabled", "budget_tokens": "many"}}, "thinking.budget_tokens"),
        ({"mcp_servers": [{"type": "url", "name": "x"}]}, "mcp_servers"),
    ],
)
def test_refusals_name_the_cause(server, options, cause):
    response = server.http.post("/v1/messages", json=request("hello") | options)
    error = ErrorResponse.model_validate(response.json(), strict=True, extra="forbid").error
    assert (response.status_code, error.type) == (400, "invalid_request_error")
    assert cause in error.message


def test_a_failure_is_the_streams_last_event(client):
    with pytest.raises(anthropic.APIStatusError) as failure:
        list(
            client.messages.create(
                **request([user("a"), {"role": "assistant", "content": POISON}], stream=True)
            )
        )
    assert failure.value.status_code == 200
    assert ErrorResponse.model_validate(failure.value.body).error.type == "api_error"


def test_errors_before_the_body_is_read_have_the_same_shape(server, client):
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        client.with_options(api_key="wrong").messages.create(**request("hello"))
    assert ErrorResponse.model_validate(refusal.value.body).error.type == "authentication_error"
    for response in (
        server.http.post("/messages", content="{"),
        server.http.get("/v1/messages/count_tokens"),
    ):
        assert ErrorResponse.model_validate(response.json()).error.type == "invalid_request_error"
