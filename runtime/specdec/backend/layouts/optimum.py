"""A decoder as Optimum or onnxruntime-genai's builder writes it, with a contiguous cache.

Such a graph takes one sequence and a mask as long as its text, and gives the logits of every position. So no
two passes have the same shape, and what our own graphs reduce on the device is computed here, on the host.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from specdec.backend.devices.base import STORAGE, Device, Meter
from specdec.backend.devices.blocks import Blocks
from specdec.backend.graph import Types, cache_names
from specdec.backend.layouts.adapter import SlotAdapter
from specdec.backend.layouts.base import Rehearse, Step
from specdec.backend.layouts.contiguous import adapter_for
from specdec.backend.layouts.ragged import RaggedLayout
from specdec.backend.layouts.slots import BLOCK_SIZE, AddressedSlots, Slots
from specdec.backend.padding import Padding
from specdec.backend.providers import Provider
from specdec.backend.settings import LoadSettings
from specdec.bundle import ModelEntry, Variant
from specdec.bundle.outline import Outline
from specdec.errors import BundleError
from specdec.model import TOP_CANDIDATES, Finished, ForwardBatch, PendingScores, Scores

Feed = dict[str, NDArray[Any]]


class _AnyShape(NamedTuple):
    """The one `PassShape` of this layout, whose inputs are made anew for each pass."""

    tokens: int = 0
    num_logits: int = 0
    span: range = range(0)
    captured: bool = False

    def inputs(self) -> Types:
        return {}


def updates_in_place(outline: Outline, variant: Variant) -> bool:
    """GroupQueryAttention does. Optimum's graphs return a new, longer cache from each pass."""
    return all(outline.updates_in_place(*pair) for pair in cache_names(variant.cache.layers))


class OptimumLayout(RaggedLayout):
    name = "contiguous, as Optimum writes it"
    storage: SlotAdapter

    def __init__(
        self,
        session: Any,
        slots: Slots,
        outline: Outline,
        model_name: str,
        entry: ModelEntry,
        variant: Variant,
        provider: Provider,
        settings: LoadSettings,
    ) -> None:
        self.storage = adapter_for(slots, entry, settings, isinstance(slots, AddressedSlots), keeps_nan=False)
        self._slots = slots
        self.model_name = model_name
        self.vocab_size = entry.vocab_size
        self.input_types = _fed_inputs(outline, variant, model_name)
        self.cache: _InPlace | _Copying
        if updates_in_place(outline, variant):
            self.cache = _InPlace(session, slots)
        else:
            assert isinstance(slots, AddressedSlots)
            self.cache = _Copying(session, slots, self.storage, variant)
        self._asked_context = settings.context_of(entry)
        self._graph_context = entry.context_length
        self._lone_token_differs = provider.on_host and variant.cache.dtype == "float16"
        super().__init__(provider, self._asked_context, max_sequences=1)

    def set_padding(self, padding: Padding) -> None:
        super().set_padding(padding)
        # The graph's position tables end with its context, so padding has to fit inside that.
        self.context_length = min(self._asked_context, self._graph_context - (padding(1) - 1))

    def shape_of(self, batch: ForwardBatch) -> _AnyShape:
        return _AnyShape()

    def open(
        self, shape: _AnyShape, device: Device, inputs: Types, bind_states: Callable[[Any], None]
    ) -> Step:
        return _OptimumStep(shape, _OptimumPass(self, device.meter))

    def warm_up(self, rehearse: Rehearse) -> None:
        """A graph may declare logits for every position and compute only the last. One pass tells."""
        rehearse(_AnyShape(), self.scratch_batch(0, 0, min(2, self.context_length), 0))
        self.storage.release(0, has_nan=False)

    def close(self) -> None:
        del self.cache
        self._slots.close()


class _OptimumPass:
    def __init__(self, layout: OptimumLayout, meter: Meter) -> None:
        self.arrays: Feed = {}
        self._layout = layout
        self._meter = meter

    def feed(self, batch: ForwardBatch) -> None:
        layout = self._layout
        start = batch.positions[0]
        count = len(batch.tokens)
        width = layout.padded(count)
        layout.storage.before_write(batch.slots[0], batch.block_tables[0], start, start + count)
        values = {
            "input_ids": np.pad(np.asarray(batch.tokens), (0, width - count)),
            "attention_mask": np.ones(start + width),
            "position_ids": np.arange(start, start + width),
        }
        self.arrays = {name: values[name].astype(dtype)[None] for name, dtype in layout.input_types.items()}
        self._batch = batch

    def launch(self, chained: int) -> None:
        layout = self._layout
        start = time.perf_counter()
        logits = layout.cache.run(self._batch.slots[0], self._batch.positions[0], self.arrays)
        self._meter.seconds += time.perf_counter() - start
        expected = (1, self.arrays["input_ids"].shape[1], layout.vocab_size)
        if logits.shape != expected:
            raise _wrong_logits(layout.model_name, logits.shape, expected)
        self._logits = logits[0, list(self._batch.logit_indices)].astype(np.float32)

    def results(self, num_logits: int) -> PendingScores:
        return Finished(reduce_logits(self._logits, np.asarray(self._batch.inverse_temperatures)))


class _OptimumStep(Step):
    buffers: _OptimumPass

    def write(self, batch: ForwardBatch) -> None:
        self.buffers.feed(batch)


class _InPlace:
    """The graph takes the text's length from the mask, so rolling back is a shorter mask."""

    def __init__(self, session: Any, slots: Slots) -> None:
        self._session = session
        self._bindings = [session.io_binding() for _ in range(slots.count)]
        for slot, binding in enumerate(self._bindings):
            binding.bind_output("logits", "cpu")  # first, which is where `run` looks for it
            slots.bind(binding, range(slot, slot + 1), 0)

    def run(self, slot: int, start: int, feed: Feed) -> NDArray[Any]:
        binding = self._bindings[slot]
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("logits", "cpu")  # anew, or the last pass's buffer is reused at its old size
        self._session.run_with_iobinding(binding)
        logits: NDArray[Any] = binding.get_outputs_as_ortvaluevector()[0].numpy()
        return logits


class _Copying:
    """The graph takes tensors of exactly the text's length. They are cut from a slot on the host."""

    def __init__(self, session: Any, slots: AddressedSlots, adapter: SlotAdapter, variant: Variant) -> None:
        self._session = session
        self._slots = slots
        self._adapter = adapter
        self._shape = variant.cache
        self._pasts, self._presents = zip(*cache_names(variant.cache.layers), strict=True)
        self._last_pass: tuple[int, int, int] | None = None
        self._last_outputs: list[NDArray[Any]] = []

    def run(self, slot: int, start: int, feed: Feed) -> NDArray[Any]:
        blocks = self._slots.blocks(slot)
        # A pass that goes on from the last one takes its outputs as they are.
        pasts = self._last_outputs if self._last_pass == (slot, start, self._adapter.copies) else None
        self._last_pass = None
        self._last_outputs = []
        pasts = pasts or self._cut(blocks, start)
        outputs: list[NDArray[Any]] = self._session.run(
            ["logits", *self._presents], feed | dict(zip(self._pasts, pasts, strict=True))
        )
        logits, *presents = outputs
        end = start + feed["input_ids"].shape[1]
        if any(tensor.shape[2] != end for tensor in presents):
            raise ValueError("the graph drops old tokens from its cache, so it cannot roll back")
        for (address, size, heads, pitch), tensor in zip(blocks.buffers, presents, strict=True):
            size //= BLOCK_SIZE  # of one position
            source = tensor.ctypes.data + start * size
            blocks.memory.copy_strided(
                address + start * size, pitch, source, end * size, (end - start) * size, heads
            )
        self._last_pass = slot, end, self._adapter.copies
        self._last_outputs = presents
        return logits

    def _cut(self, blocks: Blocks, length: int) -> list[NDArray[Any]]:
        shape = (1, self._shape.heads, length, self._shape.head_size)
        tensors = [np.empty(shape, STORAGE[self._shape.dtype]) for _ in blocks.buffers]
        for (address, size, heads, pitch), tensor in zip(blocks.buffers, tensors, strict=True):
            blocks.memory.download(tensor.ctypes.data, address, pitch, size // BLOCK_SIZE * length, heads)
        return tensors


def reduce_logits(logits: NDArray[np.float32], inverse_temperatures: NDArray[np.float32]) -> Scores:
    """[positions, vocabulary] to what `Scores` holds."""
    count = min(TOP_CANDIDATES, logits.shape[1])
    ids = np.argpartition(logits, -count, axis=1)[:, -count:]
    ids = np.take_along_axis(ids, np.argsort(-np.take_along_axis(logits, ids, 1), axis=1), 1)
    with np.errstate(invalid="ignore", over="ignore"):  # inf - inf makes the NaN that the caller looks for
        shifted = (logits - logits.max(axis=1, keepdims=True)) * inverse_temperatures[:, None]
        denominator = np.exp(shifted).sum(axis=1)
    return Scores(ids, np.take_along_axis(logits, ids, 1), denominator, logits.__getitem__)


def _wrong_logits(name: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> BundleError:
    if shape in ((1, 1, expected[-1]), (1, expected[-1])):
        return BundleError(
            f"The {name} gives logits for the last position only, so it cannot verify draft tokens. "
            "Build it with logits for every position, or use specdec-export."
        )
    return BundleError(
        f"The {name} gives logits of shape {list(shape)}, not {list(expected)}. "
        "Check vocab_size in its configuration, and pack it again."
    )


def _fed_inputs(outline: Outline, variant: Variant, name: str) -> dict[str, str]:
    """The type of each input beside the cache. The manifest is not trusted to describe the graph."""
    cache = variant.cache
    pasts = {key: port for key, port in outline.inputs.items() if key.startswith("past_key_values.")}
    types = {key: port.dtype for key, port in outline.inputs.items() if key not in pasts}
    sizes = [(1, None), (cache.heads, None), (None,), (cache.head_size, None)]
    fits = (
        len(pasts) == 2 * cache.layers
        and all(port.dtype == cache.dtype and len(port.shape) == 4 for port in pasts.values())
        and all(size in sizes[axis] for port in pasts.values() for axis, size in enumerate(port.shape))
        and types.keys() - {"position_ids"} == {"input_ids", "attention_mask"}
        and set(types.values()) <= {"int32", "int64", "bool", "float32"}
    )
    if not fits:
        raise BundleError(f"The graph of the {name} does not fit its manifest. Pack or export it again.")
    return types
