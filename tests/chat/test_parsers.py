"""Replies taken apart. Every case is read whole and in random pieces, which must agree."""

import ast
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
    (
        "deepseek",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>tide<｜tool▁sep｜>{JSON}<｜tool▁call▁end｜>\n"
        "<｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "kimi",
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.tide:17<|tool_call_argument_begin|>{JSON}"
        "<|tool_call_end|><|tool_call_begin|> functions.now:18 <|tool_call_argument_begin|> {} "
        "<|tool_call_end|><|tool_calls_section_end|>",
    ),
    (
        "minimax",
        '<minimax:tool_call>\n<invoke name="tide">\n<parameter name="port">Co"rk\né</parameter>\n'
        '<parameter name="days">3</parameter><parameter name="deep">true</parameter>\n<parameter name="tags">'
        '["a", "7"]</parameter>\n</invoke>\n<invoke name="now">\n</invoke>\n</minimax:tool_call>',
    ),
]
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


def parser(
    form="json", state="free", parallel=True, reasoning=None, tools=TOOLS, demanded=False, template=""
):
    names = ParserNames(form, reasoning or ("harmony" if form == "harmony" else "think"))
    calls = names.call_form(template)
    layout = Layout(names.reasoning_form("")[0], state, calls, calls.markers, calls.bare)
    return Parser(layout, Reply(tools, parallel, demanded))


def read_pieces(pieces, *settings, ends_turn=False, **more):
    reader = parser(*settings, **more)
    for piece in pieces:
        reader.feed(piece)
        reader.reply.take()
    reader.finish(ends_turn=ends_turn)
    reader.reply.take()
    content, reasoning, calls = reader.reply.whole()
    if broken := reader.reply.broken_call():
        with pytest.raises(json.JSONDecodeError):
            json.loads(broken.arguments)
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


@pytest.mark.parametrize(("form", "text"), REPLIES)
def test_calls_that_end_the_turn_are_its_answer_though_the_reasoning_is_open(form, text):
    thought = f"I could write {text} or so."
    assert read(f"{thought}\n{text}\n", form, "open", ends_turn=True) == (thought, "", BOTH)
    assert read(text, form, "open") == (text, "", [])  # a limit has cut it
    assert read(thought, form, "open", ends_turn=True) == (thought, "", [])


def test_a_function_tag_needs_no_opener_if_it_names_a_tool():
    assert read("Well.\n<function=now>\n</function>\n</tool_call>", "xml") == ("", "Well.", BOTH[1:])
    assert read("A <function=x> tag.", "xml") == ("", "A <function=x> tag.", [])


@pytest.mark.parametrize(
    ("form", "closer"), [("xml", "\n</parameter>"), ("glm", "</arg_value>"), ("minimax", "</parameter>")]
)
def test_a_last_value_needs_no_closer_if_the_turn_ends_with_its_call(form, closer):
    calls = [("tide", {"days": 3, "port": "Cork"})]
    text = "".join(ParserNames(form).call_form("").write(calls).rsplit(closer, 1))
    assert read(text, form, ends_turn=True) == ("", "", calls)
    assert read(text, form) == ("", text, [])  # a limit may have cut a value that holds those tags
    assert read(f"{text} Done.", form, ends_turn=True) == ("", f"{text} Done.", [])
    holding_tags = [("tide", {"port": text.rpartition("Cork")[2] + " ends a call"})]
    assert read(ParserNames(form).call_form("").write(holding_tags), form, ends_turn=True)[2] == holding_tags


@pytest.mark.parametrize(("form", "template"), [("deepseek", "｜DSML｜"), ("kimi", "<|end_of_msg|>")])
def test_a_tag_that_names_a_type_tells_a_string_from_a_number(form, template):
    for value in ("1", 1, "null", None, '["a"]', ["a"]):
        text = ParserNames(form).call_form(template).write([("f", {"k": value})])
        assert repr(read(text, form, tools=offering({}), template=template)[2]) == repr([("f", {"k": value})])


def test_kimis_block_around_the_answer_is_no_content():
    text = (
        "Hm.<|close|>think<|sep|><|open|>response<|sep|>Noon.<|close|>response<|sep|><|close|>message<|sep|>"
    )
    assert read(text, "kimi", "open", reasoning="kimi", template="<|end_of_msg|>") == ("Hm.", "Noon.", [])


@pytest.mark.parametrize(("form", "text"), [("json", f" {TIDE}\n{NOW}"), ("pythonic", f"[{PYTHON}, now()]")])
def test_a_call_needs_no_marker_at_the_start(form, text):
    assert read(text, form) == ("", "", BOTH)
    assert read(f"Like {text}", form) == ("", f"Like {text}", [])


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        ("<|channel|>final<|message|>Noon.", "Noon.", []),
        ("<|channel|>final At noon.", "At noon.", []),
        (
            "<|channel|>commentary At <|end|><|start|>assistant<|channel|>final<|message|>noon.",
            "At noon.",
            [],
        ),
        ("<|channel|>fin", "", []),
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
            assert isinstance(json.loads(part[1].encode()), dict)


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
    with pytest.raises(InvalidRequest, match=r"tool_call_parser must be one of auto, deepseek.*not 'hermes'"):
        ParserNames("hermes")


def with_value(form, written):
    """A call of `f` whose argument `k` is written just so."""
    return {
        "json": f'<tool_call>{{"name": "f", "arguments": {{"k": {written}}}}}</tool_call>',
        "pythonic": f"[f(k={written})]",
        "xml": f"<tool_call>\n<function=f>\n<parameter=k>\n{written}\n</parameter>\n</function></tool_call>",
        "glm": f"<tool_call>f<arg_key>k</arg_key><arg_value>{written}</arg_value></tool_call>",
    }[form]


def offering(schema):
    definitions = {"a/b": {"type": "string"}, "list": [{"enum": ["1"]}]}
    return read_tools([{"name": "f", "parameters": {"properties": {"k": schema}, "$defs": definitions}}])


STRING, INTEGER, NULL = ({"type": name} for name in ("string", "integer", "null"))


@pytest.mark.parametrize("form", ["xml", "glm"])
@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"anyOf": [{"enum": ["none", "low"], "type": "string"}, NULL]}, "none", "none"),
        ({"enum": ["None", None]}, "None", "None"),
        ({"anyOf": [STRING, NULL]}, "none", "none"),
        ({"anyOf": [STRING, NULL]}, "NULL", "NULL"),
        ({"anyOf": [STRING, NULL]}, "null", None),
        ({"anyOf": [STRING, NULL]}, ' "a" ', ' "a" '),
        ({"anyOf": [{"const": "1"}, {"const": "2"}]}, "1", "1"),
        ({"anyOf": [{"const": "1"}, INTEGER]}, "1", "1"),
        ({"anyOf": [{"const": "1"}, INTEGER]}, "2", 2),
        ({"enum": ["1", "2"]}, "3", "3"),
        ({"enum": ["low"]}, '"low"', "low"),
        ({"allOf": [{"$ref": "#/$defs/a~1b"}]}, "true", "true"),
        ({"$ref": "#/$defs/list/0"}, "1", "1"),
        (STRING | {"minLength": 1}, r'"a\n"', r'"a\n"'),
        ({"type": ["string", "integer"]}, "1.10", "1.10"),
        ({"type": ["string", "integer"]}, " 7", " 7"),
        (INTEGER, " 7 ", 7),
        (INTEGER, "007", "007"),
        ({}, "[a]", "[a]"),
        ({}, "(1, 2)", "(1, 2)"),
        ({}, "1e999", "1e999"),
        ({}, '[1, "2"]', [1, "2"]),
    ],
)
def test_a_value_between_tags_is_a_string_unless_it_spells_another_that_fits(form, schema, written, value):
    [(_, arguments)] = read(with_value(form, written), form, tools=offering(schema))[2]
    assert repr(arguments) == repr({"k": value})


class Counted(list):
    """A list that counts how often it is read through."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        return super().__iter__()

    def __contains__(self, item):
        self.passes += 1
        return super().__contains__(item)


def test_a_long_enum_is_read_once_for_a_value_however_many_references_lead_to_it():
    choices = Counted(map(str, range(5000)))
    references = {"anyOf": [{"$ref": "#/$defs/e"}] * 40}
    parameters = {"properties": {"k": references}, "$defs": {"e": {"enum": choices}}}
    tools = read_tools([{"name": "f", "parameters": parameters}])
    assert read_pieces([with_value("glm", "4999")], "glm", tools=tools)[2] == [("f", '{"k": "4999"}')]
    assert choices.passes == 1


def test_under_a_grammar_a_string_with_further_rules_is_json():
    tools = offering(STRING | {"minLength": 1})
    assert read(with_value("xml", r'"a\n"'), "xml", tools=tools, demanded=True)[2] == [("f", {"k": "a\n"})]


TEXTS = [
    "none",
    "None",
    "1",
    "1.50",
    "true",
    "",
    " a ",
    "\n\na\n\n",
    "\r\n",
    '"a"',
    "'",
    "\\n\\/\\",
    "\0\a😀",
]
UNION = {"anyOf": [{"properties": {"v": INTEGER}}, {"properties": {"v": STRING}}]}
VALUES = [
    *((STRING, text) for text in TEXTS),
    ({"enum": [*TEXTS, 1, None]}, "none"),
    ({"items": {"anyOf": [STRING, INTEGER, NULL]}, "type": "array"}, [*TEXTS, 1, None]),
    ({"type": "array", "prefixItems": [STRING], "items": INTEGER}, ["1", 1]),
    (UNION, {"v": "1"}),
    (UNION, {"v": 1}),
    ({"patternProperties": {"^v": STRING}, "additionalProperties": INTEGER}, {"v": "1"}),
    *(({"type": "number"}, number) for number in (10**400 + 1, -0.0, 1.0, 0.1 + 0.2, 1e-300, 1e22)),
]


@pytest.mark.parametrize("form", sorted(CALL_FORMS))
def test_no_form_changes_a_value(form):
    for schema, value in VALUES:
        text = ParserNames(form).call_form("").write([("f", {"k": value})])
        assert repr(read(text, form, tools=offering(schema))) == repr(("", "", [("f", {"k": value})])), text


@pytest.mark.parametrize("form", ["json", "pythonic", "xml", "glm"])
def test_a_number_keeps_its_digits(form):
    digits = "0.12345678901234567890120"
    calls = read_raw(with_value(form, digits), form, tools=offering({"type": "number"}))[2]
    assert calls == [("f", f'{{"k": {digits}}}')]


@pytest.mark.parametrize("written", [r'"a\/b\d"', r"'\a\v\0\101\x41\N{BULLET}\U0001f600'", "'''a\\\nb'c'''"])
@pytest.mark.filterwarnings("ignore:.*invalid escape sequence")
def test_pythons_strings_have_pythons_escapes(written):
    calls = read(with_value("pythonic", written), "pythonic", tools=offering(STRING))[2]
    assert calls == [("f", {"k": ast.literal_eval(written)})]


BROKEN_VALUES = [
    *('"print("a")"', '"print("}}")"', '"a" "b"', "[1 2]", "[1", "(1)", "word", "NaN", "1e999", "1+2"),
    *('1, "k": 2', '{"a": 1, "a": 2}', r'"\ud83d"', r'"\ud83d\u0041"', r'"\u12"', "9" * 4301),
]
BROKEN = [
    *((form, with_value(form, value)) for form in ("json", "pythonic") for value in BROKEN_VALUES),
    ("json", with_value("json", r'"C:\data\new"')),
    ("json", '<tool_call>{"name": "f", "arguments": {"k": 1}</tool_call>'),
    ("json", '<tool_call>{"name": "f", "arguments": {"k": 1}, "j": 2}</tool_call>'),
    ("json", '<tool_call>{"name": "f", "arguments": {"k": 1}}, "j": 2}}</tool_call>'),
    ("json", '<tool_call>{"name": "f", "arguments": {}, "parameters": {"k": 1}}</tool_call>'),
    ("json", '<tool_call>{"name": "f", "arguments": {}, "name": "g"}</tool_call>'),
    ("json", '<tool_call>{"name": "f", "k": 1}</tool_call>'),
    ("json", r'<tool_call>{"name": "f", "arguments": "{\"k\": 1"}</tool_call>'),
    ("json", with_value("json", '"Say "' + with_value("json", "1") + '""')),
    ("json", '<tool_call>{"name": "f", "arguments": {"k": 1}}}, "j": 2}}</tool_call>'),
    ("json", '<tool_call>{"name": "f", "arguments": {"k": "a"}} b"}}</tool_call>'),
    ("pythonic", '[f(k="print(")")")]'),
    ("pythonic", "[f(k=1), j=2)]"),
    ("pythonic", "[f(k=1), j=g(2))]"),
    ("pythonic", "[f() for f in row] is a list comprehension."),
    ("mistral", '[TOOL_CALLS]f[ARGS]{"k": "print("} a\n{b}")", "j": 2}'),
    ("harmony", 'to=functions.f<|message|>{"k": "print("} a")"}'),
    ("gemma", "<|tool_call>call:f{k:1},j:2}<tool_call|>"),
    ("gemma", "<|tool_call>call:f{k:1},j:"),
    ("xml", with_value("xml", "a\n</parameter>\n</function>\n<parameter=j>\nb")),
    ("xml", with_value("xml", "a</parameter></function> ends a call")),
    ("xml", with_value("xml", "a").replace("=k>", "=j\nb\n</parameter>\n<parameter=k>")),
    ("glm", with_value("glm", "a").replace(">k<", ">j<arg_value>b</arg_value><arg_key>k<")),
    ("mistral", '[TOOL_CALLS]f[ARGS]{"k": "print("}")"}'),
    ("harmony", 'to=functions.f<|message|>{"k": 1 "j": 2}'),
    ("gemma", '<|tool_call>call:f{k:<|"|>a}<tool_call|>'),
    ("xml", with_value("xml", "a\n<parameter=j>\nb")),
    ("xml", with_value("xml", "a</parameter>b")),
    ("xml", with_value("xml", "a\n</parameter>\n<parameter=k>\nb")),
    ("glm", with_value("glm", "a<arg_key>j</arg_key><arg_value>b")),
    ("glm", with_value("glm", "a</arg_value><arg_key>k</arg_key><arg_value>b")),
]


@pytest.mark.parametrize(("form", "text"), BROKEN, ids=lambda text: text[:90])
def test_a_broken_call_is_content_to_the_letter(form, text):
    assert read(text, form, tools=offering({})) == ("", text, [])


@pytest.mark.parametrize("form", sorted(CALL_FORMS))
def test_no_stray_end_makes_a_finished_call_that_lacks_an_argument(form):
    calls, arguments = ParserNames(form).call_form(""), {"port": "Cork", "days": 3, "deep": True}
    text = calls.write([("tide", arguments)]).removeprefix("<|channel|>commentary ")
    ends = ["}", "}}", ")", "]", ")]", '"}', '"}}', "')", "')]", "}}]", '"}}]', '<|"|>}', "</function>"]
    for place, end in itertools.product(range(len(text)), ends):
        damaged = text[:place] + end + text[place:]
        for _, found in read_pieces([damaged], form)[2]:
            assert len(json.loads(found)) == len(arguments), damaged


@pytest.mark.parametrize("form", sorted(CALL_FORMS))
def test_a_call_that_is_cut_anywhere_is_whole_or_content(form):
    text = ParserNames(form).call_form("").write(BOTH[:1]).removeprefix("<|channel|>commentary ")
    for size in range(len(text)):
        _, content, calls = read_pieces([text[:size]], form)
        if calls:
            assert [(name, json.loads(arguments)) for name, arguments in calls] == BOTH[:1]
        else:
            assert content == text[:size]


@pytest.mark.parametrize(("form", "text"), REPLIES)
def test_text_after_a_call_keeps_its_space(form, text):
    assert read(f"Well.\n{text} Wait.", form) == ("", "Well. Wait.", BOTH)


@pytest.mark.parametrize("after", ["}", ", and then {a} comes.", '\n"Done", I say.'])
@pytest.mark.parametrize("form", ["json", "mistral"])
def test_text_that_is_no_rest_of_a_call_leaves_it_whole(form, after):
    text = {"json": f"<tool_call>{NOW}", "mistral": "[TOOL_CALLS]now[ARGS]{}"}[form]
    assert read(text + after, form)[2] == BOTH[1:]
