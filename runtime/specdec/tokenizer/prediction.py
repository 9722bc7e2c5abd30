"""A predicted output, and the place that an answer has reached in it.

Places are found by bytes, so it does not matter how the model splits its text into tokens.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

from specdec.tokenizer.spelling import Speller

SURE = 16
"""A match of this many bytes is taken for no accident."""
NEAR = 256
"""After an edit, the answer is expected back within this many bytes of the prediction."""
_REMEMBERED = 64  # bytes of the answer to search for
_SPELLED = 64  # tokens to split again at a time, for an answer with CRLF


class Place(NamedTuple):
    """Where an answer stands in its prediction."""

    at: int = 0
    """The byte that is expected next."""
    matched: int = 0
    """How many bytes before `at` the answer ends with."""
    anchor: int = 0
    """The end of the last sure match."""
    misses: int = 0
    """Tokens since then that were not as expected."""
    tail: bytes = b""
    """The end of the answer, without carriage returns."""
    crlf: bool = False
    """The answer has had a carriage return."""
    after_cr: bool = False
    is_anchored: bool = False
    """There has been a sure match."""


class Prediction:
    """The text in tokens. A byte order mark and the kind of line ending make no difference."""

    def __init__(self, text: str, speller: Speller, is_sure: bool = False) -> None:
        """With `is_sure` the answer is expected to begin with it, so it is drafted in full from the start."""
        self.start = Place(matched=SURE, is_anchored=True) if is_sure else Place()
        self._speller, self._bytes_of = speller, speller.tokenizer.token_bytes
        text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        self.ids = array("i", speller.tokenizer.encode(text, add_special_tokens=False))
        pieces = list(map(self._bytes_of, self.ids))
        self._text = b"".join(pieces)
        self._starts = array("i", accumulate(map(len, pieces), initial=0))
        speller.first(b" ")  # builds its table here, and not on the engine's thread

    def after(self, place: Place, token: int) -> Place:
        """The place once the answer has one more token."""
        written = self._bytes_of(token)
        piece = written.replace(b"\r", b"")
        tail = (place.tail + piece)[-_REMEMBERED:]
        if self._text.startswith(piece, place.at):
            at, matched, misses = place.at + len(piece), place.matched + len(piece), place.misses
        else:
            (at, matched), misses = self._find(tail, place.anchor), place.misses + 1
        anchor, misses = (at, 0) if matched >= SURE else (place.anchor, misses)
        crlf, is_anchored = place.crlf or piece != written, place.is_anchored or matched >= SURE
        return Place(at, matched, anchor, misses, tail, crlf, written[-1:] == b"\r", is_anchored)

    def tokens_from(self, place: Place) -> Iterator[int]:
        """The tokens that the answer goes on with, if it keeps to the prediction."""
        at, starts = place.at, self._starts
        index = bisect_left(starts, at)
        if place.crlf:
            rest = self._text[at : starts[min(index + _SPELLED, len(self.ids))]].replace(b"\n", b"\r\n")
            yield from self._speller.spell(rest.removeprefix(b"\r") if place.after_cr else rest)
            return
        if at < starts[index]:  # the model has written a part of one of our tokens
            yield from self._speller.spell(self._text[at : starts[index]])
        for position in range(index, len(self.ids)):
            yield self.ids[position]

    def tokens_within(self, spans: Iterable[tuple[int, int]]) -> int:
        """How many of the tokens lie wholly in one of these ranges of bytes."""
        count = counted_to = 0
        for start, end in sorted(spans):
            first = max(counted_to, bisect_left(self._starts, start))
            counted_to = max(first, bisect_right(self._starts, end) - 1)
            count += counted_to - first
        return count

    def _find(self, tail: bytes, anchor: int) -> tuple[int, int]:
        """The end and the length of the best match for the end of `tail`. One near the anchor is favoured."""
        text = self._text
        near = self._longest(tail, anchor, anchor + NEAR, 0)
        far = self._longest(tail, 0, len(text), near + SURE // 2)
        if not (length := far or near):
            return anchor, 0
        start = text.find(tail[-length:], max(0, anchor - length))
        return (start if start >= 0 else text.find(tail[-length:])) + length, length

    def _longest(self, tail: bytes, first: int, last: int, least: int) -> int:
        """The longest end of `tail` that ends from byte `first` to `last`, or 0 if none exceeds `least`."""

        def is_absent(length: int) -> bool:
            return self._text.find(tail[-length:], max(0, first - length), last) < 0

        if least >= len(tail) or is_absent(least + 1):
            return 0
        return bisect_left(range(len(tail) + 1), True, least + 2, key=is_absent) - 1


class Overlap:
    """Counts the tokens of a prediction that appear in an answer, whichever drafter proposed them."""

    def __init__(self, prediction: Prediction) -> None:
        self._prediction, self._place = prediction, Place()
        self._spans: dict[int, int] = {}

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            place = self._place = self._prediction.after(self._place, token)
            start = place.at - place.matched
            # A short match counts only where the text must be: at its start, or just after an edit.
            just_after = place.misses < SURE and 0 <= start - place.anchor < SURE and place.anchor > 0
            if place.matched >= SURE or (place.matched and (start == 0 or just_after)):
                self._spans[start] = max(place.at, self._spans.get(start, 0))

    def count(self) -> int:
        return self._prediction.tokens_within(self._spans.items())
