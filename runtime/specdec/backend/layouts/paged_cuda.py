"""What CUDA's two paged layouts share: tensors of [blocks, positions, heads, size], and padded passes.

Sequences are told apart by their block tables alone, and a whole pass is padded to one of a few sizes. So a
few dozen shapes serve every batch and every prefill, and all are captured at load.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from specdec.backend.devices.base import ONNX_TYPES, Device, Memory, Pass, item_size
from specdec.backend.devices.blocks import Blocks
from specdec.backend.graph import Types, cache_tensors
from specdec.backend.layouts.base import Layout, PagedStorage, PassShape, Step
from specdec.backend.padding import Padding
from specdec.backend.settings import LoadSettings
from specdec.bundle import BLOCK_SIZE, CacheShape, ModelEntry
from specdec.kv_cache.batch import make_batch
from specdec.model import ForwardBatch

LONGEST_DRAFT = 32
"""A sequence that brings more tokens is in a prefill."""
STEADY_PADDINGS = (Padding(ladder=(16, 64, 256)), Padding(ladder=(64, 256)), Padding(ladder=(64,)))
"""For repeatable bits, the cheapest first. Which sizes agree depends on the matrix kernels."""
NO_SEQUENCES = make_batch([], [], {})


class PagedCudaLayout(Layout):
    def __init__(
        self, memory: Memory, cache: CacheShape, entry: ModelEntry, settings: LoadSettings, causal: bool
    ) -> None:
        self.context_length = settings.context_of(entry)
        self.max_batch_sequences = settings.slots
        self.chains_passes = causal and cache.state is None
        self._settings = settings
        self._cache = cache
        # A hybrid's pass works through every state that it is given, so a lone request has shapes of its own.
        self._spans = sorted({range(1), range(settings.slots)}, key=len) if cache.state else [range(0)]
        self.storage = PagedStorage(
            BLOCK_SIZE, settings.pool_blocks(entry, BLOCK_SIZE), zeroes_discarded=True
        )
        self._tensors = cache_tensors(cache, paged=True)
        shapes = [(1, BLOCK_SIZE * heads * size * item_size(cache.dtype)) for _, heads, size in self._tensors]
        self._blocks = Blocks.allocate(memory, 1 + self.storage.num_blocks, shapes)
        self.storage.tensors.append(self._blocks)

    def paddings_to_try(self, force: bool) -> Iterator[Padding]:
        return iter(STEADY_PADDINGS if force else ())

    def padded(self, num_tokens: int) -> int:
        """A sequence is never padded, only a pass."""
        return num_tokens

    def _span_of(self, batch: ForwardBatch) -> range:
        return self._spans[-1 if max(batch.slots) else 0]

    def _bind(
        self, shape: PassShape, device: Device, inputs: Types, bind_states: Callable[[Any], None]
    ) -> Pass:
        def bind_cache(binding: Any) -> None:
            kind = (*self._blocks.memory.place, ONNX_TYPES[self._cache.dtype])
            for (names, heads, size), buffer in zip(self._tensors, self._blocks.buffers, strict=True):
                tensor = (*kind, (1 + self.storage.num_blocks, BLOCK_SIZE, heads, size), buffer.address)
                for past, present in names:
                    binding.bind_input(past, *tensor)
                    binding.bind_output(present, *tensor)
            bind_states(binding)

        return device.bind(inputs, shape.num_logits, bind_cache, shape.captured)


class PagedCudaStep(Step):
    def __init__(self, shape: PassShape, buffers: Pass) -> None:
        super().__init__(shape, buffers)
        self._tokens = self.view("input_ids")
        self._positions = self.view("position_ids")
        self._logit_indices = self.view("logit_index")
        self._inverse_temperatures = buffers.arrays["inverse_temperature"][:, 0]
        self._zeros = memoryview(bytes(self._positions.nbytes)).cast("i")

    def _write_tokens(self, batch: ForwardBatch) -> None:
        count = len(batch.tokens)
        self.offsets = batch.offsets
        self._tokens[:count] = batch.tokens
        self._positions[:count] = batch.positions
        self._positions[count:] = self._zeros[count:]
        self._logit_indices[: len(batch.logit_indices)] = batch.logit_indices
        self._inverse_temperatures[: len(batch.logit_indices)] = batch.inverse_temperatures


def next_of(widths: Sequence[int], tokens: int) -> int:
    return widths[bisect_left(widths, tokens)]
