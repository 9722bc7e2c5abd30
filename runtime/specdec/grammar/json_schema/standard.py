"""A schema of any draft, said in draft 2020-12 for the validator. The same values meet both."""

from typing import Any

from specdec.grammar.json_schema import patterns
from specdec.grammar.json_schema.document import DEPENDENCIES, Document, Schema, Unsupported, form_of
from specdec.grammar.json_schema.regex_syntax import in_rust_syntax

MAX_PATTERN_LENGTH = 100_000
"""Characters in all the patterns of a schema."""

_NOTHING: dict[str, Any] = {"not": True}


class Standardizer:
    """The result has no annotations, and each reference leads to its own "$defs"."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._targets: list[Schema] = []
        self._numbers: dict[int, int] = {}  # a target's place in that list, by its id
        self._pattern_length = 0

    def run(self) -> dict[str, Any]:
        root = self._schema(self._document.root)
        definitions = {str(i): self._schema(target) for i, target in enumerate(self._targets)}  # it grows
        return {"allOf": [root], "$defs": definitions}

    def _schema(self, node: Schema) -> Schema:
        if isinstance(node, bool):
            return node
        schema: dict[str, Any] = {}
        further = []
        for keyword in node:
            for part in self._parts(node, keyword):
                if part.keys() & schema.keys() or "allOf" in part:
                    further.append(part)
                else:
                    schema |= part
        return schema | ({"allOf": further} if further else {})

    def _pattern(self, pattern: str) -> str:
        self._pattern_length += len(pattern)
        if self._pattern_length > MAX_PATTERN_LENGTH:
            raise Unsupported(f'"pattern" has more than {MAX_PATTERN_LENGTH} characters in all')
        return in_rust_syntax(pattern)

    def _parts(self, node: dict[str, Any], keyword: str) -> list[dict[str, Any]]:
        value = node[keyword]
        match keyword:
            case "$ref":
                if id(value) not in self._numbers:
                    self._numbers[id(value)] = len(self._targets)
                    self._targets.append(value)
                return [{"$ref": f"#/$defs/{self._numbers[id(value)]}"}]
            case "$recursiveRef":
                raise self._document.refusal(node, keyword, 'is not supported: use "$ref"')
            case "type" | "enum" | "anyOf" | "oneOf" if not value:
                return [_NOTHING]
            case "allOf" | "prefixItems" if not value:
                return []
            case "type" | "required":
                return [{keyword: list(dict.fromkeys(value))}]
            case "pattern":
                return [{keyword: self._pattern(value)}]
            case "patternProperties":
                # Two spellings of one pattern become one name.
                merged: dict[str, list[Schema]] = {}
                for pattern, schema in value.items():
                    merged.setdefault(self._pattern(pattern), []).append(self._schema(schema))
                return [{keyword: {pattern: {"allOf": schemas} for pattern, schemas in merged.items()}}]
            case "format" if value == "ipvanyaddress":
                return [{"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]}]
            case "format" if value in patterns.FURTHER_FORMATS:
                return [{"pattern": patterns.FURTHER_FORMATS[value]}]
        match form_of(keyword):
            case "a schema":
                value = self._schema(value)
            case "a list of schemas":
                value = list(map(self._schema, value))
            case "an object of schemas":
                value = {name: self._schema(schema) for name, schema in value.items()}
        return [{"dependentSchemas" if keyword in DEPENDENCIES else keyword: value}]
