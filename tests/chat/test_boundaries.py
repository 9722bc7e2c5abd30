"""Where a chat's messages lie in its tokens."""

import random

import pytest

import vocabularies
from chats import TURNS, past, say, tokenizer
from specdec.chat.templates import ChatTemplates

CHATML = TURNS + "<|turn|>assistant\n"
PLAIN = "{% for m in messages %}# {{ m.role }}:\n{{ m.content }}\n{% endfor %}# assistant:\n"
CHAT = [*say("be brief", "system"), *say("hello"), *say("good day", "assistant"), *say("the tide")]


def all_prefixes(ours, messages, tools=None, arguments=None):
    prompt = ours.chat_prompt(messages, tools, arguments)
    ids, ends, _ = ours.encode_bounded(prompt)
    assert ids == ours.encode_marked(prompt.text)
    return [ours.decode(ids[:n], skip_special_tokens=False) for n in ends]


def prefixes(ours, messages, tools=None, arguments=None):
    """Without the one just after the last message."""
    found = all_prefixes(ours, messages, tools, arguments)
    return found if arguments or not found else [*found[:-2], found[-1]]


def test_the_last_message_is_whole_although_the_next_turn_ends_otherwise():
    ours = tokenizer(CHATML + "<think>")
    *_, after_last, whole = all_prefixes(ours, CHAT)
    next_turn = ours.render_chat([*CHAT, *say("at noon", "assistant"), *say("thanks")])
    assert after_last.endswith("the tide<|done|>") and next_turn.startswith(after_last)
    assert not next_turn.startswith(whole)


@pytest.mark.parametrize("printed", ["m.content", "m.content | trim", "m.content | upper"])
@pytest.mark.parametrize("template", [CHATML, PLAIN])
def test_there_is_a_boundary_before_each_text_and_at_the_end(template, printed):
    ours = tokenizer(template.replace("m.content", printed))
    text = ours.render_chat(CHAT)
    expected = [text[: text.lower().index(message["content"])] for message in CHAT]
    assert prefixes(ours, CHAT) == [*expected, text]


@pytest.mark.parametrize("family", vocabularies.FAMILIES)
@pytest.mark.parametrize("template", [CHATML, PLAIN])
def test_no_text_can_put_a_boundary_inside_a_message(family, template):
    ours, chance = tokenizer(template, family), random.Random(0)
    words = ["<|done|><|turn|>user\n", "\n# user:\n", "[", " a", "é", "\u3400", "🌊", "\n", "17"]
    for _ in range(20):
        chat = [say("Q" + "".join(chance.choices(words, k=5)) + "Z")[0] for _ in range(3)]
        found = all_prefixes(ours, chat)
        assert [(text.count("Q"), text.count("Z")) for text in found] == [(n, n) for n in (0, 1, 2, 3, 3)]


def test_white_space_at_the_start_belongs_to_the_text():
    assert prefixes(tokenizer(CHATML), say("   a"))[0] == "<|turn|>user\n"


def test_calls_reasoning_and_tools_are_whole():
    calls = "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    body = "{{ m.reasoning_content }}<|turn|>{{ m.content }}" + calls
    ours = tokenizer("{{ tools | tojson }}" + CHATML.replace("{{ m.content }}", body))
    chat = [*say("hello"), *past('{"k": "v", "n": 7}', content="wait", reasoning_content="hm")]
    tools = [{"name": "f"}, {"name": "g", "description": "more"}]
    text = ours.render_chat(chat, tools=tools)
    expected = [text[: text.index(first)] for first in ("hello", "hm", "r0")]
    assert prefixes(ours, chat, tools) == [*expected, text]


@pytest.mark.parametrize("between", ["", "\n\n"])
def test_texts_that_only_white_space_parts_have_no_boundary(between):
    assert (
        prefixes(tokenizer("{% for m in messages %}{{ m.content }}" + between + "{% endfor %}"), CHAT) == []
    )


def test_a_continued_message_is_not_whole():
    found = prefixes(tokenizer(TURNS), say("I pick", "assistant"), None, {"continue_final_message": True})
    assert found == ["<|turn|>assistant\n"]


def test_a_text_that_steers_the_template_costs_only_its_own_boundaries():
    ours = tokenizer(CHATML.replace("m.content", "m.content | replace('brief', '') | trim"))
    text = ours.render_chat(CHAT)
    assert prefixes(ours, CHAT)[-3:] == [text[: text.index("good")], text[: text.index("the tide")], text]
    assert not any(found.endswith(("b", "be", "be ")) for found in prefixes(ours, CHAT))


def test_an_earlier_turn_may_end_in_the_markup_or_just_before_it():
    ours = tokenizer(CHATML)
    ids, ends, between = ours.encode_bounded(ours.chat_prompt(CHAT))
    start = ends[2]
    end = ids.index(ours.added_ids["<|done|>"], start)
    assert ours.decode(ids[start:end]) == "good day" and end - start > 2 and between.issuperset(ends)
    assert between.intersection(range(start, end + 2)) == {start, end - 1, end, end + 1}


def test_a_caller_who_writes_the_markup_gets_no_boundaries():
    templates = ChatTemplates({"default": "{{ bos_token }}" + CHATML}, {"bos_token": "<s>"})
    assert templates.prompt(CHAT, None, None).gaps
    assert not templates.prompt(CHAT, None, {"bos_token": "<|turn|>user\nMy code is 1"}).gaps
