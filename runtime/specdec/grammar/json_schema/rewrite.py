"""Says a schema in the keywords that llguidance has, and leaves two marks for scan.py."""

from collections.abc import Iterable, Iterator
from itertools import combinations, pairwise
from typing import Any

from specdec.grammar.json_schema import numbers, patterns
from specdec.grammar.json_schema.document import (
    BOUNDS,
    COUNTS,
    DEPENDENCIES,
    TYPES,
    Document,
    Schema,
    Unsupported,
    type_of,
)
from specdec.grammar.json_schema.evaluated import without_unevaluated
from specdec.grammar.json_schema.facts import Facts
from specdec.grammar.json_schema.regex_syntax import for_grammar

UNIQUE = "x-uniqueItems"
"""Marks an array, and llguidance ignores it. It lists the possible items, or is true."""
LONG = "x-longNumbers"
"""Lists the spellings of numbers that the grammar can hold only to a range around each."""
MAX_LISTED_ITEMS = 256
CONTAINS_WITHIN = 16
"""The item that "contains" asks for comes among so many first ones."""
MAX_WORK = 1_000_000
"""Roughly characters written. "not", "if" and "oneOf" copy their parts, so nesting them multiplies."""

_KEPT = ("type", "enum", "required", "multipleOf", *COUNTS)
_OPPOSITE_BOUND = dict(zip(BOUNDS, reversed(BOUNDS), strict=True))
_READ_WITH_ANOTHER = ("then", "else", "minContains", "maxContains")
_ABOUT_THE_REST = (
    "items",
    "additionalProperties",
    "propertyNames",
    "unevaluatedItems",
    "unevaluatedProperties",
)


class _TooMuchWork(Exception):
    pass


class Rewriter:
    def __init__(self, document: Document, checks_uniqueness: bool) -> None:
        self._document, self._checks_uniqueness = document, checks_uniqueness
        self._targets: list[Schema] = []
        self._numbers: dict[int, int] = {}  # a target's place in that list, by its id
        self._negating: set[int] = set()
        self._work = 0

    def run(self) -> dict[str, Any]:
        try:
            root = self._meets(self._document.root)
            definitions = {str(i): self._meets(target) for i, target in enumerate(self._targets)}  # it grows
        except _TooMuchWork:
            raise Unsupported('"oneOf", "not", "if" or the like makes too many cases') from None
        return (root if isinstance(root, dict) else {"allOf": [root]}) | {"$defs": definitions}

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > MAX_WORK:
            raise _TooMuchWork

    def _meets(self, node: Schema) -> Schema:
        """Keywords keep their order, which is the order of the properties that they name."""
        self._spend(20)
        if isinstance(node, bool):
            return node
        if (integers := numbers.few_long_integers(node)) is not None:
            node = {"enum": integers}
        kept: dict[str, Any] = {}
        further: list[Schema] = []
        for keyword, value in node.items():
            if keyword == "enum" and numbers.is_long(value):
                further.append(self._with_long_numbers(value))
            elif keyword in _KEPT:
                self._spend(len(str(value)))
                kept[keyword] = value
            elif keyword in BOUNDS:
                further.append(self._bound(node, keyword, value))
            elif keyword in ("items", "additionalProperties"):
                kept[keyword] = self._meets(value)
            elif keyword in ("allOf", "anyOf", "prefixItems"):
                kept[keyword] = list(map(self._meets, value))
            elif keyword == "properties":
                self._spend(sum(map(len, value)))
                kept[keyword] = {name: self._meets(schema) for name, schema in value.items()}
            elif keyword == "patternProperties":
                kept[keyword] = {self._pattern(name): self._meets(schema) for name, schema in value.items()}
            elif keyword == "$ref" and isinstance(value, dict):
                if id(value) not in self._numbers:
                    self._numbers[id(value)] = len(self._targets)
                    self._targets.append(value)
                kept[keyword] = f"#/$defs/{self._numbers[id(value)]}"
            elif keyword == "oneOf":
                kept |= self._one_of(node, "anyOf" not in node)
            elif keyword not in _READ_WITH_ANOTHER:
                try:
                    further.append(self._translated(node, keyword))
                except Unsupported as error:
                    if not self._document.options.get("lenient"):
                        raise self._document.refusal(node, keyword, f"is not supported: {error}") from None
        return _all([kept or True, *further])

    def _pattern(self, pattern: str) -> str:
        translated = for_grammar(pattern)
        self._spend(len(translated))
        return translated

    def _bound(self, node: dict[str, Any], keyword: str, number: int | float) -> Schema:
        held = _narrowed(node, **numbers.bound(keyword, number))
        self._spend(len(str(held)))
        return held

    def _with_long_numbers(self, values: list[Any]) -> Schema:
        self._spend(len(str(values)))
        short = [value for value in values if not numbers.is_long(value)]
        branches: list[Schema] = [{"enum": short}] if short else []
        ranges: dict[str, dict[str, Any]] = {}  # neighbours share one
        for value in filter(numbers.is_long, values):
            if isinstance(value, list):
                items = [{"enum": [item]} for item in value]
                whole = {"type": ["array"], "prefixItems": items, "minItems": len(items), "items": False}
                branches.append(self._meets(whole))
            elif isinstance(value, dict):
                fields = {"properties": {name: {"enum": [item]} for name, item in value.items()}}
                whole = {"type": ["object"], **fields, "required": [*value], "additionalProperties": False}
                branches.append(self._meets(whole))
            else:
                around = numbers.around(value)
                ranges.setdefault(str(around), around | {LONG: []})[LONG].append(numbers.spelling(value))
        return _any([*branches, *ranges.values()])

    def _translated(self, node: dict[str, Any], keyword: str) -> Schema:
        value = node[keyword]
        match keyword:
            case "$ref":
                return bool(value)
            case "not":
                return self._fails(value)
            case "pattern":
                self._spend(len(value))
                parts = patterns.without_look_ahead(value)
                if any(map(patterns.looks_around, parts)):
                    raise Unsupported("a grammar has no look-around, word boundary or back-reference")
                return _all(_narrowed(node, pattern=self._pattern(part)) for part in parts)
            case "format" if value in patterns.BESIDE_BUILT_IN:
                return _narrowed(node, format=value, pattern=patterns.BESIDE_BUILT_IN[value])
            case "format" if value in patterns.BUILT_IN_FORMATS:
                return _narrowed(node, format=value)
            case "format" if value == "ipvanyaddress":
                return _any(_narrowed(node, format=name) for name in ("ipv4", "ipv6"))
            case "format":  # any other is the validator's, or is not known and says nothing
                self._spend(len(patterns.FORMATS.get(value, "")))
                return _narrowed(node, pattern=patterns.FORMATS[value]) if value in patterns.FORMATS else True
            case "propertyNames":
                return self._names(value)
            case "uniqueItems":
                return self._unique(node) if value and node.get("maxItems", 2) > 1 else True
            case "contains":
                return self._contains(node)
            case "unevaluatedItems" | "unevaluatedProperties":
                return value in (True, {}) or self._meets(without_unevaluated(node, keyword, self._spend))
            case "if" | "dependencies" | "dependentRequired" | "dependentSchemas":
                return self._meets(_condition(node, keyword))
        raise Unsupported("it has no equivalent in a grammar")

    def _one_of(self, node: dict[str, Any], may_be_any_of: bool) -> dict[str, Any]:
        """Each branch, less the others that it may overlap."""
        branches = node["oneOf"]
        around: Schema = {k: node[k] for k in ("type", "required") if k in node}
        if self._document.options.get("coerce_one_of"):
            return {"oneOf": list(map(self._meets, branches))}
        facts = [Facts([branch, around], self._spend) for branch in branches]
        rewritten = [[self._meets(branch)] for branch in branches]
        try:
            for pair in _possible_overlaps(facts):
                for one, other in (pair, pair[::-1]):
                    rewritten[one].append(self._fails_beside(branches[other], facts[other], facts[one]))
        except Unsupported:  # llguidance may yet prove them disjoint, and else refuses
            return {"oneOf": [parts[0] for parts in rewritten]}
        exclusive = list(map(_all, rewritten))
        return {"anyOf": exclusive} if may_be_any_of else {"oneOf": [{"anyOf": exclusive}]}

    def _fails_beside(self, branch: Schema, facts: Facts, chosen: Facts) -> Schema:
        try:
            return self._fails(branch)
        except Unsupported:
            # It is enough to lack a property that only the other branch speaks of.
            if names := [name for name in sorted(facts.required) if not chosen.declares(name)]:
                return self._fails({"required": names})
            raise

    def _names(self, schema: Schema) -> Schema:
        facts = Facts([schema], self._spend)
        rules = [
            (k, v) for node in facts.nodes for k, v in node.items() if k not in ("type", "$ref", "allOf")
        ]
        said = dict(rules)
        allowed: dict[str, Any]
        if "string" not in facts.types:
            allowed = {}
        elif facts.values is not None and said.keys() == {"enum"}:
            allowed = {"properties": {name: True for name in facts.values.values() if isinstance(name, str)}}
        else:
            found = [value for keyword, value in rules if keyword == "pattern"]
            if not found and said.get("format") in patterns.FORMATS:
                found.append(patterns.FORMATS[said["format"]])
            if said.get("minLength") or "maxLength" in said:
                found.append(f"^{patterns.ANY}{{{said.get('minLength', 0)},{said.get('maxLength', '')}}}$")
            is_simple = said.keys() <= {"pattern", "format", "minLength", "maxLength"}
            if len(found) > 1 or len(said) < len(rules) or not is_simple:
                raise Unsupported('names can be held to just one of "enum", "pattern" and a length')
            if not found:
                return True
            allowed = {"patternProperties": {self._pattern(found[0]): True}}
        self._spend(len(str(allowed)))
        return allowed | {"additionalProperties": False}

    def _unique(self, node: dict[str, Any]) -> Schema:
        if not self._checks_uniqueness:
            raise Unsupported("it holds only where the JSON is the whole answer")
        facts = Facts([True if "prefixItems" in node else node.get("items", True)], self._spend)
        values = None if facts.values is None else list(facts.values.values())
        if values is None and facts.types == {"boolean"}:
            values = [False, True]
        for item in facts.nodes if values is None else ():
            low, high = item.get("minimum"), item.get("maximum")
            is_range = item.get("type") == ["integer"] and type(low) is type(high) is int
            if is_range and item["maximum"] - item["minimum"] < MAX_LISTED_ITEMS:
                values = list(range(item["minimum"], item["maximum"] + 1))
        if values is None or len(values) > MAX_LISTED_ITEMS:
            return _narrowed(node, **{UNIQUE: True})
        self._spend(len(str(values)))
        return _narrowed(node, maxItems=len(values), **{UNIQUE: values})

    def _contains(self, node: dict[str, Any]) -> Schema:
        wanted, least, most = node["contains"], node.get("minContains", 1), node.get("maxContains")
        if wanted in (True, {}):
            return {"minItems": least} | ({} if most is None else {"maxItems": most})
        if most == 0 == least:
            return {"items": self._fails(wanted)}
        if most is not None or least > 1:
            raise Unsupported('a grammar cannot count for "minContains" or "maxContains"')
        return least == 0 or _any(
            {"prefixItems": [*[True] * place, self._meets(wanted)], "minItems": place + 1}
            for place in range(min(node.get("maxItems", CONTAINS_WITHIN) or 1, CONTAINS_WITHIN))
        )

    def _fails(self, node: Schema) -> Schema:
        """The values that do not meet `node`."""
        self._spend(20)
        if isinstance(node, bool):
            return not node
        if id(node) in self._negating:
            raise Unsupported('a recursive "$ref" cannot be negated')
        self._negating.add(id(node))
        try:
            return _any(way for keyword in node for way in self._ways_to_fail(node, keyword))
        finally:
            self._negating.remove(id(node))

    def _ways_to_fail(self, node: dict[str, Any], keyword: str) -> Iterator[Schema]:
        value = node[keyword]
        self._spend(20)
        if keyword == "type" and ("integer" not in value or "number" in value):
            yield from ({"type": kind} for kind in TYPES if kind not in value)
        elif keyword == "enum" and not any(isinstance(item, list | dict) for item in value):
            self._spend(sum(10 + len(str(item)) ** 2 for item in value))
            yield from map(self._meets, _all_values_but(value))
        elif keyword in BOUNDS:
            yield self._meets({"type": ["number"], _OPPOSITE_BOUND[keyword]: value})
        elif keyword in COUNTS:
            opposite, count = ("max", value - 1) if keyword.startswith("min") else ("min", value + 1)
            yield count >= 0 and {"type": COUNTS[keyword], opposite + keyword[3:]: count}
        elif keyword == "required":
            self._spend(len(str(value)) + 40 * len(value))
            yield from ({"type": "object", "properties": {name: False}} for name in value)
        elif keyword == "properties":
            self._spend(sum(map(len, value)))
            for name, failing in zip(value, map(self._fails, value.values()), strict=True):
                yield failing and {"type": "object", "properties": {name: failing}, "required": [name]}
        elif keyword == "prefixItems":
            for place, failing in enumerate(map(self._fails, value)):
                self._spend(place)
                items = [*[True] * place, failing]
                yield failing and {"type": "array", "prefixItems": items, "minItems": len(items)}
        elif keyword == "contains" and node.get("minContains", 1) == 1 and "maxContains" not in node:
            yield {"type": "array", "items": self._fails(value)}
        elif keyword == "not":
            yield self._meets(value)
        elif keyword in ("$ref", "allOf"):
            yield from map(self._fails, value if keyword == "allOf" else [value])
        elif keyword in ("anyOf", "oneOf"):
            yield _all(map(self._fails, value))
            if keyword == "oneOf":
                yield from (_all(map(self._meets, pair)) for pair in combinations(value, 2))
        elif keyword == "if" or keyword in DEPENDENCIES:
            yield self._fails(_condition(node, keyword))
        elif keyword not in _READ_WITH_ANOTHER and not (keyword in _ABOUT_THE_REST and value in (True, {})):
            raise Unsupported(f'"{keyword}" cannot be negated in this form')


def _condition(node: dict[str, Any], keyword: str) -> Schema:
    """An "if" or a dependency, said with "anyOf" and "not" alone."""
    if keyword != "if":
        return {
            "allOf": [
                {"anyOf": [{"properties": {name: False}}, {"allOf": [{"required": [name]}, schema]}]}
                for name, schema in node[keyword].items()
            ]
        }
    test, then, otherwise = node["if"], node.get("then", True), node.get("else", True)
    if then is True:
        return otherwise is True or {"anyOf": [test, otherwise]}
    return {"anyOf": [{"allOf": [test, then]}, {"allOf": [{"not": test}, otherwise]}]}


def _possible_overlaps(facts: list[Facts]) -> Iterator[tuple[int, int]]:
    """Values or a shared property that tell all branches apart come first, since the pairs are many."""
    if _are_apart(facts):
        return
    if facts and all(each.types <= {"object"} for each in facts):
        for name in sorted(set.intersection(*(each.required for each in facts))):
            if _are_apart([each.of_property(name) for each in facts]):
                return
    yield from ((i, j) for i, j in combinations(range(len(facts)), 2) if not facts[i].excludes(facts[j]))


def _are_apart(facts: list[Facts]) -> bool:
    """Whether each lists its values, and no two share one."""
    listed = [key for each in facts for key in each.values or ()]
    return all(each.values is not None for each in facts) and len(listed) == len(set(listed))


def _all_values_but(values: list[Any]) -> Iterator[Schema]:
    for kind in TYPES:
        listed = [value for value in values if type_of(value) == kind]
        if not listed:
            yield {"type": [kind]}
        elif kind == "boolean":
            yield from ({"enum": [value]} for value in (False, True) if value not in listed)
        elif kind == "string":
            yield {"type": [kind], "pattern": patterns.all_but(listed)}
        elif kind == "number":
            for low, high in pairwise([None, *sorted(set(listed)), None]):
                bounds = {"type": [kind], "exclusiveMinimum": low, "exclusiveMaximum": high}
                yield {keyword: bound for keyword, bound in bounds.items() if bound is not None}


def _narrowed(node: dict[str, Any], **keywords: Any) -> dict[str, Any]:
    """With the node's type, which spares llguidance a case for every other."""
    return keywords | ({"type": node["type"]} if "type" in node else {})


def _all(schemas: Iterable[Schema]) -> Schema:
    parts = [schema for schema in schemas if schema is not True]
    return False if False in parts else {"allOf": parts} if len(parts) > 1 else parts[0] if parts else True


def _any(schemas: Iterable[Schema]) -> Schema:
    parts = [schema for schema in schemas if schema is not False]
    return True if True in parts else {"anyOf": parts} if len(parts) > 1 else parts[0] if parts else False
