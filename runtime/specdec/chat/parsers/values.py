"""Values as a model writes them, turned into JSON while they stream.

One reader takes JSON, Python's literals and Gemma's, which differ only in their quotes and words. It guesses
nothing: what has no one meaning, such as a missing comma or a name that stands twice, is `Malformed`.
"""

import json
import math
import re
from dataclasses import dataclass

from specdec.chat.parsers.cursor import Cursor, Emit, Malformed, Reading
from specdec.chat.parsers.expected import Expected
from specdec.chat.parsers.strings import QUOTES, escape, quoted, stream_string

MAX_DEPTH = 64
MAX_INTEGER_DIGITS = 4300
"""Python's `json` reads no longer integer."""
CONSTANTS = {
    "true": "true",
    "false": "false",
    "null": "null",
    "True": "true",
    "False": "false",
    "None": "null",
}

_BRACKETS = {"[": "]", "(": ")"}
_WORD = re.compile(r"[^\s,:=(){}\[\]<\"']*")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?P<fraction>(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)")


@dataclass(frozen=True)
class ValueReader:
    cursor: Cursor
    python: bool = False
    """Whether a string in double quotes has Python's escapes, and not JSON's."""

    def value(self, emit: Emit, expected: Expected, depth: int = 0) -> Reading[None]:
        if depth > MAX_DEPTH:
            raise Malformed
        opening = yield from self.cursor.take("{", *_BRACKETS, *QUOTES)
        if opening == "{":
            emit("{")
            yield from self.members(emit, expected, "}", depth)
            emit("}")
        elif opening in _BRACKETS:
            emit("[")
            yield from self._items(emit, expected, _BRACKETS[opening], depth)
            emit("]")
        elif opening and "string" not in expected.types:  # such as "3" for an integer
            text = yield from self.string(opening)
            spelled = parse(text, expected, depth + 1)
            emit(spelled if spelled and expected.allows(json.loads(spelled)) else quoted(text))
        elif opening:
            emit('"')
            yield from stream_string(self.cursor, lambda text: emit(escape(text)), opening, self.python)
            emit('"')
        else:
            emit(_word((yield from self.cursor.run(_WORD)), expected))

    def members(self, emit: Emit, expected: Expected, closing: str, depth: int = 0) -> Reading[None]:
        """An object's members or a call's keyword arguments. The brackets are not emitted."""
        names: set[str] = set()
        while not (yield from self.cursor.take(closing)):
            name = yield from self.key()
            emit(next_key(name, names))
            yield from self.value(emit, expected.member(name), depth + 1)
            yield from self.comma(closing)

    def key(self) -> Reading[str]:
        quote = yield from self.cursor.take(*QUOTES)
        name = yield from (self.string(quote) if quote else self.cursor.run(_WORD))
        if not (quote or name):
            raise Malformed
        yield from self.cursor.expect(":", "=")
        return name

    def string(self, quote: str) -> Reading[str]:
        """A whole string, from after its opening quote."""
        pieces: list[str] = []
        yield from stream_string(self.cursor, pieces.append, quote, self.python)
        return "".join(pieces)

    def comma(self, closing: str) -> Reading[bool]:
        """Pass the comma after a value, and say whether there was one. Only the last value may lack it."""
        if (yield from self.cursor.take(",")):
            return True
        if not (yield from self.cursor.peek(closing)):
            raise Malformed
        return False

    def _items(self, emit: Emit, expected: Expected, closing: str, depth: int) -> Reading[None]:
        count = 0
        while not (yield from self.cursor.take(closing)):
            emit(", " if count else "")
            yield from self.value(emit, expected.item(count), depth + 1)
            count += 1
            if not (yield from self.comma(closing)) and closing == ")" and count == 1:
                raise Malformed  # (1) is no tuple


def next_key(name: str, earlier: set[str]) -> str:
    """The JSON before a member's value. Adds `name` to the object's `earlier` names."""
    if name in earlier:
        raise Malformed
    separator = ", " if earlier else ""
    earlier.add(name)
    return f"{separator}{quoted(name)}: "


def as_key(name: str) -> str:
    """A name as a form with bare keys must write it, for `ValueReader.key` to read it back."""
    return name if name and _WORD.fullmatch(name) else quoted(name)


def parse(text: str, expected: Expected, depth: int = 0) -> str | None:
    """As JSON, the one value that all of `text` spells. None if it spells none."""
    cursor = Cursor()
    cursor.text, cursor.ended = text.strip(), True
    pieces: list[str] = []
    try:
        for _ in ValueReader(cursor).value(pieces.append, expected, depth):
            pass
    except Malformed:
        return None
    return "".join(pieces) if cursor.position == len(cursor.text) else None


def _word(word: str, expected: Expected) -> str:
    """A value with no quotes or brackets. A number keeps its digits, also where only a string fits."""
    if word in CONSTANTS:
        return CONSTANTS[word]
    if number := _NUMBER.fullmatch(word):
        if "string" in expected.types and expected.types.isdisjoint({"integer", "number"}):
            return quoted(word)
        if math.isfinite(float(word)) if number["fraction"] else len(word) <= MAX_INTEGER_DIGITS:
            return word
    if word and expected.lists(word):
        return quoted(word)
    raise Malformed
