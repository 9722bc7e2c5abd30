"""A run: it takes turns at making data and at training, and saves a usable model as it goes."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from specdec.errors import BundleError
from specdec_export.train import folder
from specdec_export.train.prompts import FilePrompts, InventedPrompts
from specdec_export.train.store import Record, Store, read_records, write_records

log = logging.getLogger("specdec.export")

_DATA_UNTIL = 0.8
_ANNEAL_FROM = 0.5
_WARMUP_STEPS = 8
_CHECKPOINT_SECONDS = 180
_POINTS = 10
_MEASURING_SHARE = 0.04
"""The curve has fewer points where they would take more than this share of the time."""
_SILENCE_SECONDS = 60


class Teacher(Protocol):
    """The target, which makes the data."""

    rows: int
    """How many prompts make one batch of data."""

    def rows_at_once(self, length: int) -> int:
        """How many texts of this length one call of `answer` may have."""

    def answer(
        self,
        prompts: Sequence[Sequence[int]],
        temperatures: Sequence[float],
        max_tokens: int,
        go_on: Callable[[int], bool],
    ) -> list[Record]:
        """Answer for as long as `go_on` allows. It is told how many tokens the work has come."""


class Learner(Protocol):
    """What is trained: a head or a draft model."""

    step_tokens: int
    reuse: int
    """Tokens trained on for each token made. A ratio of work holds however the machine's speed varies."""

    def start(self, records: Sequence[Record]) -> None:
        """Choose the first weights. A run calls either this or `resume`."""

    def state(self) -> dict[str, Any]: ...

    def resume(self, state: dict[str, Any]) -> None: ...

    def count(self, record: Record) -> None:
        """Called once for each record that joins the training set."""

    def backward(self, records: Sequence[Record]) -> float:
        """Compute the gradients, and return the loss."""

    def update(self, rate: float) -> None:
        """Apply the gradients, at this share of the full learning rate."""

    def acceptance(self, records: Sequence[Record]) -> list[float]:
        """For consecutive greedy draft tokens, the share accepted where all before them were."""

    def publish(self) -> None:
        """Write the model as it now is."""


class Run:
    """One training. It takes up the state in `work`, if there is any."""

    def __init__(
        self,
        teacher: Teacher,
        learner: Learner,
        prompts: FilePrompts | InventedPrompts,
        work: Path,
        cache_bytes: int,
        answer_tokens: int,
    ) -> None:
        self._teacher = teacher
        self._learner = learner
        self._prompts = prompts
        self._work = work
        self._answer_tokens = answer_tokens
        self._counts: dict[str, float] = dict.fromkeys(
            ("seconds", "cpu_seconds", "data_cpu_seconds", "tokens_made", "tokens_trained", "steps"), 0
        )
        self._curve: list[dict[str, Any]] = []
        uses = {}
        if (work / "state.pt").is_file():
            state = torch.load(work / "state.pt", map_location="cpu", weights_only=True)
            learner.resume(state)
            self._counts, self._curve, uses = (state[key] for key in ("counts", "curve", "uses"))
            log.info("Resuming after %.1f minutes.", self._counts["seconds"] / 60)
        self._store = Store(work, cache_bytes, uses)
        for name, records in self._store.files.items():
            if name not in uses:  # made after the last checkpoint
                self._count(records)
        self._reported = time.monotonic()
        self._random = np.random.default_rng(int(self._counts["steps"]))

    def train(self, seconds: float, began: float) -> list[dict[str, Any]]:
        """Train until this and earlier runs have taken `seconds`."""
        self._seconds, self._began = seconds, began - self._counts["seconds"]
        self._cpu_began = time.process_time() - self._counts["cpu_seconds"]
        if not self._store.files:
            self._make_data(until=0.3)
        held_out = self._held_out()
        if not self._counts["steps"]:
            self._learner.start(self._store.records)
        measured = saved = -float("inf")
        interval = 0.0
        while True:
            self._step()
            if self._progress() >= 1:
                self._measure(held_out)
                self._save()
                return self._curve
            starved = self._counts["tokens_trained"] >= self._learner.reuse * self._counts["tokens_made"]
            # A full store holds too little of a long run's data for the run to end on it alone.
            data_until = 1 if self._store.is_full else _DATA_UNTIL
            make_data = starved and self._progress() < data_until
            if (now := time.monotonic()) - measured >= interval:
                self._measure(held_out)
                measured = time.monotonic()
                interval = max(seconds / _POINTS, (measured - now) / _MEASURING_SHARE, 5)
            if measured > saved or time.monotonic() - saved >= _CHECKPOINT_SECONDS:
                self._save()
                saved = time.monotonic()
            if make_data:
                self._make_data(until=min(1, data_until + 0.03))

    def _progress(self) -> float:
        return (time.monotonic() - self._began) / self._seconds

    def _make_data(self, until: float) -> None:
        number = self._store.batches_made
        prompts = self._prompts.batch(number, self._teacher.rows, self._store.records)
        # Half of the answers are greedy. A prompt that comes round again needs a new answer.
        greedy = 0.8 if self._prompts.is_repeat(number, self._teacher.rows) else 0.0
        if records := self._answer(prompts, (greedy, 0.8), until, needed=not self._store.files):
            self._store.add(records)
            self._count(records)
            self._report(f"{self._counts['tokens_made']:,} tokens of data")

    def _held_out(self) -> list[Record]:
        path = self._work / "held-out.safetensors"
        if not path.is_file():
            prompts = self._prompts.held_out(self._store.records)
            write_records(path, self._answer(prompts, (0.0,), self._progress() + 0.2, needed=True))
        return read_records(path)

    def _answer(self, prompts: list[list[int]], heats: tuple[float, ...], until: float, needed: bool) -> Any:
        """Answers are cut short at the progress `until`, but `needed` ones not before a few tokens."""
        began, records = time.process_time(), list[Record]()
        rows = self._teacher.rows_at_once(max(map(len, prompts)) + self._answer_tokens)
        for first in range(0, len(prompts), rows):
            part = prompts[first : first + rows]
            least = min(map(len, part)) + 8 if needed and not records else 0

            def go_on(position: int, least: int = least) -> bool:
                self._report(f"answering prompts, at token {position}", _SILENCE_SECONDS)
                return position < least or self._progress() < until

            temperatures = [heats[row % len(heats)] for row in range(len(part))]
            records += self._teacher.answer(part, temperatures, self._answer_tokens, go_on)
        self._counts["data_cpu_seconds"] += time.process_time() - began
        return [record for record in records if len(record) > record.shared + 1]

    def _count(self, records: list[Record]) -> None:
        for record in records:
            self._learner.count(record)
            self._counts["tokens_made"] += len(record) - record.shared

    def _step(self) -> None:
        warmup = min(1, (self._counts["steps"] + 1) / _WARMUP_STEPS)
        anneal = min(1, max(0.02, (1 - self._progress()) / (1 - _ANNEAL_FROM)))
        records = self._store.draw(self._learner.step_tokens, self._random)
        self._loss = self._learner.backward(records)
        if not math.isfinite(self._loss):
            raise BundleError("The loss is no longer finite. Check that the target gives sound answers.")
        self._learner.update(warmup * anneal)
        self._counts["steps"] += 1
        self._counts["tokens_trained"] += sum(len(record) - record.shared for record in records)
        self._report(f"step {self._counts['steps']}, loss {self._loss:.2f}", _SILENCE_SECONDS)

    def _measure(self, held_out: list[Record]) -> None:
        """Add a point to the learning curve."""
        rates = self._learner.acceptance(held_out)
        self._read_clocks()
        point = {name: round(count, 1) for name, count in self._counts.items()}
        self._curve.append(point | {"loss": round(self._loss, 3), "acceptance": [round(r, 4) for r in rates]})
        held = ", ".join(f"{rate:.1%}" for rate in rates)
        self._report(f"step {point['steps']}, loss {self._loss:.2f}, held-out acceptance {held}")

    def _save(self) -> None:
        self._read_clocks()
        state = self._learner.state() | {
            "counts": self._counts,
            "curve": self._curve,
            "uses": self._store.uses,
        }
        folder.replace(self._work / "state.pt", lambda path: torch.save(state, path))
        self._learner.publish()
        folder.write_curve(self._work.parent, self._curve)

    def _read_clocks(self) -> None:
        self._counts["seconds"] = time.monotonic() - self._began
        self._counts["cpu_seconds"] = time.process_time() - self._cpu_began

    def _report(self, news: str, after_silence: float = 0) -> None:
        if time.monotonic() - self._reported >= after_silence:
            self._reported = time.monotonic()
            log.info(
                "%.1f of %.1f minutes: %s.", (self._reported - self._began) / 60, self._seconds / 60, news
            )
