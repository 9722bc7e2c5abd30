import re

import pytest

import vocabularies
from specdec.chat.parsers import ParserNames
from specdec.chat.parsers.parser import Layout, Parser
from specdec.chat.parsers.reasoning import ReasoningForm
from specdec.chat.parsers.reply import Reply
from specdec.chat.parsers.tools import read_tools
from specdec.tokenizer import TextStream


def pieces(family, prompt, ids, stop=()):
    tokenizer = vocabularies.tokenizer(family)
    stream = TextStream(tokenizer, tokenizer.encode(prompt) if isinstance(prompt, str) else prompt, stop)
    return [*map(stream.push, ids), stream.flush()]


def ids_of(family, *texts):
    return [vocabularies.tokenizer(family).backend.token_to_id(text) for text in texts]


@pytest.mark.parametrize("family", vocabularies.FAMILIES)
def test_an_emoji_comes_whole_or_not_at_all(family):
    emoji = vocabularies.tokenizer(family).encode("😀")[-4:]
    assert pieces(family, "a", emoji) == ["", "", "", "😀", ""]
    assert pieces(family, "a", emoji[:3]) == ["", "", "", "\ufffd"]
    assert pieces(family, emoji[:3], emoji[3:]) == ["😀", ""]


def test_a_leading_space_is_kept_after_text_and_dropped_at_the_start():
    words = ids_of("sentencepiece", "▁ferry", "▁ferry")
    assert pieces("sentencepiece", "The", words) == [" ferry", " ferry", ""]
    assert pieces("sentencepiece", [vocabularies.BOS], words) == ["ferry", " ferry", ""]
    assert pieces("byte-level", [vocabularies.BOS], ids_of("byte-level", "Ġferry")) == [" ferry", ""]


@pytest.mark.parametrize("family", vocabularies.FAMILIES)
def test_special_tokens_and_the_spare_ids_of_a_padded_head_add_no_text(family):
    assert pieces(family, "a", [vocabularies.BOS, 151_999, *ids_of(family, "b")]) == ["", "", "b", ""]


def test_the_start_of_a_stop_string_is_never_shown():
    ids = ids_of("byte-level", "a", "E", "N", "D", "b")
    assert pieces("byte-level", "", ids, ["END"]) == ["a", "", "", "", "", ""]


def test_held_text_is_released_when_the_match_fails_or_the_text_ends():
    ids = ids_of("byte-level", "E", "N", "E", "b", "E", "N")
    assert pieces("byte-level", "", ids, ["END"]) == ["", "", "EN", "Eb", "", "", "EN"]


def test_a_stop_string_does_not_reach_into_the_prompt():
    assert pieces("byte-level", "EN", ids_of("byte-level", "D"), ["END"]) == ["D", ""]


THOUGHT = "<think>\nCork.\n\nBrest.\n</think>\n\n"
CALL = '<tool_call>\n{"name": "say",\n\n"arguments": {"text": "Cork. END"}}\n</tool_call>'


def read(written, stop, parallel=True):
    """The text, the content, how many calls, and the stop string. A token is a character, or "<s>"."""
    form, tokenizer = ParserNames("json").call_form(""), vocabularies.tokenizer("byte-level")
    reply = Reply(read_tools([{"name": "say"}]), parallel)
    parser = Parser(Layout(ReasoningForm(), "free", form, form.markers, form.bare), reply)
    stream, text = TextStream(tokenizer, [], stop, parser), ""
    for piece in re.findall("<s>|.", written, re.DOTALL):
        text += stream.push(*tokenizer.encode(piece, add_special_tokens=False))
        if stream.stopped:
            break
    text += stream.flush()
    reply.take()
    content, _, calls = reply.whole()
    return text, content, len(calls), stream.stop_string


@pytest.mark.parametrize(
    ("kept", "cut", "stop", "content", "calls"),
    [
        (f"{THOUGHT}Noon.", "\n\nOr one.", "\n\n", "Noon.", 0),
        (f"{THOUGHT}Noon", ".", ".", "Noon", 0),
        (f"{THOUGHT}Noon.", "\n", "\n", "Noon.", 0),
        (f"{THOUGHT}{CALL}\n{CALL}Done.", "\nMore.", "\n", "Done.", 2),
        (f"EN{CALL}D ", "END", "END", "END ", 1),
        ("", "<thing>", "<th", "", 0),
        ("[1, ", "2]", "2", "[1, ", 0),
        ("<think>a", "<s>b</think>", "<s>", "", 0),
        (CALL.removesuffix("</tool_call>"), f"</tool_call>{CALL}", "</tool_call>", "", 1),
    ],
)
def test_a_stop_string_counts_in_the_content_alone_unless_it_is_markup(kept, cut, stop, content, calls):
    assert read(kept + cut, [stop, "never"]) == (kept, content, calls, stop)


def test_text_that_no_stop_string_ends_is_given_whole():
    written = f"{THOUGHT}Well.\n{CALL} E"
    assert read(written, ["Cork", "END"]) == (written, "Well. E", 1, None)


def test_a_special_token_is_spelled_inside_a_value_and_nowhere_else():
    call = CALL.replace("Cork", "Co<s>rk")
    assert read(f"A<s>{call}<s>B", []) == (f"A{call}B", "AB", 1, None)


def test_a_call_too_many_ends_the_text():
    text, content, calls, _ = read(f"{CALL}\n{CALL}I made both.", [], parallel=False)
    assert (text.count("Cork"), content, calls) == (1, "", 1)
