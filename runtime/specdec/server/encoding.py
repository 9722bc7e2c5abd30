"""JSON for replies and events of any size, without stalling the event loop.

`json.dumps` holds the GIL until it returns, so one large call stalls the loop from any thread. A large value
is therefore written in short steps on a worker thread, and stays in pieces until it is sent.
"""

import asyncio
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

PIECE_BYTES = 64 << 10
"""About how much is written in one step, and sent in one message."""
_MAX_VALUES = 4096
"""In one call of `json.dumps`, which then takes about a millisecond."""
_CHARACTERS_PER_VALUE = 16
_ITEMS_PER_BATCH = 128

_ENCODERS = {
    ascii_only: json.JSONEncoder(ensure_ascii=ascii_only, allow_nan=False, separators=(",", ":"))
    for ascii_only in (False, True)
}


@dataclass(frozen=True)
class Verbatim:
    """JSON text that is sent as it is. Reading it and writing it again could change its numbers."""

    text: str


class EncodedArray:
    """A JSON array that keeps its items as text. As Python objects they would take many times the memory."""

    def __init__(self, ascii_only: bool) -> None:
        self._encoder = _ENCODERS[ascii_only]
        self.batches: list[bytes] = []
        """The text between the brackets."""

    def extend(self, items: list[Any]) -> None:
        if items:
            comma = "," if self.batches else ""
            self.batches.append((comma + self._encoder.encode(items)[1:-1]).encode())


async def encode(value: Any, ascii_only: bool = False) -> list[bytes]:
    """Return `value` as JSON, in pieces. An `EncodedArray` in it stands for a list, and is used up."""
    encoder = _ENCODERS[ascii_only]
    if _is_small(value):
        return [encoder.encode(value).encode()]
    fragments = _fragments(value, encoder)
    pieces = []
    while piece := await asyncio.to_thread(_next_piece, fragments):
        pieces.append(piece)
    return pieces


def _next_piece(fragments: Iterator[bytes]) -> bytes:
    """Join fragments until they fill a piece. The result is empty when none is left."""
    taken = []
    size = 0
    for fragment in fragments:
        taken.append(fragment)
        size += len(fragment)
        if size >= PIECE_BYTES:
            break
    return b"".join(taken)


def _fragments(value: Any, encoder: json.JSONEncoder) -> Iterator[bytes]:
    if _is_small(value):
        yield encoder.encode(value).encode()
    elif isinstance(value, Verbatim):
        yield value.text.encode()
    elif isinstance(value, EncodedArray):
        yield b"["
        value.batches.reverse()
        while value.batches:  # it is emptied, so that the text is not held twice
            yield value.batches.pop()
        yield b"]"
    elif isinstance(value, str):
        yield b'"'
        for start in range(0, len(value), PIECE_BYTES):
            yield encoder.encode(value[start : start + PIECE_BYTES])[1:-1].encode()
        yield b'"'
    elif isinstance(value, dict):
        yield b"{"
        yield from _members(value, encoder)
        yield b"}"
    else:
        yield b"["
        yield from _members(value, encoder)
        yield b"]"


def _members(container: dict[Any, Any] | list[Any], encoder: json.JSONEncoder) -> Iterator[bytes]:
    """Yield what stands between a container's brackets: a batch at a time, or one by one if that is large."""
    members: Iterator[Any] = iter(container.items() if isinstance(container, dict) else container)
    comma = b""
    while batch := list(itertools.islice(members, _ITEMS_PER_BATCH)):
        together = dict(batch) if isinstance(container, dict) else batch
        if _is_small(together):
            yield comma + encoder.encode(together)[1:-1].encode()
            comma = b","
            continue
        for member in batch:
            yield comma
            comma = b","
            if isinstance(container, dict):
                name, member = member
                yield encoder.encode(str(name)).encode() + b":"
            yield from _fragments(member, encoder)


def _is_small(value: Any) -> bool:
    """Whether one call may write `value`. This looks at no more than `_MAX_VALUES` of its parts."""
    room = _MAX_VALUES
    unseen = [value]
    while unseen:
        part = unseen.pop()
        if isinstance(part, str):
            room -= len(part) // _CHARACTERS_PER_VALUE
        elif isinstance(part, (dict, list, tuple)):
            room -= len(part)
            if room >= 0:
                unseen += part.values() if isinstance(part, dict) else part
        elif isinstance(part, (EncodedArray, Verbatim)):
            return False
        if room < 0:
            return False
    return True
