"""The target's hidden states, kept on its device for a drafting head: one vector for each cached position.

They are a part of the target's cache, so they follow it through rollback, prefix reuse and preemption.
"""

import ctypes
import mmap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from specdec.backend.cache import reserve_pages
from specdec.backend.cuda.runtime import ON_DEVICE, Stream
from specdec.backend.device import ONNX_TYPES, STORAGE
from specdec.backend.graph import FEATURES, HIDDEN_STATES
from specdec.bundle import MAX_STEP
from specdec.model import Alternative, Row


class Vectors:
    """Rows of one size, on the host or on the device of a stream. On the host only used ones take memory."""

    def __init__(self, count: int, size: int, dtype: str, stream: Stream | None) -> None:
        self.size, self.dtype, self._stream = size, dtype, stream
        self._bytes = size * np.dtype(STORAGE[dtype]).itemsize
        self._pages = None if stream else reserve_pages(count * self._bytes)
        if stream:
            self._address = stream.allocate(count * self._bytes)
        else:
            self._address = np.frombuffer(self._pages, np.uint8).ctypes.data  # type: ignore[arg-type]

    def __getitem__(self, row: int) -> int:
        """The row's address."""
        return self._address + row * self._bytes

    def place(self, rows: int) -> tuple[str, int, int, tuple[int, int], int]:
        """The first rows, as the arguments of an IO binding."""
        device = ("cuda", self._stream.device_id) if self._stream else ("cpu", 0)
        return *device, ONNX_TYPES[self.dtype], (rows, self.size), self._address

    def copy(self, destination: int, source: int, rows: int) -> None:
        """From one address to another, in order with the passes on this stream."""
        if self._stream:
            self._stream.select()
            self._stream.copy(destination, source, rows * self._bytes, ON_DEVICE)
        else:
            ctypes.memmove(destination, source, rows * self._bytes)

    def wait(self) -> None:
        """Until the copies are done, since the other model reads them on a stream of its own."""
        if self._stream:
            self._stream.synchronize()

    def release(self) -> None:
        if self._pages is not None and hasattr(mmap, "MADV_DONTNEED"):
            self._pages.madvise(mmap.MADV_DONTNEED)


class Features:
    """What a decoder does around each pass of a head, or of its target."""

    def bind(self, binding: Any, tokens: int) -> None:
        pass

    def before(self, rows: Sequence[Row], padded: Callable[[int], int]) -> None:
        pass

    def after(self, rows: Sequence[Row], padded: Callable[[int], int]) -> None:
        pass

    def copy_prefix(self, source: int, destination: int, length: int) -> None:
        pass

    def release(self, slot: int) -> None:
        pass


class TargetFeatures(Features):
    """Files each pass's hidden states under their slots and positions."""

    def __init__(self, size: int, dtype: str, slots: int, capacity: int, stream: Stream | None) -> None:
        self.slots = [Vectors(capacity, size, dtype, stream) for _ in range(slots)]
        self._output = Vectors(MAX_STEP, size, dtype, stream)
        self._alternatives: dict[tuple[int, Alternative], int] = {}  # of the last pass: their rows of output

    def bind(self, binding: Any, tokens: int) -> None:
        binding.bind_output(HIDDEN_STATES, *self._output.place(tokens))

    def after(self, rows: Sequence[Row], padded: Callable[[int], int]) -> None:
        output, self._alternatives = self._output, {}
        for row, offset in _offsets(rows, padded):
            output.copy(self.slots[row.slot][row.start], output[offset], len(row.tokens))
            for index, alternative in enumerate(row.alternatives, offset + len(row.tokens)):
                self._alternatives[row.slot, alternative] = index
        output.wait()

    def keep(self, slot: int, alternative: Alternative) -> None:
        """An alternative of the last pass was chosen, so its hidden state replaces the rejected guess's."""
        output = self._output
        output.copy(self.slots[slot][alternative.position], output[self._alternatives[slot, alternative]], 1)
        output.wait()

    def copy_prefix(self, source: int, destination: int, length: int) -> None:
        self._output.copy(self.slots[destination][0], self.slots[source][0], length)
        self._output.wait()

    def release(self, slot: int) -> None:
        self.slots[slot].release()


class HeadFeatures(Features):
    """Gives each token of a head's pass the vector of its position.

    A head that drafts step by step also predicts the next vector. That goes to the position after the row,
    which the target has not reached, and which it writes over when it verifies.
    """

    def __init__(self, target: TargetFeatures, stepwise: bool, stream: Stream | None) -> None:
        self._slots = target.slots
        kind = (MAX_STEP, target.slots[0].size, target.slots[0].dtype, stream)
        self._input, self._output = Vectors(*kind), Vectors(*kind) if stepwise else None

    def bind(self, binding: Any, tokens: int) -> None:
        binding.bind_input(FEATURES, *self._input.place(tokens))
        if self._output is not None:
            binding.bind_output(HIDDEN_STATES, *self._output.place(tokens))

    def before(self, rows: Sequence[Row], padded: Callable[[int], int]) -> None:
        for row, offset in _offsets(rows, padded):
            self._input.copy(self._input[offset], self._slots[row.slot][row.start], len(row.tokens))

    def after(self, rows: Sequence[Row], padded: Callable[[int], int]) -> None:
        if (output := self._output) is None:
            return
        for row, offset in _offsets(rows, padded):
            if row.num_logits:  # else it is catching up, and the target's own vector lies there
                width = len(row.tokens)
                output.copy(self._slots[row.slot][row.start + width], output[offset + width - 1], 1)
        output.wait()


def _offsets(rows: Sequence[Row], padded: Callable[[int], int]) -> Iterator[tuple[Row, int]]:
    """Each row, and where it starts among the tokens of the pass."""
    offset = 0
    for row in rows:
        yield row, offset
        offset += padded(len(row.tokens)) + len(row.alternatives)
