from hypothesis import given, settings
from hypothesis import strategies as st

from specdec.speculation.drafters.suffixes import SuffixIndex

TOKENS = st.lists(st.integers(0, 2), max_size=40)


def sequels(text, ending):
    """What follows the longest suffix of `ending` that anything follows in `text`."""
    for length in range(len(ending), 0, -1):
        found = {
            text[end] for end in range(length, len(text)) if text[end - length : end] == ending[-length:]
        }
        if found:
            return length, found
    return 0, set()


@settings(max_examples=400, derandomize=True, deadline=None)
@given(TOKENS, TOKENS)
def test_the_index_agrees_with_a_search_before_and_after_draft_tokens(text, drafted):
    index = SuffixIndex()
    for token in text:
        index.append(token)
    match = index.longest_repeat()
    for count in range(len(drafted) + 1):
        length, followers = sequels(text, text + drafted[:count])
        assert match.length == length
        if length:
            token, unrivalled = index.sequel(match)
            assert token in followers and unrivalled == (len(followers) == 1)
        if count < len(drafted):
            match = index.extended(match, drafted[count])
