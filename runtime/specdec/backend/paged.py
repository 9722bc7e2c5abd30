"""`specdec.model.Model` over a paged graph: any sequences share a pass, and all decoding is captured.

While decoding, each token is shown to the operator as a row of its own, with its sequence's block table. The
operator stores all new keys before it attends, so a token still sees those before it in the pass. Only rows
of one token reach the kernels that split a long context across the GPU. And the number of tokens is then all
that tells one pass from another, so a few captured graphs serve every batch.
"""

import bisect
import math
from collections.abc import Sequence
from typing import Any

from specdec.backend.blocks import SCRATCH, BlockPool, BlockTables, blocks_for
from specdec.backend.graph import PagedShape
from specdec.backend.padding import Padding
from specdec.backend.providers import Provider
from specdec.backend.rows import check_row, closed, positions_up_to
from specdec.backend.runner import Pass, Runner
from specdec.backend.session import translate
from specdec.backend.settings import LoadSettings
from specdec.backend.step import COUNTING, inverse
from specdec.bundle import BLOCK_SIZE, ModelEntry, Variant
from specdec.model import Row, Scores

DECODING_WIDTHS = (1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
"""A decoding pass is padded to the next of these, all rows together."""
LONGEST_DRAFT = 32
"""A row with more tokens is a chunk of a prefill."""
MAX_PREFILL_SHAPES = 64
"""Bindings kept for passes that are not captured."""


class PagedDecoder:
    """Not thread-safe: one scheduler owns it."""

    kernel: str | None = None
    width_invariant = takes_alternatives = False

    def __init__(
        self,
        session: Any,
        runner: Runner,
        pool: BlockPool,
        name: str,
        entry: ModelEntry,
        variant: Variant,
        provider: Provider,
        settings: LoadSettings,
    ) -> None:
        self.session, self.name, self.provider, self.meter = session, name, provider, runner.meter
        self.vocab_size, self.slots = entry.vocab_size, settings.slots
        self.context_length = settings.context_of(entry)
        self.cache_dtype: str = variant.cache.dtype
        self.reproducible = False
        self.max_rows, self.max_width, self.max_wanted = (
            self.slots,
            provider.max_width,
            settings.max_wanted(True),
        )
        self.tables = BlockTables(pool, self.slots, self.context_length)
        self._runner, self._pool, self._capture = runner, pool, settings.graph_capture
        self._widths = tuple(width for width in DECODING_WIDTHS if width <= self.max_wanted)
        self.captured_widths = self._widths if self._capture else ()
        self._bounds = context_bounds(self.context_length)
        self._positions = positions_up_to(self.context_length, self.context_length)
        self._lengths = [0] * self.slots
        self._spoiled: set[int] = set()
        self._decoding: dict[tuple[int, int], _DecodingStep] = {}
        self._prefills: dict[PagedShape, Pass] = {}
        self.padding = Padding()

    def set_padding(self, padding: Padding) -> None:
        self.padding = padding

    def padded(self, width: int) -> int:
        """A row is never padded, only a pass."""
        return width

    def warm_up(self) -> None:
        """Run every shape of decoding, so that nothing is captured later. The widest sizes the arena."""
        widest = min(self.max_width, self.context_length)
        self.forward([Row(0, 0, [0] * widest, min(widest, self.max_wanted))])
        self.release(0)
        try:
            for width in reversed(self._widths):
                for bound in reversed(range(len(self._bounds))):
                    self._decoding_step(width, bound).run(0)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise translate(error, self.name, self.provider, "load") from error

    def forward(self, rows: Sequence[Row]) -> Scores:
        if self.session is None:
            raise closed(self)
        tokens = wanted = widest = longest = 0
        for row in rows:
            check_row(self, row, self._lengths)
            width = len(row.tokens)
            tokens, wanted = tokens + width, wanted + row.wanted
            widest, longest = max(widest, width), max(longest, row.start + width)
        if (
            not 0 < len({row.slot for row in rows}) == len(rows)
            or tokens > self.max_width
            or wanted > self.max_wanted
        ):
            raise ValueError(
                f"{len(rows)} rows, {tokens} tokens, {wanted} wanted, are no pass of the {self.name}"
            )
        try:
            for row in rows:
                self._lengths[row.slot] = (
                    row.start
                )  # a pass that fails may have written anything from here on
                self.tables.reserve(row.slot, row.start, row.start + len(row.tokens))
            if widest <= LONGEST_DRAFT and tokens <= self._widths[-1]:
                width = self._widths[bisect.bisect_left(self._widths, tokens)]
                step = self._decoding_step(width, bisect.bisect_left(self._bounds, longest))
                step.write(rows, self.tables.array)
                scores = step.run(wanted)
            else:
                scores = self._prefill(rows, tokens, wanted, widest, longest)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise translate(error, self.name, self.provider) from error
        for row in rows:
            self._lengths[row.slot] = row.start + len(row.tokens)
        if math.isnan(sum(scores.mass.tolist())):
            self._spoiled.update(row.slot for row in rows)
        return scores

    def copy_prefix(self, source: int, destination: int, length: int) -> bool:
        if not 0 <= length <= self._lengths[source]:
            raise ValueError(f"slot {source} holds {self._lengths[source]} tokens, not {length}")
        self.tables.share(source, destination, length)
        self._lengths[destination] = length
        return True

    def release(self, slot: int) -> None:
        # A kernel may multiply the unused end of a block by zero, so a NaN there would outlive its request.
        self.tables.release(slot, clear=slot in self._spoiled)
        self._spoiled.discard(slot)
        self._lengths[slot] = 0

    def close(self) -> None:
        """Free the weights and the cache now. Bindings go first: they point into both."""
        self._decoding.clear()
        self._prefills.clear()
        self.session = None
        self._runner.close()

    def _decoding_step(self, width: int, bound: int) -> "_DecodingStep":
        step = self._decoding.get((width, bound))
        if step is None:
            shape = PagedShape(width, width, blocks_for(self._bounds[bound]), width)
            buffers = self._runner.bind(shape.inputs(), width, self._pool.bind, self._capture)
            shortest = self._bounds[bound - 1] + 1 if bound else 0
            step = self._decoding[width, bound] = _DecodingStep(
                buffers, self._bounds[bound], shortest, self._positions
            )
        return step

    def _prefill(self, rows: Sequence[Row], tokens: int, wanted: int, widest: int, longest: int) -> Scores:
        buffers = self._prefill_pass(
            PagedShape(tokens, len(rows), self.tables.array.shape[1], max(wanted, 1))
        )
        arrays, offset, scored = buffers.arrays, 0, 0
        for index, (slot, start, ids, count, temperature, _) in enumerate(rows):
            end = offset + len(ids)
            arrays["input_ids"][0, offset:end] = ids
            arrays["position_ids"][0, offset:end] = self._positions[start : start + len(ids)]
            arrays["row_offsets"][index + 1], arrays["past_lengths"][index] = end, start
            arrays["block_table"][index] = self.tables.array[slot]
            arrays["logit_index"][scored : scored + count] = COUNTING[end - count : end]
            arrays["inverse_temperature"][scored : scored + count] = inverse(temperature)
            offset, scored = end, scored + count
        arrays["attention_bounds"][:] = widest, longest, longest
        return buffers.run(wanted)

    def _prefill_pass(self, shape: PagedShape) -> Pass:
        buffers = self._prefills.pop(shape, None) or self._runner.bind(
            shape.inputs(), shape.wanted, self._pool.bind, False
        )
        self._prefills[shape] = buffers  # the most recently used comes last
        if len(self._prefills) > MAX_PREFILL_SHAPES:
            del self._prefills[next(iter(self._prefills))]
        return buffers


def context_bounds(context: int) -> list[int]:
    """Each width is captured for contexts up to each of these, since attention shares out its work by it."""
    bounds = [2 * BLOCK_SIZE]
    while bounds[-1] < context:
        bounds.append(4 * bounds[-1])
    return [*bounds[:-1], context]


class _DecodingStep:
    """A pass whose every token is a row. One that is padding stands at position 0 of the scratch block."""

    def __init__(self, buffers: Pass, longest: int, shortest: int, positions: Any) -> None:
        arrays, self.run, self._counting = buffers.arrays, buffers.run, positions
        self._ids, self._positions = arrays["input_ids"][0], arrays["position_ids"][0]
        self._past, self._table = arrays["past_lengths"], arrays["block_table"]
        self._index, self._heat = arrays["logit_index"], arrays["inverse_temperature"]
        arrays["row_offsets"][:] = COUNTING[: len(self._ids) + 1]
        arrays["attention_bounds"][:] = 1, longest, shortest
        self._table.fill(SCRATCH)
        self._used = 0

    def write(self, rows: Sequence[Row], tables: Any) -> None:
        offset = scored = 0
        blocks = self._table.shape[1]
        for slot, start, tokens, wanted, temperature, _ in rows:
            end = offset + len(tokens)
            self._ids[offset:end] = tokens
            self._past[offset:end] = self._counting[start : start + end - offset]
            self._table[offset:end] = tables[slot, :blocks]
            self._index[scored : scored + wanted] = COUNTING[end - wanted : end]
            self._heat[scored : scored + wanted] = inverse(temperature)
            offset, scored = end, scored + wanted
        if offset < self._used:
            self._past[offset:], self._table[offset:] = 0, SCRATCH
        self._positions[:], self._used = self._past, offset
