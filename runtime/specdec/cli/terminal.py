"""Writing other people's text to a terminal, which would obey the control characters in it."""

import io
import re
import sys
from typing import TextIO

# C0 and C1 controls but tab and newline, and the marks that reorder text.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def inert(text: str) -> str:
    """Spell out control characters, as in `\\x1b`. One character at a time, so chunks need no care."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)


def use_utf8_in_pipes() -> None:
    """On Windows a pipe or a file would have a code page, and gain a carriage return in each line."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a model writes any character
            if not stream.isatty():
                stream.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8", errors=sys.stdin.errors)


def write(text: str, file: TextIO | None = None) -> None:
    """Write model text at once: inert on a terminal, unchanged into a pipe or a file."""
    file = file or sys.stdout
    file.write(inert(text) if file.isatty() else text)
    file.flush()


def note(text: str) -> None:
    """A line of progress, statistics or complaint."""
    print(inert(text), file=sys.stderr, flush=True)
