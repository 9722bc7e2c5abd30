"""Reading text that is still being written.

A reader is a generator that yields whenever it needs more text. So a form is written as a plain parser, and
what it finds does not depend on how the text is cut into tokens.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class Malformed(Exception):
    """The text is not what the reader expects."""


class Cursor:
    """The text so far, and how much of it has been read."""

    def __init__(self) -> None:
        self.text, self.position, self.ended = "", 0, False
        self.turn_ended = False
        """The model itself has ended the text, and no limit or stop string has cut it."""
        self.in_value = False
        """The reader is inside a string, or between the tags of an argument."""

    def peek(self, *literals: str) -> Reading[str]:
        """The longest of `literals` that stands here, or "" if none does."""
        while True:
            ahead = self.text[self.position : self.position + max(map(len, literals), default=0)]
            if self.ended or not any(text != ahead and text.startswith(ahead) for text in literals):
                return max((text for text in literals if ahead.startswith(text)), key=len, default="")
            yield

    def take(self, *literals: str) -> Reading[str]:
        """Pass white space, and the longest of `literals` if one follows."""
        yield from self.run(_SPACE)
        found = yield from self.peek(*literals)
        self.position += len(found)
        return found

    def expect(self, *literals: str) -> Reading[str]:
        if found := (yield from self.take(*literals)):
            return found
        raise Malformed

    def comes(self, *literals: str) -> Reading[str]:
        """Which of `literals` follows after white space. Nothing is passed."""
        start = self.position
        found = yield from self.take(*literals)
        self.position = start
        return found

    def skip(self, *literals: str) -> Reading[None]:
        """Pass one of `literals` if it follows. Otherwise the white space is left to the text after it."""
        if (yield from self.comes(*literals)):
            yield from self.take(*literals)

    def space(self) -> Reading[str]:
        return self.run(_SPACE)

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Read a run of characters. The pattern is a character class with a star."""
        start = self.position
        while True:
            if match := characters.match(self.text, self.position):
                self.position = match.end()
            if self.ended or self.position < len(self.text):
                return self.text[start : self.position]
            yield

    def ahead(self, size: int) -> Reading[str]:
        """The next `size` characters, or fewer at the end. They are not passed."""
        while not self.ended and len(self.text) < self.position + size:
            yield
        return self.text[self.position : self.position + size]

    def until(self, emit: Emit, *markers: str) -> Reading[str]:
        """Emit the text up to a marker, and pass that. Returns it, or "" at the end of the text."""
        initials = re.compile("|".join(re.escape(marker[0]) for marker in markers) or "(?!)")
        searched = self.position
        while True:
            match = initials.search(self.text, searched)
            stop = match.start() if match else len(self.text)
            passed = self.text[self.position : stop]
            searched = self.position = stop
            if passed:
                emit(passed)
            if match:
                if found := (yield from self.peek(*markers)):
                    self.position += len(found)
                    return found
                searched += 1
            elif self.ended:
                return ""
            else:
                yield

    def value_until(self, emit: Emit, *markers: str) -> Reading[str]:
        """As `until`, for the characters of a value."""
        self.in_value = True
        found = yield from self.until(emit, *markers)
        self.in_value = False
        return found

    def before(self, *markers: str, keep: bool = False) -> Reading[str]:
        """The text up to a marker that must come, which is passed too unless `keep` is set."""
        pieces: list[str] = []
        if not (marker := (yield from self.until(pieces.append, *markers))):
            raise Malformed
        self.position -= len(marker) * keep
        return "".join(pieces)

    def ends_turn(self, *literals: str) -> Reading[bool]:
        """Whether the model ends its turn with `literals`, or the first few. If so, they are passed."""
        start = self.position
        for literal in literals:
            if not (yield from self.take(literal)):
                break
        yield from self.space()
        if not (yield from self.ahead(1)) and self.turn_ended:
            return True
        self.position = start
        return False
