"""Holds arrays to "uniqueItems", which no grammar can, by taking tokens out of the grammar's mask."""

import json
from collections.abc import Hashable, Iterable
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from specdec.grammar.json_schema.document import identity
from specdec.grammar.json_schema.rewrite import UNIQUE

_KEPT_SCANS = 64  # more than one round's positions


class Pieces:
    """Each token's bytes, and the few tokens that are worth a look where most are not."""

    def __init__(self, pieces: list[bytes]) -> None:
        self.of = pieces
        self.may_end_a_string = np.array([b'"' in piece for piece in self.of])
        self.may_begin_an_array = np.array([b"[" in piece for piece in self.of])


class _Location:
    """All parts of a prepared schema that may apply to one value. If any asks for unique items, they are."""

    def __init__(self, schemas: Iterable[Any], definitions: dict[str, Any]) -> None:
        self._definitions, pending = definitions, list(schemas)
        self._children: dict[str | int | None, _Location] = {}
        nodes: dict[int, dict[str, Any]] = {}
        for node in pending:
            if isinstance(node, dict) and id(node) not in nodes:
                nodes[id(node)] = node
                pending += [*node.get("allOf", ()), *node.get("anyOf", ()), *node.get("oneOf", ())]
                pending.append(definitions.get(node.get("$ref", "").rpartition("/")[2]))
        self._nodes = list(nodes.values())
        self._names = {name for node in self._nodes for name in node.get("properties", ())}
        self._prefix = max((len(node.get("prefixItems", ())) for node in self._nodes), default=0)
        marks = [node[UNIQUE] for node in self._nodes if UNIQUE in node]
        self.is_unique = bool(marks)
        self.items: dict[Hashable, bytes] | None = None
        """The possible items, if they are few and plain. Then a repeat is stopped at its first byte."""
        is_alone = len(marks) == 1 == sum("items" in node for node in self._nodes)
        if (
            is_alone
            and marks[0] is not True
            and all(type(v) in (str, int, bool, type(None)) for v in marks[0])
        ):
            self.items = {identity(item): json.dumps(item, ensure_ascii=False).encode() for item in marks[0]}

    def child(self, step: str | int | None) -> "_Location":
        step = min(step, self._prefix) if isinstance(step, int) else step if step in self._names else None
        if step not in self._children:
            schemas: list[Any] = []
            for node in self._nodes:
                if isinstance(step, int):
                    schemas += node.get("prefixItems", [])[step : step + 1] or [node.get("items")]
                else:
                    schemas.append(node.get("properties", {}).get(step, node.get("additionalProperties")))
                    schemas += node.get("patternProperties", {}).values()
            self._children[step] = _Location(schemas, self._definitions)
        return self._children[step]


class _Open(NamedTuple):
    """An array or an object that has not been closed. The outermost stands for the text itself."""

    parent: "_Open | None"
    location: _Location
    step: str | int | None
    """The index or the name of the value that comes. None before a name."""
    is_watched: bool
    """It, or an array around it, has unique items."""
    start: int | None = None
    """Where the name or the value under way began."""
    seen: frozenset[Hashable] = frozenset()


class _Scan(NamedTuple):
    """How far a JSON text has come. The grammar sees to its syntax."""

    inner: _Open
    text: bytes = b""
    in_string: bool = False
    escaped: bool = False

    def after(self, piece: bytes) -> "_Scan | None":
        """None if the piece repeats an item, or begins one that can only be a repeat."""
        inner: _Open | None = self.inner
        text, in_string, escaped = self.text + piece, self.in_string, self.escaped
        for at, byte in enumerate(piece, len(self.text)):
            if inner is None:
                return None
            if in_string:
                in_string, escaped = escaped or byte != ord('"'), not escaped and byte == ord("\\")
                inner = inner if in_string else _ended(inner, text, at + 1)
            elif byte in b",:]} \t\r\n":
                inner = inner if inner.start is None else _ended(inner, text, at)
                if inner and byte == ord(","):
                    inner = inner._replace(step=inner.step + 1 if isinstance(inner.step, int) else None)
                elif inner and inner.parent and byte in b"]}":
                    inner = _ended(inner.parent, text, at + 1)
            elif inner.start is None:
                inner, in_string = inner._replace(start=at), byte == ord('"')
                if byte in b"[{":
                    location, is_array = inner.location.child(inner.step), byte == ord("[")
                    is_watched = inner.is_watched or (is_array and location.is_unique)
                    inner = _Open(inner, location, 0 if is_array else None, is_watched)
        if inner and inner.start is not None and isinstance(inner.step, int) and inner.location.items:
            begun, items = text[inner.start :], inner.location.items
            if not any(item.startswith(begun) and key not in inner.seen for key, item in items.items()):
                return None
        return None if inner is None else _Scan(inner, text, in_string, escaped)


def _ended(inner: _Open, text: bytes, end: int) -> _Open | None:
    if inner.step is None:
        return inner._replace(start=None, step=json.loads(text[inner.start : end]))
    if not (inner.location.is_unique and isinstance(inner.step, int)):
        return inner._replace(start=None)
    item = identity(json.loads(text[inner.start : end], parse_int=Decimal))  # int() has a limit on digits
    return None if item in inner.seen else inner._replace(start=None, seen=inner.seen | {item})


class UniqueItems:
    """Follows one request's tokens through a prepared schema."""

    def __init__(self, schema: dict[str, Any], pieces: Pieces) -> None:
        self._pieces = pieces
        self._first = _Scan(_Open(None, _Location([{"items": schema}], schema["$defs"]), 0, False))
        self._scans = {0: self._first}  # by the number of tokens read

    def repeats(self, tokens: list[int], mask: NDArray[np.bool_]) -> list[int]:
        """The tokens of `mask` that must not follow `tokens`."""
        pieces, read = self._pieces, max(self._scans, default=0)
        scan = self._scans.get(read, self._first).after(b"".join(pieces.of[token] for token in tokens[read:]))
        if scan is not None:
            self._scans[len(tokens)] = scan
            if len(self._scans) > _KEPT_SCANS:
                del self._scans[min(self._scans)]
            if not scan.inner.is_watched:
                mask = mask & pieces.may_begin_an_array
            if scan.in_string and not scan.inner.location.items:
                mask = mask & pieces.may_end_a_string
        candidates: list[int] = np.flatnonzero(mask).tolist()
        return [token for token in candidates if scan is None or scan.after(pieces.of[token]) is None]

    def rewind(self, length: int) -> None:
        self._scans = {read: scan for read, scan in self._scans.items() if read <= length}
