"""Every message reaches the model, whatever the template does with it, or the chat is refused."""

import json
import random
import re

import pytest
from transformers import AutoTokenizer

from chats import CONTROL, past, say, tokenizer
from specdec import InvalidRequest
from specdec.chat import exact_json
from specdec.chat.parsers import CALL_FORMS, ParserNames
from specdec.chat.template import ChatTemplate
from specdec.tokenizer import Tokenizer

CALLS = "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
TEXT_OR_CALLS = "{% if m.tool_calls %}" + CALLS + "{% else %}{{ m.content }}{% endif %}"
IN_TURN = (
    "{% for m in messages if m.role == 'user' or (m.role == 'assistant' and not m.tool_calls) %}"
    "{{ raise_exception('Take turns.') if m.role != loop.cycle('user', 'assistant') }}{% endfor %}"
)
FIRST_SYSTEM = "{{ messages[0].content if messages[0].role == 'system' }}"
TOOLS = [{"type": "function", "function": {"name": "f", "description": "Finds tides."}}]


def turns(shown="true", body="{{ m.content }}" + CALLS, head="", tools="{{ tools | tojson if tools }}"):
    each = "<|turn|>{{ m.role }}\n" + body + "<|done|>"
    return f"{tools}{head}{{% for m in messages if {shown} %}}{each}{{% endfor %}}"


WHOLE = {
    "plain": turns(),
    "trims": turns(body="{{ m.content | trim }}" + CALLS),
    "escapes": turns(body="{{ m.content | tojson(ensure_ascii=true) }}" + CALLS),
    "cuts reasoning": turns(body="{{ m.content.split('</think>')[-1].lstrip() }}" + CALLS),
}
LOSSY = {
    "first system only": turns("m.role != 'system'", head=FIRST_SYSTEM),
    "last system only": turns(
        "m.role != 'system'",
        head="{% for m in messages if m.role == 'system' %}{{ m.content if loop.last }}{% endfor %}",
    ),
    "no system": turns("m.role != 'system'"),
    "names developer, drops it": turns("m.role != 'developer'"),
    "rejects later systems": turns(
        head="{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('No.') }}{% endfor %}"
    ),
    "no results": turns("m.role != 'tool'"),
    "no calls": turns(body="{{ m.content }}"),
    "calls without names": turns(
        body="{{ m.content }}" + CALLS.replace("c.function", "c.function.arguments"),
        tools="",
    ),
    "text or calls": turns(body=TEXT_OR_CALLS),
    "text or calls, in turn": turns("m.role != 'system'", TEXT_OR_CALLS, IN_TURN + FIRST_SYSTEM),
    "parts only": turns(body="{% for part in m.content %}{{ part.text }}{% endfor %}" + CALLS),
    "tools by name only": turns(tools="{% for t in tools or [] %}{{ t.function.name }}{% endfor %}"),
}


def random_chat(chance):
    """Each text is a word such as W7, between characters that templates trim or escape."""
    numbers = iter(range(1000))

    def text():
        return f' "é\n<|done|> W{next(numbers)}. '

    chat = [say(text(), chance.choice(["system", "developer"]))[0] for _ in range(chance.randrange(3))]
    for _ in range(chance.randint(1, 3)):
        chat += say([{"type": "text", "text": text()} for _ in range(chance.randint(1, 2))])
        if chance.random() < 0.3:
            chat += say(text(), chance.choice(["system", "developer", "user"]))
        if chance.random() < 0.5:
            arguments = [json.dumps({"k": text()}) for _ in range(chance.randint(1, 2))]
            call, *results = past(*arguments, content=chance.choice(["", text()]))
            chat += [call, *(result | {"content": text()} for result in results)]
        chat += say(text(), "assistant")
    return chat[:-1]


def words(text):
    return sorted(set(re.findall(r"W\d+\.|Finds tides", text)))


@pytest.mark.parametrize("name", WHOLE | LOSSY)
def test_every_text_arrives_and_stays_text(name):
    ours, chance = tokenizer((WHOLE | LOSSY)[name]), random.Random(0)
    for _ in range(25):
        chat = random_chat(chance)
        tools = TOOLS if ours.takes_tools and chance.random() < 0.5 else None
        ids = ours.encode_chat(chat, tools=tools)
        assert words(ours.decode(ids)) == words(json.dumps([chat, tools]))
        assert ids.count(ours.added_ids["<|done|>"]) == ids.count(ours.added_ids["<|turn|>"])


@pytest.mark.parametrize("name", WHOLE)
def test_a_chat_that_loses_nothing_keeps_its_messages(name):
    ours, chance = tokenizer(WHOLE[name]), random.Random(1)
    for _ in range(10):
        chat = random_chat(chance)
        roles = [message["role"].replace("developer", "system") for message in chat]
        assert re.findall(r"<\|turn\|>(\w+)", ours.render_chat(chat, tools=TOOLS)) == roles


@pytest.mark.parametrize(
    "name", ["first system only", "no system", "rejects later systems", "no results", "text or calls"]
)
def test_a_turns_prompt_begins_the_next(name):
    ours, chance = tokenizer(LOSSY[name]), random.Random(2)
    for _ in range(10):
        chat = random_chat(chance)
        whole = ours.render_chat(chat)
        for index, message in enumerate(chat):
            assert message["role"] != "assistant" or whole.startswith(ours.render_chat(chat[:index]))


@pytest.mark.parametrize(
    ("name", "chat", "expected"),
    [
        ("first system only", [*say("a", "system"), *say("b", "developer"), *say("c")], "a\n\nb|user\nc|"),
        (
            "first system only",
            [*say("a"), *say("b", "assistant"), *say("c", "system")],
            "|user\na||assistant\nb||user\nc|",
        ),
        ("no system", [*say("a", "system"), *say("a")], "|user\na\n\na|"),
        ("no results", past("{}"), '|assistant\n|{"name": "f", "arguments": {}}|||user\nResult of f:\nr0|'),
        (
            "text or calls",
            past("{}", content="a")[:1],
            '|assistant\na||assistant\n|{"name": "f", "arguments": {}}||',
        ),
    ],
)
def test_how_a_dropped_text_is_delivered(name, chat, expected):
    assert (
        re.sub("|".join(map(re.escape, CONTROL)), "|", tokenizer(LOSSY[name]).render_chat(chat)) == expected
    )


def test_joined_messages_have_no_boundary_between_them():
    ours = tokenizer(LOSSY["no system"])
    prompt = ours.chat_prompt([*say("a", "system"), *say("b")])
    ids, ends, _ = ours.encode_bounded(prompt)
    assert [ours.decode(ids[:n]) for n in ends] == ["user\n", "user\na\n\nb"]


@pytest.mark.parametrize(
    ("template", "index"),
    [
        ("{{ messages[-1].content }}", 0),
        (turns("m.role != 'assistant'"), 1),
        (turns(body="{{ m.content[:60] }}"), 2),
        (turns(body="{{ m.content[-60:] }}"), 2),
        (turns("not m.content.startswith('#')"), 2),
    ],
)
def test_what_cannot_be_delivered_is_refused(template, index):
    chat = [*say("a"), *say("b", "assistant"), *say("# " + "long " * 20)]
    with pytest.raises(InvalidRequest, match=rf"drops all or part of messages\[{index}\].*chat_template"):
        tokenizer(template).render_chat(chat)


def test_a_template_that_checks_names_is_checked_too():
    check = (
        "{% for t in tools or [] if t.function.name | length > 9 %}{{ raise_exception('No.') }}{% endfor %}"
    )
    ours = tokenizer(check + LOSSY["first system only"])
    chat = [*say("W1.", "system"), *say("W2.", "system"), *say("W3.")]
    assert words(ours.render_chat(chat, tools=TOOLS)) == ["Finds tides", "W1.", "W2.", "W3."]


def test_past_reasoning_may_be_cut():
    chat = [*say("a"), {"role": "assistant", "content": "<think>b</think> c", "reasoning_content": "d"}]
    assert tokenizer(WHOLE["cuts reasoning"]).render_chat(chat).endswith("assistant\nc<|done|>")


@pytest.mark.parametrize("reasoning", ["", "<think>\nHm.\n</think>\n\n", "Hm.\n</think>\n\n"])
@pytest.mark.parametrize("answer", ["Use split('</think>')[1].", "It writes <think>\nso\n</think>\nfirst."])
def test_an_answer_that_speaks_of_reasoning_tags_is_not_cut(reasoning, answer):
    chat = [*say("a"), *say(reasoning + answer, "assistant")]
    assert tokenizer(WHOLE["cuts reasoning"]).render_chat(chat).endswith(f"assistant\n{answer}<|done|>")


@pytest.mark.parametrize("text", ["<plan>Look first.</plan>", "<tool_call>Look first.</tool_call>"])
def test_a_text_in_other_tags_is_no_reasoning_and_arrives(text):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": {}}}
    chat = [*say("a"), {"role": "assistant", "content": text, "tool_calls": [call]}]
    assert text in tokenizer(LOSSY["text or calls"]).render_chat(chat)


def test_a_bracket_in_an_answer_excuses_no_cut():
    with pytest.raises(InvalidRequest, match=r"drops all or part of messages\[1\]"):
        tokenizer(turns(body="{{ m.content[-60:] }}")).render_chat(
            [*say("a"), *say("See [1]. " + "y" * 70, "assistant")]
        )


@pytest.mark.parametrize(
    ("check", "expected"),
    [("", "(hm)wait"), ("{{ raise_exception('One.') if m.content and m.thinking }}", "(hm\n\nwait)")],
)
def test_a_text_joins_the_reasoning_only_if_the_template_takes_one_of_them(check, expected):
    ours = tokenizer(turns(body=check + "({{ m.thinking }}){{ m.content }}" + CALLS))
    assert expected in ours.render_chat(past("{}", content="wait", reasoning_content="hm"))


def test_tools_are_refused_if_the_template_takes_none():
    with pytest.raises(InvalidRequest, match="takes no tools"):
        tokenizer(turns(tools="", body="{{ m.content }}")).render_chat(say("a"), tools=TOOLS)


def test_a_template_that_prints_calls_and_has_no_place_for_tools_gets_them_in_a_message():
    assert "Finds tides." in tokenizer(turns(tools="")).render_chat(say("a"), tools=TOOLS)


@pytest.mark.parametrize(("name", "count"), [("plain", 2), ("first system only", 4)])
def test_a_long_chat_takes_no_more_renderings_than_a_short_one(monkeypatch, name, count):
    ours, rendered, render = tokenizer((WHOLE | LOSSY)[name]), [], ChatTemplate.render
    ours.render_chat(say("a"))
    monkeypatch.setattr(ChatTemplate, "render", lambda *given: rendered.append(1) or render(*given))
    prompt = ours.chat_prompt([*say("a"), *say("b", "assistant"), *say("c", "system")] * 100)
    assert len(ours.encode_bounded(prompt).message_ends) > 200
    assert len(rendered) == count


@pytest.mark.hub
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_real_templates(tmp_path, model):
    theirs, chance = AutoTokenizer.from_pretrained(model), random.Random(3)
    theirs.save_pretrained(tmp_path)
    ours = Tokenizer.load(tmp_path)
    for _ in range(10):
        chat = random_chat(chance)
        assert words(ours.render_chat(chat, tools=TOOLS)) == words(json.dumps([chat, TOOLS]))
    chat = [*say("Be brief. /no_think", "system"), *say("Hi"), *say("Hello.", "assistant"), *say("Tides?")]
    prompt = ours.chat_prompt(chat, TOOLS)
    ids, ends, _ = ours.encode_bounded(prompt)
    assert ids == theirs.apply_chat_template(chat, TOOLS, add_generation_prompt=True)
    assert ours.decode(ids[ends[-3] :]).startswith("Tides?")


NUMBERS = ["0.12345678901234567890123", "-1e-999", "1e999", "1e99999999999999999999", "9" * 2000, "9" * 5000]


@pytest.mark.parametrize(
    "body",
    [
        CALLS,
        "{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}",
        "{% for c in m.tool_calls %}{{ c.function.name }}{% for v in c.function.arguments.values() %}"
        "{{ v if v is number or v is string else v | tojson(indent=1) }} {% endfor %}{% endfor %}",
    ],
    ids=["object", "text", "each value"],
)
def test_a_past_calls_numbers_keep_their_values(body):
    ours = tokenizer(turns(body="{{ m.content }}" + body))
    for number in NUMBERS:
        prompt = ours.render_chat(past(f'{{"a": {number}, "b": [{number}], "c": 1.50}}'))
        assert re.findall(r'"?-?[0-9][-+.0-9e]+"?', prompt) == [number, number, "1.5"]


@pytest.mark.parametrize("form", CALL_FORMS)
def test_a_call_that_is_written_as_text_keeps_its_numbers(form):
    for number in NUMBERS:
        written = ParserNames(form).call_form("").write([("f", exact_json.loads(f'{{"k": {number}}}'))])
        assert re.findall(r'"?-?[0-9][-+.0-9e]+"?', written) == [number]


def said(role, name, text):
    return {"role": role, "name": name, "content": text}


@pytest.mark.parametrize("name", ["plain", "no system", "text or calls, in turn", "parts only"])
def test_the_model_learns_who_speaks(name):
    ours = tokenizer((WHOLE | LOSSY)[name])
    chat = [said("system", "Ida", "a"), said("user", "Ann", "b"), said("user", "Bob", "c")]
    chat += [said("assistant", "Cook", "d"), *say("e")]
    assert re.findall(r"\w+: \w", ours.render_chat(chat)) == ["Ida: a", "Ann: b", "Bob: c"]
    chat += [said("assistant", "Mate", "f"), *say("g")]
    assert re.findall(r"\w+: \w", ours.render_chat(chat))[3:] == ["Cook: d", "Mate: f"]


def test_a_name_that_the_template_prints_is_left_to_it():
    ours = tokenizer(turns(body="{{ m.name }}>{{ m.content }}"))
    prompt = ours.chat_prompt([said("user", "Ann", "b")])
    assert prompt.text.plain == "<|turn|>user\nAnn>b<|done|>"
    assert prompt.gaps[0].end == prompt.text.plain.index("Ann")


def test_results_stand_in_the_order_of_their_calls():
    ours = tokenizer(WHOLE["plain"])
    call, *results = past('{"k": 0}', '{"k": 1}', '{"k": 2}')
    assert re.findall(r"r\d", ours.render_chat([call, *reversed(results)])) == ["r0", "r1", "r2"]
