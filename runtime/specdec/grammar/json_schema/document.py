"""Reads a schema of any draft: checks each keyword's form, drops annotations, and resolves references."""

from collections.abc import Hashable, Iterator
from typing import Any
from urllib.parse import unquote, urljoin

Schema = dict[str, Any] | bool

TYPES = ("null", "boolean", "number", "string", "array", "object")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
COUNTS = {
    f"{end}{what}": kind
    for what, kind in (("Length", "string"), ("Items", "array"), ("Properties", "object"))
    for end in ("min", "max")
}
_KEYWORDS: dict[str, tuple[str, str | None]] = {
    **dict.fromkeys(("not", "if", "then", "else"), ("a schema", None)),
    **dict.fromkeys(("allOf", "anyOf", "oneOf"), ("a list of schemas", None)),
    **dict.fromkeys(("$defs", "definitions"), ("an object of schemas", None)),
    **dict.fromkeys(("$ref", "$dynamicRef", "$recursiveRef"), ("a string", None)),
    **dict.fromkeys((*BOUNDS, "multipleOf"), ("a number", "number")),
    **dict.fromkeys(("pattern", "format"), ("a string", "string")),
    **dict.fromkeys(("items", "contains", "unevaluatedItems"), ("a schema", "array")),
    **dict.fromkeys(("minContains", "maxContains"), ("a count", "array")),
    **dict.fromkeys(("properties", "patternProperties"), ("an object of schemas", "object")),
    **dict.fromkeys(("additionalProperties", "unevaluatedProperties"), ("a schema", "object")),
    **dict.fromkeys(("dependencies", "dependentRequired"), ("an object of schemas", "object")),
    **{keyword: ("a count", kind) for keyword, kind in COUNTS.items()},
    "dependentSchemas": ("an object of schemas", "object"),
    "propertyNames": ("a schema", "object"),
    "required": ("a list of strings", "object"),
    "prefixItems": ("a list of schemas", "array"),
    "uniqueItems": ("a boolean", "array"),
    "type": ("a type's name, or a list of them", None),
    "enum": ("a list", None),
    "const": ("a value", None),
}
"""Each keyword's form, and the type of value that it is about. All others are annotations."""
DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")


class Unsupported(Exception):
    """Its message begins with a keyword."""


def is_constraint(keyword: str) -> bool:
    return keyword in _KEYWORDS and keyword not in ("$defs", "definitions")


def form_of(keyword: str) -> str:
    return _KEYWORDS[keyword][0]


def identity(value: Any) -> Hashable:
    """Equal for values that JSON Schema calls equal: 1 is 1.0, but is not true."""
    if isinstance(value, dict):
        return frozenset((name, identity(item)) for name, item in value.items())
    return ("array", *map(identity, value)) if isinstance(value, list) else (type_of(value), value)


def type_of(value: Any) -> str:
    kinds = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
    return kinds.get(type(value), "number")


def declared_types(node: dict[str, Any]) -> set[str]:
    """An integer counts as a number."""
    return {"number" if name == "integer" else name for name in node.get("type", TYPES)}


class Document:
    """In `root`, "type" is a list, "const" is an "enum", and "$ref" holds the schema that it refers to.

    It takes `source` over, and may change it.
    """

    def __init__(self, source: Any) -> None:
        top = source if isinstance(source, dict) else {}
        self.options: dict[str, Any] = top.get("x-guidance", {})
        if not isinstance(self.options, dict):
            raise Unsupported('"x-guidance" must be an object')
        dialect = str(top.get("$schema"))
        self._is_old, self._id = "/draft-0" in dialect, "id" if "/draft-04" in dialect else "$id"
        self._read: dict[int, dict[str, Any]] = {}  # by the id of the source's node
        self._paths: dict[int, str] = {}
        self._named: dict[str, Any] = {"": source}  # the source's nodes, by address
        self._dynamic: list[str] = []
        self._references: list[tuple[dict[str, Any], str, str, str]] = []
        self.root = self._schema(source, "", "#")
        for node, keyword, base, reference in self._references:  # it grows meanwhile
            target = self._resolve(node, keyword, base, reference)
            if keyword == "$ref":
                node[keyword] = target
            else:
                node["allOf"] = [*node.get("allOf", ()), {"$ref": target}]

    def refusal(self, node: Schema, keyword: str, problem: str) -> Unsupported:
        where = f" at {self._paths[id(node)][-120:]!r}" if id(node) in self._paths else ""
        return Unsupported(f'"{keyword}"{where} {problem}')

    def _schema(self, source: Any, base: str, path: str) -> Schema:
        if isinstance(source, bool):
            return source
        if not isinstance(source, dict):
            raise Unsupported(f"{path[-120:]!r} must be a schema: an object or a boolean")
        if id(source) in self._read:
            return self._read[id(source)]
        node = self._read[id(source)] = {}
        self._paths[id(node)], base = path, self._register(source, base)
        if "type" in source:
            node["type"] = self._value(node, "type", source["type"], base)
        for keyword, value in _modern(source):
            if keyword not in _KEYWORDS or _KEYWORDS[keyword][1] not in (None, *declared_types(node)):
                continue
            value = self._value(node, keyword, value, base)
            if keyword in ("$ref", "$dynamicRef"):
                self._references.append((node, keyword, base, value))
            if keyword in ("const", "enum"):
                values = [value] if keyword == "const" else value
                both = set(map(identity, node.get("enum", values)))
                node["enum"] = [item for item in values if identity(item) in both]
            elif is_constraint(keyword) and keyword != "$dynamicRef":
                node[keyword] = value
        return node

    def _value(self, node: dict[str, Any], keyword: str, value: Any, base: str) -> Any:
        form, path = form_of(keyword), f"{self._paths[id(node)]}/{keyword}"
        match form, value:
            case "a schema", _:
                return self._schema(value, base, path)
            case "a list of schemas", list():
                return [self._schema(item, base, f"{path}/{i}") for i, item in enumerate(value)]
            case "an object of schemas", dict():
                if keyword in DEPENDENCIES:
                    value |= {name: {"required": v} for name, v in value.items() if isinstance(v, list)}
                return {name: self._schema(item, base, f"{path}/{name}") for name, item in value.items()}
            case "a count", int() | float() if value >= 0 and value % 1 == 0 and type(value) is not bool:
                return int(value)
            case "a number", int() | float() if keyword == "multipleOf" and not value > 0:
                form = "a number above zero"
            case "a number", int() | float() if type(value) is not bool and value - value == 0:
                return value
            case "a list of strings", list() if all(isinstance(item, str) for item in value):
                return value
            case ("a string", str()) | ("a boolean", bool()) | ("a list", list()) | ("a value", _):
                return value
            case _ if keyword == "type":
                names = value if isinstance(value, list) else [value]
                if all(name in (*TYPES, "integer") for name in names):
                    return names
        raise self.refusal(node, keyword, f"must be {form}, not {repr(value)[:60]}")

    def _register(self, source: dict[str, Any], base: str) -> str:
        """Note the addresses of `source`. Returns the base of the references within it."""
        anchors = [source.get("$anchor"), source.get("$dynamicAnchor")]
        if isinstance(name := source.get(self._id), str) and not (self._is_old and "$ref" in source):
            address, _, fragment = name.partition("#")
            anchors.append(fragment)
            if address:
                base = _joined(base, address, self._id)
                self._named[base] = source
        self._named |= {f"{base}#{anchor}": source for anchor in anchors if anchor}
        if "$dynamicAnchor" in source:
            self._dynamic.append(source["$dynamicAnchor"])
        return base

    def _resolve(self, node: dict[str, Any], keyword: str, base: str, reference: str) -> Schema:
        address, _, fragment = reference.partition("#")
        base, fragment = _joined(base, address, keyword), unquote(fragment)
        if keyword == "$dynamicRef" and self._dynamic.count(fragment) > 1:
            raise self.refusal(node, keyword, "has several possible targets")
        try:
            if fragment and not fragment.startswith("/"):
                return self._schema(self._named[f"{base}#{fragment}"], base, reference)
            target = self._named[base]
            for step in fragment.split("/")[1:]:
                name = step.replace("~1", "/").replace("~0", "~")
                target = target[int(name) if isinstance(target, list) else name]
        except (LookupError, TypeError, ValueError):
            problem = f"names {reference[:100]!r}, which is not in this schema (nothing is fetched)"
            raise self.refusal(node, keyword, problem) from None
        return self._schema(target, base, reference)


def _joined(base: str, address: str, keyword: str) -> str:
    try:
        joined = urljoin(base, address)
    except ValueError:
        joined = ""
    if len(joined) > 2000 or (address and not joined):
        raise Unsupported(f'"{keyword}" has a bad address: {address[:100]!r}')
    return joined


def _modern(source: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The keywords, with older drafts' tuples and exclusive bounds in today's form."""
    is_tuple = isinstance(source.get("items"), list)
    for keyword, value in source.items():
        if is_tuple and keyword in ("items", "additionalItems"):
            yield "prefixItems" if keyword == "items" else "items", value
        elif keyword.startswith("exclusiveM") and isinstance(value, bool):
            if value and (bound := keyword.removeprefix("exclusive").lower()) in source:
                yield keyword, source[bound]
        else:
            yield keyword, value
