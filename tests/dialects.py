"""A scripted model that calls tools, for the tests of the Messages and Responses APIs."""

import json

from serving import Server, write_scripted_model

KEY = "secret"
CONTEXT = 4096
THOUGHT = "I need prices."
ANSWER = "It costs 42. Goodbye."
PATCH = '*** Begin\n+"a"\n'


def opening(name):
    return '<tool_call>\n{"name": "' + name + '", "arguments": '


def whole_call(name, arguments):
    return opening(name) + json.dumps(arguments) + "}\n</tool_call>"


# A word in the user's last message picks the chain. After a tool's result the model answers.
CHAINS = [
    ["[answer]", "It costs ", "42. ", "Goodbye.", "</s>"],
    [
        "[shop]",
        *["<think>", f"\n{THOUGHT}\n", "</think>", "\n\nLooking.\n"],
        *[opening("price") + '{"item": "', 'tea"}}\n</tool_call>'],
        *["\n" + opening("price") + '{"item": "ca', 'ke"}}\n</tool_call>', "</s>"],
    ],
    ["[spaced]", whole_call("mcp__shop__price", {"item": "tea"}), "</s>"],
    ["[patch]", opening("apply_patch") + '{"input": "*** Be', 'gin\\n+\\"a\\"\\n"}}\n</tool_call>', "</s>"],
    ["[search]", whole_call("tool_search", {"query": "shop"}), "</s>"],
    ["[record]", '{"total": 42}', "</s>"],
    ["[loop]", "and on ", "and on "],
]
# Ends the answer inside the second call of [shop].
TOKENS_TO_CUT = 7
TEMPLATE = """\
{%- if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}
{%- if reasoning_effort %}effort {{ reasoning_effort }}; {% endif %}
{%- if enable_thinking is defined %}thinking {{ enable_thinking }}; {% endif %}
{%- if thinking_budget %}budget {{ thinking_budget }}; {% endif %}
{%- for m in messages %}{{ '\\n' + m.role }}: {% if m.role == 'tool' %}({{ m.tool_call_id }}) {% endif %}
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content or '' }}
{%- for call in m.tool_calls or [] %}
{{- '\\n<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' }}
{{- call.function.arguments | tojson }}{{ '}\\n</tool_call>' }}
{%- endfor %}{% endfor %}
{%- if add_generation_prompt %}{{ '\\nassistant: ' }}
{%- set last = (messages | rejectattr('role', 'eq', 'system') | list)[-1].content %}
{%- for word in ['shop', 'spaced', 'patch', 'search', 'record', 'loop'] if last == word %}[{{ word }}]
{%- else %}[answer]{% endfor %}{% endif %}"""

ITEM = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
PRICE = {"name": "price", "description": "Of an item", "parameters": ITEM}
PRICES = {"tea": "2", "cake": "40"}


def shop_server(folder):
    model = write_scripted_model(folder / "shop", CHAINS, TEMPLATE)
    return Server(model, f"--devices cpu --threads 1 --context {CONTEXT} --api-key {KEY}", key=KEY)


def chat_call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def chat_prompt(server, messages, functions=(), **options):
    """Leaves this chat's prompt in the cache. Returns its length, and how much a repetition reuses.

    A request in another dialect that has both the same has the same tokens.
    """
    if functions:
        options["tools"] = [{"type": "function", "function": function} for function in functions]
    length = server.chat(messages, max_tokens=1, **options).usage.prompt_tokens
    return length, length - 1


def read_events(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    events = []
    for text in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = text.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == "event: " + events[-1]["type"]
    return events
