"""What a draft model leaves out of a text that would take it too long to read.

Its guesses get worse, never the output: the target reads everything. Half of a document helps it little more
than the last lines do, so it reads either all of it or very little.
"""

from specdec.speculation.proposal import SKIMMED

OPENING = 48
"""Tokens at the start that are always read. Attention rests on the first, and instructions follow it."""


def skim(text: list[int], read: int) -> None:
    """Cut the middle of `text`, so that `SKIMMED` tokens follow the `read` ones."""
    start, count = max(read, OPENING), max(0, len(text) - read - SKIMMED)
    del text[start : start + count]
