"""The CPU: the graph reads and writes NumPy's arrays, so nothing is copied in or out."""

import contextlib
import ctypes
import functools
import mmap
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specdec.backend.devices.base import Meter, Pass, run_options
from specdec.backend.graph import Types, output_types
from specdec.backend.library import ort
from specdec.model import Finished, PendingScores, Scores

_MAP_NORESERVE = 0x4000  # Linux's flag, which Python names only from 3.13 on


class HostMemory:
    """Anonymous mappings, whose pages take memory only once something is written to them."""

    place = ("cpu", 0)

    def __init__(self) -> None:
        self._mappings: dict[int, mmap.mmap] = {}  # by address

    def allocate(self, sizes: Sequence[int]) -> list[int]:
        return [self._map(size) for size in sizes]

    def copy(self, to: int, source: int, size: int) -> None:
        ctypes.memmove(to, source, size)

    def copy_strided(self, to: int, to_pitch: int, source: int, pitch: int, size: int, rows: int) -> None:
        strided(to, to_pitch, size, rows)[:] = strided(source, pitch, size, rows)

    def download(self, to: int, source: int, pitch: int, size: int, rows: int) -> None:
        self.copy_strided(to, size, source, pitch, size, rows)

    def upload(self, to: int, pitch: int, source: int, size: int, rows: int) -> None:
        self.copy_strided(to, pitch, source, size, size, rows)

    def synchronize(self) -> None:
        """A copy on the host is done when it returns."""

    def clear(self, address: int, size: int) -> None:
        ctypes.memset(address, 0, size)

    def release(self, address: int, size: int) -> None:
        # Whole pages only: the first and the last may be shared with a neighbour.
        first = address + -address % mmap.PAGESIZE
        end = address + size - (address + size) % mmap.PAGESIZE
        if end > first and hasattr(mmap, "MADV_DONTNEED"):
            start = max(start for start in self._mappings if start <= address)
            self._mappings[start].madvise(mmap.MADV_DONTNEED, first - start, end - first)

    def close(self) -> None:
        """Hand all pages back. The addresses stay valid for as long as this object lives."""
        for address, pages in self._mappings.items():
            self.release(address, len(pages))

    def _map(self, size: int) -> int:
        # Private: the default is shared memory, which MADV_DONTNEED does not free.
        if sys.platform == "linux":
            # Not reserved, or a fork would fail once the caches of several engines exceed the memory.
            pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        else:
            pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        # Each attention head starts a run of its own, so huge pages would make one token cost 2 MB a head.
        if hasattr(mmap, "MADV_NOHUGEPAGE"):
            with contextlib.suppress(OSError):  # the system may have no huge pages
                pages.madvise(mmap.MADV_NOHUGEPAGE)
        address: int = np.frombuffer(pages, np.uint8).ctypes.data
        self._mappings[address] = pages
        return address


class HostDevice:
    max_chained_passes = 1

    def __init__(self, session: Any, vocab_size: int, max_logits: int) -> None:
        self.session = session
        self.meter = Meter()
        self.memory = HostMemory()
        types = output_types(max_logits, vocab_size)
        self.outputs = {name: np.zeros(shape, dtype) for name, (shape, dtype) in types.items()}
        ids, top, denominator, logits = self.outputs.values()
        logits_at = list(logits).__getitem__
        self.results = [
            Finished(Scores(ids[:n], top[:n], denominator[:n, 0], logits_at)) for n in range(max_logits + 1)
        ]
        """By the number of logits: views of the outputs."""

    def bind(self, inputs: Types, num_logits: int, bind_cache: Callable[[Any], None], captured: bool) -> Pass:
        return _HostPass(self, inputs, num_logits, bind_cache)

    def close(self) -> None:
        self.session = None
        self.memory.close()


class _HostPass:
    def __init__(
        self, device: HostDevice, inputs: Types, num_logits: int, bind_cache: Callable[[Any], None]
    ) -> None:
        self.arrays = {name: np.zeros(*kind) for name, kind in inputs.items()}
        self._meter = device.meter
        self._results = device.results
        share = ort().OrtValue.ortvalue_from_numpy
        binding = device.session.io_binding()
        for argument in device.session.get_inputs():
            if argument.name in inputs:
                binding.bind_ortvalue_input(argument.name, share(self.arrays[argument.name]))
        bind_cache(binding)
        for name, array in device.outputs.items():
            binding.bind_ortvalue_output(name, share(array[:num_logits]))
        self._run = functools.partial(device.session.run_with_iobinding, binding, run_options())

    def launch(self, chained: int) -> None:
        start = time.perf_counter()
        self._run()
        self._meter.seconds += time.perf_counter() - start

    def results(self, num_logits: int) -> PendingScores:
        return self._results[num_logits]


def strided(address: int, pitch: int, size: int, rows: int) -> NDArray[np.uint8]:
    """A view of `rows` runs of `size` bytes, whose starts lie a pitch apart."""
    interface = {"version": 3, "typestr": "|u1", "shape": (rows, size), "strides": (pitch, 1)}
    return np.asarray(_Bytes({**interface, "data": (address, False)}))


class _Bytes:
    def __init__(self, interface: dict[str, Any]) -> None:
        self.__array_interface__ = interface
