"""The two ways in which a stock graph keeps its KV cache. Each runs a pass and returns logits [1, T, V]."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from specdec.backend.cache import Cache, cache_names
from specdec.backend.device import STORAGE
from specdec.bundle import CacheShape

Feed = dict[str, NDArray[Any]]


class StockCache(Protocol):
    def run(self, slot: int, start: int, feed: Feed) -> NDArray[Any]:
        """Run `feed` on top of the slot's first `start` tokens."""

    def copy(self, source: int, destination: int, length: int) -> bool: ...

    def release(self, slot: int) -> None: ...


class InPlaceCache:
    """For GroupQueryAttention, which takes the length from the mask: rolling back is a shorter mask."""

    def __init__(self, session: Any, buffers: Cache, slots: int) -> None:
        self._session, self._buffers = session, buffers
        self._bindings = [session.io_binding() for _ in range(slots)]
        for slot, binding in enumerate(self._bindings):
            binding.bind_output("logits", "cpu")  # first, which is where `run` looks for it
            buffers.bind(binding, range(slot, slot + 1), 0)

    def run(self, slot: int, start: int, feed: Feed) -> NDArray[Any]:
        binding = self._bindings[slot]
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("logits", "cpu")  # anew, or the last pass's buffer is reused at its old width
        self._session.run_with_iobinding(binding)
        logits: NDArray[Any] = binding.get_outputs_as_ortvaluevector()[0].numpy()
        return logits

    def copy(self, source: int, destination: int, length: int) -> bool:
        return self._buffers.copy((source, 0), (destination, 0), length)

    def release(self, slot: int) -> None:
        self._buffers.release(slot)


class CopyingCache:
    """For Optimum's graphs, which return a new, longer cache from each pass. It lives on the host.

    A tensor is contiguous in [1, heads, length, head size], so cutting its length takes a copy.
    """

    def __init__(self, session: Any, shape: CacheShape, slots: int) -> None:
        self._session = session
        self._pasts, self._presents = zip(*cache_names(shape.layers), strict=True)
        empty = np.zeros((1, shape.heads, 0, shape.head_size), STORAGE[shape.dtype])
        self._empty: list[NDArray[Any]] = [empty] * len(self._pasts)
        self._tensors = [self._empty] * slots

    def run(self, slot: int, start: int, feed: Feed) -> NDArray[Any]:
        cut = [np.ascontiguousarray(tensor[:, :, :start]) for tensor in self._tensors[slot]]
        self._tensors[slot] = cut  # frees the uncut tensors before the pass allocates
        outputs: list[NDArray[Any]] = self._session.run(
            ["logits", *self._presents], feed | dict(zip(self._pasts, cut, strict=True))
        )
        logits, *presents = outputs
        length = start + feed["input_ids"].shape[1]
        if any(tensor.shape[2] != length for tensor in presents):
            raise ValueError("the graph drops old tokens from its cache, so it cannot roll back")
        self._tensors[slot] = presents
        return logits

    def copy(self, source: int, destination: int, length: int) -> bool:
        self._tensors[destination] = self._tensors[source]  # no pass writes to its inputs
        return True

    def release(self, slot: int) -> None:
        self._tensors[slot] = self._empty
