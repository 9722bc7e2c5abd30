"""The tools of a request, and what their schemas say about a value."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from specdec.errors import InvalidRequest

ANNOTATIONS = frozenset(
    {
        "title",
        "description",
        "default",
        "examples",
        "deprecated",
        "$comment",
        "$schema",
        "$defs",
        "definitions",
    }
)
"""Keywords that rule out no value."""
_MAX_BRANCHES = 64
_INDEX = re.compile("0|[1-9][0-9]{0,8}")


@dataclass(frozen=True)
class Schema:
    """A part of a tool's JSON schema. It may be anything that a caller sent, so no lookup in it fails."""

    node: Any = None
    root: Any = None

    def get(self, keyword: str, kind: type) -> Any:
        """The keyword's value if it is of this kind, or else an empty one."""
        value = self.node.get(keyword) if isinstance(self.node, Mapping) else None
        return value if isinstance(value, kind) else kind()

    @property
    def keywords(self) -> set[str]:
        return set(self.node) - ANNOTATIONS if isinstance(self.node, Mapping) else set()

    def branches(self) -> list["Schema"]:
        """The alternatives that a value may follow, with references resolved."""
        found: list[Schema] = []
        todo = [self]
        for _ in range(_MAX_BRANCHES):
            if not todo:
                return found
            schema = todo.pop(0)
            if reference := schema.get("$ref", str):
                todo.append(self.resolve(reference))
            elif parts := schema.get("anyOf", list) or schema.get("oneOf", list):
                todo += [Schema(part, self.root) for part in parts[:_MAX_BRANCHES]]
            else:
                found.append(schema)
        return [Schema()]

    def resolve(self, reference: str) -> "Schema":
        """The part that a JSON pointer leads to. Any other reference gives an empty schema."""
        start, *steps = unquote(reference).split("/")
        node = self.root if start == "#" else None
        for step in steps:
            if isinstance(node, list):
                node = node[int(step)] if _INDEX.fullmatch(step) and int(step) < len(node) else None
            elif isinstance(node, Mapping):
                node = node.get(step.replace("~1", "/").replace("~0", "~"))
            else:
                node = None
        return Schema(node, self.root)

    def standing_alone(self) -> dict[str, Any]:
        """This part as a schema of its own, in which references still lead into the tool's."""
        if not isinstance(self.node, Mapping):
            return {"not": {}} if self.node is False else {}
        if self.node is self.root or (moved := _moved(self.node)) == self.node:
            return dict(self.node)
        return {**moved, "$defs": {"tool": _moved(self.root)}}

    def types(self) -> set[str]:
        """The JSON types that a value may have. Empty if the schema leaves that open."""
        types: set[str] = set()
        for branch in self.branches():
            named = branch.get("type", list) or [branch.get("type", str)]
            own = {name for name in named if name and isinstance(name, str)}
            if not (own := own or set(map(json_type, branch.get("enum", list)))):
                return set()
            types |= own
        return types | {"integer", "number"} if types & {"integer", "number"} else types

    def is_text(self) -> bool:
        """Whether it takes any string at all."""
        return any(b.keywords == {"type"} and "string" in b.types() for b in self.branches())

    def member(self, name: str) -> "Schema":
        for branch in self.branches():
            if name in (properties := branch.get("properties", dict)):
                return Schema(properties[name], self.root)
        return Schema(self.get("additionalProperties", dict), self.root)

    def item(self) -> "Schema":
        return Schema(
            next((items for b in self.branches() if (items := b.get("items", dict))), {}), self.root
        )


def _moved(node: Any) -> Any:
    """With references for a root that stands at "#/$defs/tool"."""
    if isinstance(node, list):
        return [_moved(item) for item in node]
    if not isinstance(node, Mapping):
        return node
    moved = {key: _moved(value) for key, value in node.items()}
    if isinstance(target := node.get("$ref"), str) and target.partition("/")[0] == "#":
        moved["$ref"] = "#/$defs/tool" + target[1:]
    return moved


def json_type(value: Any) -> str:
    names = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
    return names.get(type(value), "null")


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    strict: bool


def read_tools(descriptions: Any) -> dict[str, Tool]:
    """By name, from descriptions in OpenAI's shape or from bare functions."""
    tools: dict[str, Tool] = {}
    for index, description in enumerate(descriptions):
        function = description.get("function", description) if isinstance(description, Mapping) else None
        if not (isinstance(function, Mapping) and isinstance(name := function.get("name"), str) and name):
            raise InvalidRequest(
                f"tools[{index}] has no name. tools must be a list of dicts such as "
                '{"type": "function", "function": {"name": ..., "parameters": ...}}.'
            )
        if name in tools:
            raise InvalidRequest(f"Two tools have the same name, {name!r:.80}. Give each its own.")
        parameters = function.get("parameters") or {"properties": {}, "additionalProperties": False}
        if not isinstance(parameters, Mapping):
            raise InvalidRequest(f"The parameters of the tool {name!r:.80} must be a JSON schema, as a dict.")
        schema = {"type": "object", **parameters}
        tools[name] = Tool(name, Schema(schema, schema), bool(function.get("strict")))
    return tools
