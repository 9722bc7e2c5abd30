"""What a tool's schema expects at one place in a call. It tells a reader a string from a number."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from specdec.chat.parsers.tools import Schema, json_type

ALL_TYPES = frozenset({"string", "boolean", "integer", "number", "array", "object", "null"})
_MAX_PARTS = 256
"""The most parts of a schema that are looked at for one value. Beyond that, any value is expected."""

_MAX_CHOICES = 1024
"""A longer "enum" counts only for the strings that it lists, since values are read on the engine's thread."""

Case = tuple[Schema, ...]
"""Parts of a schema that all hold for a value."""


@dataclass(frozen=True)
class Expected:
    """A value follows one of `cases`. Only types and listed values count, and where in doubt, all fit.

    So a value that does not fit is certain to break the schema, and only such a value may be converted.
    """

    cases: tuple[Case, ...] = ((),)

    @classmethod
    def of(cls, schema: Schema) -> "Expected":
        return _expand([(schema,)])

    @cached_property
    def types(self) -> frozenset[str]:
        """The JSON types that a value may have."""
        found = (ALL_TYPES.intersection(*map(_types, case)) for case in self.cases)
        return frozenset().union(*found) or ALL_TYPES

    def allows(self, value: Any) -> bool:
        return any(all(_allows(part, value) for part in case) for case in self.cases)

    def lists(self, text: str) -> bool:
        """Whether an "enum" or a "const" names this string."""
        return any(text in choices for choices in self._listings)

    @property
    def has_choices(self) -> bool:
        return bool(self._listings)

    @cached_property
    def _listings(self) -> list[list[Any]]:
        """Each once, though many references may lead to it."""
        found = (_choices(part) for case in self.cases for part in case)
        return list({id(choices): choices for choices in found if choices}.values())

    def member(self, name: str) -> "Expected":
        def inner(part: Schema) -> Any:
            if name in (properties := part.get("properties", dict)):
                return properties[name]
            if patterns := part.get("patternProperties", dict):  # a caller's pattern is never run here
                return {"anyOf": [*patterns.values(), part.node.get("additionalProperties")]}
            return part.node.get("additionalProperties")

        return self._inside("object", inner)

    def item(self, index: int) -> "Expected":
        def inner(part: Schema) -> Any:
            first = part.get("prefixItems", list) or part.get("items", list)
            return first[index] if index < len(first) else part.get("items", dict)

        return self._inside("array", inner)

    def _inside(self, kind: str, inner: Callable[[Schema], Any]) -> "Expected":
        fitting = [case for case in self.cases if all(kind in _types(part) for part in case)]
        return _expand([tuple(Schema(inner(part), part.root) for part in case) for case in fitting])


def _expand(cases: list[Case]) -> Expected:
    """Follow references, "allOf", "anyOf" and "oneOf". A case that holds the schema `false` is dropped."""
    todo: list[tuple[Case, Case]] = [((), case) for case in cases]  # each case's parts: read, and unread
    done: list[Case] = []
    work = 0
    while todo:
        read, unread = todo.pop()
        work += 1
        if work + len(todo) + len(unread) > _MAX_PARTS:
            return Expected()
        if not unread:
            done.append(read)
        elif isinstance(unread[0].node, Mapping):
            todo += [((*read, unread[0]), (*way, *unread[1:])) for way in _ways(unread[0])]
        elif unread[0].node is not False:
            todo.append((read, unread[1:]))
    return Expected(tuple(done)) if done else Expected()


def _ways(part: Schema) -> Iterator[Case]:
    """For each way to meet `part`, the further parts that hold."""
    always = [Schema(node, part.root) for node in part.get("allOf", list)[:_MAX_PARTS]]
    if reference := part.get("$ref", str):
        always.append(part.resolve(reference))
    for node in (part.get("anyOf", list) or part.get("oneOf", list) or [True])[:_MAX_PARTS]:
        yield (*always, Schema(node, part.root))


def _choices(part: Schema) -> list[Any] | None:
    return [part.node["const"]] if "const" in part.node else part.get("enum", list) or None


def _few_choices(part: Schema) -> list[Any] | None:
    choices = _choices(part)
    return choices if choices and len(choices) <= _MAX_CHOICES else None


def _types(part: Schema) -> frozenset[str]:
    named = part.get("type", list) or [part.get("type", str)]
    if choices := _few_choices(part):
        one_of_each = dict(zip(map(type, choices), choices, strict=True))
        named = [json_type(choice) for choice in one_of_each.values()]
    if not all(isinstance(name, str) and name in ALL_TYPES for name in named):
        return ALL_TYPES
    types = set(named)
    if "number" in types:
        types.add("integer")
    if part.get("nullable", bool):  # OpenAPI's way to allow null
        types.add("null")
    return frozenset(types)


def _allows(part: Schema, value: Any) -> bool:
    choices = _few_choices(part)
    return json_type(value) in _types(part) and (choices is None or value is None or value in choices)
