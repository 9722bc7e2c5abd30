import json
import re
from typing import Literal

import openai
import pydantic
import pytest
from starlette.testclient import TestClient

from specdec.server import create_app
from specdec.server.tool_calls import Call, CallFinder, Toolbox
from specdec.text.chat import ChatTemplates

OSLO = '{"name": "weather", "arguments": {"city": "Oslo"}}'
TIME = '{"name": "time", "arguments": {}}'
BOTH = [Call("weather", '{"city": "Oslo"}'), Call("time", "{}")]
ASK = [{"role": "user", "content": "Is it cold?"}]


def find(text, size, parallel=True):
    finder = CallFinder(Toolbox(frozenset({"weather", "time"}), parallel))
    shown = "".join(finder.push(text[i : i + size]) for i in range(0, len(text), size))
    rest, calls = finder.finish()
    return shown + rest, calls


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"<tool_call>\n{OSLO}\n</tool_call>\n<tool_call>\n{TIME}\n</tool_call>", "", BOTH),
        (f"Let me see.\n\n<tool_call>[{OSLO}, {TIME}]</tool_call>", "Let me see.", BOTH),
        (f"<tool_call>{OSLO}</tool_call>And<tool_call>{TIME}</tool_call> Done.", "AndDone.", BOTH),
        (f"[TOOL_CALLS] [{OSLO}, {TIME}]", "", BOTH),
        (f" [{OSLO}, {TIME}]", "", BOTH),
        (f"<|tool_call|>[{OSLO}]<|/tool_call|>", "", BOTH[:1]),
        (f"functools[{OSLO}]", "", BOTH[:1]),
        (f"<|python_tag|>{OSLO.replace('arguments', 'parameters')}; {TIME}", "", BOTH),
        (json.dumps({"name": "weather", "arguments": '{"city": "Oslo"}'}), "", BOTH[:1]),
        (
            f"<tool_call>{OSLO.replace('Oslo', '</tool_call>')}",
            "",
            [Call("weather", '{"city": "</tool_call>"}')],
        ),
    ],
)
def test_formats(text, content, calls, size):
    assert find(text, size) == (content, calls)


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize(
    "text",
    [
        " Plain text, a < b, and space at the end. \n",
        "It ends in <tool_",
        '{"name": "Ada", "arguments": {}}',
        '{"name": ["weather"]}',
        '<tool_call>{"name": "weather", "arguments": {"city": "Os',
        '<tool_call>{"name": "weather", "arguments": {"city": NaN}}',
        '<tool_call>{"name": "weather", "arguments": [1]}</tool_call>',
        "<tool_call>[]</tool_call>",
        f"For example {OSLO}",
        "[1] A footnote",
        "<tool_call>" + "[" * 3000,
    ],
    ids=lambda text: text[:40],
)
def test_what_is_no_call_is_content_to_the_last_character(text, size):
    assert find(text, size) == (text, [])


def test_content_streams_until_a_call_may_begin():
    finder = CallFinder(Toolbox(frozenset({"time"})))
    assert [finder.push(text) for text in ("One", " <to", "p>", " <tool_call>", "x")] == [
        "One",
        "",
        " <top>",
        "",
        "",
    ]


def test_without_parallel_calls_only_the_first_counts():
    assert find(f"[{OSLO}, {TIME}]", 5, parallel=False) == ("", BOTH[:1])


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]


class Weather(pydantic.BaseModel):
    place: Place  # nested, so that its schema holds a $ref


TOOLS = [openai.pydantic_function_tool(Weather), {"type": "function", "function": {"name": "time"}}]


def test_a_named_tool_is_called_and_its_answer_goes_back(client):
    named = {"type": "function", "function": {"name": "Weather"}}
    reply = client.chat.completions.create(model="tiny", messages=ASK, tools=TOOLS[:1], tool_choice=named)
    message = reply.choices[0].message
    [call] = message.tool_calls
    assert (reply.choices[0].finish_reason, message.content, call.function.name) == (
        "tool_calls",
        None,
        "Weather",
    )
    assert Weather.model_validate_json(call.function.arguments).place.city in ("Oslo", "Lima")
    history = [*ASK, message, {"role": "tool", "tool_call_id": call.id, "content": "Snow"}]
    answer = client.chat.completions.create(model="tiny", messages=history, max_tokens=3)
    assert answer.choices[0].message.tool_calls is None


def test_a_required_call_streams(client):
    with client.chat.completions.stream(
        model="tiny", messages=ASK, tools=TOOLS[1:], tool_choice="required"
    ) as stream:
        choice = stream.get_final_completion().choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name, call.function.arguments) == ("tool_calls", "time", "{}")
    assert not choice.message.content


class Scripted:
    """The real engine, held to one text as if the model had chosen it."""

    def __init__(self, engine, text):
        self._engine, self._regex = engine, re.sub(r"[{}\[\].]", r"\\\g<0>", text)
        self.seen = []

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def astream(self, prompt, **options):
        self.seen.append((prompt, options.get("tools")))
        return self._engine.astream(prompt, **options | {"regex": self._regex})


@pytest.mark.parametrize("tool_choice", ["auto", "none"])
def test_a_call_that_the_model_chooses(library, tool_choice):
    text = f"One moment. [TOOL_CALLS][{TIME}]"
    engine = Scripted(library, text)
    past = {"id": "1", "type": "function", "function": {"name": "time", "arguments": '{"zone": 1}'}}
    messages = [{"role": "assistant", "content": None, "tool_calls": [past]}, *ASK]
    with TestClient(create_app(engine)) as http:
        body = {"messages": messages, "tools": TOOLS[1:], "tool_choice": tool_choice}
        message = http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]
    [(prompt, tools)] = engine.seen
    template = ChatTemplates({"default": "{{ messages[0].tool_calls[0].function.arguments | tojson }}"}, {})
    assert json.loads(template.render(prompt, None, None)) == {"zone": 1}
    calls = [call["function"]["name"] for call in message.get("tool_calls", [])]
    expected = {"auto": ("One moment.", ["time"], TOOLS[1:]), "none": (text, [], None)}
    assert (message["content"], calls, tools) == expected[tool_choice]


def test_tools_that_the_template_would_drop_are_refused(library, monkeypatch):
    monkeypatch.setattr(library.tokenizer, "takes_tools", False)
    with TestClient(create_app(library)) as http:
        reply = http.post("/v1/chat/completions", json={"messages": ASK, "tools": TOOLS[1:], "max_tokens": 1})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "tools")
