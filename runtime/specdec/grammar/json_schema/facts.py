"""What can be told about a schema's values without compiling it. Each answer errs on the wide side."""

from collections.abc import Callable, Hashable
from typing import Any

from specdec.grammar.json_schema.document import TYPES, Schema, declared_types, identity, type_of


class Facts:
    """About the values that meet all of `schemas`. `spend` hears of the work, and may raise."""

    def __init__(self, schemas: list[Schema], spend: Callable[[int], None]) -> None:
        self._spend = spend
        self.nodes: list[dict[str, Any]] = []
        """The schemas, and all that they take in by "$ref" and "allOf"."""
        self.types = set(TYPES)
        self.values: dict[Hashable, Any] | None = None
        """By their identity, if they are listed."""
        self.required: set[str] = set()
        seen, pending = set(), list(schemas)
        for node in pending:
            if node is False:
                self.types.clear()
            if isinstance(node, dict) and id(node) not in seen:
                spend(10 + len(node.get("enum", ())) + len(node.get("required", ())))
                seen.add(id(node))
                self.nodes.append(node)
                pending += [node.get("$ref", True), *node.get("allOf", ())]
                self.types &= declared_types(node)
                self.required.update(node.get("required", ()))
                if "enum" in node:
                    listed = {identity(value): value for value in node["enum"]}
                    self.values = {k: v for k, v in listed.items() if self.values is None or k in self.values}
                    self.types &= set(map(type_of, self.values.values()))

    def declares(self, name: str) -> bool:
        return name in self.required or any(name in node.get("properties", ()) for node in self.nodes)

    def of_property(self, name: str) -> "Facts":
        schemas = []
        for node in self.nodes:
            otherwise = True if "patternProperties" in node else node.get("additionalProperties", True)
            schemas.append(node.get("properties", {}).get(name, otherwise))
        self._spend(len(schemas))
        return Facts(schemas, self._spend)

    def excludes(self, other: "Facts", depth: int = 2) -> bool:
        """Whether no value can meet both."""
        self._spend(5)
        if self.values is not None and other.values is not None:
            return self.values.keys().isdisjoint(other.values)
        shared = self.types & other.types
        if shared != {"object"} or depth == 0:
            return not shared
        names = sorted(self.required | other.required)
        return any(self.of_property(name).excludes(other.of_property(name), depth - 1) for name in names)
