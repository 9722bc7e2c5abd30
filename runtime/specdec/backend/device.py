"""Buffers in a device's memory, and a count of the bytes that cross the bus."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specdec.backend.library import ort

ONNX_TYPES = {"float32": 1, "int32": 6, "float16": 10, "bfloat16": 16}
STORAGE = {"float32": np.float32, "int32": np.int32, "float16": np.float16, "bfloat16": np.uint16}
"""NumPy has no bfloat16, and a cache is only moved, never read."""


@dataclass
class Meter:
    """What a model's passes have cost so far."""

    uploaded: int = 0
    downloaded: int = 0
    seconds: float = 0.0
    """From the launch of each pass to its end. The rest of a round is host time."""


@dataclass
class Device:
    kind: str
    index: int
    session: Any = None
    meter: Meter = field(default_factory=Meter)

    def allocate(self, shape: Sequence[int], dtype: str) -> Any:
        """An `OrtValue` outside the session's arena, where a captured graph's scratch could overlap it."""
        return ort().OrtValue.ortvalue_from_shape_and_type(
            list(shape), ONNX_TYPES[dtype], self.kind, self.index
        )

    def reserve(self, shape: Sequence[int], dtype: str) -> Any:
        """An `OrtValue` that is made before any capture, and may be large.

        The session's arena takes no more than is asked, within `memory_limit`. The other one doubles.
        """
        if self.session is None:
            return self.allocate(shape, dtype)
        kind = ONNX_TYPES[dtype]
        return self.session.create_ortvalue_from_shape_and_type(list(shape), kind, self.kind, self.index)

    def clear(self, value: Any, dtype: str) -> None:
        zeros = np.zeros(value.shape(), STORAGE[dtype])
        if dtype == "bfloat16":
            zeros = ort().OrtValue.ortvalue_from_numpy_with_onnx_type(zeros, ONNX_TYPES[dtype])
        value.update_inplace(zeros)

    def upload(self, value: Any, array: NDArray[Any]) -> None:
        self.meter.uploaded += array.nbytes
        value.update_inplace(array)

    def download(self, value: Any) -> NDArray[Any]:
        array: NDArray[Any] = value.numpy()
        self.meter.downloaded += array.nbytes
        return array
