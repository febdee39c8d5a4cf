"""Tool calls and structured output in chat completions, with the official OpenAI client."""

import json
import re
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from dialects import ANSWER, PRICE, PRICES, TEMPLATE, THOUGHT, TOKENS_TO_CUT, chat_call, shop_server
from serving import TINY, Server, joined


def tool(function):
    return {"type": "function", "function": function}


def named(name):
    return tool({"name": name})


def user(text):
    return {"role": "user", "content": text}


TOOLS = [tool(PRICE)]
ORDER = {
    "type": "object",
    "properties": {
        "size": {"enum": ["small", "large"]},
        "count": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["size", "count"],
    "additionalProperties": False,
}
NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}
SCHEMAS = {"order": ORDER, "repeat": ORDER, "leave": NOTHING}
STRICT_TOOLS = [tool({"name": name, "parameters": each, "strict": True}) for name, each in SCHEMAS.items()]


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    with shop_server(tmp_path_factory.mktemp("m")) as server:
        yield server


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    """A model that writes random bytes, so that only the constraint gives its answers a form."""
    template = tmp_path_factory.mktemp("t") / "template"
    # With tags for it, the model would think for ever.
    template.write_text(re.sub("</?think>", "", TEMPLATE))
    with Server(TINY, f"--devices cpu --context 2048 --chat-template {template}") as server:
        yield server


def answer(server, messages, stream, **options):
    """The choice, as the client puts it together."""
    if not stream:
        whole = server.chat(messages, **options)
        return openai.types.chat.ChatCompletion.model_validate(whole.to_dict()).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.chat(messages, stream=True, **options):
        state.handle_chunk(openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict()))
    return state.current_completion_snapshot.choices[0]


def calls_of(choice):
    return [
        (call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_a_whole_tool_loop(shop, stream):
    messages = [user("shop")]
    first = answer(shop, messages, stream, tools=TOOLS)
    assert (first.finish_reason, first.message.reasoning_content) == ("tool_calls", THOUGHT)
    assert first.message.content == "Looking."
    assert calls_of(first) == [("price", {"item": "tea"}), ("price", {"item": "cake"})]
    ids = [call.id for call in first.message.tool_calls]
    assert len(set(ids)) == 2 and all(re.fullmatch("[A-Za-z0-9]{9}", each) for each in ids)

    messages.append(first.message.to_dict())
    for each, (_, arguments) in zip(ids, calls_of(first), strict=True):
        messages.append({"role": "tool", "tool_call_id": each, "content": PRICES[arguments["item"]]})
    second = answer(shop, messages, stream, tools=TOOLS)
    assert (second.finish_reason, second.message.content, calls_of(second)) == ("stop", ANSWER, [])
    prompt = shop.prompt(messages, tools=TOOLS)
    assert prompt.startswith(f"<tools>{json.dumps(TOOLS)}</tools>")
    assert f"<think>{THOUGHT}</think>Looking." in prompt and '{"item": "cake"}' in prompt
    assert f"tool: ({ids[0]}) 2\ntool: ({ids[1]}) 40" in prompt


def test_a_calls_first_delta_names_it_and_its_arguments_follow_as_text(shop):
    chunks = list(shop.chat("shop", tools=TOOLS, stream=True, stream_options={"include_usage": True}))
    deltas = [call.to_dict() for chunk in chunks[:-1] for call in chunk.choices[0].delta.tool_calls or []]
    for index in (0, 1):
        first, *rest = [delta for delta in deltas if delta["index"] == index]
        assert first.pop("id")
        assert first == {"index": index, "type": "function", "function": {"name": "price", "arguments": ""}}
        assert len(rest) >= 2 and all(set(delta) == {"index", "function"} for delta in rest)
    assert [chunk.choices[0].finish_reason for chunk in chunks[:-1] if chunk.choices[0].finish_reason] == [
        "tool_calls"
    ]
    assert chunks[-1].usage.completion_tokens_details.reasoning_tokens == 2


def test_a_call_that_is_cut_off_is_never_passed_off_as_whole(shop):
    whole, streamed = (answer(shop, "shop", s, tools=TOOLS, max_tokens=TOKENS_TO_CUT) for s in (False, True))
    assert whole.finish_reason == streamed.finish_reason == "length"
    assert calls_of(whole) == [("price", {"item": "tea"})]
    assert streamed.message.tool_calls[1].function.arguments == '{"item": "ca'


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_are_those_of_the_content_alone(shop, stream):
    scored = answer(shop, "shop", stream, tools=TOOLS, logprobs=True).logprobs.content
    assert [token.token for token in scored] == ["\n\nLooking.\n"]


def test_one_call_at_most_and_none(shop):
    assert len(calls_of(answer(shop, "shop", False, tools=TOOLS, parallel_tool_calls=False))) == 1
    none = answer(shop, "shop", False, tools=TOOLS, tool_choice="none", max_tokens=30)
    assert calls_of(none) == [] and none.finish_reason != "tool_calls"


ALLOWED = {"mode": "required", "tools": [named("leave"), named("repeat")]}


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", set(SCHEMAS)),
        (named("order"), {"order"}),
        ({"type": "allowed_tools", "allowed_tools": ALLOWED}, {"leave", "repeat"}),
    ],
)
def test_even_noise_makes_the_calls_that_are_asked_for(noise, choice, names):
    options = {"tools": STRICT_TOOLS, "tool_choice": choice, "parallel_tool_calls": False, "n": 8, "seed": 1}
    choices = noise.chat("hi", **options).choices
    assert {(each.finish_reason, each.message.content) for each in choices} == {("tool_calls", None)}
    calls = [call for each in choices for call in calls_of(each)]
    assert len(calls) == 8 and {name for name, _ in calls} == names
    for name, arguments in calls:
        jsonschema.validate(arguments, SCHEMAS[name])


class Cup(pydantic.BaseModel):
    size: Literal["small", "large"]
    sugars: int | None = pydantic.Field(ge=0, le=3)


class Tray(pydantic.BaseModel):
    table: str = pydantic.Field(pattern="^[A-C][0-9]$")
    cups: list[Cup] = pydantic.Field(min_length=1, max_length=2)


def test_the_clients_parser_gets_its_pydantic_model(noise):
    options = {"response_format": Tray, "n": 4, "seed": 1}
    choices = noise.client.chat.completions.parse(model="any", messages=[user("hi")], **options).choices
    assert len({choice.message.parsed.model_dump_json() for choice in choices}) == 4
    assert all(list(json.loads(choice.message.content)) == ["table", "cups"] for choice in choices)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"grammar": 'root ::= ("yes" | "no") [0-9]{2}'}, r"(yes|no)\d\d"),
        ({"json_schema": {"enum": ["a", 1]}}, '"a"|1'),
        ({"response_format": {"type": "json_object", "schema": NOTHING}}, r"\{\s*\}"),
    ],
)
def test_the_shapes_of_llama_cpp_in_both_routes(noise, fields, pattern):
    options = {"extra_body": fields, "seed": 1, "max_tokens": 99}
    text = noise.complete("hi", **options).choices[0]
    assert text.finish_reason == "stop" and re.fullmatch(pattern, text.text)
    assert re.fullmatch(pattern, joined(noise.chat("hi", stream=True, **options)).strip())


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({}, "\nuser"),
        ({"reasoning_effort": "high"}, "effort high; thinking True; \n"),
        ({"reasoning_effort": "none"}, "effort none; thinking False; \n"),
        ({"reasoning": {"effort": "low", "max_tokens": 9}}, "effort low; thinking True; budget 9; "),
        ({"thinking": {"type": "disabled"}}, "thinking False; \n"),
        ({"thinking_budget": 0}, "thinking False; \n"),
        (
            {"thinking_budget": 5, "chat_template_kwargs": {"enable_thinking": False}},
            "thinking False; budget 5",
        ),
    ],
)
def test_the_wish_to_think_reaches_the_template(shop, fields, start):
    assert shop.prompt([user("hi")], **fields).startswith(start)


def test_histories_as_agents_send_them(shop):
    broken = {"id": "call_0", "type": "function", "function": {"name": "price", "arguments": '{"item": "te'}}
    cached = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    messages = [
        {"role": "system", "content": cached},
        user("a"),
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "Never."}]},
        user("b"),
        {"role": "assistant", "content": None, "refusal": "No."},
        {"role": "developer", "content": "Late."},
        user("c"),
        {"role": "assistant", "reasoning": "Hm.", "tool_calls": [broken, chat_call("c1", "gone", {"z": 1})]},
        {"role": "tool", "tool_call_id": "call_0", "content": [{"type": "text", "text": "Bad JSON"}]},
        {"role": "tool", "tool_call_id": "c1", "name": "gone", "content": ""},
    ]
    extra = {"chat_id": "x", "promptCacheKey": "y", "usage": {"include": True}, "max_tokens": -1}
    assert shop.chat(messages, tools=TOOLS, extra_body=extra).choices[0].message.content == ANSWER
    parts = ["Be brief.", "Never.", "No.", "Late.", "<think>Hm.", '"gone", "arguments": {"z": 1}', "Bad JSON"]
    assert re.search(".*".join(map(re.escape, parts)), shop.prompt(messages, tools=TOOLS), re.S)


def test_the_last_message_can_be_continued_or_left_closed(shop):
    messages = [user("hi"), {"role": "assistant", "content": "It costs 42. "}]
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    assert shop.chat(messages, extra_body=fields).choices[0].message.content == "Goodbye."
    assert shop.prompt(messages[:1], add_generation_prompt=False) == "\nuser: hi"


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "n", "strict": True, "schema": schema}}


UNIQUE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
REFUSALS = [
    ({"tools": TOOLS * 2}, "tools", "two tools are named 'price'"),
    ({"tools": [named('a"b')]}, "tools", "letters, digits"),
    ({"tools": [named(f"t{i}") for i in range(1025)]}, "tools", "at most 1024"),
    ({"tools": [tool({})]}, "tools[0].function.name", "text"),
    ({"tools": [{"type": "custom"}]}, "tools[0]", "only functions"),
    ({"tools": [tool({"name": "f", "parameters": UNIQUE, "strict": True})]}, None, "uniqueItems"),
    ({"tools": TOOLS, "tool_choice": named("other")}, "tool_choice", "'other', which is not among"),
    ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice", "auto, none, required"),
    ({"response_format": schema_format(UNIQUE)}, None, "uniqueItems"),
    ({"grammar": "root ::= missing"}, None, "missing"),
    ({"grammar": 'root ::= "a"', "json_schema": {}}, "json_schema", "only one of"),
    ({"continue_final_message": True, "add_generation_prompt": True}, "add_generation_prompt", "false with"),
]


@pytest.mark.parametrize(("fields", "parameter", "words"), REFUSALS, ids=[case[2] for case in REFUSALS])
def test_refusals_name_their_cause(shop, fields, parameter, words):
    with pytest.raises(openai.BadRequestError) as refusal:
        shop.chat("hi", extra_body=fields)
    assert refusal.value.param == parameter and words in refusal.value.body["message"]
