"""Grammars that hold for a part of a reply: after the reasoning, or from a call's marker on.

They stand where the sampler expects a grammar, and roll back as one does. Free text costs no call to
llguidance, and a budget for reasoning needs none.
"""

import bisect
import time
from collections.abc import Collection, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from specdec.errors import InvalidRequest
from specdec.tokenizer.spelling import Speller

Mask = NDArray[np.bool_]

_MAX_GAP = 2
"""Tokens of line breaks between the reasoning and the answer."""


class Rule(Protocol):
    def mask(self) -> Mask: ...

    def is_ready(self, patience: float) -> bool: ...

    def allows(self, token: int) -> bool: ...

    def forced(self) -> int | None: ...

    def advance(self, token: int) -> None: ...

    def rewind(self, length: int) -> None: ...

    def close(self) -> None: ...


class Marker(NamedTuple):
    text: bytes
    next_tokens: list[int | None]
    """For each number of bytes written: the token that goes on with the marker."""
    overruns: list[list[int]]
    """For each number of bytes written: the tokens that complete the marker and go on past it."""


class Vocabulary:
    """How one model's tokens spell markers."""

    def __init__(self, speller: Speller, size: int, end_tokens: Collection[int]) -> None:
        self.speller, self.size, self.end_tokens = speller, size, [t for t in end_tokens if t < size]
        self.token_bytes = speller.tokenizer.token_bytes
        self.marker = lru_cache(1024)(self._marker)

    @cached_property
    def _sorted(self) -> list[tuple[bytes, int]]:
        return sorted((self.token_bytes(token), token) for token in range(self.size))

    @cached_property
    def _joined(self) -> tuple[bytes, NDArray[np.int64]]:
        """All tokens' texts with a byte between them that UTF-8 never has, and where each ends."""
        texts = [text for text, _ in self._sorted]
        return b"\xff".join(texts), np.cumsum([len(text) + 1 for text in texts])

    @cached_property
    def line_breaks(self) -> list[int]:
        return [token for text, token in self._starting_with(b"\n") if text in (b"\n", b"\n\n")]

    @cached_property
    def is_markup(self) -> Mask:
        """For each token: whether it is special or a tag, and so stands for no text of a file."""
        tokenizer = self.speller.tokenizer
        tags = (token for text, token in tokenizer.added_ids.items() if text[:1] in "<[")
        return np.isin(np.arange(self.size), [*tokenizer.special_ids, *tags])

    @cached_property
    def _sorted_ids(self) -> NDArray[np.int64]:
        return np.array([token for _, token in self._sorted])

    def longer_tokens(self, data: bytes) -> NDArray[np.int64]:
        """The tokens of text that begin with `data`, and go on."""
        return self._of_text(data + b"\0", data + b"\xff")

    def tokens_spelling(self, data: bytes) -> NDArray[np.int64]:
        return self._of_text(data, data + b"\0")

    def _of_text(self, least: bytes, beyond: bytes) -> NDArray[np.int64]:
        start, stop = (bisect.bisect_left(self._sorted, (text,)) for text in (least, beyond))
        tokens = self._sorted_ids[start:stop]
        return tokens[~self.is_markup[tokens]]

    def _starting_with(self, data: bytes) -> list[tuple[bytes, int]]:
        start, stop = (bisect.bisect_left(self._sorted, (text,)) for text in (data, data + b"\xff"))
        return self._sorted[start:stop]

    def _holding(self, data: bytes) -> list[int]:
        joined, ends = self._joined
        places, start = [], joined.find(data)
        while start >= 0:
            places.append(start)
            start = joined.find(data, start + 1)
        return [self._sorted[index][1] for index in np.searchsorted(ends, places, side="right")]

    def _marker(self, text: str) -> Marker:
        data, added = text.encode(), self.speller.tokenizer.added_ids
        own = {content.encode(): token for content, token in added.items() if content in text}
        next_tokens, overruns = [], []
        for written in range(len(data)):
            rest = data[written:]
            whole = next((token for piece, token in own.items() if rest.startswith(piece)), None)
            next_tokens.append(self.speller.first(rest)[0] if whole is None else whole)
            overruns.append([t for _, t in self._starting_with(rest)] if written else self._holding(rest))
        return Marker(data, next_tokens, overruns)


class Masked:
    """A rule that knows only its mask."""

    def mask(self) -> Mask:
        raise NotImplementedError

    def allows(self, token: int) -> bool:
        mask = self.mask()
        return 0 <= token < len(mask) and bool(mask[token])

    def forced(self) -> int | None:
        mask = self.mask()
        return int(mask.argmax()) if np.count_nonzero(mask) == 1 else None


class Free(Masked):
    """Any text."""

    def __init__(self, vocabulary: Vocabulary, may_end: bool = True) -> None:
        self._mask = np.ones(vocabulary.size, np.bool_)
        self._mask[vocabulary.end_tokens] = may_end

    def mask(self) -> Mask:
        return self._mask

    def is_ready(self, patience: float) -> bool:
        return True

    def advance(self, token: int) -> None:
        """Free text has no history."""

    def rewind(self, length: int) -> None:
        """Free text has no history."""

    def close(self) -> None:
        """It holds no process."""


class Either(Masked):
    """The text follows any of several rules."""

    def __init__(self, *rules: Rule) -> None:
        self._rules, self._alive = rules, [rules]

    def mask(self) -> Mask:
        first, *others = (rule.mask() for rule in self._alive[-1])
        return np.logical_or.reduce([first, *others]) if others else first

    def is_ready(self, patience: float) -> bool:
        alive = self._alive[-1]
        return all([rule.is_ready(patience / len(alive)) for rule in alive])  # a list, so that all begin

    def advance(self, token: int) -> None:
        alive = self._alive[-1]
        if len(alive) > 1:
            alive = tuple(rule for rule in alive if rule.allows(token)) or alive
        self._alive.append(alive)
        for rule in self._rules:
            rule.advance(token)

    def rewind(self, length: int) -> None:
        del self._alive[length + 1 :]
        for rule in self._rules:
            rule.rewind(length)

    def close(self) -> None:
        for rule in self._rules:
            rule.close()


class _State(NamedTuple):
    tail: bytes | None = b""
    """The last bytes, in which a marker may have begun. None once no marker can come."""
    before: int = 0
    """Tokens that the first rule has had."""
    fits: bool = True
    """Whether the first rule allowed them all."""
    after: int | None = None
    """Tokens that the second rule has had. None before the marker."""
    gap: int = 0


class _Late(Exception):
    """A mask of the second rule was not there by the deadline."""


class Switch(Masked):
    """One rule up to a marker, and another from there on.

    With `at_start` the marker counts only at the start, and is allowed there whatever the first rule says.
    With `keep` it is part of the second rule's text, and with `gap` line breaks may follow it. It is forced
    after `limit` tokens, or at once if there is no first rule. With `own_line` a line break is forced first.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        before: Rule | None,
        markers: Sequence[str],
        after: Rule,
        *,
        at_start: bool = False,
        keep: bool = False,
        gap: bool = False,
        limit: int | None = None,
        own_line: bool = False,
    ) -> None:
        self._vocabulary, self._before, self._after = vocabulary, before or Free(vocabulary), after
        self._markers = [vocabulary.marker(text) for text in markers]
        self._line_breaks = vocabulary.line_breaks
        self._new_line = vocabulary.speller.first(b"\n")[0] if own_line else None
        self._at_start, self._keep, self._gap, self._limit = at_start, keep, gap, limit
        self._longest = max(len(marker.text) for marker in self._markers)
        self._states = [_State(fits=before is not None)]
        self._mask: Mask | None = None
        self._fitting = {marker.text: True for marker in self._markers if keep}

    def mask(self) -> Mask:
        if self._mask is None:
            self._mask = self._compute_mask(self._states[-1])
        return self._mask

    def is_ready(self, patience: float) -> bool:
        state = self._states[-1]
        if state.after is not None:
            return self._after.is_ready(patience)
        deadline = time.monotonic() + patience
        if not self._before.is_ready(patience):
            return False
        if self._mask is None:
            try:
                self._mask = self._compute_mask(state, deadline)
            except _Late:
                return False
            except InvalidRequest:
                return True  # `mask` raises it again
        return True

    def advance(self, token: int) -> None:
        self._states.append(self._next_state(self._states[-1], token))
        self._mask = None

    def rewind(self, length: int) -> None:
        del self._states[length + 1 :]
        self._before.rewind(self._states[-1].before)
        self._after.rewind(self._states[-1].after or 0)
        self._mask = None

    def close(self) -> None:
        self._before.close()
        self._after.close()

    def _next_state(self, state: _State, token: int) -> _State:
        if state.after is not None:
            if self._in_gap(state) and token in self._line_breaks:
                return state._replace(gap=state.gap + 1)
            self._after.advance(token)
            return state._replace(after=state.after + 1)
        tail, fits = state.tail, state.fits
        if tail is not None:
            tail += self._vocabulary.token_bytes(token)
            if (rest := self._past_marker(tail)) is not None:
                tokens = self._vocabulary.speller.spell(rest) if rest else []
                for one in tokens:
                    self._after.advance(one)
                return state._replace(after=len(tokens))
            if self._at_start:
                tail, fits = tail.lstrip(), fits and self._before.allows(token)
                tail = tail if any(marker.text.startswith(tail) for marker in self._markers) else None
            else:
                tail = tail[-self._longest :]
        self._before.advance(token)
        return _State(tail, state.before + 1, fits)

    def _compute_mask(self, state: _State, deadline: float | None = None) -> Mask:
        if state.after is not None:
            mask = self._after.mask()
            return _with(mask, self._line_breaks, True) if self._in_gap(state) else mask
        if (tail := state.tail) is None:
            return self._before.mask()
        first = self._markers[0]
        begun = max(_written(first, tail))
        going_on = [t for t in [first.next_tokens[begun]] if t is not None]
        if not state.fits or (self._limit is not None and state.before >= self._limit):
            if self._new_line is not None and not begun and not tail.endswith(b"\n"):
                going_on = [self._new_line]
            return _with(np.zeros(self._vocabulary.size, np.bool_), going_on, True)
        mask = self._before.mask()
        if self._at_start:
            mask = _with(mask, going_on, True)
        overruns = {t for m in self._markers for written in _written(m, tail) for t in m.overruns[written]}
        unfit = [t for t in sorted(overruns) if mask[t] and not self._may_follow(tail, t, deadline)]
        return _with(mask, unfit, False)

    def _in_gap(self, state: _State) -> bool:
        return self._gap and state.after == 0 and state.gap < _MAX_GAP

    def _past_marker(self, text: bytes) -> bytes | None:
        """What the second rule gets of `text`, if a marker is in it."""
        text = text.lstrip() if self._at_start else text
        found = [(text.find(marker.text), len(marker.text)) for marker in self._markers]
        found = [(start, size) for start, size in found if start == 0 or (start > 0 and not self._at_start)]
        if not found:
            return None
        rest = text[min(found)[0] if self._keep else sum(min(found)) :]
        return rest.lstrip(b"\n") if self._gap else rest

    def _may_follow(self, tail: bytes, token: int, deadline: float | None) -> bool:
        """Whether the second rule takes what the token holds past the marker.

        That can take several of its masks. Those that came before the deadline are kept for the next try.
        """
        if not (rest := self._past_marker(tail + self._vocabulary.token_bytes(token))):
            return True
        if rest not in self._fitting:
            fits = True
            try:
                for one in self._vocabulary.speller.spell(rest):
                    if deadline is not None and not self._after.is_ready(max(0, deadline - time.monotonic())):
                        raise _Late
                    if not (fits := self._after.allows(one)):
                        break
                    self._after.advance(one)
            finally:
                self._after.rewind(0)
            self._fitting[rest] = fits
        return self._fitting[rest]


def _written(marker: Marker, tail: bytes) -> list[int]:
    """The numbers of the marker's bytes that `tail` may end in."""
    return [size for size in range(len(marker.text)) if tail.endswith(marker.text[:size])]


def _with(mask: Mask, tokens: list[int], allowed: bool) -> Mask:
    if tokens:
        mask = mask.copy()
        mask[tokens] = allowed
    return mask
