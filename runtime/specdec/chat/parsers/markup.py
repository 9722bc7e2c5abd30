"""The fixed text around a call's name and arguments, as data. marked.py reads and writes calls by it."""

import re
from dataclasses import dataclass

from specdec.chat.parsers.cursor import Cursor, Reading
from specdec.chat.parsers.lark import SPACE, Lark

INDEX, ID, TYPE = "{index}", "{id}", "{type}"
"""These stand for a word that varies, and that says nothing which the rest of the call does not."""

_VARYING = {INDEX: "/[0-9]{1,6}/", ID: r"/[A-Za-z0-9_-]{1,64}/", TYPE: "/[a-z]{1,16}/"}
_WORD = re.compile(r"[\w-]*")
_PIECE = re.compile(r"\{(?:index|id|type)\}|<[^<>\s]*>|</?[^<>\s\"={]*|\w+|\s+|.", re.DOTALL)


@dataclass(frozen=True)
class Tags:
    """One argument: `before_key` KEY `before_string` VALUE `after_value`."""

    before_key: str
    before_string: str
    before_other: str
    """In place of `before_string`, for any other type. Where the two differ, they tell "1" from 1."""
    after_value: str


@dataclass(frozen=True)
class Markup:
    """A call is NAME `after_name` ARGUMENTS `after_arguments`. Without `tags`, the arguments are JSON."""

    opener: str
    before_first: str
    """From the opener to the first name."""
    after_name: str
    after_arguments: str
    before_next: str | None = None
    """From one call to the next one's name. None if each call has an opener of its own."""
    closer: str = ""
    """After the last call, where all share one opener."""
    tags: Tags | None = None


def pieces(text: str) -> list[str]:
    """Tags, words, runs of white space and single signs, which join to `text`."""
    return _PIECE.findall(text)


def passes(cursor: Cursor, markup: str) -> Reading[bool]:
    """Pass `markup` if it follows, with any white space between its pieces. Otherwise nothing is passed."""
    start = cursor.position
    for piece in pieces(markup):
        if piece in _VARYING:
            yield from cursor.space()
            found = yield from cursor.run(_WORD)
        else:
            found = piece if piece.isspace() else (yield from cursor.take(piece))
        if not found:
            cursor.position = start
            return False
    if trailing := markup[len(markup.rstrip()) :]:  # more than that may be the start of a value
        cursor.position += len((yield from cursor.peek(trailing)))
    return True


def rule(lark: Lark, markup: str) -> str:
    """The grammar of `markup`. White space is as the family writes it, or less."""
    parts = re.split(r"(\{(?:index|id|type)\}|\s*\n\s*)", markup)
    return " ".join(_VARYING.get(p) or (SPACE if "\n" in p else lark.markup(p)) for p in parts if p)
