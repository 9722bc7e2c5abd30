"""Takes the tokens that would break a rule of scan.py out of a grammar's mask. It runs in the worker.

A scan is slow beside a mask, so this file picks the few tokens that could break a rule. A set of tokens is an
int with a bit for each, as a mask is, so that the worker needs no NumPy.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from specdec.errors import InvalidRequest
from specdec.grammar.json_schema.rewrite import LONG, UNIQUE
from specdec.grammar.json_schema.scan import OTHER_SPELLING, Scan, spelled

_KEPT_SCANS = 64  # more than one round's positions
_EVERY_TOKEN = -1


class TokenSets:
    """A vocabulary's tokens, by what they could do to a JSON text."""

    def __init__(self, size: int, token_bytes: Callable[[int], bytes]) -> None:
        self.token_bytes = token_bytes
        is_notable = re.compile(rb'["\[\]},0-9-]|\\[u/]|^[u/]|\s$').search  # most tokens are words
        notable = {token: text for token in range(size) if is_notable(text := token_bytes(token))}

        def having(pattern: bytes) -> int:
            search = re.compile(pattern).search
            return _token_set(token for token, text in notable.items() if search(text))

        self.may_end_a_string = having(rb'"')
        self.may_end_a_value = having(rb'["\]},\s]')
        self.may_end_a_later_value = having(rb'(?s)".*(?:[\]}]|,\s*\S)')
        """After the end of a string that is under way."""
        self.may_begin_an_array = having(rb"\[")
        self.may_hold_a_number = having(rb"[-0-9]")
        self.may_begin_an_escape = having(rb"^[u/]")
        """After a backslash, and of the kind that gives a string another spelling."""
        escapes = having(OTHER_SPELLING.pattern)
        self.may_hold_a_name = escapes | having(rb'"[^"]*"')
        self.may_hold_a_later_name = escapes | having(rb'"[^"]*"[^"]*"')
        self.closing = defaultdict[bytes, list[int]](list)
        """The tokens that begin with some last bytes of a string, by those bytes and its quote."""
        for token, text in notable.items():
            for quote in re.finditer(b'"', text):
                self.closing[text[: quote.end()]].append(token)


class MaskFilter:
    """Follows one request's tokens through a prepared schema. A shallow copy is independent of it."""

    def __init__(self, schema: str, sets: TokenSets) -> None:
        self._sets = sets
        self._has_long_numbers = LONG in schema
        self._may_begin_a_value = 0  # one that has rules of its own
        if UNIQUE in schema:
            self._may_begin_a_value |= sets.may_begin_an_array
        if self._has_long_numbers:
            self._may_begin_a_value |= sets.may_hold_a_number
        self._first = Scan.start(json.loads(schema))
        self._scan: Scan | None = self._first  # None after a token that broke a rule
        self._scans: dict[int, Scan] = {}  # by the number of tokens read

    def move(self, keep: int, tokens: list[int]) -> None:
        """Go to the end of `tokens`. Only the first `keep` are those of the last move."""
        kept = [(read, scan) for read, scan in self._scans.items() if read <= keep][-_KEPT_SCANS:]
        read, scan = kept[-1] if kept else (0, self._first)
        self._scans = dict(kept)
        self._scan = scan.after(b"".join(map(self._sets.token_bytes, tokens[read:])))
        if self._scan is not None:
            self._scans[len(tokens)] = self._scan

    def apply(self, allowed: int, may_end: bool) -> tuple[int, bool]:
        """What is left of a mask. Raises InvalidRequest if that is nothing."""
        if (scan := self._scan) is not None:
            suspects = _tokens_of(allowed & self._suspects(scan))
            wrong = _token_set(t for t in suspects if scan.after(self._sets.token_bytes(t)) is None)
            is_whole = may_end and scan.after(b" ") is not None  # the end closes a number as a space would
            if allowed != wrong or is_whole or not (allowed or may_end):
                return allowed ^ wrong, is_whole
        raise InvalidRequest(
            'The model began to repeat a name, or an item of an array with "uniqueItems", and the schema '
            "leaves no other way to end it. Try again, or loosen the schema."
        )

    def _suspects(self, scan: Scan) -> int:
        """The tokens that could break a rule here, and some that cannot."""
        sets, inner = self._sets, scan.inner
        if inner.location.items:
            return _EVERY_TOKEN
        if scan.in_string:
            return self._suspects_in_string(scan)
        if self._has_long_numbers and scan.begun:
            return _EVERY_TOKEN
        suspects = sets.may_hold_a_name | self._may_begin_a_value
        return suspects | sets.may_end_a_value if inner.is_watched else suspects

    def _suspects_in_string(self, scan: Scan) -> int:
        sets, inner, begun = self._sets, scan.inner, scan.begun
        suspects = sets.may_hold_a_later_name | (sets.may_end_a_string & self._may_begin_a_value)
        if inner.is_watched:
            suspects |= sets.may_end_a_later_value
        if not inner.must_be_new:
            return suspects
        if OTHER_SPELLING.search(begun):
            if inner.step is not None and (usual := _usual_spelling(begun)):
                begun = usual
            else:
                suspects |= sets.may_end_a_string
        if scan.escaped:
            suspects |= sets.may_begin_an_escape
        rests = (key[len(begun) :] for key in inner.seen if type(key) is bytes and key.startswith(begun))
        return suspects | _token_set(token for rest in rests for token in sets.closing.get(rest, ()))


def _usual_spelling(begun: bytes) -> bytes | None:
    """Of a string's beginning. None in the middle of an escape or of a character."""
    try:
        return spelled(json.loads(begun + b'"'))[:-1]
    except ValueError:
        return None


def _token_set(tokens: Iterable[int]) -> int:
    tokens = list(tokens)
    bits = bytearray(max(tokens, default=0) // 8 + 1)
    for token in tokens:
        bits[token // 8] |= 1 << token % 8
    return int.from_bytes(bits, "little")


def _tokens_of(token_set: int) -> Iterator[int]:
    bits = token_set.to_bytes(token_set.bit_length() // 8 + 1, "little")
    for found in re.finditer(b"[^\0]", bits):
        place = found.start()
        yield from (place * 8 + bit for bit in range(8) if bits[place] >> bit & 1)
