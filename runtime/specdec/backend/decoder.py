"""`specdec.model.Model` over a graph whose cache has a whole context for each slot, on any provider."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from specdec.backend.cache import Cache
from specdec.backend.features import Features
from specdec.backend.graph import Shape, StateSizes
from specdec.backend.padding import Padding
from specdec.backend.providers import CAPTURED_WIDTHS, Provider
from specdec.backend.rows import all_tokens, check_prefix, check_row, closed, positions_up_to
from specdec.backend.runner import Runner
from specdec.backend.session import translate
from specdec.backend.settings import MAX_LOGITS, LoadSettings
from specdec.backend.step import Step
from specdec.bundle import ModelEntry, Variant
from specdec.model import RollsBackByLength, Row, Scores

MAX_STEPS = 256
"""How many IO bindings are kept, not counting captured ones. Batches come in far more shapes."""
CAPTURED_KEYS = (1024, 4096)
"""An in-place graph is captured for contexts up to these, and runs plainly beyond."""
_DEVICE_LOGITS = (*CAPTURED_WIDTHS, 32, MAX_LOGITS)  # each has its own buffer of logits


class Decoder(RollsBackByLength):
    """A model whose cache has a whole context for each slot. Not thread-safe: one scheduler owns it."""

    def __init__(
        self,
        session: Any,
        runner: Runner,
        cache: Cache,
        name: str,
        entry: ModelEntry,
        variant: Variant,
        provider: Provider,
        settings: LoadSettings,
        rows: int,
        capture: bool,
    ) -> None:
        """`rows` is how many sequences the graph can take in a pass."""
        inputs = {argument.name for argument in session.get_inputs()}
        self.session, self.name, self.provider = session, name, provider
        self.vocab_size, self.slots = entry.vocab_size, settings.slots
        self.context_length = settings.context_of(entry)
        self.cache_dtype: str = variant.cache.dtype
        self.kernel: str | None = None
        self.features: Features | None = None
        """Set before the first pass, for a head and for its target."""
        self.width_invariant = self.reproducible = False
        self.captured_widths: tuple[int, ...] = provider.captured_widths if capture else ()
        self._runner, self._cache, self._rows, self.meter = runner, cache, rows, runner.meter
        self._two_sided = variant.kind == "standard"
        capacity = settings.capacity_of(entry)
        # A captured graph freezes the total length if the host reads it, so there it is the loosest bound.
        self._least_total = (
            capacity if not provider.on_host and provider.ragged and "query_seqlens" in inputs else 0
        )
        self._reads_in_steps, self._capacity = "key_positions" in inputs, capacity
        self._masks_cache = variant.kind != "fused"
        self._positions = positions_up_to(capacity, self.context_length).data
        self._has_positions = "position_ids" in inputs
        self._lengths = [0] * self.slots
        self._sides = [0] * self.slots
        self._spoiled: set[int] = set()
        self._steps: dict[Shape, Step] = {}
        self._captured: dict[Shape, Step] = {}
        self._lone_steps: dict[tuple[int, int, int, int], Step] = {}
        self.set_padding(Padding())

    def set_padding(self, padding: Padding) -> None:
        self.padding = padding
        self._widths = padding.table(self.provider.max_width, self.captured_widths)
        self._padded_logits = padding.table(MAX_LOGITS, () if self.provider.on_host else _DEVICE_LOGITS)
        self.max_width = len(self._widths) - 1
        self.max_logits = min(len(self._padded_logits) - 1, self.max_width)
        self.max_rows = 1 if padding.fixed or padding.alone else self._rows
        self._lone_steps.clear()

    @property
    def takes_alternatives(self) -> bool:
        """Only our CPU kernel verifies alternative tokens, with the same bits as a plain step."""
        return self.width_invariant and self.provider.on_host and self.padding == Padding()

    def padded(self, width: int) -> int:
        return self._widths[width] if width <= self.max_width else self.padding(width)

    def warm_up(self) -> None:
        """On CUDA, run the widest pass, which sizes the arena, and capture each graph that may be needed."""
        if not self.provider.own_stream:
            return
        widest = min(self.max_width, self.context_length)
        self.forward([Row(0, 0, [0] * widest, min(widest, self.max_logits))])
        starts = [0, CAPTURED_KEYS[0]] if self._reads_in_steps else [0]
        for slot, start, width in itertools.product(range(self.slots), starts, self.captured_widths):
            # The cache holds zeros, which serve as a past.
            rows = [Row(slot, min(start, self.context_length - 1), [0] * min(width, self.max_width), 1)]
            self._write_batch(step := self._step_for(rows), rows)
            self._run(step, [], 0)
        self.release(0)

    def forward(self, rows: Sequence[Row]) -> Scores:
        if len(rows) != 1 or self._least_total or self._reads_in_steps or rows[0].alternatives:
            return self._forward_batch(rows)
        # A fast path for a row that has its IO binding to itself. It gives the same result.
        slot, start, tokens, num_logits, temperature, _ = row = rows[0]
        check_row(self, row, self._lengths)
        width = len(tokens)
        key = (slot, self._sides[slot], width, num_logits)
        step = self._lone_steps.get(key)
        if step is None:
            step = self._lone_steps[key] = self._step_for(rows)
        if step.layout != (key, temperature):
            step.arrange(rows, [self._widths[width]])
            step.layout = (key, temperature)
        end = start + self._widths[width]
        step.write_tokens(*tokens)
        if self._has_positions:
            step.positions[:] = self._positions[start:end]
        step.past_length[0], step.last_positions[0], step.total_length[0] = start, end - 1, end
        return self._run(step, rows, num_logits)

    def _forward_batch(self, rows: Sequence[Row]) -> Scores:
        for row in rows:
            check_row(self, row, self._lengths)
        step = self._step_for(rows)
        self._write_batch(step, rows)
        return self._run(step, rows, _num_logits(rows))

    def _write_batch(self, step: Step, rows: Sequence[Row]) -> None:
        widths = [self._widths[len(row.tokens)] for row in rows]
        places = [[position - row.start for position, _ in row.alternatives] for row in rows]
        layout = (
            [(row.slot, len(row.tokens), row.num_logits, row.temperature) for row in rows],
            widths,
            places,
        )
        if step.layout != layout:
            step.arrange(rows, widths)
            step.layout = layout
        step.write_tokens(*itertools.chain.from_iterable(map(all_tokens, rows)))
        # An idle slot has width 0 and keeps its length, which the operator wants to be 1 at least.
        span, offset = step.shape.span, 0
        ends = [max(self._lengths[slot], 1) for slot in span]
        for row, width in zip(rows, widths, strict=True):
            ends[row.slot - span.start] = row.start + width
            step.positions[offset : offset + width] = self._positions[row.start : row.start + width]
            offset += width
            for position, _ in row.alternatives:
                step.positions[offset] = position
                offset += 1
        for index, end in enumerate(ends):
            step.last_positions[index] = end - 1
        step.total_length[0] = max(self._least_total, *ends)

    def _run(self, step: Step, rows: Sequence[Row], num_logits: int) -> Scores:
        try:
            if self.features is None:
                scores = step.run(num_logits)
            else:
                self.features.before(rows, self.padded)
                scores = step.run(num_logits)
                self.features.after(rows, self.padded)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            for row in rows:  # the pass may have written anything from `start` on
                self._lengths[row.slot] = row.start
            raise translate(error, self.name, self.provider) from error
        for row in rows:
            self._lengths[row.slot] = row.start + len(row.tokens)
        if self._two_sided:
            self._sides[rows[0].slot] ^= 1
        # Such a graph multiplies unused positions by zero, so one NaN would outlive its request.
        if self._masks_cache and np.isnan(scores.denominator).any():
            self._spoiled.update(row.slot for row in rows)
        return scores

    def copy_prefix(self, source: int, destination: int, length: int) -> bool:
        check_prefix(source, length, self._lengths)
        sides = self._sides
        if not self._cache.copy((source, sides[source]), (destination, sides[destination]), length):
            return False
        if self.features:
            self.features.copy_prefix(source, destination, length)
        self._lengths[destination] = length
        return True

    def release(self, slot: int) -> None:
        self._lengths[slot] = 0
        if slot in self._spoiled:
            self._spoiled.remove(slot)
            self._cache.clear(slot)
        self._cache.release(slot)
        if self.features:
            self.features.release(slot)

    def close(self) -> None:
        """Free the weights and the cache now. Bindings go first: they point into both."""
        if self.session is None:
            return
        for steps in (self._lone_steps, self._steps, self._captured):
            steps.clear()
        self.session = self.features = None
        del self._cache
        self._runner.close()
        del self._runner

    def _check_pass(self, rows: Sequence[Row]) -> list[int]:
        """Returns the width at which each row runs."""
        if self.session is None:
            raise closed(self)
        slots = {row.slot for row in rows}
        widths = [self.padded(len(row.tokens)) + len(row.alternatives) for row in rows]
        tokens, num_logits = sum(widths), _num_logits(rows)
        if (
            not 0 < len(slots) == len(rows) <= self.max_rows
            or tokens > self.max_width
            or num_logits > self.max_logits
        ):
            raise ValueError(
                f"rows of {widths} tokens, {num_logits} to score, are no pass of the {self.name}"
            )
        return widths

    def _step_for(self, rows: Sequence[Row]) -> Step:
        slots, widths = [row.slot for row in rows], self._check_pass(rows)
        tokens, num_logits = sum(widths), _num_logits(rows)
        keys = self._keys(max(row.start + width for row, width in zip(rows, widths, strict=True)))
        captured = len(rows) == 1 and tokens in self.captured_widths and keys <= CAPTURED_KEYS[-1]
        computed = (
            tokens if captured else self._padded_logits[max(num_logits, 1)]
        )  # one captured graph for each width
        span = self._cache.span(min(slots), max(slots))
        state = self._state_sizes(len(span), tokens, captured)
        shape = Shape(span, self._sides[rows[0].slot], tokens, max(widths), computed, keys, state)
        steps = self._captured if captured else self._steps
        if len(self._lone_steps) >= 4 * MAX_STEPS:
            self._lone_steps.clear()
        step = steps.pop(shape, None) or self._bind(shape, captured)
        steps[shape] = step  # the most recently used comes last
        if len(self._steps) > MAX_STEPS:
            del self._steps[next(iter(self._steps))]
            self._lone_steps.clear()
        return step

    def _keys(self, length: int) -> int:
        """How much of the cache an in-place graph reads in a pass that reaches this length."""
        steps = (keys for keys in CAPTURED_KEYS if keys >= length)
        return min(next(steps, length + -length % CAPTURED_KEYS[0]), self._capacity) * self._reads_in_steps

    def _state_sizes(self, slots: int, tokens: int, captured: bool) -> StateSizes | None:
        return None

    def _bind_cache(self, shape: Shape, binding: Any) -> None:
        self._cache.bind(binding, shape.span, shape.side)
        if self.features:
            self.features.bind(binding, shape.tokens)

    def _bind(self, shape: Shape, captured: bool) -> Step:
        bind_cache = functools.partial(self._bind_cache, shape)
        try:
            return Step(shape, self._runner.bind(shape.inputs(), shape.num_logits, bind_cache, captured))
        except Exception as error:
            raise translate(error, self.name, self.provider) from error


def _num_logits(rows: Sequence[Row]) -> int:
    return sum([row.num_logits + len(row.alternatives) for row in rows])
