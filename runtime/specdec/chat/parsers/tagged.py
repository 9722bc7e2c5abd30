"""Values between tags. With no quotes, only the schema tells "1" from 1, unless the tag does."""

import json
import re
from collections.abc import Sequence
from typing import Any

from specdec.chat import exact_json
from specdec.chat.parsers.cursor import Cursor, Emit, Malformed, Reading
from specdec.chat.parsers.expected import Expected
from specdec.chat.parsers.reply import Reply
from specdec.chat.parsers.strings import escape, quoted
from specdec.chat.parsers.tools import Schema, Tool
from specdec.chat.parsers.values import CONSTANTS, next_key, parse

_MARKUP = re.compile(r"[<>\n]")


class TaggedArguments:
    """Reads the arguments of one call."""

    def __init__(
        self, reply: Reply, tool: Tool, closers: tuple[str, ...], next_tag: str, last_tags: Sequence[str]
    ) -> None:
        """`closers` end a value. `next_tag` begins an argument, so a value that holds it was left open.

        `last_tags` are those that follow the last argument. Models sometimes go to them with no closer.
        """
        self._reply, self._tool = reply, tool
        self._closers, self._next_tag = closers, next_tag
        self._call_ends = (f"\n{last_tags[0]}", last_tags[0])
        self._further_tags = last_tags[1:]
        self._expected = Expected.of(tool.parameters)
        self._names: set[str] = set()

    def read(self, cursor: Cursor, name: str, is_string: bool | None = None) -> Reading[bool]:
        """One argument, from the start of its value. Returns whether the call has ended with it.

        `is_string` is what the tag before the value says, in a form whose tags say that.
        """
        if _MARKUP.search(name) and name not in self._tool.parameters.get("properties", dict):
            raise Malformed  # the name's tag was left open, so it has run on into the next
        emit, expected = self._reply.arguments, self._expected.member(name)
        emit(next_key(name, self._names))
        schema = as_written(self._tool.parameters.member(name))
        in_json = self._reply.is_held(self._tool) and not schema.is_text()
        if is_string is None:
            is_text = expected.types == {"string"} and not (in_json or expected.has_choices)
        else:
            is_text, in_json = is_string and "string" in expected.types, not is_string
        if is_text:
            emit('"')
            has_ended = yield from self._read_value(cursor, lambda text: emit(escape(text)))
            emit('"')
        else:
            pieces: list[str] = []
            has_ended = yield from self._read_value(cursor, pieces.append)
            emit(_typed("".join(pieces), expected, in_json))
        return has_ended

    def _read_value(self, cursor: Cursor, emit: Emit) -> Reading[bool]:
        """The call's last tags end a value only if the turn ends with them. Otherwise they are its text."""
        while True:
            end = yield from cursor.value_until(emit, *self._closers, self._next_tag, *self._call_ends)
            if end in self._closers:
                return False
            if end not in self._call_ends:
                raise Malformed
            if (yield from cursor.ends_turn(*self._further_tags)):
                return True
            emit(end)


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
