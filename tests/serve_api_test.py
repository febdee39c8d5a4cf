"""The official OpenAI client against the real server."""

import json
import math
import random
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from serving import ENDLESS, REFERENCE, TINY, Server, eventually, joined, write_scripted_model

ANSWER = "It costs €42. The END."
JSON_MODE = {"response_format": {"type": "json_object"}}


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    with Server(
        write_scripted_model(tmp_path_factory.mktemp("m") / "scripted"), "--devices cpu --context 4096"
    ) as server:
        yield server


@pytest.fixture(scope="module")
def tiny():
    # A pool of four pages.
    with Server(TINY, "--devices cpu:2 --tp 2 --context 512 --concurrency 2") as server:
        yield server


def test_lists_its_model(scripted):
    assert [model.id for model in scripted.client.models.list()] == ["scripted"]
    assert scripted.client.models.retrieve("scripted").max_model_len == 4096
    with pytest.raises(openai.NotFoundError):
        scripted.client.models.retrieve("other")
    assert scripted.http.get("/health").json() == {"status": "ok"}


@pytest.mark.parametrize("opened", [False, True])
def test_reasoning_arrives_apart_whoever_opens_it(scripted, opened):
    options = {"extra_body": {"chat_template_kwargs": {"opened": opened}}}
    whole = scripted.chat("[ask]", **options)
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    message = whole.choices[0].message
    assert (message.reasoning_content, message.content) == ("Let me see.", ANSWER)
    assert whole.choices[0].finish_reason == "stop"
    assert whole.usage.completion_tokens == (10 if opened else 11)

    chunks = list(scripted.chat("[ask]", stream=True, stream_options={"include_usage": True}, **options))
    for chunk in chunks:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
    assert (joined(chunks, "reasoning_content"), joined(chunks)) == ("Let me see.", ANSWER)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks[:-1]] == [None] * (len(chunks) - 2) + ["stop"]
    assert chunks[-1].choices == [] and chunks[-1].usage.total_tokens == whole.usage.total_tokens


def test_the_clients_own_stream_helper_assembles_the_answer(scripted):
    messages = [{"role": "user", "content": "[ask]"}]
    with scripted.client.chat.completions.stream(model="any", messages=messages, logprobs=True) as stream:
        choice = stream.get_final_completion().choices[0]
    assert choice.message.content == ANSWER
    assert (
        bytes(byte for token in choice.logprobs.content for byte in token.bytes).decode().lstrip() == ANSWER
    )


@pytest.mark.parametrize(
    ("stop", "text"),
    [("END", "It costs €42. The "), (["x", "€4"], "It costs "), ("END. Not", ANSWER), ("see", ANSWER)],
)
def test_stop_strings_end_the_answer_and_never_leak(scripted, stop, text):
    assert scripted.chat("[ask]", stop=stop).choices[0].message.content == text
    chunks = list(scripted.chat("[ask]", stop=stop, stream=True, logprobs=True))
    assert joined(chunks) == text
    scored = [token for c in chunks if c.choices[0].logprobs for token in c.choices[0].logprobs.content]
    assert text.startswith(bytes(byte for token in scored for byte in token.bytes).decode().lstrip())


def test_completions_take_text_ids_and_lists(scripted, tiny):
    choices = scripted.complete(["[ask]", "[loop]"], n=2, echo=True).choices
    assert [choice.index for choice in choices] == [0, 1, 2, 3]
    assert choices[1].text == "[ask]<think>\nLet me see.\n</think>\n\n" + ANSWER
    assert (choices[2].text, choices[2].finish_reason) == ("[loop]" + "and on " * 16, "length")
    by_ids = tiny.complete([1, *(3 + byte for byte in b"hi")], temperature=0)
    assert by_ids.usage.prompt_tokens == 3
    assert by_ids.choices[0].text == "".join(
        chunk.choices[0].text for chunk in tiny.complete("hi", temperature=0, stream=True)
    )


def test_content_in_parts_and_developer_messages(tiny):
    def answer(role, content):
        result = tiny.chat([{"role": role, "content": content}], temperature=0, max_completion_tokens=8)
        return result.usage.prompt_tokens, result.choices[0].message.content

    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    assert answer("developer", parts) == answer("system", "one\ntwo")


def test_sampling_fields(tiny):
    def texts(**options):
        fields = {"seed": 1, "ignore_eos": True} | options
        return [choice.text for choice in tiny.complete("hi", max_tokens=60, extra_body=fields).choices]

    assert texts() == texts() != texts(seed=2)
    assert len(set(texts(n=3))) == 3
    greedy = texts(temperature=0)
    assert greedy == texts(top_k=1) == texts(top_p=0) == texts(min_p=1) != texts()
    for penalty in ("frequency_penalty", "presence_penalty", "repetition_penalty"):
        assert texts(temperature=0, **{penalty: 2}) != greedy
    assert texts(logit_bias={str(3 + ord("x")): 100}) == ["x" * 60]
    assert tiny.complete("hi", logit_bias={"2": 100}).usage.completion_tokens == 1
    assert tiny.complete("hi", logit_bias={"2": 100}, **ENDLESS).usage.total_tokens == 512


def test_logprobs_match_transformers():
    recorded = json.loads((REFERENCE / "qwen3.json").read_text())
    with Server(REFERENCE / "qwen3", "--devices cpu:2 --tp 2") as server:
        options = {"temperature": 0, "max_tokens": 6}
        chat = server.chat(recorded["question"], logprobs=True, top_logprobs=2, **options)
        assert chat.usage.prompt_tokens == len(recorded["prompt_ids"])
        text = server.complete(recorded["prompt_ids"], logprobs=2, **options).choices[0].logprobs
        scored = chat.choices[0].logprobs.content
        assert text.token_logprobs == pytest.approx([token.logprob for token in scored], abs=1e-3)
        assert all(token.top_logprobs[0].bytes == token.bytes for token in scored)
        # The recording has some logits of each row, and differences of logprobs are differences of logits.
        logits = dict(zip(recorded["sampled"], recorded["logits"][0], strict=True))
        for token in recorded["sampled"][10:14]:
            forced = server.complete(
                recorded["prompt_ids"], logprobs=0, logit_bias={token: 100}, max_tokens=1
            )
            assert forced.choices[0].logprobs.token_logprobs[0] - scored[0].logprob == pytest.approx(
                logits[token] - logits[recorded["output_ids"][0]], abs=0.02
            )


def test_a_prompt_is_scored_as_evaluation_harnesses_ask():
    recorded = json.loads((REFERENCE / "qwen3.json").read_text())
    asked, answer = recorded["prompt_ids"], recorded["output_ids"][:6]
    with Server(REFERENCE / "qwen3", f"--devices cpu --context {len(asked) + 7}") as server:
        options = {"temperature": 0, "logprobs": 1, "echo": True}
        drawn = server.complete(asked, temperature=0, logprobs=1, max_tokens=6).choices[0].logprobs
        # Whether or not the one token that follows ends the answer, it has the last score.
        for more, fields in ((0, {}), (1, {}), (1, {"stop_token_ids": recorded["output_ids"][6:7]})):
            result = server.complete(
                [asked + answer, asked[:1]], max_tokens=more, extra_body=fields, **options
            )
            scores, single = (choice.logprobs for choice in result.choices)
            assert result.usage.completion_tokens == 2 * more and len(single.tokens) == 1 + more
            assert len(scores.tokens) == len(scores.text_offset) == len(asked) + 6 + more
            assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
            values, tops = (each[len(asked) :][:6] for each in (scores.token_logprobs, scores.top_logprobs))
            assert values == pytest.approx(drawn.token_logprobs, abs=0.01)
            assert values == [max(top.values()) for top in tops]
        full = server.complete(asked + answer + [5], max_tokens=0, **options).choices[0]
        assert (full.finish_reason, len(full.logprobs.tokens)) == ("length", len(asked) + 7)


def test_an_echo_comes_once_and_its_offsets_point_into_it(tiny):
    options = {"echo": True, "logprobs": 0, "max_tokens": 2, "logit_bias": {3 + ord("x"): 100}}
    chunks = [chunk.choices[0] for chunk in tiny.complete("é</s>a", stream=True, **options)]
    whole = tiny.complete("é</s>a", **options).choices[0]
    assert whole.text == "".join(chunk.text for chunk in chunks) == "é</s>axx"
    assert whole.logprobs.text_offset == [offset for chunk in chunks for offset in chunk.logprobs.text_offset]
    assert whole.logprobs.text_offset == [0, 0, 1, 1, 5, 6, 7]


def test_tokens_in_the_forms_of_vllm_and_llama_cpp(tiny):
    def post(path, **body):
        return tiny.http.post(path, json=body).json()

    ids = [3 + byte for byte in "hé".encode()]
    assert post("/tokenize", content="hé")["tokens"] == ids
    assert post("/tokenize", content="hé", add_special=True)["tokens"] == [1, *ids]
    pieces = post("/tokenize", content="hé", with_pieces=True)["tokens"]
    assert pieces[:2] == [{"id": ids[0], "piece": "h"}, {"id": ids[1], "piece": [0xC3]}]
    counted = post("/v1/tokenize", prompt="a" * 600, return_token_strs=True)
    assert (counted["count"], counted["max_model_len"], counted["token_strs"][:2]) == (601, 512, ["<s>", "a"])
    assert post("/detokenize", tokens=[*ids, 2]) == {"prompt": "hé</s>", "content": "hé</s>"}
    assert post("/detokenize", tokens=[5, 99999])["error"]["param"] == "tokens[1]"
    messages = [{"role": "user", "content": "hi"}]
    usage = post("/chat/completions", messages=messages, max_tokens=1)["usage"]
    assert post("/tokenize", messages=messages)["count"] == usage["prompt_tokens"]
    assert tiny.http.get("/models").json()["data"][0]["context_length"] == 512


def test_a_template_that_knows_no_tools_still_gives_calls(tiny):
    tools = [{"type": "function", "function": {"name": "f", "description": "Counts."}}]
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "42"},
    ]
    assert re.search(r"Counts\..*Go.*<tool_call>.*42", tiny.prompt(messages, tools=tools), re.S)
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "seed": 1}
    (made,) = tiny.chat(messages[:1], **options).choices[0].message.tool_calls
    assert (made.function.name, json.loads(made.function.arguments)) == ("f", {})


def test_json_mode(tiny, scripted):
    # A random model needs some encouragement to end its strings.
    bias = {3 + ord(character): 4 for character in '"}]'}
    choices = tiny.chat("hi", n=8, seed=1, logit_bias=bias, **JSON_MODE).choices
    assert all(isinstance(json.loads(choice.message.content), dict) for choice in choices)
    assert any(json.loads(choice.message.content) for choice in choices)
    assert {choice.finish_reason for choice in choices} == {"stop"}
    opened = {"chat_template_kwargs": {"opened": True}}
    message = scripted.chat("[ask]", seed=1, extra_body=opened, **JSON_MODE).choices[0].message
    assert message.reasoning_content == "Let me see." and isinstance(json.loads(message.content), dict)


def test_the_next_turn_finds_its_history_in_the_pool(tiny):
    first = [{"role": "user", "content": "a long question " * 10}]
    before = tiny.chat(first, max_tokens=5).usage
    tiny.chat("someone else", max_tokens=5)
    turns = [*first, {"role": "assistant", "content": "yes"}, {"role": "user", "content": "why"}]
    assert tiny.chat(turns, max_tokens=5).usage.prompt_tokens_details.cached_tokens >= before.prompt_tokens


EXPERTS = {
    "model_type": "mixtral",
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_local_experts": 4,
    "num_experts_per_tok": 4,
    "vocab_size": 512,
    "max_position_embeddings": 1024,
}


@pytest.mark.parametrize("split", ["--tp 2", "--pp 2", "--ep 2 --ep-form split"])
def test_answers_in_a_crowded_pool_match_answers_alone(split, tmp_path):
    """Eight requests with a common start outgrow the pool, so they are copied, moved and pre-empted."""
    generator = random.Random(1)
    common = [generator.randrange(3, 512) for _ in range(150)]
    prompts = [common + [generator.randrange(3, 512) for _ in range(5 * i)] for i in range(8)]

    (tmp_path / "experts.json").write_text(json.dumps(EXPERTS))
    model = f"synthetic:{tmp_path / 'experts.json'}:f16" if "--ep" in split else TINY

    def answers(pool, at_once):
        with Server(model, f"--devices cpu:2 {split} --context 512 --concurrency {pool}") as server:
            options = {"max_tokens": 130, "seed": 5, "logprobs": 0, "extra_body": {"ignore_eos": True}}
            if at_once:
                choices = server.complete(prompts, **options).choices
                eventually(lambda: server.metric("preemptions_total") > 0)
                return choices
            return [server.complete(prompt, **options).choices[0] for prompt in prompts]

    same = 0
    for crowded, alone in zip(answers(2, True), answers(16, False), strict=True):
        # Rounding may flip a near tie, and then the two answers rightly part.
        pairs = zip(crowded.logprobs.tokens, alone.logprobs.tokens, strict=True)
        length = next((i for i, (a, b) in enumerate(pairs) if a != b), 130)
        expected = alone.logprobs.token_logprobs[:length]
        assert crowded.logprobs.token_logprobs[:length] == pytest.approx(expected, abs=0.01)
        same += length == 130
    assert same >= 6


def test_many_clients_at_once(scripted):
    with ThreadPoolExecutor(32) as pool:
        texts = pool.map(lambda i: joined(scripted.chat(f"{i} [ask]", stream=True)), range(64))
    assert set(texts) == {ANSWER}


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
REFUSALS = [
    ({"tool_choice": "required"}, "tool_choice", "tools"),
    ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0]", "image_url"),
    ({"messages": [{"role": "function", "content": "4"}]}, "messages[0]", "tool_calls"),
    ({"messages": [{"role": "robot", "content": "4"}]}, "messages[0].role", "robot"),
    ({"messages": [{"role": "user"}]}, "messages[0].content", "text"),
    ({"messages": []}, "messages", "at least one"),
    ({"messages": [{"role": "user", "content": "no"}]}, None, "Not that"),
    ({"messages": [{"role": "user", "content": "x" * 5000}]}, "messages", "context length of 4096"),
    ({"messages": [{"role": "user", "content": "x" * 5000000}]}, "messages", "at least"),
    ({"response_format": {"type": "json_schema"}}, "response_format.schema", "a JSON schema"),
    ({"mirostat": 2}, "mirostat", "does not support"),
    ({"temperature": "hot"}, "temperature", "from 0 to 2"),
    ({"max_tokens": 0}, "max_tokens", "from 1"),
    ({"logit_bias": {"99999": 1}}, "logit_bias", "99999"),
    ({"top_logprobs": 3}, "logprobs", "true"),
    ({"stop": ["x"] * 33}, "stop", "at most 32"),
    ({"n": 129}, "n", "to 128"),
]


@pytest.mark.parametrize(("fields", "parameter", "words"), REFUSALS, ids=[case[2] for case in REFUSALS])
def test_refusals_name_their_cause(scripted, fields, parameter, words):
    with pytest.raises(openai.BadRequestError) as refusal:
        scripted.chat("[ask]", extra_body=fields)
    assert (refusal.value.param, refusal.value.type) == (parameter, "invalid_request_error")
    assert words in refusal.value.body["message"]


def test_fields_that_change_nothing_are_accepted(scripted):
    fields = {"tools": [], "tool_choice": "auto", "user": "u", "stop": None, "chat_id": 4, "max_tokens": 50.0}
    assert scripted.chat("[ask]", extra_body=fields).choices[0].message.content == ANSWER


def test_no_value_in_any_field_gives_a_server_error(scripted):
    keys = """messages prompt n best_of stream_options stop stop_token_ids seed logit_bias logprobs
        top_logprobs echo response_format chat_template_kwargs top_k top_p
        repeat_penalty ignore_eos tools tool_choice grammar json_schema
        reasoning thinking max_tokens""".split()
    values = [
        True,
        -1,
        2,
        0.5,
        1e30,
        2**64 - 1,
        "",
        "\0é",
        [],
        [[]],
        [None],
        [-1],
        [{}],
        {},
        {"1": []},
        {"type": 1},
    ]
    usual = {"messages": [{"role": "user", "content": "[ask]"}], "prompt": "[ask]", "max_tokens": 2}
    for path in ("/v1/chat/completions", "/v1/completions"):
        for fields in ({key: value} for key in keys for value in values):
            response = scripted.http.post(path, json=usual | fields)
            assert response.status_code in (200, 400), (fields, response.text)
    assert scripted.replica()["restarts"] == 0


def test_metrics(tiny):
    before = tiny.metric("output_tokens_total")
    tiny.complete("hi", max_tokens=7, extra_body={"ignore_eos": True})
    assert tiny.metric("output_tokens_total") == before + 7
    eventually(lambda: tiny.metric('device_seconds_total{replica="0",rank="1"') > 0)
    families = []
    for line in tiny.http.get("/metrics").text.splitlines():
        if line.startswith("# TYPE"):
            families.append(line.split()[2])
        elif not line.startswith("# HELP"):
            name, value = re.fullmatch(r'(\w+)(?:\{(?:\w+="[^"]*",?)+\})? (\S+)', line).groups()
            assert name.startswith(families[-1]) and math.isfinite(float(value))
    assert len(families) == len(set(families))
