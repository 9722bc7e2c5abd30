"""Keeps names and items unique, and long numbers exact, by taking tokens out of the grammar's mask.

scan.py has the rules. It is slow beside a mask, so this file picks the few tokens that could break one.
"""

import json
import re
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specdec.errors import InvalidRequest
from specdec.grammar.json_schema.rewrite import LONG, UNIQUE
from specdec.grammar.json_schema.scan import Scan, spelled

_KEPT_SCANS = 64  # more than one round's positions


class Pieces:
    """Each token's bytes, and what it could do to a JSON text."""

    def __init__(self, pieces: list[bytes]) -> None:
        self.of = pieces
        quotes = np.array([piece.count(b'"') for piece in pieces])
        self.may_end_a_string = quotes > 0
        self.may_begin_an_array = self._having(rb"\[")
        self.may_hold_a_number = self._having(rb"[-0-9]")
        self.may_begin_an_escape = self._having(rb"^u")
        """After a backslash."""
        escapes = self._having(rb"\\u")
        self.may_hold_a_name = escapes | (quotes > 1)
        self.may_hold_a_later_name = escapes | (quotes > 2)
        """After the end of a string that is under way."""
        self.closing = defaultdict[bytes, list[int]](list)
        """The tokens that begin with some last bytes of a string, by those bytes and its quote."""
        for token in np.flatnonzero(quotes).tolist():
            for quote in re.finditer(b'"', pieces[token]):
                self.closing[pieces[token][: quote.end()]].append(token)

    def _having(self, pattern: bytes) -> NDArray[np.bool_]:
        search = re.compile(pattern).search
        return np.array([search(piece) is not None for piece in self.of])


class UniqueItems:
    """Follows one request's tokens through a prepared schema."""

    def __init__(self, schema: dict[str, Any], pieces: Pieces) -> None:
        source = json.dumps(schema)
        self._has_unique_items, self._has_long_numbers = UNIQUE in source, LONG in source
        self._pieces = pieces
        self._first = Scan.start(schema)
        self._scans = {0: self._first}  # by the number of tokens read

    def repeats(self, tokens: list[int], mask: NDArray[np.bool_]) -> list[int]:
        """The tokens of `mask` that must not follow `tokens`. Raises InvalidRequest if that is all."""
        pieces = self._pieces.of
        try:
            if (scan := self._scan(tokens)) is None:
                forbidden: list[int] = np.flatnonzero(mask).tolist()
            else:
                suspects: list[int] = np.flatnonzero(mask & self._suspects(scan)).tolist()
                forbidden = [token for token in suspects if scan.after(pieces[token]) is None]
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(
                f"The answer cannot be read as JSON after {len(tokens)} tokens: {str(error)[:100]}. Try "
                "again, or bound its nesting in the schema."
            ) from None
        if forbidden and len(forbidden) == np.count_nonzero(mask):
            raise InvalidRequest(
                'The model began to repeat a name, or an item of an array with "uniqueItems", and the schema '
                "leaves no other way to end it. Try again, or loosen the schema."
            )
        return forbidden

    def rewind(self, length: int) -> None:
        self._scans = {read: scan for read, scan in self._scans.items() if read <= length}

    def _scan(self, tokens: list[int]) -> Scan | None:
        read = max((read for read in self._scans if read <= len(tokens)), default=0)
        unread = b"".join(self._pieces.of[token] for token in tokens[read:])
        if (scan := self._scans.get(read, self._first).after(unread)) is not None:
            self._scans[len(tokens)] = scan
            if len(self._scans) > _KEPT_SCANS:
                del self._scans[min(self._scans)]
        return scan

    def _suspects(self, scan: Scan) -> NDArray[np.bool_]:
        pieces, inner = self._pieces, scan.inner
        if not scan.in_string:
            if inner.is_watched or (self._has_long_numbers and scan.begun):
                return np.ones_like(pieces.may_end_a_string)
            return pieces.may_hold_a_name | self._may_begin_a_value()
        if inner.location.items:
            return np.ones_like(pieces.may_end_a_string)
        if inner.is_watched:
            suspects = pieces.may_end_a_string | pieces.may_hold_a_later_name
        else:
            suspects = pieces.may_hold_a_later_name | (pieces.may_end_a_string & self._may_begin_a_value())
        if inner.step is not None:
            return suspects
        if b"\\" in (begun := scan.begun):
            return suspects | pieces.may_end_a_string | (scan.escaped & pieces.may_begin_an_escape)
        for name in inner.seen:
            if (source := spelled(name)).startswith(begun):
                suspects[pieces.closing.get(source[len(begun) :], [])] = True
        return suspects

    def _may_begin_a_value(self) -> NDArray[np.bool_]:
        """One that has rules of its own."""
        arrays, numbers = self._pieces.may_begin_an_array, self._pieces.may_hold_a_number
        return (self._has_unique_items & arrays) | (self._has_long_numbers & numbers)
