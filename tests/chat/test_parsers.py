"""Replies taken apart. Every case is read whole and in random pieces, which must agree."""

import itertools
import json
import random

import pytest

from specdec import InvalidRequest
from specdec.chat.parsers import CALL_FORMS, ParserNames
from specdec.chat.parsers.parser import Layout, Parser
from specdec.chat.parsers.reply import Reply
from specdec.chat.parsers.tools import read_tools

PROPERTIES = {
    "port": {"type": "string"},
    "days": {"type": "integer"},
    "deep": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
    "tags": {"type": "array", "items": {"type": "string"}},
}
TOOLS = read_tools([{"name": "tide", "parameters": {"properties": PROPERTIES}}, {"name": "now"}])
ARGUMENTS = {"port": 'Co"rk\né', "days": 3, "deep": True, "tags": ["a", "7"]}
JSON = json.dumps(ARGUMENTS)
TIDE, NOW = f'{{"name": "tide", "arguments": {JSON}}}', '{"name": "now", "arguments": {}}'
BOTH = [("tide", ARGUMENTS), ("now", {})]
PYTHON = """tide(port='Co"rk\\né', days=3, deep=True, tags=["a", '7'])"""

REPLIES = [
    ("json", f"<tool_call>\n{TIDE}\n</tool_call>\n<tool_call>\n{NOW}\n</tool_call>"),
    ("json", f"<|tool_call|>[{TIDE}, {NOW}]"),
    ("json", f"<|python_tag|>{TIDE.replace('arguments', 'parameters')}; {NOW}"),
    ("json", f'[TOOL_CALLS][{{"arguments": {JSON}, "name": "tide", "id": "a1"}}, {{"name": "now"}}]'),
    ("json", f"<tool_call>{json.dumps({'name': 'tide', 'arguments': JSON})}</tool_call><tool_call>{NOW}"),
    (
        "xml",
        '<tool_call>\n<function=tide>\n<parameter=port>\nCo"rk\né\n</parameter>\n<parameter=days>\n3\n'
        '</parameter>\n<parameter=deep>\nTrue\n</parameter>\n<parameter=tags>\n["a", "7"]\n</parameter>\n'
        "</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    (
        "glm",
        '<tool_call>tide\n<arg_key>port</arg_key>\n<arg_value>Co"rk\né</arg_value><arg_key>days</arg_key>'
        "<arg_value>3</arg_value><arg_key>deep</arg_key><arg_value>true</arg_value><arg_key>tags</arg_key>"
        '<arg_value>["a", "7"]</arg_value>\n</tool_call><tool_call>now</tool_call>',
    ),
    ("pythonic", f"<|tool_call_start|>[{PYTHON}, now()]<|tool_call_end|>"),
    ("pythonic", f"<function_calls>{PYTHON}\nnow()</function_calls>"),
    ("mistral", f"[TOOL_CALLS]tide[CALL_ID]a1b2c3d4e[ARGS]{JSON}[TOOL_CALLS]now[ARGS]{{}}"),
    (
        "gemma",
        '<|tool_call>call:tide{port:<|"|>Co"rk\né<|"|>,days:3,deep:true,tags:[<|"|>a<|"|>,<|"|>7<|"|>]}'
        "<tool_call|><|tool_call>call:now{}<tool_call|>",
    ),
]
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


def parser(form="json", state="free", parallel=True, reasoning=None):
    names = ParserNames(form, reasoning or ("harmony" if form == "harmony" else "think"))
    calls = names.call_form("")
    layout = Layout(names.reasoning_form("")[0], state, calls, calls.markers, calls.bare)
    return Parser(layout, Reply(TOOLS, parallel))


def read_pieces(pieces, *settings, **more):
    reader = parser(*settings, **more)
    for piece in pieces:
        reader.feed(piece)
        reader.reply.take()
    reader.finish()
    reader.reply.take()
    content, reasoning, calls = reader.reply.whole()
    return reasoning, content, [(call.name, call.arguments) for call in calls]


def read_raw(text, *settings, **more):
    whole, chance = read_pieces([text], *settings, **more), random.Random(text)
    cuts = [0, *sorted(chance.choices(range(len(text) + 1), k=len(text) // 5)), len(text)]
    for pieces in (list(text), [text[a:b] for a, b in itertools.pairwise(cuts)]):
        assert read_pieces(pieces, *settings, **more) == whole, pieces
    return whole


def read(text, *settings, **more):
    reasoning, content, calls = read_raw(text, *settings, **more)
    return reasoning, content, [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize(("form", "text"), REPLIES)
def test_each_form_is_read_after_reasoning_and_prose(form, text):
    assert read(text, form) == ("", "", BOTH)
    assert read(f"<think>\nHm.\n</think>\n\nI will look.\n{text}", form) == ("Hm.", "I will look.", BOTH)
    assert read(text, form, parallel=False) == ("", "", BOTH[:1])


@pytest.mark.parametrize(("form", "text"), REPLIES)
def test_a_call_inside_reasoning_is_no_call(form, text):
    assert read(f"<think>{text}</think>No.", form) == (text, "No.", [])


@pytest.mark.parametrize(("form", "text"), [("json", f" {TIDE}\n{NOW}"), ("pythonic", f"[{PYTHON}, now()]")])
def test_a_call_needs_no_marker_at_the_start(form, text):
    assert read(text, form) == ("", "", BOTH)
    assert read(f"Like {text}", form) == ("", f"Like {text}", [])


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        ("<|channel|>final<|message|>Noon.", "Noon.", []),
        (f"<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{JSON}", "", BOTH[:1]),
        (f" to=functions.tide<|channel|>commentary json<|message|>{JSON}<|call|>", "", BOTH[:1]),
        (
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.now<|message|>{}",
            "Wait.",
            BOTH[1:],
        ),
    ],
)
def test_harmonys_channels(text, content, calls):
    assert read(text, "harmony") == ("", content, calls)
    assert read(ANALYSIS + text, "harmony") == ("Hm.", content, calls)


@pytest.mark.parametrize(
    ("family", "state", "text", "reasoning", "content"),
    [
        ("think", "open", "Hm.\n</think>\n\n  Yes.", "Hm.", "  Yes."),
        ("think", "open", "Cut short </thi", "Cut short </thi", ""),
        ("think", "closed", "<think>a</think>", "", "<think>a</think>"),
        ("think", "free", "\n Use <think>a</think> \n", "", "\n Use <think>a</think> \n"),
        ("none", "free", "<think>a</think>b", "", "<think>a</think>b"),
        ("mistral", "free", "[THINK]a[/THINK]b", "a", "b"),
        ("gemma", "free", "<|channel>thought\na\n<channel|>b", "a", "b"),
    ],
)
def test_reasoning_blocks(family, state, text, reasoning, content):
    assert read(text, "json", state, reasoning=family) == (reasoning, content, [])


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "Ada", "arguments": {}}',
        '{"port": "Cork"}',
        "[1, 2] and <tool_call> is a tag <tool_",
        '<tool_call>{"name": "tide", "arguments": [1]}</tool_call>',
    ],
)
@pytest.mark.parametrize("form", sorted(CALL_FORMS))
def test_what_is_no_call_stays_content(form, text):
    assert read(text, form) == ("", text, [])


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("json", '{"name": "tide", "arguments": {"port": 42, "days": "3", "deep": "null"}}'),
        ("pythonic", "[tide(port=42, days='3', deep=None)]"),
        (
            "xml",
            "<tool_call><function=tide><parameter=port>42</parameter><parameter=days>3</parameter>"
            "<parameter=deep>None</parameter></function>",
        ),
    ],
)
def test_values_take_the_schemas_types(form, text):
    assert read(text, form)[2] == [("tide", {"port": "42", "days": 3, "deep": None})]


@pytest.mark.parametrize(("form", "text"), [REPLIES[0], *REPLIES[5:]])
def test_a_string_streams_before_it_ends(form, text):
    reader = parser(form)
    reader.feed(text[: text.index("Co") + 2])
    [delta] = reader.reply.take().tool_calls
    assert (delta.index, delta.name, delta.arguments) == (0, "tide", '{"port": "Co')


@pytest.mark.parametrize("form", sorted(CALL_FORMS))
def test_a_form_reads_what_it_writes(form):
    assert read(ParserNames(form).call_form("").write(BOTH), form) == ("", "", BOTH)


@pytest.mark.parametrize(
    ("form", "text"), [*REPLIES, ("harmony", f"{ANALYSIS} to=functions.tide<|message|>{JSON}")]
)
def test_any_split_of_a_damaged_reply_reads_the_same(form, text):
    chance = random.Random(0)
    for _ in range(25):
        start, stop, place = sorted(chance.choices(range(len(text) + 1), k=3))
        noise = chance.choice(["", "\\", "\\ud83d", '"', "[" * 70, "<", "</think>", text[stop:place]])
        for part in read_raw(text[:start] + noise + text[stop:], form)[2]:
            part[1].encode()  # no half of a surrogate pair


@pytest.mark.parametrize(
    ("template", "form", "reasoning"),
    [
        ("<tool_call></tool_call> </think>", "json", "<think>"),
        ("<tool_call><function=f><parameter=k>", "xml", None),
        ("<tool_call><arg_key>", "glm", None),
        ("[TOOL_CALLS][", "json", None),
        ("[TOOL_CALLS]f[ARGS] [THINK]", "mistral", "[THINK]"),
        ("<|tool_list_start|>", "pythonic", None),
        ("<|tool_call>call: <|channel>", "gemma", "<|channel>thought"),
        ("<|channel|>", "harmony", "<|channel|>analysis<|message|>"),
    ],
)
def test_the_template_chooses_the_forms_unless_overruled(template, form, reasoning):
    found, expected = ParserNames().reasoning_form(template)
    assert type(ParserNames().call_form(template)) is CALL_FORMS[form][0]
    assert (found.opener if expected else None) == reasoning
    assert type(ParserNames("xml").call_form(template)) is CALL_FORMS["xml"][0]


def test_an_unknown_parser_is_refused_with_the_known_ones():
    with pytest.raises(InvalidRequest, match=r"tool_call_parser must be one of auto, gemma.*not 'hermes'"):
        ParserNames("hermes")
