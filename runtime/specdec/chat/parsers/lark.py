"""Writing the grammar of tool calls in llguidance's Lark."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from specdec.chat.parsers.tools import Schema, Tool, json_type
from specdec.errors import InvalidRequest

SPACE = "SPACE?"
"""Room for a line break and an indent, and no more: a small model may write white space for ever."""

MAX_SCHEMA_WORK = 2_000_000
"""Characters of schemas read and written. An argument with a "$ref" brings its tool's whole schema along."""

_MAX_SPELLED_DEPTH = 8
_LISTING = {"type", "enum", "const"}
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties"}


class Lark:
    """Collects rules. Each method returns an expression to use in further ones."""

    def __init__(
        self,
        added_tokens: Mapping[str, int],
        held: Callable[[Tool], bool],
        prepare_schema: Callable[[Any], Mapping[str, object]],
        long_number_mark: str,
    ) -> None:
        """`held` says whether a tool's arguments must follow its schema.

        `prepare_schema` rewrites a JSON schema in the keywords that llguidance has. It leaves
        `long_number_mark` at a listed number that llguidance would not write exactly.
        """
        self._added = added_tokens
        self._held = held
        self._prepare_schema = prepare_schema
        self._long_number_mark = long_number_mark
        self._lines = [r"SPACE: / {1,2}|\n{1,2} {0,16}/"]
        self._names: dict[tuple[str, str], str] = {}
        self._work = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, expression: str, prefix: str = "r", options: str = "") -> str:
        if (prefix, expression) not in self._names:
            self._names[prefix, expression] = name = f"{prefix}{len(self._lines)}"
            self._lines.append(f"{name}{options}: {expression}")
        return self._names[prefix, expression]

    def any_of(self, expressions: list[str]) -> str:
        return self.rule(" | ".join(expressions))

    def markup(self, text: str) -> str:
        """Fixed text, in which a marker that has a token of its own is that token."""
        return " ".join(
            f"<[{self._added[p]}]>" if p in self._added else literal(p) for p in self._parts(text)
        )

    def _parts(self, text: str) -> list[str]:
        """`text`, cut at the markers that have a token. DeepSeek has one for a word inside its tags."""
        found = re.findall(r"(?=(<[^<>]+>|\[[A-Z_]+\]|｜\w+｜))", text)
        tokens = "|".join(re.escape(marker) for marker in found if marker in self._added)
        return [part for part in (re.split(f"({tokens})", text) if tokens else [text]) if part]

    def text_before(self, closer: str) -> str:
        """Any text, and `closer` after it."""
        first, *rest = self._parts(closer)
        if first not in self._added and not rest:
            return self.rule(f"/(?s:.*)/ {literal(closer)}", "text", "[lazy]")
        if first not in self._added:  # only the token after it shows that the text has ended
            free = self.rule(f"/(?s:.*)/ {literal(first)} & ~(/(?s:.*)/ {literal(closer)} /(?s:.*)/)", "TEXT")
            return f"{free} {self.markup(''.join(rest))}"
        free = self.rule(f"/(?s:.*)/ & ~(/(?s:.*)/ {literal(closer)} /(?s:.*)/)", "TEXT")
        return f"{free}? {self.markup(closer)}"

    def parameters(self, tool: Tool) -> Schema:
        """The schema that the tool's arguments are held to."""
        return tool.parameters if self._held(tool) else Schema({"type": "object"})

    def json(self, schema: Schema, depth: int = 0) -> str:
        alone = schema.standing_alone()
        self._counted(alone)
        prepared = self._counted(self._prepare_schema(alone))
        is_inexact = self._long_number_mark in prepared and depth < _MAX_SPELLED_DEPTH
        return self.rule((is_inexact and self._spelled_out(schema, depth + 1)) or f"%json {prepared}")

    def _spelled_out(self, schema: Schema, depth: int) -> str | None:
        """One level of a plain schema in Lark itself, so that its listed values become literal text."""

        def member(key: str, value: Schema) -> str:
            name = literal(key) if key.startswith('"') else f'"\\"" {key} "\\""'  # a literal, or a regex
            return f'{name} ":" {SPACE} {self.json(value, depth)}'

        keywords, comma = schema.keywords, f'"," {SPACE}'
        if keywords - {"type"} in ({"enum"}, {"const"}):
            values = schema.get("enum", list) if "enum" in keywords else [schema.node["const"]]
            return " | ".join(literal(json.dumps(value, ensure_ascii=False)) for value in values)
        if keywords == {"$ref"} and (target := schema.resolve(schema.get("$ref", str))).node:
            return self.json(target, depth)
        if keywords == {"anyOf"}:
            return " | ".join(
                self.json(Schema(part, schema.root), depth) for part in schema.get("anyOf", list)
            )
        if keywords == {"type", "items"} and schema.get("type", str) == "array" and schema.item().node:
            item = self.json(schema.item(), depth)
            return f'"[" {SPACE} ({item} ({comma} {item})* {SPACE})? "]"'
        # `members` leaves no room for further properties beside listed ones.
        if is_plain_object(schema) and not (
            schema.get("properties", dict) and schema.node.get("additionalProperties")
        ):
            return f'"{{" {SPACE} {self.members(schema, member, comma, sort=False)} {SPACE} "}}"'
        return None

    def _counted(self, schema: Mapping[str, object]) -> str:
        text = json.dumps(schema)
        self._work += len(text)
        if self._work > MAX_SCHEMA_WORK:
            raise InvalidRequest("they are too large. Offer fewer tools, or shorten their parameters.")
        return text

    def python_or_json(self, schema: Schema) -> str:
        """A value in JSON, or Python's word for it."""
        words = {"boolean": ['"True"', '"False"'], "null": ['"None"']}
        kinds = {
            kind for branch in schema.branches() if branch.keywords == {"type"} for kind in branch.types()
        }
        return self.any_of([self.json(schema), *(w for kind in sorted(kinds) for w in words.get(kind, ()))])

    def unquoted(
        self, schema: Schema, opening: str, closer: str, padding: str = "", *, with_null: bool = True
    ) -> str | None:
        """A string between two markers, if the schema takes any text or lists its choices.

        `with_null` says that null stands between the same markers.
        """
        if schema.is_text():
            return f"{self.markup(opening + padding)} {self.text_before(closer)}"
        if not (choices := _listed_strings(schema)):
            return None
        texts = [text for text in choices if text is not None]
        if with_null and None in choices:
            texts += ["null", "None"]
        listed = self.any_of([literal(padding + text + padding) for text in texts])
        return f"{self.markup(opening)} {listed} {self.markup(closer)}"

    def arguments(
        self,
        tool: Tool,
        member: Callable[[str, Schema], str],
        between: str,
        spell: Callable[[str], str] = str,
        sort: bool = False,
    ) -> str:
        """A call's arguments, in a form with a syntax of its own.

        `spell` says how the form writes a name, and `member` gets the expression of that.
        """
        schema = self.parameters(tool)
        if (beyond := schema.keywords - _PLAIN_OBJECT) and tool.strict:
            raise InvalidRequest(
                f"The parameters of the tool {tool.name!r:.80} have {min(beyond)!r:.40} at their top. This "
                "model's calls cannot be held to that. Move it into a property, or leave strict out."
            )
        return self.members(schema, member, between, sort, spell)

    def members(
        self,
        schema: Schema,
        member: Callable[[str, Schema], str],
        between: str,
        sort: bool,
        spell: Callable[[str], str] = str,
    ) -> str:
        properties, required = schema.get("properties", dict), schema.get("required", list)
        others = schema.node.get("additionalProperties", True)
        if not properties and not required and others is not False:
            one = self.rule(member(r"/[\w.$-]{1,128}/", Schema(others, schema.root)))
            return f"({one} ({between} {one})*)?"
        names = list(dict.fromkeys([*properties, *map(str, required)]))
        # Built from the back: `first` is what may stand at the start, and `rest` what may follow a member.
        first, rest = '""', ""
        for name in reversed(sorted(names, key=str.lower) if sort else names):
            one = self.rule(member(literal(spell(name)), schema.member(name)))
            first = self.rule(f"{one} {rest}" + ("" if name in required else f" | {first}"))
            rest = self.rule(f"({between} {one}){'' if name in required else '?'} {rest}")
        return first


def is_plain_object(schema: Schema) -> bool:
    return schema.get("type", str) == "object" and schema.keywords <= _PLAIN_OBJECT


def _listed_strings(schema: Schema) -> list[str | None]:
    """All values of a schema that lists some strings, and perhaps allows null. Empty for any other schema."""
    if not (schema.keywords <= _LISTING or schema.keywords in ({"$ref"}, {"anyOf"})):
        return []
    values = []
    for branch in schema.branches():
        match sorted(branch.keywords - {"type"}):
            case ["enum"]:
                listed = branch.get("enum", list)
            case ["const"]:
                listed = [branch.node["const"]]
            case [] if branch.types() == {"null"}:
                listed = [None]
            case _:
                return []
        values += [value for value in listed if not branch.types() or json_type(value) in branch.types()]
    return values if set(map(json_type, values)) - {"null"} == {"string"} else []


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
