"""Structured output: which tokens may come next, with rollback, and within limits of time and memory.

llguidance does the matching, in other processes. worker.py says why.
"""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specdec.errors import InvalidRequest
from specdec.grammar.cursor import STEP_SECONDS, Cursor
from specdec.grammar.process import Worker, WorkerLost
from specdec.grammar.worker import MEMORY

# All times are processor time, so that a busy machine fails no request.
SECONDS_PER_TOKEN = 0.02
"""The most that masks may take on average. What one leaves unused is saved, up to STEP_SECONDS."""
_SMALL_VOCABULARY = 50_000  # a mask may visit every token, so a larger vocabulary gets more in proportion

_KEPT_MASKS = 64  # more than one round's positions, so that draft and target compute each mask once


class Compiled(NamedTuple):
    worker: Worker
    """Stays at the grammar's start. Each request steps through a fork of it."""
    first_mask: tuple[bytes, bool]


class Grammar:
    """One request's place in its grammar. It holds up to two processes until it is closed or dropped.

    A dead end or a passed limit raises InvalidRequest from `mask`, `allows` and `forced`, there and at every
    later position. Rewinding to an earlier position undoes it.
    """

    def __init__(self, compiled: Compiled, vocab_size: int, end_tokens: Sequence[int]) -> None:
        self._cursor: Cursor | None = Cursor(compiled.worker)
        self._vocab_size = vocab_size
        self._end_tokens = [token for token in end_tokens if 0 <= token < vocab_size]
        self._length = 0  # tokens advanced
        self._tokens: list[int] = []  # those before the first end token: the matcher sees no others
        # For each position: the seconds that its mask may take, and that it took.
        self._allowed, self._used = [STEP_SECONDS], [0.0]
        self._per_token = min(SECONDS_PER_TOKEN * max(vocab_size / _SMALL_VOCABULARY, 1), STEP_SECONDS)
        self._failure: tuple[int, str] | None = None  # the position and the message
        self._masks = {0: self._unpack(*compiled.first_mask)}
        # For each position, a number that stands for all the tokens up to it.
        self._prefixes = [0]
        self._new_prefixes = itertools.count(1)
        # What `rewind` took back, by prefix and token: the prefix that they make, its mask and that mask's
        # seconds. Acceptance walks again along a branch of the draft, and so finds the masks computed for it.
        self._undone: dict[tuple[int, int], tuple[int, NDArray[np.bool_] | None, float]] = {}

    def mask(self) -> NDArray[np.bool_]:
        """[vocab_size], read-only: True for the tokens that may come next."""
        if self._failure is not None:
            raise InvalidRequest(self._failure[1])
        if (mask := self._masks.get(self._length)) is None:
            try:
                mask = self._masks[self._length] = self._compute_mask()
            except InvalidRequest as error:
                self._failure = self._length, str(error)
                raise
        return mask

    def is_ready(self, patience: float) -> bool:
        """Begin to compute the mask, and wait so many seconds. True if `mask` would now not wait."""
        is_known = self._failure is not None or self._length in self._masks
        if is_known or self._cursor is None or len(self._tokens) < self._length:
            return True
        return self._cursor.is_ready(self._tokens, self._allowed[-1], patience)

    def allows(self, token: int) -> bool:
        # Not the matcher's own test, which is laxer than its mask where the grammar forces text.
        return 0 <= token < self._vocab_size and bool(self.mask()[token])

    def forced(self) -> int | None:
        """The next token, if no other is allowed."""
        mask = self.mask()
        return int(mask.argmax()) if np.count_nonzero(mask) == 1 else None

    def advance(self, token: int) -> None:
        """Only notes the token. The matcher reads it when the next mask is wanted."""
        if len(self._tokens) == self._length and token not in self._end_tokens:
            self._tokens.append(int(token))
        self._length += 1
        left = max(self._allowed[-1] - self._used[-1], 0)
        self._allowed.append(min(left + self._per_token, STEP_SECONDS))
        self._masks.pop(self._length - _KEPT_MASKS, None)
        undone = self._undone.pop((self._prefixes[-1], token), None)
        prefix, mask, used = undone or (next(self._new_prefixes), None, 0.0)
        self._prefixes.append(prefix)
        self._used.append(used)
        if mask is not None:
            self._masks[self._length] = mask

    def rewind(self, length: int) -> None:
        """Go back to where `length` tokens had been advanced."""
        if not 0 <= length <= self._length:
            raise ValueError(f"cannot rewind a grammar from {self._length} tokens to {length}")
        for position in range(self._length, length, -1):
            mask = self._masks.pop(position, None)
            if position <= len(self._tokens):
                key = self._prefixes[position - 1], self._tokens[position - 1]
                self._undone[key] = self._prefixes[position], mask, self._used[position]
        while len(self._undone) > _KEPT_MASKS:
            del self._undone[next(iter(self._undone))]
        del self._prefixes[length + 1 :]
        if self._failure is not None and length < self._failure[0]:
            self._failure = None
        del self._tokens[length:], self._allowed[length + 1 :], self._used[length + 1 :]
        if self._cursor is not None:
            self._cursor.rewind(length)
        self._length = length

    def close(self) -> None:
        """Give up the processes and the masks, when the request has ended."""
        if self._cursor is not None:
            self._cursor.close()
        self._cursor = None
        self._masks.clear()
        self._undone.clear()

    def _compute_mask(self) -> NDArray[np.bool_]:
        if self._cursor is None:
            raise InvalidRequest("The grammar's request has ended. Start a new one.")
        if len(self._tokens) < self._length:
            return self._unpack(b"", may_end=True)
        try:
            bits, may_end, self._used[-1] = self._cursor.mask(self._tokens, self._allowed[-1])
        except ValueError as error:
            raise refusal("The grammar", str(error)) from None
        except WorkerLost:
            raise InvalidRequest(
                f"The grammar is too costly to follow after {self._length} tokens. The limits are "
                f"{STEP_SECONDS * 1000:g} ms for a token, {self._per_token * 1000:.0f} ms on average and "
                f"{MEMORY >> 20} MB. Simplify it."
            ) from None
        return self._unpack(bits, may_end)

    def _unpack(self, bits: bytes, may_end: bool) -> NDArray[np.bool_]:
        packed = np.frombuffer(bits.ljust(self._vocab_size // 8 + 1, b"\0"), np.uint8)
        mask = np.unpackbits(packed, count=self._vocab_size, bitorder="little").view(np.bool_)
        mask[self._end_tokens] = may_end
        if not mask.any():
            raise InvalidRequest("The grammar allows no token of this model here. Loosen it.")
        mask.flags.writeable = False
        return mask


def refusal(name: str, reason: str) -> InvalidRequest:
    reason = reason.partition("<backtrace>")[0]
    reason = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", reason.replace("<non-verbose/>", "")[:300]).strip(" .")
    return InvalidRequest(f"{name} cannot be used: {reason}. Correct or simplify it.")
