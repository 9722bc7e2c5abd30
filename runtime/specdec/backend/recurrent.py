"""`specdec.model.Model` over a hybrid's graph, some of whose layers keep a recurrent state.

A state cannot be cut back, so it lags: it takes in only the *settled* positions. The inputs of the *open*
ones after them wait in a short history on the device, and the next pass replays those that were accepted.
docs/bundle.md describes the indices with which a pass is told so.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from specdec.backend.decoder import Decoder
from specdec.backend.graph import Shape, StateSizes
from specdec.backend.rows import check_prefix, check_row
from specdec.backend.snapshots import Snapshots
from specdec.backend.state import States
from specdec.backend.step import Step
from specdec.bundle import StateShape
from specdec.model import Row, Scores


class _Stretch(NamedTuple):
    """The positions that a row's recurrent layers go through."""

    first: int
    """Where its state is before the pass."""
    settled: int
    """Where it is afterwards."""
    end: int


class RecurrentDecoder(Decoder):
    """A pass may start anywhere: where no state serves, the text is read again from the last that does."""

    def __init__(self, shape: StateShape, states: States, snapshots: int, *arguments: Any) -> None:
        """`arguments` are those of `Decoder`."""
        super().__init__(*arguments)
        self.max_rollback = shape.window
        self._shape, self._states = shape, states
        self._snapshots = Snapshots(states, self.slots, snapshots)
        self._texts: list[list[int]] = [[] for _ in range(self.slots)]
        self._promises: dict[int, int] = {}
        self._stretches: dict[int, _Stretch] = {}

    @property
    def takes_alternatives(self) -> bool:
        return False

    def resume_point(self, slot: int, length: int) -> int:
        return self._snapshots.resume_point(slot, length)

    def settle(self, slot: int, length: int) -> None:
        self._promises[slot] = length

    def snapshot(self, slot: int) -> None:
        self._snapshots.take(slot)

    def forward(self, rows: Sequence[Row]) -> Scores:
        promises, self._promises = self._promises, {}
        self._check_pass(rows)
        for row in rows:
            check_row(self, row, self._lengths)
        for row in rows:
            self._go_back(row.slot, row.start)
        live, self._stretches = self._snapshots.live, {}
        for slot, start, tokens, *_ in rows:
            first, end = live[slot].start, start + len(tokens)
            settled = max(first, end - self._shape.window, min(promises.get(slot, 0), end))
            self._stretches[slot] = _Stretch(first, settled, end)
            live[slot] = range(0)  # a pass that fails may leave anything
        step = self._step_for(rows)
        self._write_batch(step, rows)
        scores = self._run(step, rows, sum([row.num_logits for row in rows]))
        for slot, start, tokens, *_ in rows:
            _, settled, end = self._stretches[slot]
            live[slot], self._texts[slot][start:] = range(settled, end + 1), tokens
        self._stretches = {}
        return scores

    def copy_prefix(self, source: int, destination: int, length: int) -> bool:
        check_prefix(source, length, self._lengths)
        if not super().copy_prefix(source, destination, length):
            return False
        self._snapshots.share(source, destination, length)
        self._texts[destination] = self._texts[source][:length]
        return True

    def release(self, slot: int) -> None:
        super().release(slot)
        self._snapshots.release(slot)
        self._texts[slot] = []

    def close(self) -> None:
        if self.session is not None:
            super().close()
            del self._states, self._snapshots

    def _go_back(self, slot: int, start: int) -> None:
        point = self.resume_point(slot, start)
        missing = self._texts[slot][point:start]
        for offset in range(0, len(missing), self.max_width):
            self.forward([Row(slot, point + offset, missing[offset : offset + self.max_width], 0)])
        self._snapshots.go_back(slot, start)

    def _state_sizes(self, slots: int, tokens: int, captured: bool) -> StateSizes:
        settled, still_open = slots * self._shape.window + tokens, slots * self._shape.window
        if not (captured or self.kernel):  # stock operators work through the padding, so there is little
            stretches = self._stretches.values()
            settled = min(settled, _bucket(sum([s.settled - s.first for s in stretches])))
            still_open = min(still_open, _bucket(sum([s.end - s.settled for s in stretches])))
        return StateSizes(self._shape.history, self._shape.taps, settled, still_open)

    def _bind_cache(self, shape: Shape, binding: Any) -> None:
        super()._bind_cache(shape, binding)
        self._states.bind(binding, shape.span)

    def _write_batch(self, step: Step, rows: Sequence[Row]) -> None:
        super()._write_batch(step, rows)
        span, history, context = step.shape.span, self._shape.history, self._shape.taps - 1
        sizes, first_token = step.shape.state, len(span) * history
        assert sizes is not None
        offsets, offset = {}, 0
        for row in rows:
            offsets[row.slot], offset = (row, offset), offset + self._widths[len(row.tokens)]

        # An index names a row of the histories, or after those a token of the pass, or last the neutral row.
        next_history = list(range(first_token))
        run: list[int] = []
        places, results = [0] * offset, [0] * offset
        settled: list[int] = []
        still_open: list[int] = []
        settled_offsets, open_offsets = [0], [0]
        for batch, slot in enumerate(span):
            if slot in offsets:
                (_, start, tokens, *_), offset = offsets[slot]
                count, ring, token = len(tokens), batch * history, first_token + offset - start
                first, last, end = self._stretches.get(slot) or (start, start + count, start + count)
                place = len(run) + context - first  # of position 0, were the run that long
                run += [ring + position % history for position in range(first - context, start)]
                run += range(token + start, token + end)
                for position in range(max(start, end - history), end):
                    next_history[ring + position % history] = token + position
                before, after = len(settled) - first, sizes.settled + len(still_open) - last
                for index in range(self._widths[count]):
                    position = min(start + index, end - 1)  # padding repeats the last token's result
                    places[offset + index] = place + position
                    results[offset + index] = position + (before if position < last else after)
                settled += range(place + first, place + last)
                still_open += range(place + last, place + end)
            settled_offsets.append(len(settled))
            open_offsets.append(len(still_open))

        arrays = step.arrays
        neutral, neutral_place = first_token + step.shape.tokens, len(arrays["run_index"]) - 1
        for name, values, padding in (
            ("run_index", run, neutral),
            ("settled_index", settled, neutral_place),
            ("open_index", still_open, neutral_place),
        ):
            arrays[name][:] = values + [padding] * (len(arrays[name]) - len(values))
        settled_offsets[-1], open_offsets[-1] = sizes.settled, sizes.open  # the last slot takes the padding
        arrays["settled_offsets"][:], arrays["open_offsets"][:] = settled_offsets, open_offsets
        arrays["history_index"].reshape(-1)[:] = next_history
        arrays["token_index"][:], arrays["result_index"][:] = places, results
        arrays["run_offsets"][1] = neutral_place + 1


def _bucket(count: int) -> int:
    """The next power of two. An operator takes no empty input."""
    return 1 << max(count - 1, 0).bit_length()
