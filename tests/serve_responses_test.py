"""The Responses API of OpenAI's official client against the real server."""

import json

import openai
import pydantic
import pytest
from dialects import (
    ANSWER,
    CONTEXT,
    KEY,
    PATCH,
    PRICE,
    PRICES,
    THOUGHT,
    TOKENS_TO_CUT,
    chat_call,
    chat_prompt,
    read_events,
    shop_server,
)
from openai.types.responses import Response, ResponseStreamEvent
from serving import POISON

TOOLS = [{"type": "function", **PRICE}]
NAMESPACE = {"type": "namespace", "name": "mcp__shop", "description": "A shop", "tools": TOOLS}
CUSTOM = {
    "type": "custom",
    "name": "apply_patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
QUERY = {"type": "object", "properties": {"query": {"type": "string"}}}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools", "parameters": QUERY}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with shop_server(tmp_path_factory.mktemp("m")) as running:
        yield running


@pytest.fixture(scope="module")
def responses(server):
    options = {"max_retries": 0, "http_client": server.http, "_strict_response_validation": True}
    return openai.OpenAI(base_url=server.url + "/v1", api_key=KEY, **options).responses


def events_of(server, **options):
    events = read_events(server.http.post("/v1/responses", json={"stream": True} | options))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return [EVENT.validate_python(event, strict=True) for event in events]


@pytest.fixture(params=["whole", "streamed"])
def ask(request, responses):
    def whole(items, **options):
        raw = responses.with_raw_response.create(model="any", input=items, **options)
        return Response.model_validate_json(raw.text, strict=True)

    def streamed(items, **options):
        *events, last = responses.create(model="any", input=items, stream=True, **options)
        # Codex reads only the items that are done, and most other clients only the last event.
        assert [
            event.item for event in events if event.type == "response.output_item.done"
        ] == last.response.output
        assert last.type == "response." + last.response.status
        return last.response

    return whole if request.param == "whole" else streamed


def user(content):
    return {"role": "user", "content": content}


def output(call_id, content, kind="function_call_output"):
    return {"type": kind, "call_id": call_id, "output": content}


def prompt_of(responses, items, **options):
    usage = responses.create(model="any", input=items, max_output_tokens=1, **options).usage
    return usage.input_tokens, usage.input_tokens_details.cached_tokens


def test_a_whole_tool_loop(ask):
    first = ask([user("shop")], tools=TOOLS)
    reasoning, _, *calls = first.output
    assert (reasoning.content[0].text, first.output_text, first.status) == (THOUGHT, "Looking.", "completed")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [
        ("price", {"item": x}) for x in PRICES
    ]
    assert {item.status for item in first.output} == {"completed"}
    assert len({item.id for item in first.output} | {call.call_id for call in calls}) == 6
    assert first.usage.output_tokens == 9 and first.usage.output_tokens_details.reasoning_tokens > 0

    results = [output(call.call_id, PRICES[json.loads(call.arguments)["item"]]) for call in calls]
    second = ask([user("shop"), *first.output, *results], tools=TOOLS)
    assert second.output_text == ANSWER
    assert second.usage.input_tokens_details.cached_tokens > 100


def test_the_clients_own_stream_helper_runs_the_loop(responses):
    history = [user("shop")]
    with responses.stream(model="any", input=history, tools=TOOLS) as stream:
        grown = {each.output_index: each.snapshot for each in stream if hasattr(each, "snapshot")}
        first = stream.get_final_response()
    assert grown == {1: "Looking.", 2: first.output[2].arguments, 3: first.output[3].arguments}
    history += [*first.output, *(output(call.call_id, "21") for call in first.output[2:])]
    with responses.stream(model="any", input=history, tools=TOOLS) as stream:
        assert stream.get_final_response().output_text == ANSWER


def test_events_come_in_order(server):
    def text(name):
        return ["content_part.added", f"{name}.delta", f"{name}.done", "content_part.done"]

    call = ["function_call_arguments.delta", "function_call_arguments.done"]
    items = [text("reasoning_text"), text("output_text"), call, call]
    events = events_of(server, input="shop", tools=TOOLS)
    steps = [(getattr(event, "output_index", None), event.type.removeprefix("response.")) for event in events]
    assert list(dict.fromkeys(steps)) == [
        (None, "created"),
        (None, "in_progress"),
        *(
            (i, step)
            for i, own in enumerate(items)
            for step in ["output_item.added", *own, "output_item.done"]
        ),
        (None, "completed"),
    ]
    final = events[-1].response.output
    assert all(event.item_id == final[event.output_index].id for event in events if hasattr(event, "item_id"))


def test_a_call_that_is_cut_off_is_never_finished(ask):
    cut = ask("shop", tools=TOOLS, max_output_tokens=TOKENS_TO_CUT)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [json.loads(call.arguments) for call in cut.output[2:]] == [{"item": "tea"}]
    cut = ask("patch", tools=[CUSTOM], max_output_tokens=1)
    assert (cut.status, cut.output) == ("incomplete", [])
    cut = ask("hello", max_output_tokens=2)
    assert (cut.status, cut.output[0].status, cut.output_text) == (
        "incomplete",
        "incomplete",
        "It costs 42. ",
    )


def test_tool_choice(responses):
    def names(word, **options):
        clock = {
            "type": "function",
            "name": "clock",
            "parameters": {"type": "object", "additionalProperties": False},
        }
        options = {"tools": [*TOOLS, clock], "max_output_tokens": 300, "temperature": 0} | options
        items = responses.create(model="any", input=word, **options).output
        return [item.name for item in items if item.type == "function_call"]

    named = {"type": "function", "name": "clock"}
    assert names("shop", parallel_tool_calls=False) == ["price"]
    assert names("shop", tool_choice="none") == []
    assert set(names("shop", tool_choice=named)) == {"clock"}
    assert set(
        names("shop", tool_choice={"type": "allowed_tools", "mode": "required", "tools": [named]})
    ) == {"clock"}


def test_output_fits_a_format(responses):
    class Bill(pydantic.BaseModel):
        total: int

    assert responses.parse(model="any", input="record", text_format=Bill).output_parsed == Bill(total=42)
    only = {"type": "json_schema", "name": "only", "schema": {"enum": ["yes"]}}
    assert json.loads(responses.create(model="any", input="shop", text={"format": only}).output_text) == "yes"


def test_a_call_comes_back_with_its_namespace(ask):
    response = ask("spaced", tools=[*TOOLS, NAMESPACE, {"type": "web_search"}])
    (call,) = response.output
    assert (call.namespace, call.name, json.loads(call.arguments)) == ("mcp__shop", "price", {"item": "tea"})
    assert [tool.type for tool in response.tools] == ["function", "namespace"]


def test_a_custom_tool_gets_plain_text(server, ask):
    (call,) = ask("patch", tools=[CUSTOM]).output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "apply_patch", PATCH)
    events = events_of(server, input="patch", tools=[CUSTOM])
    assert "".join(event.delta for event in events if event.type.endswith(".delta")) == PATCH


def test_tools_that_the_client_finds_can_be_called(ask):
    (search,) = ask("search", tools=[SEARCH]).output
    assert (search.type, search.execution, search.arguments) == (
        "tool_search_call",
        "client",
        {"query": "shop"},
    )
    found = {"type": "tool_search_output", "call_id": search.call_id, "tools": [NAMESPACE]}
    (call,) = ask([user("search"), search, found, search, found, user("spaced")], tools=[SEARCH]).output
    assert (call.namespace, call.name) == ("mcp__shop", "price")


def test_a_history_gives_the_prompt_of_the_same_chat(server, responses):
    calls = [
        chat_call("call_1", "mcp__shop__price", {"item": "é"}),
        chat_call("call_2", "apply_patch", {"input": PATCH}),
    ]
    chat = [
        {"role": "system", "content": "Be brief."},
        user("One\nTwo"),
        {"role": "assistant", "reasoning_content": "So.", "content": "Looking.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call_1", "content": "2\neuros"},
        {"role": "tool", "tool_call_id": "call_2", "content": "Done"},
        {"role": "developer", "content": "It is late."},
        user("Go on."),
    ]
    items = [
        user([{"type": "input_text", "text": word} for word in ("One", "Two")]),
        {"type": "reasoning", "summary": [], "encrypted_content": "x"},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "So."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
        {
            "type": "function_call",
            "call_id": "call_1",
            "namespace": "mcp__shop",
            "name": "price",
            "arguments": '{"item": "é"}',
        },
        {"type": "custom_tool_call", "call_id": "call_2", "name": "apply_patch", "input": PATCH},
        output("call_1", [{"type": "input_text", "text": word} for word in ("2", "euros")]),
        output("call_2", "Done", "custom_tool_call_output"),
        *chat[-2:],
    ]
    flat = PRICE | {
        "name": "mcp__shop__price",
        "description": "Of an item\nAbout all mcp__shop tools: A shop",
    }
    expected = chat_prompt(server, chat, [flat], reasoning_effort="low")
    options = {
        "instructions": "Be brief.",
        "tools": [NAMESPACE],
        "reasoning": {"effort": "low", "summary": "auto"},
    }
    assert (
        prompt_of(responses, items, store=False, include=["reasoning.encrypted_content"], **options)
        == expected
    )


def test_the_model_is_told_of_an_image_that_a_tool_returned(responses):
    history = [user("a"), {"type": "function_call", "call_id": "a", "name": "view", "arguments": "{}"}]
    with_image, without = (prompt_of(responses, [*history, output("a", parts)])[0] for parts in ([IMAGE], []))
    assert with_image > without + 20


@pytest.mark.parametrize(
    ("options", "parameter", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"conversation": "conv_1"}, "conversation", "stores nothing"),
        ({"background": True}, "background", "stores nothing"),
        ({"input": [{"id": "msg_1"}]}, "input[0]", "stores nothing"),
        ({"input": []}, "input", "at least one"),
        ({"input": [{"type": "computer_call"}]}, "input[0]", "computer_call"),
        ({"input": [user([IMAGE])]}, "input[0].content[0]", "input_image"),
        ({"input": "x " * CONTEXT}, "input", str(CONTEXT)),
        ({"tools": [{"type": "code_interpreter"}]}, "tools[0]", "code_interpreter"),
        ({"tools": [NAMESPACE, TOOLS[0] | {"name": "mcp__shop__price"}]}, "tools", "mcp__shop__price"),
        (
            {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}},
            "tool_choice.type",
            "web_search",
        ),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice", "tool"),
        ({"top_logprobs": 2}, "top_logprobs", "logprobs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(responses, options, parameter, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        responses.create(**{"model": "any", "input": "hello"} | options)
    assert refusal.value.param.startswith(parameter)


def test_a_failure_is_the_streams_last_event(server):
    last = events_of(server, input=POISON)[-1]
    assert (last.type, last.response.status, last.response.error.code) == (
        "response.failed",
        "failed",
        "server_error",
    )
