"""Records what transformers renders from chat templates, for chat_template_test.cpp to compare against.

    python record_templates.py                 rewrites templates.json from the templates/ beside it
    python record_templates.py FOLDER TESTS    checks every *.jinja in FOLDER; TESTS is build/inspan-tests

Needs transformers, which the tests themselves do not.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jinja2.sandbox
from transformers.utils.chat_template_utils import render_jinja_template

HERE = Path(__file__).parent
# transformers forbids `append` and `pop`, which some published templates use all the same.
jinja2.sandbox.modifies_known_mutable = lambda *_: False


def tool(name, description, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {"type": "function", "function": dict(name=name, description=description, parameters=parameters)}


def call(id, name, **arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def result(id, name, content):
    return say("tool", content, name=name, tool_call_id=id)


TEXT = {"type": "string", "description": 'Where, as in "Orléans" <FR>'}
SIMPLE = [tool("weather", "Tells the weather.", town=TEXT, days={"type": "integer", "description": "Ahead"})]
RICH = [
    *SIMPLE,
    tool(
        "edit",
        " Changes a file.\nIt's careful & slow. ",
        path=TEXT | {"minLength": 1},
        mode={"type": "string", "enum": ["swap", "add"], "default": "swap", "description": "How"},
        lines={"type": "array", "items": {"type": "integer"}, "description": "Which"},
        anything={"type": "array", "description": "Any list"},
        ratio={"type": ["number", "null"], "maximum": 1.5, "description": "Part"},
        either={"anyOf": [{"type": "string"}, {"type": "boolean"}], "description": "One of two"},
        nested={"type": "object", "properties": {"z": TEXT, "a": {"type": "boolean"}}, "description": "More"},
    ),
    tool("clock", "Tells the time."),
]
QUESTION = say("user", "Is it warm?")
WEATHER = call("aaaaaaaa1", "weather", town='Orléans "<b>"\n', days=2)
EDIT = call("bbbbbbbb2", "edit", path="a'b", lines=[1, 2], ratio=0.25, nested={"z": None, "a": True})
WARM = result("aaaaaaaa1", "weather", '{"degrees": 25}')
CONVERSATIONS = {
    "question": dict(messages=[say("user", "Hello")]),
    "tags in content": dict(
        messages=[
            say("system", " Be brief. "),
            say("user", 'Say "é"\n{{ twice }}'),
            say("assistant", "<think>\nhm\n</think>\n\né é"),
            say("user", "Again"),
        ]
    ),
    "reasoning": dict(
        messages=[
            QUESTION,
            say("assistant", "Yes", reasoning_content="\nIt is June.\n"),
            say("user", "Sure?"),
        ]
    ),
    "continued": dict(messages=[QUESTION, say("assistant", "It is ")], continue_final_message=True),
    "tools": dict(messages=[say("system", "Be brief."), QUESTION], tools=RICH),
    "call": dict(
        messages=[QUESTION, say("assistant", "", reasoning_content="Ask.", tool_calls=[WEATHER]), WARM],
        tools=SIMPLE,
    ),
    "calls and a next turn": dict(
        messages=[
            say("system", "Be brief."),
            QUESTION,
            say("assistant", "Let me see.", tool_calls=[WEATHER, EDIT]),
            WARM,
            result("bbbbbbbb2", "edit", " Done.\n"),
            say("assistant", "Yes.", reasoning_content="25 is warm."),
            say("user", "And the time?"),
            say("assistant", "", tool_calls=[call("cccccccc3", "clock")]),
            result("cccccccc3", "clock", "noon"),
        ],
        tools=RICH,
    ),
}
# Each family has its own word for it.
THINKING = [
    {},
    dict(
        enable_thinking=True,
        thinking=True,
        reasoning_effort="low",
        preserve_thinking=True,
        thinking_budget=512,
    ),
    dict(enable_thinking=False, thinking=False),
]


def rendered(source, conversation, variables):
    options = (
        {"add_generation_prompt": "continue_final_message" not in conversation} | conversation | variables
    )
    messages = options.pop("messages")
    try:
        texts, _ = render_jinja_template(
            [messages], chat_template=source, bos_token="<s>", eos_token="</s>", **options
        )
    except jinja2.TemplateError:  # The test then expects a refusal.
        return None
    except (TypeError, ValueError, RecursionError):  # Python's own failures leave nothing to compare.
        return False
    return texts[0]


def record(folder, target):
    templates = []
    for path in sorted(folder.glob("*.jinja")):
        source = path.read_bytes().decode()
        settings = THINKING if "thinking" in source or "reasoning_effort" in source else [{}]
        chats = [
            dict(conversation=name, variables=variables, expected=rendered(source, conversation, variables))
            for name, conversation in CONVERSATIONS.items()
            for variables in settings
        ]
        templates.append(json.dumps({"path": os.path.relpath(path, target.parent), "chats": chats}))
    listed = ",\n".join(templates)
    target.write_text(f'{{"conversations": {json.dumps(CONVERSATIONS)},\n"templates": [\n{listed}\n]}}\n')


def main():
    if len(sys.argv) != 3:
        return record(HERE / "templates", HERE / "templates.json")
    with tempfile.TemporaryDirectory() as folder:
        cases = Path(folder) / "cases.json"
        record(Path(sys.argv[1]), cases)
        command = [sys.argv[2], "--gtest_filter=RecordedTemplates.*"]
        sys.exit(subprocess.call(command, env=os.environ | {"INSPAN_TEMPLATE_CASES": str(cases)}))


if __name__ == "__main__":
    main()
