"""Runs as Markdown tables, a row for each task."""

from collections.abc import Callable, Sequence

import click

from specdec.bench.summary import Row, cell, complete, ratio, summarise, table
from specdec.bench.turns import Run

from .race import CONTENDERS, DISTILLED

Figures = dict[str, dict[str, Row]]
"""By task, then by contender."""


def figures(runs: Sequence[Run]) -> Figures:
    names = [name for name in CONTENDERS if any(run.mode == name for run in runs)]
    if not (runs := complete(runs, names)):
        raise click.ClickException("No prompt was answered by every contender. Go on with `run --resume`.")
    by_task: Figures = {}
    for row in summarise(runs, names, baseline=names[0]):
        by_task.setdefault(row.task, {})[row.mode] = row
    return by_task


def markdown(by_task: Figures) -> str:
    names = list(next(iter(by_task.values())))
    # Greedy specdec meets every greedy rival. A sampled mode meets plain decoding, sampled too if that ran.
    rivals = [name for name in names if not name.startswith(("specdec", "plain-"))]
    pairs = [(ours, other) for ours in ("specdec", DISTILLED) for other in rivals]
    pairs += [(ours, "specdec") for ours in (DISTILLED, "specdec-int8-cache", "specdec-sampled")]
    plain = "plain-sampled" if "plain-sampled" in names else "plain"
    pairs += [("off", "plain"), ("specdec-fixed", "plain")]
    pairs += [("specdec-sampled", plain), ("specdec-seeded", plain)]
    pairs = [pair for pair in pairs if set(pair) <= set(names)]

    def section(title: str, value: Callable[[Row], float | None], form: str) -> str:
        header = ["task", "prompts", *names, *(f"{ours} / {other}" for ours, other in pairs)]
        lines = [
            [task, str(rows[names[0]].prompts)]
            + [cell(value(rows[name]), form) for name in names]
            + [cell(ratio(value(rows[ours]), value(rows[other])), "{:.2f}x") for ours, other in pairs]
            for task, rows in by_task.items()
        ]
        return f"{title}\n\n{table(header, lines, labels=1)}"

    sections = [
        section("Tokens a second while decoding", lambda row: row.tokens_per_second, "{:.1f}"),
        section("Seconds to the first token", lambda row: row.time_to_first_token, "{:.3f}"),
        section("Tokens a second over the whole request", lambda row: row.whole_tokens_per_second, "{:.1f}"),
    ]
    details = [
        [
            name,
            cell(row.tokens_per_round, "{:.2f}"),
            cell(row.acceptance, "{:.0%}"),
            cell(ratio(row.peak_memory, 1e9), "{:.2f} GB"),
        ]
        for name, row in list(by_task.values())[-1].items()
    ]
    sections.append(table(["contender", "tokens a round", "accepted", "peak memory"], details, labels=1))
    return "\n\n".join(sections)
