"""Follows a JSON text through a prepared schema, for what no grammar can hold.

That is a repeated item or name, a listed name in another spelling, and a listed number too long for a double.
"""

import bisect
import json
from collections.abc import Hashable
from decimal import Decimal
from typing import Any, NamedTuple

from specdec.errors import InvalidRequest
from specdec.grammar.json_schema import numbers
from specdec.grammar.json_schema.document import identity
from specdec.grammar.json_schema.rewrite import LONG, UNIQUE

MAX_WORK = 500_000
"""Parts of its schema that one request may visit."""

_QUOTE, _BACKSLASH = b'"\\'


def spelled(value: Any) -> bytes:
    """A string, a whole number or a constant, as the grammar spells it."""
    return json.dumps(value, ensure_ascii=False).encode()


class Locations:
    """Those of one prepared schema. They are made on the engine's thread as a text needs them."""

    def __init__(self, definitions: dict[str, Any]) -> None:
        self._definitions = definitions
        self._made: dict[frozenset[int], Location] = {}  # by the ids of their schemas
        self._work = 0

    def of(self, schemas: list[Any]) -> "Location":
        schemas = [schema for schema in schemas if isinstance(schema, dict)]
        if (key := frozenset(map(id, schemas))) not in self._made:
            self._made[key] = Location(schemas, self)
        return self._made[key]

    def target(self, node: dict[str, Any]) -> Any:
        return self._definitions.get(node.get("$ref", "").rpartition("/")[2])

    def spend(self, work: int) -> None:
        self._work += work
        if self._work > MAX_WORK:
            raise InvalidRequest(
                "json_schema is too costly to follow: it has too many branches. Simplify it."
            )


class Location:
    """All parts of a prepared schema that may apply to one value. If any asks for unique items, they are."""

    def __init__(self, schemas: list[Any], locations: Locations) -> None:
        self._locations, pending = locations, list(schemas)
        self._children: dict[str | int | None, Location] = {}
        nodes: dict[int, dict[str, Any]] = {}
        for node in pending:
            if isinstance(node, dict) and id(node) not in nodes:
                nodes[id(node)] = node
                pending += [*node.get("allOf", ()), *node.get("anyOf", ()), *node.get("oneOf", ())]
                pending.append(locations.target(node))
        locations.spend(len(pending))
        self._nodes = list(nodes.values())
        self.names = {name for node in self._nodes for name in node.get("properties", ())}
        self._prefix = max((len(node.get("prefixItems", ())) for node in self._nodes), default=0)
        has_patterns = any(node.get("patternProperties") for node in self._nodes)
        self.takes_escapes = not has_patterns or any(b"\\u" in spelled(name) for name in self.names)
        """Whether a name may have \\u in it. The grammar does not decode that before it tries a pattern."""
        self.numbers = self._listed_numbers(schemas)
        """The numbers that may stand here, sorted as text, if they are listed and one is long."""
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
            self.items = {identity(item): spelled(item) for item in marks[0]}

    def child(self, step: str | int | None) -> "Location":
        step = min(step, self._prefix) if isinstance(step, int) else step if step in self.names else None
        if step not in self._children:
            schemas: list[Any] = []
            for node in self._nodes:
                if isinstance(step, int):
                    schemas += node.get("prefixItems", [])[step : step + 1] or [node.get("items")]
                else:
                    schemas.append(node.get("properties", {}).get(step, node.get("additionalProperties")))
                    schemas += node.get("patternProperties", {}).values()
            self._locations.spend(len(schemas))
            self._children[step] = self._locations.of(schemas)
        return self._children[step]

    def _listed_numbers(self, schemas: list[Any]) -> list[bytes] | None:
        texts = [text for node in self._nodes for text in node.get(LONG, ())]
        known: dict[int, bool] = {}
        if not texts or not all(self._lists_numbers(s, known) for s in schemas):
            return None
        values = (value for node in self._nodes for value in node.get("enum", ()))
        texts += [numbers.spelling(value) for value in values if type(value) in (int, float)]
        return sorted(text.encode() for text in texts)

    def _lists_numbers(self, node: Any, known: dict[int, bool]) -> bool:
        """Whether it takes no number but those that it lists. `known` has the answers so far, by id."""
        if not isinstance(node, dict):
            return node is False
        if id(node) not in known:
            known[id(node)] = False  # meanwhile, for a reference that leads back here
            types = node.get("type", "number")
            known[id(node)] = (
                bool(node.keys() & {LONG, "enum"})
                or not ("number" in types or "integer" in types)
                or any(
                    self._lists_numbers(s, known)
                    for s in (*node.get("allOf", ()), self._locations.target(node))
                )
                or all(
                    self._lists_numbers(s, known) for s in node.get("anyOf") or node.get("oneOf") or [True]
                )
            )
        return known[id(node)]


class Open(NamedTuple):
    """An array or an object that has not been closed. The outermost stands for the text itself."""

    parent: "Open | None"
    location: Location
    step: str | int | None
    """The index or the name of the value that comes. None before a name."""
    is_watched: bool
    """It, or an array around it, has unique items."""
    start: int | None = None
    """Where the name or the value under way began."""
    seen: frozenset[Hashable] = frozenset()
    """Its names so far, or its items if they must be unique."""


class Scan(NamedTuple):
    """How far a JSON text has come. The grammar sees to its syntax."""

    inner: Open
    text: bytes = b""
    in_string: bool = False
    escaped: bool = False

    @classmethod
    def start(cls, schema: dict[str, Any]) -> "Scan":
        return cls(Open(None, Locations(schema["$defs"]).of([{"items": schema}]), 0, False))

    @property
    def begun(self) -> bytes:
        """The name or the plain value under way."""
        return b"" if self.inner.start is None else self.text[self.inner.start :]

    def after(self, piece: bytes) -> "Scan | None":
        """None if the piece breaks a rule, or begins a value that can only break one."""
        inner: Open | None = self.inner
        text, in_string, escaped = self.text + piece, self.in_string, self.escaped
        for at, byte in enumerate(piece, len(self.text)):
            if inner is None:
                return None
            if in_string:
                if escaped and byte == ord("u") and inner.step is None and not inner.location.takes_escapes:
                    return None
                in_string, escaped = escaped or byte != _QUOTE, not escaped and byte == _BACKSLASH
                inner = inner if in_string else _ended(inner, text, at + 1)
            elif byte in b",:]} \t\r\n":
                inner = inner if inner.start is None else _ended(inner, text, at)
                if inner and byte == ord(","):
                    inner = inner._replace(step=inner.step + 1 if isinstance(inner.step, int) else None)
                elif inner and inner.parent and byte in b"]}":
                    inner = _ended(inner.parent, text, at + 1)
            elif inner.start is None:
                inner, in_string = inner._replace(start=at), byte == _QUOTE
                if byte in b"[{":
                    location, is_array = inner.location.child(inner.step), byte == ord("[")
                    is_watched = inner.is_watched or (is_array and location.is_unique)
                    inner = Open(inner, location, 0 if is_array else None, is_watched)
        return Scan(inner, text, in_string, escaped) if inner and _can_end(inner, text) else None


def _can_end(inner: Open, text: bytes) -> bool:
    """Whether the value under way can still become one that is listed, and new."""
    if inner.start is None or inner.step is None:
        return True
    if (listed := _numbers_for(inner, text)) and not _next(listed, text[inner.start :]).startswith(
        text[inner.start :]
    ):
        return False
    if not (isinstance(inner.step, int) and (items := inner.location.items)):
        return True
    begun = text[inner.start :]
    return any(item.startswith(begun) and key not in inner.seen for key, item in items.items())


def _next(listed: list[bytes], text: bytes) -> bytes:
    """The first that does not sort before `text`, or else the last."""
    return listed[min(bisect.bisect_left(listed, text), len(listed) - 1)]


def _numbers_for(inner: Open, text: bytes) -> list[bytes] | None:
    is_number = inner.start is not None and text[inner.start] in b"-0123456789"
    return inner.location.child(inner.step).numbers if is_number else None


def _ended(inner: Open, text: bytes, end: int) -> Open | None:
    if inner.step is None:
        name = json.loads(source := text[inner.start : end])
        if name in inner.seen or (name in inner.location.names and source != spelled(name)):
            return None
        return inner._replace(start=None, step=name, seen=inner.seen | {name})
    if (listed := _numbers_for(inner, text)) and _next(listed, text[inner.start : end]) != text[
        inner.start : end
    ]:
        return None
    if not (inner.location.is_unique and isinstance(inner.step, int)):
        return inner._replace(start=None)
    item = identity(json.loads(text[inner.start : end], parse_int=Decimal))  # int() has a limit on digits
    return None if item in inner.seen else inner._replace(start=None, seen=inner.seen | {item})
