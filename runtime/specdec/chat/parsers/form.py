"""What every form of tool calls can do: read a call, write one, and give its grammar."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from specdec.chat.parsers.cursor import Cursor, Malformed, Reading
from specdec.chat.parsers.expected import Expected
from specdec.chat.parsers.lark import SPACE, Lark, literal
from specdec.chat.parsers.reply import Reply
from specdec.chat.parsers.tools import Tool
from specdec.chat.parsers.values import ValueReader

Calls = Sequence[tuple[str, Mapping[str, Any]]]
"""Each call's name and arguments."""

NAME = re.compile(r"[^\s<>(){}\[\]]*")
_SURPLUS = re.compile(r"[\s,;}\]]*")
_FURTHER_ARGUMENT = re.compile(r"""["']|[\s}\]]*,\s*(?:["']|[\w.-]+\s*[:=])""")


class CallForm(ABC):
    """One family's way to write tool calls."""

    opener: str
    """What this model writes before a call. It may be empty."""
    bare: tuple[str, ...] = ()
    """Characters that begin a call with no marker, at the start of the answer."""
    inner: tuple[str, ...] = ()
    """The markers inside and after a call. They reach the reader even if they are special tokens."""

    def __init__(self, template: str) -> None:  # noqa: B027
        """`template` is the chat template's source, which shows the family's variant of the form."""

    def call_id(self, name: str, index: int) -> str | None:
        """The id that the chat's `index`th call must have in the template. None if any will do."""
        return None

    @property
    def markers(self) -> tuple[str, ...]:
        """What begins a call anywhere in the answer."""
        return (self.opener,)

    @property
    def closers(self) -> tuple[str, ...]:
        """The markers that may follow a call."""
        return self.inner

    def bare_starts(self, name: str) -> tuple[str, ...]:
        """How a call of this tool begins with no marker. A grammar can take over from there."""
        return ()

    @abstractmethod
    def read(self, cursor: Cursor, reply: Reply) -> Reading[None]:
        """Read the calls after one marker, or raise `Malformed`."""

    def end_call(self, cursor: Cursor, reply: Reply, tool: Tool) -> Reading[None]:
        """Finish a call whose last bracket has been read, unless the text after it shows that it goes on.

        That happens after a bracket too many, or one in a string with unescaped quotes, such as print("}").
        """
        end = cursor.position
        is_broken = not reply.is_held(tool) and (yield from self.goes_on(cursor))
        cursor.position = end
        if is_broken:
            raise Malformed
        reply.finish_call()

    def goes_on(self, cursor: Cursor) -> Reading[bool]:
        """Whether the text up to the next marker is the rest of a call. It may move the cursor.

        Such a rest begins with an argument or a quote, or holds the brace that really closes the call.
        """
        separator = yield from cursor.run(_SURPLUS)
        if "{" in self.bare and (yield from cursor.peek("{")):  # the next call of a row
            return False
        text = yield from self.text_after(cursor)
        return bool(_FURTHER_ARGUMENT.match(separator + text)) or has_unopened(text, "{", "}")

    def text_after(self, cursor: Cursor) -> Reading[str]:
        """The text up to the next marker, or to the end."""
        pieces: list[str] = []
        yield from cursor.until(pieces.append, *self.markers, *self.closers)
        return "".join(pieces)

    @abstractmethod
    def write(self, calls: Calls) -> str:
        """Past calls as the model would have written them, for a template that does not print them."""

    @abstractmethod
    def call_rule(self, lark: Lark, tool: Tool) -> str:
        """The grammar of one call, from after its marker."""

    def calls_rule(self, lark: Lark, call: str, parallel: bool) -> str:
        """The grammar from after the first marker to the end of the answer."""
        return f"{call} ({SPACE} {lark.markup(self.opener)} {call})*" if parallel else call

    def closed_rule(self, lark: Lark, call: str, parallel: bool) -> str:
        """The grammar from after a marker to where `read` returns, whatever text follows."""
        return call

    def calls_and_text_rule(self, lark: Lark, call: str, parallel: bool) -> str:
        """As `calls_rule`, but text may follow a call. A marker in that text begins further calls."""
        markers = " | ".join(map(literal, self.markers))
        text = lark.rule(f"/(?s:.*)/ & ~(/(?s:.*)/ ({markers}) /(?s:.*)/)", "TEXT")
        closed = lark.rule(self.closed_rule(lark, call, parallel))
        last = lark.any_of([f"{closed} {text}?", self.calls_rule(lark, call, parallel)])
        if not parallel:
            return last

        def text_before(marker: str) -> str:
            if (token := lark.markup(marker)) != literal(marker):
                return f"{text}? {token}" if token.startswith("<[") else lark.text_before(marker)
            return lark.rule(f"{text} {literal(marker)}", "text", "[lazy]")

        return f"({closed} {lark.any_of([text_before(marker) for marker in self.markers])})* {last}"


def attempt(reading: Reading[None], cursor: Cursor, reply: Reply, marker: str = "") -> Reading[bool]:
    """Whether a call was read whole. What turns out to be no call is content, with the `marker` before it."""
    start = cursor.position - len(marker)
    try:
        yield from reading
    except Malformed:
        written = cursor.text[start : cursor.position]
        if reply.in_call:
            reply.break_call(written)
            # Where a broken call ends is unknown, so what looks like a later one may lie inside its strings.
            yield from cursor.until(reply.content)
        else:
            reply.content(written)
        return False
    return True


def read_answer(
    cursor: Cursor, reply: Reply, calls: CallForm | None, markers: Sequence[str], skipped: Sequence[str] = ()
) -> Reading[None]:
    """Read to the end: content, and the calls that `markers` begin. `skipped` is markup, and no content."""
    while marker := (yield from cursor.until(reply.content, *markers, *skipped)):
        if calls and marker in markers:
            yield from attempt(calls.read(cursor, reply), cursor, reply, marker)


def has_unopened(text: str, opening: str, closing: str) -> bool:
    """Whether it closes a bracket that it has not opened."""
    depths = accumulate((letter == opening) - (letter == closing) for letter in text)
    return min(depths, default=0) < 0


def read_arguments(values: ValueReader, reply: Reply, tool: Tool, closing: str = "}") -> Reading[None]:
    """Begin a call, and read its arguments from after their opening bracket."""
    reply.begin_call(tool)
    yield from values.members(reply.arguments, Expected.of(tool.parameters), closing)
