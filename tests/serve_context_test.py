"""Long conversations: the default context, and coming back from host memory."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest
from serving import ENDLESS, REFERENCE, Server, eventually

TOOL = {"name": "read", "parameters": {"type": "object", "properties": {"path": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": TOOL}]
# It keeps the reasoning only since the user last spoke, so that each such message rewrites the history.
TEMPLATE = """\
{%- set last = namespace(user=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}
{%- if tools %}{{ tools | tojson }}{% endif %}
{%- for m in messages %}{{ '\\n' + m.role }}: {% if m.reasoning_content and loop.index0 > last.user -%}
<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content or '' }}
{%- for call in m.tool_calls or [] %}
{{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' }}
{{- call.function.arguments | tojson }}{{ '}\\n</tool_call>' }}
{%- endfor %}{% endfor %}{% if add_generation_prompt %}{{ '\\nassistant: ' }}{% endif %}"""


def with_context(family, folder, context):
    model = shutil.copytree(REFERENCE / "families" / family, folder / family)
    config = json.loads((model / "config.json").read_text())
    config.get("text_config", config)["max_position_embeddings"] = context
    (model / "config.json").write_text(json.dumps(config))
    (model / "chat_template.jinja").write_text(TEMPLATE)
    return model


def transcript(seed):
    """The 30 requests of an agent. Every fifth answer ends a task."""
    letters = random.Random(seed)

    def text(length):
        return "".join(letters.choices("abcdefghijklmnopqrstuvwxyz", k=length))

    messages = [{"role": "system", "content": text(1500)}, {"role": "user", "content": text(20)}]
    for turn in range(1, 31):
        yield list(messages)
        answer = {"role": "assistant", "reasoning_content": text(40)}
        if turn % 5 == 0:
            messages += [answer | {"content": text(10)}, {"role": "user", "content": text(20)}]
            continue
        function = {"name": "read", "arguments": json.dumps({"path": text(4)})}
        call = {"id": str(turn), "type": "function", "function": function}
        result = {"role": "tool", "tool_call_id": str(turn), "content": text(10)}
        messages += [answer | {"tool_calls": [call]}, result]


def ask(server, messages):
    """The tokens that were cached, and the likeliest first tokens."""
    answer = server.chat(messages, tools=TOOLS, max_tokens=3, temperature=0, logprobs=True, top_logprobs=5)
    likeliest = [each.logprob for each in answer.choices[0].logprobs.content[0].top_logprobs]
    return answer.usage.prompt_tokens_details.cached_tokens, likeliest


@pytest.mark.parametrize("family", ["granite", "gemma3", "qwen3_5"])
def test_two_agents_that_displace_each_other_reuse_what_they_repeat(tmp_path, family):
    model = with_context(family, tmp_path, 5376)
    options = "--devices cpu --threads 1 --concurrency 1 --context 5376"
    earlier = [[], []]
    with Server(model, f"{options} --cache-ram 64MiB") as server:
        for turn, requests in enumerate(zip(transcript(1), transcript(2), strict=True)):
            for agent, messages in enumerate(requests):
                tokens = server.http.post("/tokenize", json={"messages": messages, "tools": TOOLS}).json()[
                    "tokens"
                ]
                repeated = len(os.path.commonprefix([earlier[agent], tokens]))
                cached, likeliest = ask(server, messages)
                assert cached >= 0.95 * repeated, f"turn {turn}"
                earlier[agent] = tokens
        eventually(lambda: server.metric("host_cache_restored_tokens_total") > 30 * 1500)
        usage = server.replica()["usage"]
        assert 0 < usage["host_bytes"] <= usage["host_limit_bytes"] == 64 << 20
    with Server(model, f"{options} --cache-ram 0") as server:
        assert ask(server, messages) == (0, pytest.approx(likeliest, abs=0.01))
        assert server.metric("host_cache_limit_bytes") == 0


def context_of(server):
    return server.client.models.list().data[0].max_model_len


def test_the_context_is_the_models_own_and_costs_nothing_until_it_is_used(tmp_path):
    with Server(with_context("gemma3", tmp_path, 1 << 20), "--devices cpu") as server:
        assert context_of(server) == server.replica()["kv_cells"] == 1 << 20
        worker = Path(f"/proc/{server.replica()['process']}/status")
        anonymous_kib = int(worker.read_text().split("RssAnon:")[1].split()[0])
        assert anonymous_kib << 10 < eventually(lambda: server.metric("device_memory_bytes")) / 4

        # The pool has one sequence, but there are slots for all users.
        with server.complete("a", n=16, stream=True, **ENDLESS):
            eventually(lambda: server.replica()["usage"]["running"] == 16)


def test_with_less_memory_it_is_the_most_that_fits(cli, tmp_path):
    model = with_context("granite", tmp_path, 1 << 20)
    with Server(model, "--devices cpu --memory 8MiB --batch-tokens 32") as server:
        context = context_of(server)
        assert 4096 < context < 1 << 20
    longer = f"serve {model} --port 0 --devices cpu --memory 8MiB --batch-tokens 32 --context {context + 256}"
    assert "does not fit" in cli.error(longer, code=3)

    # Two replicas would be faster, with half the context.
    with Server(model, "--devices cpu:2 --memory 8MiB --batch-tokens 32") as server:
        assert context_of(server) > 1.5 * context
