"""Arguments as a model writes them, turned into JSON while they stream and typed by the tool's schema.

One reader takes JSON, Python's literals and Gemma's, which differ only in their quotes and words.
"""

import contextlib
import json
import re

from specdec.chat.parsers.cursor import Cursor, Emit, Malformed, Reading
from specdec.chat.parsers.tools import Schema, json_type

GEMMA_QUOTE = '<|"|>'
MAX_DEPTH = 64

_QUOTES = ('"', "'", '"""', "'''", GEMMA_QUOTE)
_BRACKETS = {"[": "]", "(": ")"}
_WORD = re.compile(r"[^\s,:=(){}\[\]<\"']*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_HEX_DIGITS = {"u": 4, "x": 2, "U": 8}


def escape(text: str) -> str:
    """`text` as it stands between the quotes of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def read_value(cursor: Cursor, emit: Emit, schema: Schema, depth: int = 0) -> Reading[None]:
    if depth > MAX_DEPTH:
        raise Malformed
    types, opening = schema.types(), (yield from cursor.take("{", *_BRACKETS, *_QUOTES))
    if opening == "{":
        yield from read_members(cursor, emit, schema, "}", depth)
    elif opening in _BRACKETS:
        emit("[")
        separator, item = "", schema.item()
        while not (yield from cursor.take(_BRACKETS[opening])):
            emit(separator)
            yield from read_value(cursor, emit, item, depth + 1)
            yield from cursor.take(",")
            separator = ", "
        emit("]")
    elif opening and types and "string" not in types:  # such as "3" for an integer
        emit(typed((yield from read_string(cursor, opening)), schema, depth + 1))
    elif opening:
        emit('"')
        yield from _stream_string(cursor, emit, opening)
        emit('"')
    elif not (word := (yield from cursor.run(_WORD))):
        raise Malformed
    elif word.lower() in _CONSTANTS:
        emit(_CONSTANTS[word.lower()])
    else:
        is_number = _NUMBER.fullmatch(word) and not ("string" in types and "number" not in types)
        emit(word if is_number else f'"{escape(word)}"')


def read_members(cursor: Cursor, emit: Emit, schema: Schema, closing: str, depth: int = 0) -> Reading[None]:
    """An object's members or a call's keyword arguments, from after the opening bracket."""
    emit("{")
    separator = ""
    while not (yield from cursor.take(closing)):
        name = yield from read_key(cursor)
        emit(f"{separator}{_key(name)}: ")
        yield from read_value(cursor, emit, schema.member(name), depth + 1)
        yield from cursor.take(",")
        separator = ", "
    emit("}")


def read_key(cursor: Cursor) -> Reading[str]:
    quote = yield from cursor.take(*_QUOTES)
    name = yield from (read_string(cursor, quote) if quote else cursor.run(_WORD))
    yield from cursor.expect(":", "=")
    return name


def read_string(cursor: Cursor, quote: str) -> Reading[str]:
    """A whole string, from after its opening quote."""
    pieces: list[str] = []
    yield from _stream_string(cursor, pieces.append, quote)
    text: str = json.loads(f'"{"".join(pieces)}"')
    return text.encode(errors="replace").decode()  # an escape can spell half a surrogate pair


def read_unquoted(cursor: Cursor, emit: Emit, name: str, schema: Schema, *closers: str) -> Reading[None]:
    """A member whose value stands between tags, where only the schema tells a string from a number."""
    emit(f"{_key(name)}: ")
    if schema.is_text() and schema.types() == {"string"}:
        emit('"')
        if not (yield from cursor.until(lambda text: emit(escape(text)), *closers)):
            raise Malformed
        emit('"')
    else:
        emit(typed((yield from cursor.before(*closers)), schema))


def typed(text: str, schema: Schema, depth: int = 0) -> str:
    """As JSON: the value that `text` spells if the schema takes that type, or else `text` as a string."""
    cursor, pieces, types = Cursor(), list[str](), schema.types()
    cursor.text, cursor.ended = text.strip(), True
    with contextlib.suppress(Malformed, ValueError):
        for _ in read_value(cursor, pieces.append, schema, depth):
            pass
        kind = json_type(json.loads(value := "".join(pieces)))
        keeps_quotes = kind == "string" and (not types or schema.is_text() or cursor.text[0] != '"')
        if cursor.position == len(cursor.text) and (kind in types or not types) and not keeps_quotes:
            return value
    return f'"{escape(text)}"'


def _key(name: str) -> str:
    return f'"{escape(name)}"'


def _stream_string(cursor: Cursor, emit: Emit, quote: str) -> Reading[None]:
    ends = (quote,) if quote == GEMMA_QUOTE else (quote, "\\")  # Gemma's strings have no escapes
    while (end := (yield from cursor.until(lambda text: emit(escape(text)), *ends))) != quote:
        if not end:
            raise Malformed
        emit((yield from _escape_sequence(cursor)))


def _escape_sequence(cursor: Cursor) -> Reading[str]:
    """What follows a backslash, in JSON's spelling. As in Python, an unknown escape keeps its backslash."""
    letter = yield from cursor.ahead(1)
    if letter and letter in "\"\\/bfnrt'":
        cursor.position += 1
        return letter if letter == "'" else "\\" + letter
    if size := _HEX_DIGITS.get(letter):
        digits = (yield from cursor.ahead(1 + size))[1:]
        if re.fullmatch(f"[0-9a-fA-F]{{{size}}}", digits) and int(digits, 16) <= 0x10FFFF:
            cursor.position += 1 + size
            return json.dumps(chr(int(digits, 16)))[1:-1]
    return "\\\\"
