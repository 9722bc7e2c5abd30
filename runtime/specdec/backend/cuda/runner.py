"""Passes on our own CUDA stream. A captured one is a single launch: upload, every kernel, and download."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specdec.backend.cuda.runtime import TO_DEVICE, TO_HOST, Stream
from specdec.backend.device import ONNX_TYPES, Meter
from specdec.backend.graph import Types, output_types
from specdec.backend.library import ort
from specdec.backend.runner import Pass, input_places, run_options
from specdec.model import Floats, Scores

_ITEM_BYTES = 4  # int32 and float32 are the only types beside the cache


class CudaRunner:
    """A `Runner` for a session that was opened on `stream`."""

    alignment = 16
    """Of each tensor's address: kernels read vectors of this many bytes."""

    def __init__(self, session: Any, stream: Stream, vocab_size: int, max_positions: int) -> None:
        self.session, self.stream, self.vocab_size, self.meter = session, stream, vocab_size, Meter()
        self.on_host = input_places(session)
        self.options = run_options()
        self.options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        size = self.lay_out(_candidate_types(max_positions, vocab_size))[1]
        self.candidates, self.candidates_on_host = stream.allocate(size), stream.allocate_pinned(size)
        self.logits = stream.allocate(max_positions * vocab_size * _ITEM_BYTES)
        self.fetched: dict[int, Floats] = {}
        """The rows of the last pass's logits that have come over."""
        self._inputs: dict[int, int] = {}

    def bind(self, inputs: Types, positions: int, bind_cache: Callable[[Any], None], captured: bool) -> Pass:
        return _CudaPass(self, inputs, positions, bind_cache, captured)

    def new_binding(self, captured: bool) -> Any:
        return self.session.io_binding()

    def lay_out(self, types: Types) -> tuple[dict[str, int], int]:
        """Where each tensor starts in one buffer, and the buffer's size."""
        offsets, end = {}, 0
        for name, (shape, _) in types.items():
            offsets[name] = end + -end % self.alignment
            end = offsets[name] + math.prod(shape) * _ITEM_BYTES
        return offsets, end

    def input_buffer(self, size: int) -> int:
        """Each pass uploads all its inputs, so those of about one size share a buffer."""
        size = 1 << max(size, 1 << 16).bit_length()
        if size not in self._inputs:
            self._inputs[size] = self.stream.allocate(size)
        return self._inputs[size]

    def fetch(self, index: int) -> Floats:
        if index not in self.fetched:
            row = np.empty(self.vocab_size, np.float32)
            self.stream.copy(row.ctypes.data, self.logits + index * row.nbytes, row.nbytes, TO_HOST)
            self.stream.synchronize()
            self.meter.downloaded += row.nbytes
            self.fetched[index] = row
        return self.fetched[index]

    def close(self) -> None:
        self.session = None  # first: it still uses the stream as it goes
        self.stream.close()


class _CudaPass:
    def __init__(
        self,
        runner: CudaRunner,
        inputs: Types,
        positions: int,
        bind_cache: Callable[[Any], None],
        captured: bool,
    ) -> None:
        self._runner, self._to_capture = runner, captured
        self._replay: Callable[[], object] | None = None
        stream, binding = runner.stream, runner.new_binding(captured)

        # The inputs that the device reads lie end to end, so that one copy uploads them.
        uploaded = {name: kind for name, kind in inputs.items() if runner.on_host.get(name) is False}
        offsets, size = runner.lay_out(uploaded)
        self._staging = stream.allocate_pinned(size) if captured else np.zeros(size, np.uint8)
        self._inputs = runner.input_buffer(size)
        self.arrays = {name: np.zeros(*kind) for name, kind in inputs.items()}
        self.arrays |= _views(self._staging, uploaded, offsets)
        for name, (shape, dtype) in inputs.items():
            if name in uploaded:
                address = self._inputs + offsets[name]
                binding.bind_input(name, "cuda", stream.device_id, ONNX_TYPES[dtype], shape, address)
            elif name in runner.on_host:
                binding.bind_ortvalue_input(name, ort().OrtValue.ortvalue_from_numpy(self.arrays[name]))
        bind_cache(binding)

        # So do the top candidates, which come over after every pass. The logits stay on the device.
        candidates = _candidate_types(positions, runner.vocab_size)
        offsets, self._download_bytes = runner.lay_out(candidates)
        for name, (shape, dtype) in output_types(positions, runner.vocab_size).items():
            address = runner.candidates + offsets[name] if name in candidates else runner.logits
            binding.bind_output(name, "cuda", stream.device_id, ONNX_TYPES[dtype], shape, address)
        self._candidates = _views(runner.candidates_on_host, candidates, offsets)
        self._scores: dict[int, Scores] = {}
        self._launch_kernels = functools.partial(runner.session.run_with_iobinding, binding, runner.options)

    def run(self, num_logits: int) -> Scores:
        runner = self._runner
        stream, meter = runner.stream, runner.meter
        stream.select()
        start = time.perf_counter()
        (self._replay or self._enqueue)()
        stream.synchronize()
        meter.seconds += time.perf_counter() - start
        meter.uploaded += self._staging.nbytes
        meter.downloaded += self._download_bytes
        runner.fetched.clear()
        if self._to_capture:  # after a plain run, in which the kernels have been chosen and tuned
            self._to_capture, self._replay = False, stream.capture(self._enqueue)
        if num_logits not in self._scores:
            ids, top, denominator = (array[:num_logits] for array in self._candidates.values())
            self._scores[num_logits] = Scores(ids, top, denominator[:, 0], runner.fetch, on_device=True)
        return self._scores[num_logits]

    def _enqueue(self) -> None:
        runner = self._runner
        runner.stream.copy(self._inputs, self._staging.ctypes.data, self._staging.nbytes, TO_DEVICE)
        self._launch_kernels()
        runner.stream.copy(
            runner.candidates_on_host.ctypes.data, runner.candidates, self._download_bytes, TO_HOST
        )


def _candidate_types(positions: int, vocab_size: int) -> Types:
    return {name: kind for name, kind in output_types(positions, vocab_size).items() if name != "logits"}


def _views(buffer: NDArray[np.uint8], types: Types, offsets: dict[str, int]) -> dict[str, NDArray[Any]]:
    return {name: np.ndarray(shape, dtype, buffer, offsets[name]) for name, (shape, dtype) in types.items()}
