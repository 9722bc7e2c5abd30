"""Strings between quotes, as JSON, Python and Gemma write them."""

import json
import re
import unicodedata

from specdec.chat.parsers.cursor import Cursor, Emit, Malformed, Reading

GEMMA_QUOTE = '<|"|>'
QUOTES = ('"', "'", '"""', "'''", GEMMA_QUOTE)

_COMMON_ESCAPES = {'"': '"', "\\": "\\", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}
_JSON_ESCAPES = _COMMON_ESCAPES | {"/": "/"}
_PYTHON_ESCAPES = _COMMON_ESCAPES | {"'": "'", "a": "\a", "v": "\v", "\n": ""}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_HIGH_SURROGATES, _LOW_SURROGATES = range(0xD800, 0xDC00), range(0xDC00, 0xE000)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def escape(text: str) -> str:
    """`text` as it stands between the quotes of a JSON string."""
    return quoted(text)[1:-1]


def stream_string(cursor: Cursor, emit: Emit, quote: str, python: bool) -> Reading[None]:
    """Emit a string's characters, from after its opening quote.

    Double quotes have JSON's escapes unless `python` is set. Gemma's have none, and the others Python's.
    """
    ends = (quote,) if quote == GEMMA_QUOTE else (quote, "\\")
    read_escape = _python_escape if python or quote != '"' else _json_escape
    while (end := (yield from cursor.value_until(emit, *ends))) != quote:
        if not end:
            raise Malformed
        emit((yield from read_escape(cursor)))


def _json_escape(cursor: Cursor) -> Reading[str]:
    """An unknown escape is refused: a model that writes C:\\data\\new means no line break either."""
    letter = yield from cursor.ahead(1)
    if letter == "u":
        return (yield from _numbered_character(cursor))
    if letter not in _JSON_ESCAPES:
        raise Malformed
    cursor.position += 1
    return _JSON_ESCAPES[letter]


def _python_escape(cursor: Cursor) -> Reading[str]:
    letter = yield from cursor.ahead(1)
    if letter in _HEX_DIGITS:
        return (yield from _numbered_character(cursor))
    if letter in _PYTHON_ESCAPES:
        cursor.position += 1
        return _PYTHON_ESCAPES[letter]
    if octal := re.match("[0-7]+", (yield from cursor.ahead(3))):
        cursor.position += len(octal[0])
        return chr(int(octal[0], 8))
    if (yield from cursor.peek("N{")):
        try:
            return unicodedata.lookup((yield from cursor.before("}")).removeprefix("N{"))
        except KeyError:
            raise Malformed from None
    return "\\"  # Python keeps the backslash of an unknown escape


def _numbered_character(cursor: Cursor) -> Reading[str]:
    """Half a surrogate pair is no character, and no UTF-8 can carry it."""
    code = yield from _hex_number(cursor)
    if code in _HIGH_SURROGATES and (yield from cursor.peek("\\u")):
        cursor.position += 1
        if (low := (yield from _hex_number(cursor))) in _LOW_SURROGATES:
            return chr(0x10000 + (code - _HIGH_SURROGATES.start) * 0x400 + low - _LOW_SURROGATES.start)
    if code in _HIGH_SURROGATES or code in _LOW_SURROGATES or code > 0x10FFFF:
        raise Malformed
    return chr(code)


def _hex_number(cursor: Cursor) -> Reading[int]:
    """From the letter that says how many digits follow."""
    size = _HEX_DIGITS[cursor.text[cursor.position]]
    digits = (yield from cursor.ahead(1 + size))[1:]
    if not re.fullmatch(f"[0-9a-fA-F]{{{size}}}", digits):
        raise Malformed
    cursor.position += 1 + size
    return int(digits, 16)
