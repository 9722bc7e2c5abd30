"""Passes on a CUDA stream of our own: one upload, one launch of a captured graph, and one download.

The host does not wait for any of them until the scores are read. So it can enqueue several passes, each of
which takes its tokens from the one before by a copy on the device.
"""

import functools
import itertools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specdec.backend.devices.base import ONNX_TYPES, Meter, Pass, reads_on_host, run_options
from specdec.backend.devices.cuda_stream import ON_DEVICE, TO_DEVICE, TO_HOST, Stream
from specdec.backend.graph import Types, output_types
from specdec.backend.library import ort
from specdec.model import TOP_CANDIDATES, Floats, PendingScores, Scores

_ITEM_BYTES = 4  # int32 and float32 are the only types beside the cache
_BUFFER_ALIGNMENT = 256


class CudaMemory:
    """It is never handed back before the stream closes, since captured graphs hold its addresses."""

    def __init__(self, stream: Stream) -> None:
        self.place = ("cuda", stream.device_id)
        self._stream = stream

    def allocate(self, sizes: Sequence[int]) -> list[int]:
        """In one allocation, since the driver rounds each up to 2 MB."""
        aligned = [size + -size % _BUFFER_ALIGNMENT for size in sizes]
        return list(itertools.accumulate(aligned[:-1], initial=self._stream.allocate(sum(aligned))))

    def copy(self, to: int, source: int, size: int) -> None:
        self._stream.copy(to, source, size, ON_DEVICE)

    def copy_strided(self, to: int, to_pitch: int, source: int, pitch: int, size: int, rows: int) -> None:
        self._copy(to, to_pitch, source, pitch, size, rows, ON_DEVICE)

    def download(self, to: int, source: int, pitch: int, size: int, rows: int) -> None:
        self._copy(to, size, source, pitch, size, rows, TO_HOST)

    def upload(self, to: int, pitch: int, source: int, size: int, rows: int) -> None:
        self._copy(to, pitch, source, size, size, rows, TO_DEVICE)

    def synchronize(self) -> None:
        self._stream.synchronize()

    def clear(self, address: int, size: int) -> None:
        self._stream.clear(address, size)

    def release(self, address: int, size: int) -> None:
        """The memory stays."""

    def _copy(self, to: int, to_pitch: int, source: int, pitch: int, size: int, rows: int, way: int) -> None:
        if rows == 1:
            self._stream.copy(to, source, size, way)
        else:
            self._stream.copy_2d(to, to_pitch, source, pitch, size, rows, way)


class CudaDevice:
    """For a session that was opened on `stream`."""

    max_chained_passes = 16
    alignment = 16
    """Of each tensor's address: kernels read vectors of this many bytes."""

    def __init__(self, session: Any, stream: Stream, vocab_size: int, max_logits: int) -> None:
        self.session = session
        self.stream = stream
        self.vocab_size = vocab_size
        self.meter = Meter()
        self.memory = CudaMemory(stream)
        self.on_host = reads_on_host(session)
        self.options = run_options()
        self.options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        size = self.lay_out(_candidate_types(max_logits, vocab_size))[1]
        self.candidates = stream.allocate(size)
        self.logits = stream.allocate(max_logits * vocab_size * _ITEM_BYTES)
        # Each pass in flight has pinned memory of its own, for its inputs and for its top candidates.
        self.downloads = stream.allocate_pinned(self.max_chained_passes * size).reshape(-1, size)
        self._uploads: dict[int, tuple[NDArray[np.uint8], int]] = {}  # each with its address
        self._input_buffers: dict[int, int] = {}
        self._fetched: dict[int, Floats] = {}
        self._launched = 0.0
        self.in_flight = 0

    def bind(self, inputs: Types, num_logits: int, bind_cache: Callable[[Any], None], captured: bool) -> Pass:
        return CudaPass(self, inputs, num_logits, bind_cache, captured)

    def new_binding(self, captured: bool) -> Any:
        return self.session.io_binding()

    def lay_out(self, types: Types) -> tuple[dict[str, int], int]:
        """Where each tensor starts in one buffer, and the buffer's size."""
        offsets = {}
        end = 0
        for name, (shape, _) in types.items():
            offsets[name] = end + -end % self.alignment
            end = offsets[name] + math.prod(shape) * _ITEM_BYTES
        return offsets, end

    def input_buffer(self, size: int) -> int:
        """Each pass uploads all that it reads, so those of about one size share a buffer."""
        size = _size_class(size)
        if size not in self._input_buffers:
            self._input_buffers[size] = self.stream.allocate(size)
        return self._input_buffers[size]

    def begin(self, inputs: NDArray[np.uint8], address: int, is_chained: bool) -> None:
        """Count a new pass as in flight, and upload its inputs."""
        if not is_chained:
            self.wait()  # for a pass whose scores nobody has read
            self._launched = time.perf_counter()
        pinned, source = self._upload_buffer(len(inputs))
        pinned[: len(inputs)] = inputs
        self.stream.copy(address, source, len(inputs), TO_DEVICE)
        self.meter.uploaded += len(inputs)
        self.in_flight += 1
        self._fetched.clear()

    def _upload_buffer(self, size: int) -> tuple[NDArray[np.uint8], int]:
        """The next pass's pinned memory, with its address, which NumPy is slow to tell."""
        buffer = self._uploads.get(self.in_flight)
        if buffer is None or len(buffer[0]) < size:
            pinned = self.stream.allocate_pinned(_size_class(size))
            buffer = self._uploads[self.in_flight] = pinned, pinned.ctypes.data
        return buffer

    def wait(self) -> None:
        if self.in_flight:
            self.in_flight = 0
            self.stream.synchronize()
            self.meter.seconds += time.perf_counter() - self._launched

    def fetch(self, index: int) -> Floats:
        """All the logits of one position of the latest pass."""
        if index not in self._fetched:
            logits = np.empty(self.vocab_size, np.float32)
            self.stream.copy(logits.ctypes.data, self.logits + index * logits.nbytes, logits.nbytes, TO_HOST)
            self.stream.synchronize()
            self.meter.downloaded += logits.nbytes
            self._fetched[index] = logits
        return self._fetched[index]

    def close(self) -> None:
        self.session = None  # first: it still uses the stream as it goes
        self.stream.close()


class CudaPass:
    def __init__(
        self,
        device: CudaDevice,
        inputs: Types,
        num_logits: int,
        bind_cache: Callable[[Any], None],
        captured: bool,
    ) -> None:
        self._device = device
        self._to_capture = captured
        self.idle_bytes = 0
        """So many bytes at the end of the inputs are not read by the next pass, and so not uploaded."""
        place = ("cuda", device.stream.device_id)
        binding = device.new_binding(captured)

        # The inputs that the device reads lie end to end, so that one copy uploads them.
        uploaded = {name: kind for name, kind in inputs.items() if device.on_host.get(name) is False}
        offsets, size = device.lay_out(uploaded)
        self._inputs = np.zeros(size, np.uint8)
        self._inputs_address = device.input_buffer(size)
        self._tokens_address = self._inputs_address + offsets["input_ids"]
        self.arrays = {name: np.zeros(*kind) for name, kind in inputs.items()}
        self.arrays |= _views(self._inputs, uploaded, offsets)
        for name, (shape, dtype) in inputs.items():
            if name in uploaded:
                binding.bind_input(
                    name, *place, ONNX_TYPES[dtype], shape, self._inputs_address + offsets[name]
                )
            elif name in device.on_host:
                binding.bind_ortvalue_input(name, ort().OrtValue.ortvalue_from_numpy(self.arrays[name]))
        bind_cache(binding)

        # So do the top candidates, which come over after every pass. The logits stay on the device.
        self._candidate_types = _candidate_types(num_logits, device.vocab_size)
        self._candidate_offsets, self._download_bytes = device.lay_out(self._candidate_types)
        for name, (shape, dtype) in output_types(num_logits, device.vocab_size).items():
            address = device.logits if name == "logits" else device.candidates + self._candidate_offsets[name]
            binding.bind_output(name, *place, ONNX_TYPES[dtype], shape, address)
        self._pending: dict[tuple[int, int], tuple[_CudaPending, int]] = {}
        self._launch_kernels: Callable[[], object] = functools.partial(
            device.session.run_with_iobinding, binding, device.options
        )

    def launch(self, chained: int) -> None:
        device = self._device
        stream = device.stream
        inputs = self._inputs[: -self.idle_bytes] if self.idle_bytes else self._inputs
        device.begin(inputs, self._inputs_address, bool(chained))
        if chained:  # `top_ids` comes first among the candidates
            pitch = min(TOP_CANDIDATES, device.vocab_size) * _ITEM_BYTES
            stream.copy_2d(
                self._tokens_address, _ITEM_BYTES, device.candidates, pitch, _ITEM_BYTES, chained, ON_DEVICE
            )
        self._launch_kernels()
        if self._to_capture:  # after a plain run, in which the kernels have been chosen and tuned
            self._to_capture = False
            stream.synchronize()
            self._launch_kernels = stream.capture(self._launch_kernels)

    def results(self, num_logits: int) -> PendingScores:
        device = self._device
        key = device.in_flight - 1, num_logits
        if key not in self._pending:
            pinned = device.downloads[device.in_flight - 1]
            views = _views(pinned, self._candidate_types, self._candidate_offsets).values()
            ids, top, denominator = (view[:num_logits] for view in views)
            scores = Scores(ids, top, denominator[:, 0], device.fetch, on_device=True)
            self._pending[key] = _CudaPending(device, scores), pinned.ctypes.data
        pending, address = self._pending[key]
        device.stream.copy(address, device.candidates, self._download_bytes, TO_HOST)
        device.meter.downloaded += self._download_bytes
        return pending


class _CudaPending:
    in_flight = True

    def __init__(self, device: CudaDevice, scores: Scores) -> None:
        self._device = device
        self._scores = scores

    def wait(self) -> Scores:
        self._device.wait()
        return self._scores


def _size_class(size: int) -> int:
    return 1 << max(size, 1 << 16).bit_length()


def _candidate_types(num_logits: int, vocab_size: int) -> Types:
    return {name: kind for name, kind in output_types(num_logits, vocab_size).items() if name != "logits"}


def _views(buffer: NDArray[np.uint8], types: Types, offsets: dict[str, int]) -> dict[str, NDArray[Any]]:
    return {name: np.ndarray(shape, dtype, buffer, offsets[name]) for name, (shape, dtype) in types.items()}
