"""What every form of tool calls can do: read a call, write one, and give its grammar."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from specdec.chat.parsers.cursor import Cursor, Malformed, Reading
from specdec.chat.parsers.lark import SPACE, Lark
from specdec.chat.parsers.reply import Reply
from specdec.chat.parsers.tools import Tool

Calls = Sequence[tuple[str, Mapping[str, Any]]]
"""Each call's name and arguments."""

NAME = re.compile(r"[^\s<>(){}\[\]]*")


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

    @property
    def markers(self) -> tuple[str, ...]:
        """What begins a call anywhere in the answer."""
        return (self.opener,)

    def bare_starts(self, name: str) -> tuple[str, ...]:
        """How a call of this tool begins with no marker. A grammar can take over from there."""
        return ()

    @abstractmethod
    def read(self, cursor: Cursor, reply: Reply) -> Reading[None]:
        """Read the calls after one marker, or raise `Malformed`."""

    @abstractmethod
    def write(self, calls: Calls) -> str:
        """Past calls as the model would have written them, for a template that does not print them."""

    @abstractmethod
    def call_rule(self, lark: Lark, tool: Tool) -> str:
        """The grammar of one call, from after its marker."""

    def calls_rule(self, lark: Lark, call: str, parallel: bool) -> str:
        """The grammar from after the first marker to the end of the answer."""
        return f"{call} ({SPACE} {lark.markup(self.opener)} {call})*" if parallel else call


def attempt(reading: Reading[None], cursor: Cursor, reply: Reply, marker: str = "") -> Reading[bool]:
    """Whether a call was read whole. What turns out to be no call is content, with the `marker` before it."""
    start, begun = cursor.position - len(marker), reply.calls_begun
    try:
        yield from reading
    except Malformed:
        if reply.calls_begun == begun:
            reply.content(cursor.text[start : cursor.position])
        return False
    return True
