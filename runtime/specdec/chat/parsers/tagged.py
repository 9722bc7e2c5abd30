"""Values between tags, in the xml and glm forms. With no quotes, only the schema tells "1" from 1."""

import json
import re
from typing import Any

from specdec.chat import exact_json
from specdec.chat.parsers.cursor import Cursor, Malformed, Reading
from specdec.chat.parsers.expected import Expected
from specdec.chat.parsers.reply import Reply
from specdec.chat.parsers.strings import escape, quoted
from specdec.chat.parsers.tools import Schema, Tool
from specdec.chat.parsers.values import CONSTANTS, next_key, parse

_MARKUP = re.compile(r"[<>\n]")


class TaggedArguments:
    """Reads the arguments of one call."""

    def __init__(self, reply: Reply, tool: Tool, closers: tuple[str, ...], next_tag: str) -> None:
        """`closers` end a value. `next_tag` begins an argument, so a value that holds it was left open."""
        self._reply, self._tool = reply, tool
        self._closers, self._next_tag = closers, next_tag
        self._expected = Expected.of(tool.parameters)
        self._names: set[str] = set()

    def read(self, cursor: Cursor, name: str) -> Reading[None]:
        """One argument, from the start of its value."""
        if _MARKUP.search(name) and name not in self._tool.parameters.get("properties", dict):
            raise Malformed  # the name's tag was left open, so it has run on into the next
        emit, expected = self._reply.arguments, self._expected.member(name)
        emit(next_key(name, self._names))
        schema = as_written(self._tool.parameters.member(name))
        in_json = self._reply.is_held(self._tool) and not schema.is_text()
        ends = (*self._closers, self._next_tag)
        if expected.types == {"string"} and not (in_json or expected.has_choices):
            emit('"')
            if (yield from cursor.value_until(lambda text: emit(escape(text)), *ends)) not in self._closers:
                raise Malformed
            emit('"')
        else:
            pieces: list[str] = []
            if (yield from cursor.value_until(pieces.append, *ends)) not in self._closers:
                raise Malformed
            emit(_typed("".join(pieces), expected, in_json))


def as_written(schema: Schema) -> Schema:
    """The schema for a value's grammar. Where any value will do, so will any text, with no quotes."""
    return Schema({"type": "string"}) if not schema.keywords and schema.node is not False else schema


def unquoted(value: Any) -> str:
    return value if isinstance(value, str) else exact_json.dumps(value)


def _typed(text: str, expected: Expected, in_json: bool) -> str:
    """As JSON, the value that `text` stands for. `in_json` says that a grammar made it JSON."""
    if expected.lists(text) or (spelled := parse(text, expected)) is None:
        return quoted(text)
    value = json.loads(spelled)
    if isinstance(value, str):  # quotes are part of a string, unless it fits only without them
        in_quotes = text.strip()[0] in "\"'"
        is_other = in_quotes and (in_json or (expected.allows(value) and not expected.allows(text)))
    elif expected.allows(text):
        is_other = in_json or (expected.allows(value) and _is_exact(text))
    else:
        is_other = expected.allows(value) or "string" not in expected.types
    return spelled if is_other else quoted(text)


def _is_exact(text: str) -> bool:
    """Whether a chat template would print a value just so: as JSON, or as Python's word for a constant."""
    try:
        json.loads(CONSTANTS.get(text, text))
    except ValueError:
        return False
    return text == text.strip()
