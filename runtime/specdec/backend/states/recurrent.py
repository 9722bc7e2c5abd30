"""The states of a hybrid's recurrent layers.

A state cannot be cut back, so it lags: it takes in only the *settled* positions. The inputs of the *open*
ones after them wait in a short history on the device, and the next pass replays those that were accepted.
docs/bundle.md describes the indices with which a pass is told so.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from specdec.backend.devices.base import ONNX_TYPES, Memory, item_size
from specdec.backend.devices.blocks import Blocks, read_blocks, write_blocks
from specdec.backend.graph import StateSizes, state_tensors
from specdec.backend.layouts.base import PassShape, Step
from specdec.backend.states.base import State
from specdec.bundle import StateShape
from specdec.model import STATE_AFTER, STATE_BEFORE, ForwardBatch


class _Stretch(NamedTuple):
    """The positions that one sequence's recurrent layers go through."""

    first: int
    """Where its state is before the pass."""
    start: int
    """Where its new tokens begin. The positions between are replayed from the history."""
    settled: int
    """Where its state is afterwards."""
    end: int


class RecurrentStates(State):
    """Also a `StateStorage`. On the host, a place takes memory only once it is used."""

    def __init__(
        self, memory: Memory, shape: StateShape, slots: int, snapshots: int, skips_padding: bool
    ) -> None:
        """`skips_padding`: our CPU kernel does, while built-in operators work through it."""
        self.num_snapshots = snapshots
        self.window = shape.window
        self._shape = shape
        self._skips_padding = skips_padding
        self._tensors = state_tensors(shape)
        sizes = [(1, math.prod(tensor.shape) * item_size(tensor.dtype)) for tensor in self._tensors]
        self._places = Blocks.allocate(memory, slots + snapshots, sizes)

    def copy(self, source: int, destination: int) -> None:
        self._places.copy(source, destination)

    def clear(self, place: int) -> None:
        self._places.clear(place)

    def read(self, place: int) -> memoryview:
        return read_blocks([(self._places, place)])

    def write(self, place: int, data: memoryview) -> None:
        write_blocks([(self._places, place)], data)

    def sizes(self, batch: ForwardBatch, shape: PassShape) -> StateSizes:
        """The dimensions of the inputs that it adds to the pass."""
        still_open = len(shape.span) * self.window
        settled = still_open + shape.tokens
        if not (shape.captured or self._skips_padding):
            stretches = list(_stretches(batch))
            settled = min(settled, _bucket(sum([s.settled - s.first for s in stretches])))
            still_open = min(still_open, _bucket(sum([s.end - s.settled for s in stretches])))
        return StateSizes(self._shape.history, self._shape.taps, settled, still_open)

    def bind(self, binding: Any, shape: PassShape) -> None:
        span = shape.span
        for (past, present, sizes, dtype), buffer in zip(self._tensors, self._places.buffers, strict=True):
            kind = (*self._places.memory.place, ONNX_TYPES[dtype], (len(span), *sizes))
            binding.bind_input(past, *kind, buffer.address + span.start * buffer.size)
            binding.bind_output(present, *kind, buffer.address + span.start * buffer.size)

    def before(self, step: Step, batch: ForwardBatch) -> None:
        arrays = step.buffers.arrays
        span = step.shape.span
        history = self._shape.history
        context = self._shape.taps - 1
        first_token = len(span) * history
        num_settled = len(arrays["settled_index"])
        ends = [*step.offsets[1 : len(batch.slots)], step.shape.tokens]
        sequences = dict(
            zip(batch.slots, zip(_stretches(batch), step.offsets, ends, strict=False), strict=True)
        )

        # An index names a row of the histories, or after those a token of the pass, or last the neutral row.
        next_history = list(range(first_token))
        run: list[int] = []
        places = [0] * step.shape.tokens
        results = [0] * step.shape.tokens
        settled: list[int] = []
        still_open: list[int] = []
        settled_offsets = [0]
        open_offsets = [0]
        for row, slot in enumerate(span):
            if slot in sequences:
                (first, start, last, end), offset, padded_end = sequences[slot]
                ring = row * history
                token = first_token + offset - start  # the index that position 0 would have
                place = len(run) + context - first  # and its place, were the run that long
                run += [ring + position % history for position in range(first - context, start)]
                run += range(token + start, token + end)
                for position in range(max(start, end - history), end):
                    next_history[ring + position % history] = token + position
                among_settled = len(settled) - first
                among_open = num_settled + len(still_open) - last
                for index in range(offset, padded_end):
                    position = min(start + index - offset, end - 1)  # padding repeats the last token's result
                    places[index] = place + position
                    results[index] = position + (among_settled if position < last else among_open)
                settled += range(place + first, place + last)
                still_open += range(place + last, place + end)
            settled_offsets.append(len(settled))
            open_offsets.append(len(still_open))

        neutral_place = len(arrays["run_index"]) - 1
        for name, values, padding in (
            ("run_index", run, first_token + step.shape.tokens),
            ("settled_index", settled, neutral_place),
            ("open_index", still_open, neutral_place),
        ):
            arrays[name][:] = values + [padding] * (len(arrays[name]) - len(values))
        # The last slot takes the padding.
        arrays["settled_offsets"][:] = [*settled_offsets[:-1], num_settled]
        arrays["open_offsets"][:] = [*open_offsets[:-1], len(arrays["open_index"])]
        arrays["history_index"].reshape(-1)[:] = next_history
        arrays["token_index"][:] = places
        arrays["result_index"][:] = results
        arrays["run_offsets"][1] = neutral_place + 1


def _stretches(batch: ForwardBatch) -> Iterator[_Stretch]:
    """A batch that warms a shape up has no extras: its states take in all its tokens."""
    for index, length in enumerate(batch.lengths):
        start = batch.positions[batch.offsets[index]]
        if STATE_BEFORE in batch.extras:
            yield _Stretch(
                batch.extras[STATE_BEFORE][index], start, batch.extras[STATE_AFTER][index], start + length
            )
        else:
            yield _Stretch(start, start, start + length, start + length)


def _bucket(count: int) -> int:
    """The next power of two. An operator takes no empty input."""
    return 1 << max(count - 1, 0).bit_length()
