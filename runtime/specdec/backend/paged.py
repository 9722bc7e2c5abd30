"""`specdec.model.Model` over a paged graph.

Sequences are told apart by their block tables alone, and a pass is padded to one of a few widths. So a few
dozen shapes serve every batch and every prefill, and all are captured at load.
"""

import math
import time
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

from specdec.backend.blocks import BlockPool, BlockTables, blocks_for
from specdec.backend.graph import PagedShape
from specdec.backend.padding import Padding
from specdec.backend.paged_steps import RowStep, TokenStep
from specdec.backend.providers import Provider
from specdec.backend.rows import check_prefix, check_row, closed, positions_up_to
from specdec.backend.runner import Pass, Runner
from specdec.backend.session import translate
from specdec.backend.settings import LoadSettings
from specdec.bundle import BLOCK_SIZE, ModelEntry, Variant
from specdec.model import RollsBackByLength, Row, Scores

WIDTHS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)
"""A pass is padded to the next of these, all rows together. Each costs some tenths of a second at load."""
PREFILL_WIDTHS = (64, 128, 192, 256)
NARROW = 8
"""A wider pass fills the GPU by itself, so it needs fewer shapes for short contexts."""
TIMED_CONTEXT = 4096
LONGEST_DRAFT = 32
"""A row with more tokens is a chunk of a prefill."""
STEADY_PADDINGS = (Padding(ladder=(16, 64, 256)), Padding(ladder=(64, 256)), Padding(ladder=(64,)))
"""For repeatable bits, the cheapest first. Which widths agree depends on the matrix kernels."""


class PagedDecoder(RollsBackByLength):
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
        self.vocab_size, self.slots, self.max_rows = entry.vocab_size, settings.slots, settings.slots
        self.context_length, self.max_logits = settings.context_of(entry), settings.max_logits(paged=True)
        self.cache_dtype: str = variant.cache.dtype
        self.reproducible = False
        self.tables = BlockTables(pool, self.slots, self.context_length)
        self._runner, self._pool, self._capture = runner, pool, settings.graph_capture
        self._most_logits, self._settings = self.max_logits, settings
        self.drafts_by_token = settings.drafts_by_token is not False
        """Whether a pass with guesses is a `TokenStep`, as one with a token for each sequence always is."""
        self._bounds = context_bounds(self.context_length)
        self._positions = positions_up_to(self.context_length, self.context_length)
        self._lengths = [0] * self.slots
        self._spoiled: set[int] = set()
        self._token_steps: dict[tuple[int, int], TokenStep] = {}
        self._row_steps: dict[PagedShape, RowStep] = {}
        self.set_padding(Padding())

    def set_padding(self, padding: Padding) -> None:
        """Under a ladder of widths, every pass is a `RowStep`."""
        self.padding = padding
        self.max_width = (padding.ladder or WIDTHS)[-1]
        self.max_logits = min(self._most_logits, self.max_width)
        self._token_widths = [] if padding.ladder else [width for width in WIDTHS if width <= self.max_logits]
        self._row_widths = padding.ladder or (PREFILL_WIDTHS if self.drafts_by_token else WIDTHS[1:])

    @property
    def captured_widths(self) -> tuple[int, ...]:
        return tuple(sorted({*self._token_widths, *self._row_widths})) if self._capture else ()

    def padded(self, width: int) -> int:
        """A row is never padded, only a pass."""
        return width

    def warm_up(self) -> None:
        """Time the choices that depend on the card, and run every shape that is left on padding alone."""
        try:
            # The widest pass comes first, so that all others fit in its scratch memory.
            _seconds(self._row_step(self.max_width, self.slots, self.max_logits), repeats=0)
            if self._token_widths and self._settings.drafts_by_token is None:
                self._choose_shapes()
            for width in self._row_widths:
                _seconds(self._row_step(width, self.slots, self.max_logits), repeats=0)
                _seconds(self._row_step(width, 1, 1), repeats=0)
            for width in self._token_widths:
                for bound in self._bounds:
                    _seconds(self._token_step(width, bound), repeats=0)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise translate(error, self.name, self.provider, "load") from error

    def _choose_shapes(self) -> None:
        # cuDNN, on Hopper, reads a context once for all the heads that share it. Flash attention does not.
        length = min(self.context_length, TIMED_CONTEXT)
        draft = [Row(0, max(0, length - NARROW), [0] * min(length, NARROW), 0)]
        forms = self._token_step(NARROW, length), self._row_step(NARROW, self.slots, NARROW)
        by_token, by_row = (_seconds(step, draft) for step in forms)
        self.drafts_by_token = by_token < by_row
        self.set_padding(self.padding)
        # Some quantised kernels take longer for one token than for two.
        one, two = (_seconds(self._token_step(width, 1)) for width in self._token_widths[:2])
        if two < 0.97 * one:
            del self._token_widths[0]

    def forward(self, rows: Sequence[Row]) -> Scores:
        if self.session is None:
            raise closed(self)
        tokens = num_logits = widest = longest = 0
        for row in rows:
            check_row(self, row, self._lengths)
            width = len(row.tokens)
            tokens, num_logits = tokens + width, num_logits + row.num_logits
            widest, longest = max(widest, width), max(longest, row.start + width)
        distinct = len(rows) == 1 or 0 < len({row.slot for row in rows}) == len(rows)
        if not distinct or tokens > self.max_width or num_logits > self.max_logits:
            raise ValueError(
                f"{len(rows)} rows of {tokens} tokens, {num_logits} to score, are no pass of the {self.name}"
            )
        try:
            for row in rows:
                self._lengths[row.slot] = row.start  # a pass that fails may have written anything from here
                self.tables.reserve(row.slot, row.start, row.start + len(row.tokens))
            step: RowStep | TokenStep
            by_token = widest <= (LONGEST_DRAFT if self.drafts_by_token else 1)
            if by_token and self._token_widths and tokens <= self.max_logits:
                step = self._token_step(_next_of(self._token_widths, tokens), longest)
            else:
                step = self._row_step(_next_of(self._row_widths, tokens), len(rows), num_logits)
            step.write(rows)
            scores = step.run(num_logits)
        except Exception as error:
            raise translate(error, self.name, self.provider) from error
        for row in rows:
            self._lengths[row.slot] = row.start + len(row.tokens)
        if math.isnan(sum(scores.denominator.tolist())):
            self._spoiled.update(row.slot for row in rows)
        return scores

    def copy_prefix(self, source: int, destination: int, length: int) -> bool:
        check_prefix(source, length, self._lengths)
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
        self._token_steps.clear()
        self._row_steps.clear()
        self.session = None
        self._runner.close()

    def _token_step(self, width: int, longest: int) -> TokenStep:
        bounds = self._bounds if width <= NARROW else self._bounds[2:] or self._bounds[-1:]
        index = bisect_left(bounds, longest)
        step = self._token_steps.get((width, index))
        if step is None:
            contexts = range(bounds[index - 1] + 1 if index else 1, bounds[index] + 1)
            buffers = self._bind(PagedShape(width, width, blocks_for(contexts[-1]), width))
            step = TokenStep(buffers, self.tables, self._positions, contexts)
            self._token_steps[width, index] = step
        return step

    def _row_step(self, width: int, rows: int, num_logits: int) -> RowStep:
        """A lone prefill has a shape of its own, since idle rows and unused logits cost a little."""
        lone = rows == 1 and num_logits <= 1 and width > LONGEST_DRAFT and not self.padding.ladder
        rows, num_logits = (1, 1) if lone else (min(width, self.slots), min(width, self.max_logits))
        shape = PagedShape(width, rows + 1, self.tables.array.shape[1], num_logits)
        if shape not in self._row_steps:
            self._row_steps[shape] = RowStep(self._bind(shape), self.tables, self._positions)
        return self._row_steps[shape]

    def _bind(self, shape: PagedShape) -> Pass:
        return self._runner.bind(shape.inputs(), shape.num_logits, self._pool.bind, self._capture)


def context_bounds(context: int) -> list[int]:
    """Decoding is captured for contexts up to each of these, since attention shares out its work by them."""
    bounds = [2 * BLOCK_SIZE]
    while bounds[-1] < context:
        bounds.append(4 * bounds[-1])
    return [*bounds[:-1], context]


def _seconds(step: RowStep | TokenStep, rows: Sequence[Row] = (), repeats: int = 5) -> float:
    """Runs a step once, which captures it, and returns its best time over some more. The slots are empty."""
    step.write(rows)
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        step.run(0)
        times.append(time.perf_counter() - start)
    return min(times)


def _next_of(widths: Sequence[int], tokens: int) -> int:
    return widths[bisect_left(widths, tokens)]
