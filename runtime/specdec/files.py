"""Text files as people save them: with a byte order mark, in UTF-16, with any line ending."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specdec.errors import InvalidRequest

MAX_FILE_BYTES = 1 << 30


def decode_text(data: bytes, name: str) -> str:
    """`data` as text whose lines end in \\n. `name` says in an error where it came from."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, errors="replace").count("\n") + 1
        raise InvalidRequest(
            f"{name} is not {error.encoding.upper()} text: "
            f"see byte 0x{error.object[error.start]:02x} in line {line}. Save it as UTF-8."
        ) from error
    if "\0" in text:
        raise InvalidRequest(f"{name} holds NUL bytes, so it does not seem to be text. Save it as UTF-8.")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: str | os.PathLike[str]) -> str:
    name = repr(os.fspath(path))
    data = bytearray()
    try:
        with Path(path).open("rb") as file:  # in blocks, since a pipe does not know its size
            while len(data) <= MAX_FILE_BYTES and (block := file.read(1 << 20)):
                data += block
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InvalidRequest(f"Cannot read {name}: {reason}. Check the path.") from error
    if len(data) > MAX_FILE_BYTES:
        raise InvalidRequest(f"{name} is over {MAX_FILE_BYTES >> 20} MB. Split it.")
    return decode_text(bytes(data), name)


def read_json(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A file that holds one JSON object."""
    value = _parse(read_text(path), repr(os.fspath(path)))
    if isinstance(value, InvalidRequest):
        raise value
    if not isinstance(value, dict):
        raise InvalidRequest(f"{os.fspath(path)!r} must hold a JSON object, not {type(value).__name__}.")
    return value


def read_jsonl(path: str | os.PathLike[str]) -> Iterator[tuple[int, Any]]:
    """Each line's number and its value, or the `InvalidRequest` that says why it has none."""
    # Not `splitlines`: that also cuts at U+2028, which JSON allows inside a string.
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line := line.lstrip("\ufeff").strip():  # files joined with `cat` bring a mark each
            yield number, _parse(line, f"Line {number}")


def _parse(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}" if "\n" in text else f"column {error.colno}"
        return InvalidRequest(f"{name} is not JSON: {error.msg.removesuffix(' at')} at {place}.")
    except (ValueError, RecursionError):
        return InvalidRequest(f"{name} is nested too deeply, or holds too long a number.")
