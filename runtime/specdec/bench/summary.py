"""From runs to figures. Rates are totals over totals, so a short answer weighs no more than its tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from specdec.bench.turns import DraftCounts, Run, Timing

OVERALL = "overall"
WORTH_KEEPING = 1.03
"""A draft model costs memory and loading time, so it has to beat lookup by more than noise."""


@dataclass(frozen=True)
class Row:
    task: str
    mode: str
    prompts: int
    tokens_per_second: float | None
    speed_up: float | None
    tokens_per_round: float | None
    acceptance: float | None
    time_to_first_token: float
    peak_memory: int | None
    whole_tokens_per_second: float | None
    """With the time to the first token counted too."""


@dataclass(frozen=True)
class DrafterRow:
    """What one drafter did in one mode, over all prompts."""

    mode: str
    drafter: str
    drafted: int
    acceptance: float | None
    first_drafted: int
    first_acceptance: float | None
    share_of_tokens: float | None
    """The share of the answers' tokens that were its draft tokens."""


@dataclass(frozen=True)
class Verdict:
    keep: str | None
    """The mode of the draft to keep, or None if lookup alone is the better choice."""
    best: str
    gain: float
    """The best draft's speed over that of lookup alone."""


def complete(runs: Sequence[Run], modes: Sequence[str]) -> list[Run]:
    """Only the prompts that every mode has answered: what is fair to compare after a cut."""
    done = {(run.question, run.mode) for run in runs}
    return [run for run in runs if all((run.question, mode) in done for mode in modes)]


def summarise(runs: Sequence[Run], modes: Sequence[str], baseline: str) -> list[Row]:
    """A row for each task and mode, and then one for each mode over all tasks."""
    tasks = [
        (task, [run for run in runs if run.task == task]) for task in dict.fromkeys(r.task for r in runs)
    ]
    rows = []
    for task, group in [*tasks, (OVERALL, list(runs))]:
        base = speed([run.timing for run in group if run.mode == baseline])
        for mode in modes:
            timings = [run.timing for run in group if run.mode == mode]
            rate = speed(timings)
            rows.append(
                Row(
                    task,
                    mode,
                    prompts=len(timings),
                    tokens_per_second=rate,
                    speed_up=ratio(rate, base),
                    tokens_per_round=ratio(
                        sum(len(t.token_ids) for t in timings), sum(t.rounds or 0 for t in timings)
                    ),
                    acceptance=ratio(sum(t.accepted for t in timings), sum(t.drafted for t in timings)),
                    time_to_first_token=fmean(t.time_to_first_token for t in timings),
                    peak_memory=max(t.peak_memory or 0 for t in timings) or None,
                    whole_tokens_per_second=ratio(
                        sum(len(t.token_ids) for t in timings),
                        sum(t.time_to_first_token + t.decode_seconds for t in timings),
                    ),
                )
            )
    return rows


def summarise_drafters(runs: Sequence[Run], modes: Sequence[str]) -> list[DrafterRow]:
    """A row for each mode and each drafter that drafted in it."""
    rows = []
    for mode in modes:
        timings = [run.timing for run in runs if run.mode == mode]
        tokens = sum(len(timing.token_ids) for timing in timings)
        for name in sorted({name for timing in timings for name in timing.guesses}):
            counts = [timing.guesses[name] for timing in timings if name in timing.guesses]
            total = DraftCounts(*map(sum, zip(*counts, strict=True)))
            rows.append(
                DrafterRow(
                    mode,
                    name,
                    drafted=total.drafted,
                    acceptance=ratio(total.accepted, total.drafted),
                    first_drafted=total.first_drafted,
                    first_acceptance=ratio(total.first_accepted, total.first_drafted),
                    share_of_tokens=ratio(total.accepted, tokens),
                )
            )
    return rows


def speed(timings: Sequence[Timing]) -> float | None:
    """Tokens a second while decoding. The first token of each answer belongs to the prefill."""
    timed = [timing for timing in timings if timing.decode_seconds]
    return ratio(sum(len(t.token_ids) - 1 for t in timed), sum(t.decode_seconds for t in timed))


def ratio(value: float | None, base: float | None) -> float | None:
    return value / base if value is not None and base else None


def differing(runs: Sequence[Run], mode: str, reference: str) -> list[int]:
    """The questions on which `mode` gave other tokens than `reference`."""
    expected = {run.question: run.timing.token_ids for run in runs if run.mode == reference}
    return [
        run.question for run in runs if run.mode == mode and run.timing.token_ids != expected[run.question]
    ]


def choose_draft(speeds: Mapping[str, float], lookup_speed: float) -> Verdict:
    best = max(speeds, key=speeds.__getitem__)
    gain = speeds[best] / lookup_speed
    return Verdict(best if gain >= WORTH_KEEPING else None, best, gain)


def table(header: Sequence[str], rows: Sequence[Sequence[str]], labels: int = 2) -> str:
    """Markdown that also reads well as it is. The first `labels` columns are words, and the rest numbers."""
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * width if i < labels else "-" * (width - 1) + ":" for i, width in enumerate(widths)]
    return "\n".join(
        "| "
        + " | ".join(
            cell.ljust(width) if i < labels else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(line, widths, strict=True))
        )
        + " |"
        for line in (header, rule, *rows)
    )


def cell(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)
