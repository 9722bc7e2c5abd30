"""JSON in which every number keeps its value, for the arguments of past calls.

`json` rounds 0.12345678901234567890 and makes infinity of 1e999. The model would then read another call than
the one that it wrote.
"""

import contextlib
import json
import re
import secrets
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from numbers import Number
from typing import Any

_MAX_INTEGER_DIGITS = 1000
"""A template's sandbox refuses to print much longer integers."""
_MARK = secrets.token_hex(16)
_MARKED_NUMBER = re.compile(f'"{_MARK}([^"]*)"')


@dataclass(frozen=True, repr=False)
class LongNumber(Number):
    """A number that only its text holds exactly. A template can print it, but not compute with it."""

    text: str

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)


def loads(text: str | bytes) -> Any:
    return json.loads(text, parse_float=_decimal, parse_int=_integer)


def dumps(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """`json` has no way to write given text as a number, so that goes through it as a marked string."""
    text = json.dumps(value, ensure_ascii=ensure_ascii, default=_marked, **layout)
    return _MARKED_NUMBER.sub(r"\1", text)


def _decimal(text: str) -> float | LongNumber:
    with contextlib.suppress(InvalidOperation):  # an exponent of some twenty digits
        if Decimal(text) == Decimal(repr(float(text))):
            return float(text)
    return LongNumber(text)


def _integer(text: str) -> int | LongNumber:
    return int(text) if len(text) <= _MAX_INTEGER_DIGITS else LongNumber(text)


def _marked(value: Any) -> str:
    if not isinstance(value, LongNumber):
        raise TypeError(f"a value of type {type(value).__name__} is not JSON")
    return _MARK + value.text
