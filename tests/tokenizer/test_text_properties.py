"""Stop strings and incremental decoding, against their plain definitions."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vocabularies
from specdec.chat.parsers.stops import StopFilter
from specdec.tokenizer import TextStream
from specdec.tokenizer.spelling import Speller

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
families = pytest.mark.parametrize("family", vocabularies.FAMILIES)

words = st.text("ab😀\n", min_size=1, max_size=4)
# SentencePiece cannot tell its own mark for a space from a space.
texts = st.text(
    st.sampled_from("the ferry é港😀\n\ufffd") | st.characters(codec="utf-8", exclude_characters="▁<")
)


def up_to_stop(text, stops):
    """Read a character at a time, and cut at the longest stop string that has just ended."""
    for end in range(len(text) + 1):
        if ended := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(map(len, ended))], True
    return text, False


@settings(seeded, max_examples=500)
@given(st.lists(words | st.just("")), st.lists(words, max_size=4))
def test_exactly_what_could_begin_a_stop_string_is_held(pieces, stops):
    stop_filter, shown, text = StopFilter(stops), "", ""
    for piece in pieces:
        shown, text = shown + stop_filter.push(piece), text + piece
        expected, stopped = up_to_stop(text, stops)
        if not stopped:
            starts = [i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in stops)]
            expected = text[: min(starts, default=len(text))]
        assert (shown, stop_filter.stopped) == (expected, stopped)
    assert shown + stop_filter.flush() == up_to_stop(text, stops)[0]


@families
@seeded
@given(texts, st.data())
def test_a_prompt_and_its_stream_add_up_to_the_text(family, text, data):
    tokenizer = vocabularies.tokenizer(family)
    ids = tokenizer.encode(text)
    cut = data.draw(st.integers(0, len(ids)))
    before, after = TextStream(tokenizer, []), TextStream(tokenizer, ids[:cut])
    shown = "".join([*map(before.push, ids[:cut]), *map(after.push, ids[cut:])])
    assert shown == tokenizer.backend.decode(ids)
    assert after.flush() == ""


@families
@seeded
@given(st.lists(st.integers(0, 400)), st.lists(st.text("et \ufffd", min_size=1, max_size=2), max_size=2))
def test_any_ids_stream_as_they_decode(family, ids, stops):
    tokenizer = vocabularies.tokenizer(family)
    stream, whole = TextStream(tokenizer, [], stops), tokenizer.decode(ids)
    assert ("".join(map(stream.push, ids)) + stream.flush(), stream.stopped) == up_to_stop(whole, stops)
    if family == "byte-level":  # the library's byte fallback marks broken UTF-8 differently
        assert whole == tokenizer.backend.decode(ids)


@families
@seeded
@given(st.binary() | texts.map(str.encode))
def test_any_bytes_are_spelled_without_loss(family, data):
    tokenizer = vocabularies.tokenizer(family)
    assert b"".join(map(tokenizer.token_bytes, Speller(tokenizer).spell(data))) == data
