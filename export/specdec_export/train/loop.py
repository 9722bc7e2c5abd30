"""A run: it takes turns at making data and at training, and saves a usable head as it goes."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from specdec.errors import BundleError
from specdec_export.train import folder
from specdec_export.train.kinds import Kind
from specdec_export.train.muon import Muon
from specdec_export.train.network import attention_heads
from specdec_export.train.prompts import FilePrompts, InventedPrompts
from specdec_export.train.store import Record, Store, read_records, write_records
from specdec_export.train.target import Target

log = logging.getLogger("specdec.export")

_REUSE = 3
"""Tokens trained on for each token made. A ratio of work holds however the machine's speed varies."""
_DATA_UNTIL = 0.8
_ANNEAL_FROM = 0.5
_LEARNING_RATE = 0.06
"""Divided by the root of the hidden size, so that a step changes a layer alike at any width."""
_WARMUP_STEPS = 8
_CHECKPOINT_SECONDS = 180
_POINTS = 10
_SILENCE_SECONDS = 60


class Run:
    """The training of one head. It takes up the state in `work`, if there is any."""

    def __init__(
        self,
        kind: Kind,
        target: Target,
        prompts: FilePrompts | InventedPrompts,
        work: Path,
        cache_bytes: int,
        draft_vocab: int,
        answer_tokens: int,
    ) -> None:
        self._kind = kind
        self._target, self._prompts, self._work = target, prompts, work
        self._draft_vocab, self._answer_tokens = draft_vocab, answer_tokens
        on_gpu = target.device.type == "cuda"
        self._rows, self._step_tokens = (256, 8192) if on_gpu else (128, 2048)
        hidden = target.embedding.shape[1]
        self.head = kind.network(hidden, attention_heads(hidden)).to(target.device)
        self._rate = _LEARNING_RATE / hidden**0.5
        self._optimizer = Muon(self.head.parameters(), target.dtype)
        self._counts: dict[str, float] = dict.fromkeys(
            ("seconds", "cpu_seconds", "data_cpu_seconds", "tokens_made", "tokens_trained", "steps"), 0
        )
        self._curve: list[dict[str, Any]] = []
        self._mass = torch.zeros(len(target.output_weight))
        """How much probability the target has given each token."""
        uses = {}
        if (work / "state.pt").is_file():
            state = torch.load(work / "state.pt", map_location="cpu", weights_only=True)
            self.head.load_state_dict(state["head"])
            self._optimizer.momenta = [momentum.to(target.device) for momentum in state["momenta"]]
            self._counts, self._curve, self._mass, uses = (
                state[k] for k in ("counts", "curve", "mass", "uses")
            )
            log.info("Resuming after %.1f minutes.", self._counts["seconds"] / 60)
        self._store = Store(work, cache_bytes, uses)
        for name, records in self._store.files.items():
            if name not in uses:  # made after the last checkpoint
                self._count(records)
        self._reported = time.monotonic()
        self._random = np.random.default_rng(int(self._counts["steps"]))

    def train(self, seconds: float, began: float, publish: Callable[[Any], None]) -> list[dict[str, Any]]:
        """Train until this and earlier runs have taken `seconds`. `publish` gets the head's vocabulary."""
        self._seconds, self._began = seconds, began - self._counts["seconds"]
        self._cpu_began = time.process_time() - self._counts["cpu_seconds"]
        if not self._store.files:
            self._make_data(until=0.3)
        held_out = self._held_out()
        if not self._counts["steps"]:
            self._kind.initialise(
                self.head, self._store.records, self._target.embedding, self._target.output_weight
            )
        measured = saved = -float("inf")
        while True:
            self._step()
            if self._progress() >= 1:
                self._measure(held_out)
                self._save(publish)
                return self._curve
            starved = self._counts["tokens_trained"] >= _REUSE * self._counts["tokens_made"]
            # A full store holds too little of a long run's data for the run to end on it alone.
            data_until = 1 if self._store.is_full else _DATA_UNTIL
            make_data = starved and self._progress() < data_until
            if time.monotonic() - measured >= max(seconds / _POINTS, 5):
                self._measure(held_out)
                measured = time.monotonic()
            if measured > saved or time.monotonic() - saved >= _CHECKPOINT_SECONDS:
                self._save(publish)
                saved = time.monotonic()
            if make_data:
                self._make_data(until=min(1, data_until + 0.03))

    def _progress(self) -> float:
        return (time.monotonic() - self._began) / self._seconds

    def _make_data(self, until: float) -> None:
        number = self._store.batches_made
        prompts = self._prompts.batch(number, self._rows, self._store.records)
        # Half of the answers are greedy. A prompt that comes round again needs a new answer.
        greedy = 0.8 if self._prompts.is_repeat(number, self._rows) else 0.0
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
        rows = max(1, self._target.batch_tokens() // (max(map(len, prompts)) + self._answer_tokens))
        for first in range(0, len(prompts), rows):
            part = prompts[first : first + rows]
            least = min(map(len, part)) + 8 if needed and not records else 0

            def go_on(position: int, least: int = least) -> bool:
                self._report(f"answering prompts, at token {position}", _SILENCE_SECONDS)
                return position < least or self._progress() < until

            temperatures = [heats[row % len(heats)] for row in range(len(part))]
            records += self._target.answer(part, temperatures, self._answer_tokens, go_on)
        self._counts["data_cpu_seconds"] += time.process_time() - began
        return [record for record in records if len(record) > record.shared + 1]

    def _count(self, records: list[Record]) -> None:
        for record in records:
            ids, logits = record.label_ids[record.shared :], record.label_logits[record.shared :]
            self._mass.index_add_(0, ids.flatten(), logits.softmax(-1).flatten())
            self._counts["tokens_made"] += len(record) - record.shared

    def _vocabulary(self, size: int) -> tuple[Any, Any]:
        """The likeliest token ids, in rising order, and their output rows."""
        ids = self._mass.argsort(descending=True, stable=True)[:size].sort().values.to(self._target.device)
        return ids, self.head.output_rows(self._target.output_weight[ids])

    def _autocast(self) -> Any:
        device = self._target.device.type
        return torch.autocast(device, torch.bfloat16, enabled=self._target.dtype == torch.bfloat16)

    def _step(self) -> None:
        warmup = min(1, (self._counts["steps"] + 1) / _WARMUP_STEPS)
        anneal = min(1, max(0.02, (1 - self._progress()) / (1 - _ANNEAL_FROM)))
        records = self._store.draw(self._step_tokens, self._random)
        with self._autocast():
            # The rarer half of the vocabulary is left to the distance from the target's features.
            loss = self._kind.loss(
                self.head, records, self._target.embedding, *self._vocabulary(self._draft_vocab // 2)
            )
        if not loss.isfinite():
            raise BundleError("The loss is no longer finite. Check that the target gives sound answers.")
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.head.parameters(), 1.0)
        self._optimizer.step(self._rate * warmup * anneal)
        self._loss = loss.item()
        self._counts["steps"] += 1
        self._counts["tokens_trained"] += sum(len(record) - record.shared for record in records)
        self._report(f"step {self._counts['steps']}, loss {self._loss:.2f}", _SILENCE_SECONDS)

    def _measure(self, held_out: list[Record]) -> None:
        """Add a point to the learning curve."""
        ids, rows = self._vocabulary(self._draft_vocab)
        with self._autocast():
            rates = self._kind.acceptance(self.head, held_out, self._target.embedding, ids, rows)
        self._read_clocks()
        point = {name: round(count, 1) for name, count in self._counts.items()}
        self._curve.append(point | {"loss": round(self._loss, 3), "acceptance": [round(r, 4) for r in rates]})
        held = ", ".join(f"{rate:.1%}" for rate in rates)
        self._report(f"step {point['steps']}, loss {self._loss:.2f}, held-out acceptance {held}")

    def _save(self, publish: Callable[[Any], None]) -> None:
        self._read_clocks()
        state = {
            "head": self.head.state_dict(),
            "momenta": self._optimizer.momenta,
            "mass": self._mass,
        }
        state |= {"counts": self._counts, "curve": self._curve, "uses": self._store.uses}
        folder.replace(self._work / "state.pt", lambda path: torch.save(state, path))
        publish(self._vocabulary(self._draft_vocab)[0])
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
