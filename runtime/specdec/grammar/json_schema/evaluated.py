"""Says "unevaluatedProperties" and "unevaluatedItems" in other keywords."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

from specdec.grammar.json_schema.document import DEPENDENCIES, Schema, Unsupported

MAX_CASES = 32


class _Case(NamedTuple):
    """A value that meets `conditions` has at least what these schemas name evaluated."""

    conditions: tuple[Schema, ...] = ()
    evaluators: tuple[dict[str, Any], ...] = ()


def without_unevaluated(node: dict[str, Any], keyword: str, spend: Callable[[int], None]) -> Schema:
    """Cases may overlap: one that counts too little as evaluated is only stricter than the right one."""
    rest, branches = node[keyword], []
    for conditions, evaluators in _cases({k: v for k, v in node.items() if k != keyword}, spend):
        everything = "items" if keyword == "unevaluatedItems" else "additionalProperties"
        limit: Schema
        if any(everything in other or keyword in other for other in evaluators):
            limit = True
        elif keyword == "unevaluatedProperties":
            limit = {
                kind: {name: True for other in evaluators for name in other.get(kind, ())}
                for kind in ("properties", "patternProperties")
            } | {everything: rest}
        elif any("contains" in other for other in evaluators):
            raise Unsupported('"contains" cannot be combined with it')
        else:
            count = max(len(other.get("prefixItems", ())) for other in evaluators)
            limit = {"prefixItems": [True] * count, everything: rest}
        branches.append({"allOf": [*conditions, limit]})
    return {"anyOf": branches}


def _cases(node: Schema, spend: Callable[[int], None]) -> list[_Case]:
    spend(20)
    if isinstance(node, bool):
        return [_Case()]
    cases = [_Case((), (node,))]
    for choices in _choices(node, spend):
        if len(cases) * len(choices) > MAX_CASES:
            raise Unsupported('"anyOf", "oneOf" and "if" make too many cases')
        cases = [_Case(a[0] + b[0], a[1] + b[1]) for a, b in product(cases, choices)]
        spend(sum(len(case.evaluators) for case in cases))
    return cases


def _choices(node: dict[str, Any], spend: Callable[[int], None]) -> Iterator[list[_Case]]:
    def given(condition: Schema, *schemas: Schema) -> list[_Case]:
        cases = _cases({"allOf": schemas}, spend)
        return [_Case((condition, *conditions), evaluators) for conditions, evaluators in cases]

    for part in (*node.get("allOf", ()), *([node["$ref"]] if "$ref" in node else ())):
        yield _cases(part, spend)
    for branch in node.get("anyOf", ()):
        yield [_Case(), *given(branch, branch)]
    if "oneOf" in node:
        yield [case for branch in node["oneOf"] for case in given(branch, branch)]
    if "if" in node:
        otherwise = given({"not": node["if"]}, node["else"]) if "else" in node else [_Case()]
        yield [*given(node["if"], node["if"], node.get("then", True)), *otherwise]
    for keyword in DEPENDENCIES:
        for name, schema in node.get(keyword, {}).items():
            yield [_Case(), *given({"type": ["object"], "required": [name]}, schema)]
