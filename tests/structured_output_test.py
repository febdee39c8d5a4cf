"""What the real binary writes under a schema or a grammar, as jsonschema and Pydantic judge it."""

import datetime
import enum
import ipaddress
import json
import os
import random
import re
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

import jsonschema
import openai
import pytest
from pydantic import BaseModel, Field
from serving import TINY, Server, joined

# A random model would hardly ever close a string or a list.
CLOSING = {3 + ord(mark): bias for mark, bias in {'"': 5, "]": 2, "}": 2, ",": 2, " ": -3, "\t": -3}.items()}
SCALARS = [
    {"type": "null"},
    {"type": "boolean"},
    {"type": ["string", "null"], "minLength": 2, "maxLength": 4},
    {"type": "string", "pattern": '^[a-c"]{2}(-[0-9]+|\\\\)?$', "maxLength": 5},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "ipv4"},
    {"type": "integer", "minimum": -15, "exclusiveMaximum": 120, "multipleOf": 7},
    {"type": "number", "exclusiveMinimum": -0.5, "maximum": 0.025},
    {"enum": ["a", "é\n", 1, 1.5, None, [1], {"b": True}]},
    {"const": "x"},
    True,
]


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Leaf(BaseModel):
    kind: Literal["leaf"]
    colour: Colour
    weight: float = Field(gt=0, le=2.5)


class Branch(BaseModel):
    kind: Literal["branch"]
    parts: list[Annotated["Leaf | Branch", Field(discriminator="kind")]] = Field(min_length=1, max_length=1)


class Tree(BaseModel):
    name: str = Field(pattern=r"^[A-Z][a-z]{1,5}$")
    planted: datetime.datetime
    tag: uuid.UUID
    sensor: ipaddress.IPv6Address
    place: tuple[int, bool]
    counts: dict[Literal["a", "b"], Annotated[int, Field(ge=1, le=9)]]
    trunk: Branch
    note: str | None = Field(None, max_length=3)


def random_schema(draw, depth):
    kind = draw.choice(["object", "object", "array", "anyOf", "allOf", "ref"]) if depth else "scalar"
    if kind == "scalar":
        return draw.choice(SCALARS)
    parts = [random_schema(draw, draw.randrange(depth)) for _ in range(3)]
    if kind == "array":
        counts = {"minItems": draw.randrange(3), "maxItems": draw.randrange(2, 5)}
        return {"type": "array", "items": parts[2]} | counts | draw.choice([{}, {"prefixItems": parts[:2]}])
    if kind == "anyOf":
        return {"anyOf": parts}
    if kind == "ref":
        return {"type": "array", "items": {"anyOf": [{"$ref": "#"}, *parts]}, "maxItems": 1}
    names = ["b", "a", 'q"é']
    required = {"type": "object", "required": draw.sample(names, draw.randrange(4))}
    properties = {"properties": dict(zip(names, parts, strict=True))}
    if kind == "allOf":
        return {"allOf": [required, properties]}
    return required | properties | draw.choice([{}, {"additionalProperties": draw.choice(SCALARS)}])


def under(schema, **options):
    response_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, "strict": True}}
    return {"response_format": response_format, "logit_bias": CLOSING, "seed": 1, "max_tokens": 600} | options


@pytest.fixture(scope="module")
def server():
    with Server(TINY, "--devices cpu --threads 1 --context 4096") as running:
        yield running


def test_answers_fit_random_schemas(server):
    whole = 0
    for seed in range(30):
        schema = random_schema(random.Random(seed), 3)
        for choice in server.chat("hi", **under(schema, n=3, seed=seed, max_tokens=200)).choices:
            if choice.finish_reason == "stop":
                whole += 1
                checker = jsonschema.FormatChecker(["date", "ipv4"])
                jsonschema.validate(json.loads(choice.message.content), schema, format_checker=checker)
    assert whole > 65


def test_pydantic_reads_the_answers_to_its_schema(server):
    for choice in server.chat("hi", **under(Tree.model_json_schema(), n=2)).choices:
        text = choice.message.content
        Tree.model_validate_json(text)
        assert list(json.loads(text))[:3] == ["name", "planted", "tag"]
    parsed = server.client.chat.completions.parse(
        model="any", messages=[{"role": "user", "content": "hi"}], response_format=Leaf, seed=1
    )
    assert 0 < parsed.choices[0].message.parsed.weight <= 2.5


def long_list(server, **options):
    schema = {"type": "array", "minItems": 300, "items": {"enum": ["alpha", "alps", "beta", [10, "é"]]}}
    return server.chat("hi", **under(schema, **options))


@pytest.mark.parametrize(
    "options", ["--tp 2 --lookup", "--pp 2 --draft synthetic:tiny:f16 --draft-device cpu"]
)
def test_splits_and_speculation_change_no_answer(server, options):
    # The draft model knows no grammar, so it is right only with a bias.
    settings = {"max_tokens": 60, "logit_bias": {3 + ord("a"): 6, 3 + ord('"'): 6}}
    with Server(TINY, f"--devices cpu:2 --threads 1 --context 1024 {options}") as other:
        assert long_list(other, **settings).choices == long_list(server, **settings).choices
        assert other.metric("guessed_tokens_total") > 0


def test_an_answer_goes_on_exactly_on_a_new_worker(server):
    worker = server.replica()["process"]
    stream = long_list(server, stream=True, max_tokens=1000)
    chunks = [next(stream) for _ in range(10)]
    os.kill(worker, signal.SIGKILL)
    assert joined([*chunks, *stream]) == long_list(server, max_tokens=1000).choices[0].message.content
    assert server.metric("requests_resumed_total") == 1


def test_a_grammar_of_ones_own_holds_in_both_routes(server):
    options = {"extra_body": {"grammar": 'root ::= ("yes" | "nö") " " [0-9]{2,4}'}, "max_tokens": 50, "n": 4}
    texts = [choice.message.content for choice in server.chat("hi", **options).choices]
    texts += [choice.text for choice in server.complete("hi", **options).choices]
    assert all(re.fullmatch(r"(yes|nö) [0-9]{2,4}", text) for text in texts), texts


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (under({"type": "array", "uniqueItems": True}), "'uniqueItems' cannot be enforced"),
        ({"extra_body": {"grammar": 'root ::= root "a" | "a"'}}, "left-recursive"),
        ({"extra_body": {"grammar": 'root ::= "a" root "b" | "a" root "c"'}}, "too ambiguous"),
        ({"extra_body": {"grammar": 'root ::= "a" [\\uD800]'}}, "no token"),
    ],
)
def test_a_bad_constraint_fails_alone(server, options, words):
    worker = server.replica()["process"]
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(server.complete, "hi", max_tokens=100, extra_body={"ignore_eos": True})
        with pytest.raises(openai.BadRequestError, match=words):
            server.chat("hi", **options)
        assert other.result().usage.completion_tokens == 100
    assert server.replica()["process"] == worker
