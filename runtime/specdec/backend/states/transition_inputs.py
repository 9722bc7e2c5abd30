"""The output of a block head that its transitions read beside the logits: see backend/transitions.py."""

from typing import Any

import numpy as np

from specdec.backend.devices.base import ONNX_TYPES, Memory, item_size
from specdec.backend.graph import TRANSITION_INPUTS
from specdec.backend.layouts.base import PassShape
from specdec.backend.states.base import State
from specdec.bundle import MAX_STEP
from specdec.model import Floats


class TransitionInputs(State):
    """A vector of `width` for each scored position. Where that is 0, the graph has no such output."""

    def __init__(self, memory: Memory, width: int) -> None:
        self._memory = memory
        self._width = width
        self._row_bytes = width * item_size("float32")
        self._address = memory.allocate([MAX_STEP * self._row_bytes])[0] if width else 0

    def bind(self, binding: Any, shape: PassShape) -> None:
        if self._width:
            kind = (*self._memory.place, ONNX_TYPES["float32"], (shape.num_logits, self._width))
            binding.bind_output(TRANSITION_INPUTS, *kind, self._address)

    def read(self, indices: range) -> Floats:
        """A copy of the vectors of these scored positions of the last pass."""
        rows = np.empty((len(indices), self._width), np.float32)
        if rows.size:
            source = self._address + indices.start * self._row_bytes
            self._memory.download(rows.ctypes.data, source, rows.nbytes, rows.nbytes, 1)
            self._memory.synchronize()
        return rows
