"""Keeps the outcomes under both extras in results.json, and writes the manual's table from them."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

RESULTS = Path(__file__).with_name("results.json")
MANUAL = Path(__file__).parents[3] / "docs" / "models.md"
START, END = "<!-- model_survey: start -->", "<!-- model_survey: end -->"

Outcomes = Mapping[str, tuple[str, str]]
"""The graph and the reason, by model type."""

_GRAPHS = {
    "wrong": "**wrong logits**",
    "fused": "fused",
    "optimum": "Optimum's",
    "refused": "refused",
    "untried": "not tried",
}
"""A type is listed under the first of these that either extra gives it."""


def update(version: str, outcomes: Outcomes, known: Collection[str]) -> None:
    """`known` are all the types of this release of transformers. Those not run keep their result."""
    results = json.loads(RESULTS.read_bytes()) if RESULTS.exists() else {}
    major = version.partition(".")[0]
    earlier = results.get(major, {}).get("types", {})
    merged = earlier | {name: (graph, _short(reason)) for name, (graph, reason) in outcomes.items()}
    results[major] = {"version": version, "types": {name: merged[name] for name in known if name in merged}}
    lines = json.dumps(results, sort_keys=True).replace("], ", "],\n")
    RESULTS.write_text(f"{lines}\n", encoding="utf-8")
    before, _, rest = MANUAL.read_text(encoding="utf-8").partition(START)
    MANUAL.write_text(f"{before}{START}\n{render()}\n{END}{rest.partition(END)[2]}", encoding="utf-8")


def render() -> str:
    results = json.loads(RESULTS.read_bytes())
    by_release = {major: results[major]["types"] for major in sorted(results, reverse=True)}
    rows: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name in sorted({name for types in by_release.values() for name in types}):
        own = {major: types[name] for major, types in by_release.items() if name in types}
        graph, reason = min(own.values(), key=lambda outcome: list(_GRAPHS).index(outcome[0]))
        majors = [major for major, outcome in own.items() if outcome[0] in (graph, "untried")]
        mark = f" ({majors[0]})" if graph == "fused" and len(majors) < len(by_release) else ""
        rows[graph, reason].append(f"`{name}`{mark}")
    order = sorted(rows, key=lambda row: (list(_GRAPHS).index(row[0]), -len(rows[row]), row[1]))
    totals = {graph: sum(len(rows[row]) for row in rows if row[0] == graph) for graph in _GRAPHS}
    versions = " and ".join(results[major]["version"] for major in sorted(results))
    counts = ", ".join(f"{_GRAPHS[graph]} {total}" for graph, total in totals.items() if total)
    lines = [
        f"Under transformers {versions}: {counts}.",
        "",
        "| graph | why not fused | `model_type` |",
        "|---|---|---|",
    ]
    lines += [f"| {_GRAPHS[graph]} | {why} | {', '.join(rows[graph, why])} |" for graph, why in order]
    return "\n".join(lines)


def _short(reason: str) -> str:
    """A refusal without its cure, its details or the module's name, so that like ones share a row."""
    reason = re.sub(r"^.*?(cannot be exported: |Optimum graph, since )", "", reason)
    reason = re.sub(r"^'\w+'( \([\w-]+\))?", "it", reason)
    reason = re.sub(r"^[\w.]+ \(\w+\)", "a module", reason)
    reason = re.sub(r"^on the way to \S+", "between its modules", reason)
    return re.split(r", and |: | \(|\. |\.$", reason)[0]
