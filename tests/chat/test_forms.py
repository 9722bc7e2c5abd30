"""Forms that are worked out from a chat template or a response template, and chats that agents send."""

import json

import pytest

import vocabularies
from chats import past, say
from specdec import InvalidRequest
from specdec.chat.parsers.parser import Layout, Parser
from specdec.chat.parsers.reply import Reply
from specdec.chat.parsers.tools import read_tools
from specdec.chat.templates import ChatTemplates
from specdec.tokenizer import Tokenizer

PROPERTIES = {"port": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = [{"name": "tide", "parameters": {"properties": PROPERTIES}}, {"name": "tide_table"}]
CALLS = [("tide", {"port": "Cork <b>\n", "days": 3}), ("tide_table", {})]
ARGUMENTS = json.dumps(CALLS[0][1])
VALUE = "{{ v if v is string else v | tojson }}"


def source(call, before="", between="", after="", more=""):
    """A template that prints a message's calls so. In `call`, `f` is the function."""
    calls = (
        f"{before}{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}"
        f"{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}{after}"
    )
    return (
        "{{ tools | tojson }}{% for m in messages %}<|turn|>{{ m.role }}: "
        f"{more}{{{{ m.content }}}}{{% if m.tool_calls %}}{calls}{{% endif %}}<|done|>{{% endfor %}}"
    )


def read(template, text):
    template.check_tools()
    form = template.calls
    layout = Layout(template.reasoning, "free", form, form.markers, form.bare)
    parser = Parser(layout, Reply(read_tools(TOOLS), parallel=True))
    for letter in text:
        parser.feed(letter)
    parser.finish(ends_turn=True)
    parser.reply.take()
    content, reasoning, calls = parser.reply.whole()
    return reasoning, content, [(call.name, json.loads(call.arguments)) for call in calls]


def compiled(text, response_template=None):
    return ChatTemplates({"default": text}, {}, None, response_template).template("default")


DERIVED = {
    "a JSON list between markers": (
        source("{{ f | tojson }}", "<CALLS>[", ", ", "]</CALLS>"),
        f'<CALLS>\n[{{"arguments": {ARGUMENTS}, "name": "tide"}}, {{"name": "tide_table"}}]\n</CALLS>',
    ),
    "keys of its own": (
        source('{"tool": "{{ f.name }}", "input": {{ f.arguments | tojson }}}', "<|act|>", " ", "<|/act|>"),
        f'<|act|>{{"tool": "tide", "input": {ARGUMENTS}}}\n{{"tool": "tide_table", "input": {{}}}}<|/act|>',
    ),
    "the name as a key": (
        source('{ "{{ f.name }}": {{ f.arguments | tojson }}}', "<|act|>[", ", ", "]<|/act|>"),
        f'<|act|>[{{"tide": {ARGUMENTS}}},{{"tide_table": {{}}}}]<|/act|>',
    ),
    "an id, a number and JSON": (
        source(
            "<|call|>{{ c.id }}/{{ loop.index }}<|name|>{{ f.name }}"
            "<|with|>{{ f.arguments | tojson }}<|/call|>"
        ),
        f"<|call|>a-1/12<|name|>tide<|with|>{ARGUMENTS}<|/call|>"
        "<|call|>b/13<|name|>tide_table<|with|>{}<|/call|>",
    ),
    "tags": (
        source(
            f"<use {{{{ f.name }}}}>{{% for k, v in f.arguments.items() %}}<set {{{{ k }}}}>{VALUE}</set>"
            "{% endfor %}</use>",
            "<uses>",
            after="</uses>",
        ),
        "<uses><use tide>\n<set port>Cork <b>\n</set>\n<set days>3</set></use> <use tide_table></use></uses>",
    ),
}


@pytest.mark.parametrize("name", DERIVED)
def test_a_form_is_derived_from_the_calls_that_a_template_prints(name):
    text, reply = DERIVED[name]
    template = compiled(text)
    assert read(template, f"I will look.\n{reply}") == ("", "I will look.", CALLS)
    assert read(template, template.calls.write(CALLS)) == ("", "", CALLS)


def test_a_template_that_only_tells_its_model_the_form_is_believed():
    told = """{{ tools }} Write <ACT>[{"name": NAME, "arguments": ARGUMENTS}]</ACT>. {{ messages }}"""
    assert read(compiled(told), '<ACT>[{"name": "tide_table", "arguments": {}}]</ACT>') == ("", "", CALLS[1:])


def test_reasoning_between_tags_of_its_own_is_found():
    thought = "{% if m.reasoning_content %}<my:think>{{ m.reasoning_content }}</my:think>{% endif %}"
    template = compiled(source("<tool_call>{{ f | tojson }}</tool_call>", more=thought))
    assert read(template, "<my:think>Hm.</my:think>Noon.") == ("Hm.", "Noon.", [])


@pytest.mark.parametrize(
    "call",
    [
        "{{ f.name }} with {{ f.arguments | tojson }}. ",  # no marker
        "<do {{ f.name }}>{% for k, v in f.arguments.items() %}"
        "<set {{ k }}>{{ v | e }}</set>{% endfor %}</do>",
        "<do {{ f.name }}>{% for k, v in f.arguments.items() %}<{{ k }}>"
        + VALUE
        + "</{{ k }}>{% endfor %}</do>",
    ],
)
def test_tools_are_refused_where_no_form_reads_the_calls_back(call):
    templates = ChatTemplates({"default": source(call)}, {})
    assert not templates.takes_tools
    with pytest.raises(InvalidRequest, match="no tool call parser reads"):
        templates.prompt(say("Hi"), TOOLS, None)


SILENT = "{{ tools }}{{ messages[-1].content }}"
STATED = [
    (
        {"open_pattern": r"\s*<\|go\|>", "close": "<|stop|>", "content": "json"}
        | {"transform": {"function": {"name": "{content.tool}", "arguments": "{content.with}"}}},
        f'<|go|>{{"tool": "tide", "with": {ARGUMENTS}}}<|stop|>',
    ),
    (
        {"open_pattern": r"<\|go\|>\d+\s*(?P<name>[^(\n]+)\(", "close": [")<|stop|>"], "content": "json"},
        f"<|go|>4 tide({ARGUMENTS})<|stop|>",
    ),
    (
        {
            "open_pattern": r"<go>\s*<f=(?P<name>\w+)>",
            "close_pattern": r"</f>\s*</go>",
            "content": "xml-inline",
        }
        | {"content_args": {"tag_pattern": r"<p=(?P<key>[^>]+)>(?P<value>.*?)</p>"}},
        "<go><f=tide>\n<p=port>Cork <b>\n</p><p=days>3</p>\n</f>\n</go>",
    ),
    (
        {"open": "<|go|>", "close": "<|stop|>", "content": "python-call-list"},
        "<|go|>[tide(port='Cork <b>\\n', days=3)]<|stop|>",
    ),
]


@pytest.mark.parametrize(("field", "reply"), STATED)
def test_a_checkpoints_response_template_gives_the_forms(tmp_path, field, reply):
    fields = {"thinking": {"open": "<hm>", "close": "</hm>"}, "tool_calls": field}
    folder = vocabularies.save(tmp_path, chat_template=SILENT, response_template={"fields": fields})
    template = Tokenizer.load(folder).chat_prompt(say("Hi"), TOOLS).template
    assert read(template, f"<hm>So.</hm>I will look. {reply}") == ("So.", "I will look.", CALLS[:1])


@pytest.mark.parametrize(
    "field",
    [
        {"open": "<go>", "close": "</go>", "content": "kv-lines"},
        {"open_pattern": "(a+)+$", "content": "json"},
        {"open": 3, "content": ["json"]},
    ],
)
def test_tools_are_refused_if_the_response_template_has_calls_that_we_cannot_read(field):
    assert not compiled(SILENT, {"fields": {"tool_calls": field}}).takes_tools


def test_kimis_template_gets_the_ids_that_hold_the_tools_names():
    call = (
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ f.arguments | tojson }}<|tool_call_end|>"
    )
    text = source(
        call, "<|tool_calls_section_begin|>", "", "<|tool_calls_section_end|>", "{{ m.tool_call_id }}"
    )
    prompt = ChatTemplates({"default": text}, {}).render(say("Hi") + past("{}", "{}"), [{"name": "f"}], None)
    assert prompt.count("functions.f:0") == prompt.count("functions.f:1") == 2


@pytest.mark.parametrize(
    ("effort", "shown"),
    [("none", "low"), ("minimal", "low"), ("high", "xhigh"), ("medium", "medium"), ("max", "xhigh")],
)
def test_an_effort_that_the_template_rejects_becomes_the_nearest(effort, shown):
    check = (
        "{% if reasoning_effort not in ('low', 'medium', 'xhigh') %}{{ raise_exception('No.') }}{% endif %}"
    )
    templates = ChatTemplates({"default": check + "{{ reasoning_effort }}|{{ messages[0].content }}"}, {})
    assert templates.prompt(say("Hi"), None, None, effort=effort).text.plain == f"{shown}|Hi"


def test_a_tool_with_only_a_name_reaches_a_template_that_wants_more():
    listed = "{% for t in tools %}{{ t.function.name + t.function.description }}"
    listed += "{{ t.function.parameters.properties | tojson }}"
    templates = ChatTemplates({"default": listed + "{% endfor %}|{{ messages[0].content }}"}, {})
    assert templates.render(say("Hi"), [{"name": "now"}], None) == "now{}|Hi"


def test_a_picture_in_a_tools_result_becomes_a_note():
    chat = say("Hi") + past("{}")
    chat[-1]["content"] = [
        {"type": "text", "text": "chart.png"},
        {"type": "image_url", "image_url": {"url": "data:,"}},
    ]
    prompt = ChatTemplates({"default": source("<tool_call>{{ f | tojson }}</tool_call>")}, {}).render(
        chat, None, None
    )
    assert "chart.png\n[The tool gave a picture here" in prompt
