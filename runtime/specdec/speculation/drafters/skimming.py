"""What a draft model leaves out of a text that would take it too long to read.

Skimming lowers the acceptance rate but never changes the output, since the target reads everything. Half of a
document helps a draft model little more than the last lines do, so it reads either all or very little.
"""

from specdec.speculation.proposal import SKIMMED

OPENING = 48
"""Tokens at the start that are always read, since they hold the attention sink and the instructions."""


def skim(text: list[int], read: int) -> None:
    """Cut the middle of `text`, so that `SKIMMED` tokens follow the `read` ones."""
    start = max(read, OPENING)
    count = max(0, len(text) - read - SKIMMED)
    del text[start : start + count]
