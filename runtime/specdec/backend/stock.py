"""`specdec.model.Model` over a decoder as Optimum or onnxruntime-genai's builder writes it.

Such a graph takes one sequence and a mask, and gives the logits of every position. What our own graphs
reduce on the device is computed here, on the host.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specdec.backend.cache import DeviceCache, HostCache, cache_names
from specdec.backend.device import Device, Meter
from specdec.backend.padding import Padding
from specdec.backend.providers import Provider
from specdec.backend.rows import check_prefix, closed
from specdec.backend.session import translate
from specdec.backend.settings import MAX_LOGITS, LoadSettings
from specdec.backend.stock_cache import CopyingCache, InPlaceCache, StockCache
from specdec.bundle import ModelEntry, Variant
from specdec.bundle.outline import Outline
from specdec.errors import BundleError
from specdec.model import TOP_CANDIDATES, RollsBackByLength, Row, Scores


class StockDecoder(RollsBackByLength):
    """A model whose graph another tool wrote. Not thread-safe: one scheduler owns it."""

    max_rows = 1
    captured_widths: tuple[int, ...] = ()
    kernel: str | None = None
    width_invariant = takes_alternatives = False

    def __init__(
        self,
        session: Any,
        outline: Outline,
        name: str,
        entry: ModelEntry,
        variant: Variant,
        provider: Provider,
        settings: LoadSettings,
    ) -> None:
        self.session, self.name, self.provider = session, name, provider
        self.vocab_size, self.slots = entry.vocab_size, settings.slots
        self.cache_dtype: str = variant.cache.dtype
        self.reproducible, self.meter = False, Meter()
        self._asked_context, self._graph_context = settings.context_of(entry), entry.context_length
        self._types = _fed_inputs(outline, variant, name)
        self._lengths = [0] * self.slots
        self._cache: StockCache
        shape, capacity = variant.cache, settings.capacity_of(entry)
        if not all(outline.updates_in_place(*pair) for pair in cache_names(shape.layers)):
            self._cache = CopyingCache(session, shape, self.slots)
        elif provider.on_host:
            self._cache = InPlaceCache(session, HostCache(shape, self.slots, capacity, 1), self.slots)
        else:
            device = Device(provider.device, settings.device_id if provider.device_option else 0, session)
            buffers = DeviceCache(shape, self.slots, capacity, 1, device, 1)
            self._cache = InPlaceCache(session, buffers, self.slots)
        self.set_padding(Padding())

    def set_padding(self, padding: Padding) -> None:
        self.padding = padding
        self.max_width = padding.widest(self.provider.max_width)
        self.max_logits = min(MAX_LOGITS, self.max_width)
        # A stock graph's position tables end with its context, so padding has to fit inside that.
        self.context_length = min(self._asked_context, self._graph_context - (padding(1) - 1))

    def padded(self, width: int) -> int:
        return self.padding(width)

    def warm_up(self) -> None:
        """Nothing is captured."""

    def check_logits(self) -> None:
        """A graph may declare logits for every position and compute only the last. One pass tells."""
        self.forward([Row(0, 0, [0, 0][: self.context_length], 0)])
        self.release(0)

    def forward(self, rows: Sequence[Row]) -> Scores:
        self._check(rows)
        slot, start, tokens, num_logits, temperature, _ = rows[0]
        count, width = len(tokens), self.padding(len(tokens))
        values = {
            "input_ids": np.pad(np.asarray(tokens), (0, width - count)),
            "attention_mask": np.ones(start + width),
            "position_ids": np.arange(start, start + width),
        }
        feed = {name: values[name].astype(dtype)[None] for name, dtype in self._types.items()}
        self._lengths[slot] = start  # a pass that fails may have written anything from here on
        try:
            logits = self._cache.run(slot, start, feed)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise translate(error, self.name, self.provider) from error
        if logits.shape != (1, width, self.vocab_size):
            raise self._wrong_logits(logits.shape, width)
        self._lengths[slot] = start + count
        return reduce_logits(logits[0, count - num_logits : count].astype(np.float32), temperature)

    def copy_prefix(self, source: int, destination: int, length: int) -> bool:
        check_prefix(source, length, self._lengths)
        if copied := self._cache.copy(source, destination, length):
            self._lengths[destination] = length
        return copied

    def release(self, slot: int) -> None:
        self._lengths[slot] = 0
        self._cache.release(slot)

    def close(self) -> None:
        if self.session is not None:
            self.session = None
            del self._cache

    def _check(self, rows: Sequence[Row]) -> None:
        if self.session is None:
            raise closed(self)
        if len(rows) != 1:
            raise ValueError(f"the {self.name} takes one row a pass, not {len(rows)}")
        slot, start, tokens, num_logits, *_ = rows[0]
        if not (0 <= slot < self.slots and 0 <= start <= self._lengths[slot]):
            raise ValueError(f"position {start} lies past the end of slot {slot} of the {self.name}")
        if not 0 <= num_logits <= len(tokens) <= min(self.max_width, self.context_length - start) or not len(
            tokens
        ):
            raise ValueError(
                f"{len(tokens)} tokens at {start}, {num_logits} to score, do not fit the {self.name}"
            )
        if max(tokens) >= self.vocab_size or min(tokens) < 0:
            raise ValueError(f"a token lies outside the vocabulary of the {self.name}")

    def _wrong_logits(self, shape: tuple[int, ...], width: int) -> BundleError:
        if shape in ((1, 1, self.vocab_size), (1, self.vocab_size)):
            return BundleError(
                f"The {self.name} gives logits for the last position only, so it cannot verify guesses. "
                "Build it with logits for every position, or use specdec-export."
            )
        return BundleError(
            f"The {self.name} gives logits of shape {list(shape)}, not {[1, width, self.vocab_size]}. "
            "Check vocab_size in its configuration, and pack it again."
        )


def reduce_logits(logits: NDArray[np.float32], temperature: float) -> Scores:
    """[positions, V] to what `Scores` holds."""
    count = min(TOP_CANDIDATES, logits.shape[1])
    ids = np.argpartition(logits, -count, axis=1)[:, -count:]
    ids = np.take_along_axis(ids, np.argsort(-np.take_along_axis(logits, ids, 1), axis=1), 1)
    with np.errstate(invalid="ignore", over="ignore"):  # inf - inf makes the NaN that the caller looks for
        denominator = np.exp((logits - logits.max(axis=1, keepdims=True)) / np.float32(temperature)).sum(
            axis=1
        )
    return Scores(ids, np.take_along_axis(logits, ids, 1), denominator, logits.__getitem__)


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
