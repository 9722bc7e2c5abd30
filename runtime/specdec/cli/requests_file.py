"""The file of `--input`, read a line at a time, so that its size does not matter."""

import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specdec.errors import InvalidRequest

MAX_LINE_CHARACTERS = 32 << 20
CURE = 'Write one object a line, such as {"prompt": "Hello"}.'

Line = tuple[int, str]
"""A line's number and its text."""

_JSON_DOCUMENT = re.compile(r"\{$|\[\s*(\{|$)")
"""The first line of an indented object, or of an array of objects."""
_UNDECODED = re.compile("[\0\udc80-\udcff]")
"""NUL, and what `surrogateescape` puts in place of bytes that are not UTF-8."""


def read_lines(path: Path) -> Iterator[Line]:
    """The lines that are not blank. A file that is missing, empty or not JSON Lines is refused at once."""
    lines = _lines(path)
    if (first := next(lines, None)) is None:
        raise InvalidRequest(f"{str(path)!r} is empty. {CURE}")
    if _JSON_DOCUMENT.match(first[1]):
        raise InvalidRequest(f"{str(path)!r} is a JSON array or indented JSON, not JSON Lines. {CURE}")
    if "\0" in first[1]:
        raise InvalidRequest(f"{str(path)!r} holds NUL bytes, so it is not text. Save it as UTF-8.")
    return itertools.chain([first], lines)


def parse_line(text: str) -> dict[str, Any]:
    if len(text) > MAX_LINE_CHARACTERS:
        raise InvalidRequest(f"The line is over {MAX_LINE_CHARACTERS} characters. Shorten it.")
    if _UNDECODED.search(text):
        raise InvalidRequest("The line is not UTF-8 text. Save the file as UTF-8.")
    try:
        entry = json.loads(text)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise InvalidRequest(f"The line is not JSON: {cause}. {CURE}") from error
    except (ValueError, RecursionError) as error:
        raise InvalidRequest("The line is nested too deeply, or holds too long a number.") from error
    if not isinstance(entry, dict):
        raise InvalidRequest(f"The line is not a JSON object. {CURE}")
    return entry


def _lines(path: Path) -> Iterator[Line]:
    try:
        with path.open("rb") as binary:
            encoding = json.detect_encoding(binary.peek(4)[:4])
            # With `surrogateescape`, a byte that is not UTF-8 fails only its own line.
            file = io.TextIOWrapper(binary, encoding=encoding, errors="surrogateescape")
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_LINE_CHARACTERS and not line.endswith("\n"):
                    yield number, line  # `parse_line` refuses it
                    while (rest := file.readline(1 << 20)) and not rest.endswith("\n"):
                        pass
                elif text := line.lstrip("\ufeff").strip():  # files joined with `cat` bring a BOM each
                    yield number, text
    except UnicodeError as error:
        raise InvalidRequest(f"{str(path)!r} is not {encoding.upper()} text. Save it as UTF-8.") from error
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InvalidRequest(f"Cannot read {str(path)!r}: {reason}. Check the path.") from error
