import pytest

import vocabularies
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
