"""Follows a JSON text through a prepared schema, for what no grammar can hold.

That is a repeated item or name, a listed name in another spelling, and a listed number too long for a double.
"""

import bisect
import json
import re
from collections.abc import Hashable
from decimal import Decimal
from typing import Any, NamedTuple

from specdec.grammar.json_schema import numbers
from specdec.grammar.json_schema.rewrite import LONG, UNIQUE

OTHER_SPELLING = re.compile(rb"\\[u/]")
"""A string without such an escape is written as `spelled` writes it."""

_QUOTE, _BACKSLASH = b'"\\'


def spelled(value: Any) -> bytes:
    """A string, a whole number or a constant, as the grammar spells it."""
    return json.dumps(value, ensure_ascii=False).encode(errors="surrogatepass")


class Locations:
    """Those of one prepared schema. They are made as a text needs them."""

    def __init__(self, definitions: dict[str, Any]) -> None:
        self._definitions = definitions
        self._made: dict[frozenset[int], Location] = {}  # by the ids of their schemas

    def of(self, schemas: list[Any]) -> "Location":
        schemas = [schema for schema in schemas if isinstance(schema, dict)]
        if (key := frozenset(map(id, schemas))) not in self._made:
            self._made[key] = Location(schemas, self)
        return self._made[key]

    def target(self, node: dict[str, Any]) -> Any:
        return self._definitions.get(node.get("$ref", "").rpartition("/")[2])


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
            self.items = {_key(spelled(item)): spelled(item) for item in marks[0]}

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
    seen: frozenset[Hashable] = frozenset()
    """The keys of its names so far, or of its items if they must be unique."""
    members: tuple[Hashable, ...] = ()
    """The keys of its members so far, if it is part of an item that must be unique."""

    @property
    def must_be_new(self) -> bool:
        """Whether the name or the value that comes must differ from those `seen`."""
        return self.step is None or (isinstance(self.step, int) and self.location.is_unique)


class Scan(NamedTuple):
    """How far a JSON text has come. The grammar sees to its syntax."""

    inner: Open
    begun: bytes = b""
    """The name or the plain value under way."""
    escaped: bool = False

    @classmethod
    def start(cls, schema: dict[str, Any]) -> "Scan":
        return cls(Open(None, Locations(schema["$defs"]).of([{"items": schema}]), 0, False))

    @property
    def in_string(self) -> bool:
        return self.begun.startswith(b'"')

    def after(self, piece: bytes) -> "Scan | None":
        """None if the piece breaks a rule, or begins a value that can only break one."""
        inner: Open | None = self.inner
        text = self.begun + piece
        start = 0 if self.begun else None  # of the name or the plain value under way
        escaped = self.escaped
        for at, byte in enumerate(piece, len(self.begun)):
            if inner is None:
                return None
            if start is not None and text[start] == _QUOTE:
                if escaped and byte == ord("u") and inner.step is None and not inner.location.takes_escapes:
                    return None
                if byte == _QUOTE and not escaped:
                    inner = _after_plain(inner, text[start : at + 1])
                    start = None
                escaped = byte == _BACKSLASH and not escaped
            elif byte in b",:]} \t\r\n":
                if start is not None:
                    inner = _after_plain(inner, text[start:at])
                    start = None
                if inner and byte == ord(","):
                    inner = inner._replace(step=inner.step + 1 if isinstance(inner.step, int) else None)
                elif inner and inner.parent and byte in b"]}":
                    key = inner.members if byte == ord("]") else frozenset(inner.members)
                    inner = _after_value(inner.parent, key)
            elif byte in b"[{":
                location, is_array = inner.location.child(inner.step), byte == ord("[")
                is_watched = inner.is_watched or (is_array and location.is_unique)
                inner = Open(inner, location, 0 if is_array else None, is_watched)
            elif start is None:
                start = at
        begun = b"" if start is None else text[start:]
        return Scan(inner, begun, escaped) if inner and _can_end(inner, begun) else None


def _key(source: bytes) -> Hashable:
    """Equal for plain values that JSON Schema calls equal. A string's key is its usual spelling."""
    if source[0] == _QUOTE:
        return spelled(json.loads(source)) if OTHER_SPELLING.search(source) else source
    value = json.loads(source, parse_int=Decimal)  # int() has a limit on digits
    return source if value is None or isinstance(value, bool) else value


def _can_end(inner: Open, begun: bytes) -> bool:
    """Whether the value under way can still become one that is listed, and new."""
    if not begun or inner.step is None:
        return True
    if (listed := _numbers_for(inner, begun)) and not _next(listed, begun).startswith(begun):
        return False
    if not (isinstance(inner.step, int) and (items := inner.location.items)):
        return True
    return any(item.startswith(begun) and key not in inner.seen for key, item in items.items())


def _next(listed: list[bytes], text: bytes) -> bytes:
    """The first that does not sort before `text`, or else the last."""
    return listed[min(bisect.bisect_left(listed, text), len(listed) - 1)]


def _numbers_for(inner: Open, begun: bytes) -> list[bytes] | None:
    return inner.location.child(inner.step).numbers if begun[0] in b"-0123456789" else None


def _after_plain(inner: Open, source: bytes) -> Open | None:
    """After a name, or a value that is no array or object."""
    if inner.step is None:
        name, key = json.loads(source), _key(source)
        if key in inner.seen or (name in inner.location.names and source != key):
            return None
        return inner._replace(step=name, seen=inner.seen | {key})
    if (listed := _numbers_for(inner, source)) and _next(listed, source) != source:
        return None
    return _after_value(inner, _key(source)) if inner.is_watched else inner


def _after_value(inner: Open, key: Hashable) -> Open | None:
    if inner.must_be_new:
        if key in inner.seen:
            return None
        inner = inner._replace(seen=inner.seen | {key})
    if inner.parent and inner.parent.is_watched:
        member = key if isinstance(inner.step, int) else (inner.step, key)
        inner = inner._replace(members=(*inner.members, member))
    return inner
