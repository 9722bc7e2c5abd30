"""A device whose buffers only ONNX Runtime can reach, and only whole: WebGPU. It captures by itself."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specdec.backend.devices.base import (
    ONNX_TYPES,
    STORAGE,
    UNCAPTURED,
    Meter,
    Pass,
    reads_on_host,
    run_options,
)
from specdec.backend.graph import Types, output_types
from specdec.backend.library import ort
from specdec.model import Finished, Floats, PendingScores, Scores


class OpaqueDevice:
    max_chained_passes = 1

    def __init__(self, session: Any, kind: str, index: int, vocab_size: int) -> None:
        self.session = session
        self.meter = Meter()
        self._place = kind, index
        self._vocab_size = vocab_size
        self._outputs: dict[int, dict[str, Any]] = {}  # by the number of logits
        self._captures = 0

    def bind(self, inputs: Types, num_logits: int, bind_cache: Callable[[Any], None], captured: bool) -> Pass:
        if num_logits not in self._outputs:
            types = output_types(num_logits, self._vocab_size)
            self._outputs[num_logits] = {name: self.allocate(*kind) for name, kind in types.items()}
        self._captures += captured
        graph_id = self._captures if captured else UNCAPTURED
        return _OpaquePass(self, inputs, self._outputs[num_logits], bind_cache, graph_id)

    def allocate(self, shape: Sequence[int], dtype: str) -> Any:
        """An `OrtValue` outside the session's arena, where a captured graph's scratch could overlap it."""
        return ort().OrtValue.ortvalue_from_shape_and_type(list(shape), ONNX_TYPES[dtype], *self._place)

    def reserve(self, shape: Sequence[int], dtype: str) -> Any:
        """An `OrtValue` that is made before any capture, and may be large.

        The session's arena takes no more than is asked, within `memory_limit`. The other one doubles.
        """
        return self.session.create_ortvalue_from_shape_and_type(list(shape), ONNX_TYPES[dtype], *self._place)

    def clear(self, value: Any, dtype: str) -> None:
        zeros = np.zeros(value.shape(), STORAGE[dtype])
        if dtype == "bfloat16":
            zeros = ort().OrtValue.ortvalue_from_numpy_with_onnx_type(zeros, ONNX_TYPES[dtype])
        value.update_inplace(zeros)

    def download(self, value: Any) -> NDArray[Any]:
        array: NDArray[Any] = value.numpy()
        self.meter.downloaded += array.nbytes
        return array

    def close(self) -> None:
        self._outputs.clear()
        self.session = None


class _OpaquePass:
    """The top candidates come over after every pass, and the logits only if someone asks for them."""

    def __init__(
        self,
        device: OpaqueDevice,
        inputs: Types,
        outputs: dict[str, Any],
        bind_cache: Callable[[Any], None],
        graph_id: int,
    ) -> None:
        self.arrays = {name: np.zeros(*kind) for name, kind in inputs.items()}
        self._device = device
        self._outputs = outputs
        self._on_device: dict[str, Any] = {}
        self._sent: dict[str, bytes] = {}
        binding = device.session.io_binding()
        on_host = reads_on_host(device.session)
        for name in sorted(inputs.keys() & on_host.keys()):
            array = self.arrays[name]
            if on_host[name]:
                value = ort().OrtValue.ortvalue_from_numpy(array)  # shares the array's memory
            else:
                value = self._on_device[name] = device.allocate(array.shape, array.dtype.name)
            binding.bind_ortvalue_input(name, value)
        bind_cache(binding)
        for name, value in outputs.items():
            binding.bind_ortvalue_output(name, value)
        self._run = functools.partial(device.session.run_with_iobinding, binding, run_options(graph_id))

    def launch(self, chained: int) -> None:
        meter = self._device.meter
        for name, value in self._on_device.items():
            if (content := self.arrays[name].tobytes()) != self._sent.get(name):
                value.update_inplace(self.arrays[name])
                self._sent[name] = content
                meter.uploaded += len(content)
        start = time.perf_counter()
        self._run()
        meter.seconds += time.perf_counter() - start

    def results(self, num_logits: int) -> PendingScores:
        *reduced, logits = self._outputs.values()
        ids, top, denominator = (
            self._device.download(value)[:num_logits] if num_logits else np.zeros((0, value.shape()[1]))
            for value in reduced
        )
        fetched: list[Floats] = []

        def logits_at(index: int) -> Floats:
            if not fetched:  # an OrtValue cannot be sliced, so the first request brings every position's
                fetched.extend(self._device.download(logits))
            return fetched[index]

        return Finished(Scores(ids, top, denominator[:, 0], logits_at, on_device=True))
