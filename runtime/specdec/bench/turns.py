"""Contenders take turns on each prompt, so that a change in the machine's load falls on all alike."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from specdec.bench.prompts import Question
from specdec.bench.worker import Worker

WARM_UP = "Describe how a bicycle's gears work."
WARM_UP_TOKENS = 24
SETTLE_SECONDS = 0.1
"""A thread pool spins for a moment after its last job. That should not be on the next contender's time."""


class DraftCounts(NamedTuple):
    """One drafter's counts. The last two are of the draft tokens that opened a round's draft."""

    drafted: int
    accepted: int
    first_drafted: int
    first_accepted: int


@dataclass(frozen=True)
class Timing:
    token_ids: list[int]
    time_to_first_token: float
    decode_seconds: float
    """From the first token to the last."""
    rounds: int | None = None
    drafted: int = 0
    accepted: int = 0
    peak_memory: int | None = None
    guesses: dict[str, DraftCounts] = field(default_factory=dict)


@dataclass(frozen=True)
class Run:
    mode: str
    task: str
    question: int
    prompt_tokens: int
    timing: Timing


class Contender(Protocol):
    def run(self, prompt: list[int], max_tokens: int) -> Timing: ...


@dataclass(frozen=True)
class Mode:
    """One of our engines with one set of options."""

    worker: Worker
    options: dict[str, Any]

    def run(self, prompt: list[int], max_tokens: int) -> Timing:
        result, memory = self.worker.generate(prompt, self.options | {"max_tokens": max_tokens})
        stats, tokens = result.stats, result.token_ids
        seconds = (len(tokens) - 1) / stats.tokens_per_second if stats.tokens_per_second else 0.0
        counts = stats.drafted_by, stats.accepted_by, stats.first_drafted_by, stats.first_accepted_by
        guesses = {name: DraftCounts(*(count.get(name, 0) for count in counts)) for name in stats.drafted_by}
        return Timing(
            tokens,
            stats.time_to_first_token,
            seconds,
            stats.rounds,
            stats.drafted,
            stats.accepted,
            memory,
            guesses,
        )


def take_turns(
    contenders: Mapping[str, Contender],
    prompts: Sequence[tuple[Question, list[int]]],
    max_tokens: int,
    warm_up: list[int] | None,
) -> Iterator[Run]:
    """Each prompt has another contender go first. `warm_up` is run once by each, untimed."""
    names = list(contenders)
    if warm_up:
        for contender in contenders.values():
            contender.run(warm_up, min(WARM_UP_TOKENS, max_tokens))
    for index, (question, ids) in enumerate(prompts):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            time.sleep(SETTLE_SECONDS)
            yield Run(name, question.task, question.number, len(ids), contenders[name].run(ids, max_tokens))
