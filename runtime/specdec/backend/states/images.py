"""The inputs by which a graph reads an image's vectors in place of some tokens' embeddings."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specdec.backend.devices.base import ONNX_TYPES, Memory, item_size
from specdec.backend.graph import IMAGE_FEATURES, IS_TEXT, LOOKAHEAD, ROTARY_POSITIONS, TYPE_NAMES, Types
from specdec.backend.layouts.base import PassShape, Step
from specdec.backend.states.base import State
from specdec.errors import BundleError
from specdec.model import IMAGES, Floats, ForwardBatch, Images


class ImageInputs(State):
    """The graph computes embedding * is_text + features, and Qwen3-VL adds further features to later layers.

    Both stay on the device, as ones and zeros. So a pass without an image uploads neither.
    """

    def __init__(self, memory: Memory, session: Any, max_tokens: int) -> None:
        declared = {argument.name: argument for argument in session.get_inputs()}
        self._memory = memory
        self._dtype = next(
            ours for ours, name in TYPE_NAMES.items() if f"tensor({name})" == declared[IS_TEXT].type
        )
        features = [
            f"{IMAGE_FEATURES}.{n}" for n in range(len(declared)) if f"{IMAGE_FEATURES}.{n}" in declared
        ]
        self._widths: dict[str, int] = {IS_TEXT: 1} | {name: declared[name].shape[-1] for name in features}
        self._row_bytes = {name: width * item_size(self._dtype) for name, width in self._widths.items()}
        addresses = memory.allocate([max_tokens * size for size in self._row_bytes.values()])
        self._addresses = dict(zip(self._widths, addresses, strict=True))
        self._has_axes = ROTARY_POSITIONS in declared
        self.sees_whole_images = LOOKAHEAD in declared
        self._image_rows = [range(max_tokens)]  # those that are not set up for text

    def inputs(self, shape: PassShape) -> Types:
        return {ROTARY_POSITIONS: ((shape.tokens, 3), "int32"), LOOKAHEAD: ((shape.tokens,), "int32")}

    def bind(self, binding: Any, shape: PassShape) -> None:
        kind = (*self._memory.place, ONNX_TYPES[self._dtype])
        for name, width in self._widths.items():
            binding.bind_input(name, *kind, (shape.tokens, width), self._addresses[name])

    def before(self, step: Step, batch: ForwardBatch) -> None:
        while self._image_rows:
            self._write_text(self._image_rows.pop())
        arrays = step.buffers.arrays
        if self._has_axes:
            arrays[ROTARY_POSITIONS][:] = arrays["position_ids"].T
        if self.sees_whole_images:
            arrays[LOOKAHEAD].fill(0)
        images: Images | None
        for index, images in enumerate(batch.extras.get(IMAGES, ())):
            if images is None:
                continue
            first, row = batch.offsets[index], step.offsets[index]
            if self._has_axes:
                positions = batch.positions[first : batch.offsets[index + 1]]
                arrays[ROTARY_POSITIONS][row : row + len(positions)] = _rotary(images, positions)
            start = batch.positions[first]
            for run, vectors in images.vectors:
                shown = range(max(run.start, start), min(run.stop, start + batch.lengths[index]))
                if shown:
                    rows = range(row + shown.start - start, row + shown.stop - start)
                    self._write_image(rows, vectors[shown.start - run.start : shown.stop - run.start])
                    arrays[LOOKAHEAD][rows.start : rows.stop] = np.arange(len(rows))[::-1]

    def _write_text(self, rows: range) -> None:
        for name, size in self._row_bytes.items():
            self._memory.clear(self._addresses[name] + rows.start * size, len(rows) * size)
        self._upload(IS_TEXT, rows, np.ones((len(rows), 1), np.float32))

    def _write_image(self, rows: range, vectors: Floats) -> None:
        if vectors.shape[1] != sum(self._widths.values()) - 1:
            raise BundleError("The vision encoder does not fit the decoder. Export the bundle again.")
        self._image_rows.append(rows)
        columns = np.hstack([np.zeros((len(rows), 1), np.float32), vectors])
        cuts = np.cumsum(list(self._widths.values()))[:-1]
        for name, values in zip(self._widths, np.split(columns, cuts, axis=1), strict=True):
            self._upload(name, rows, values)

    def _upload(self, name: str, rows: range, values: Floats) -> None:
        stored = _in_type(np.ascontiguousarray(values, np.float32), self._dtype)
        address = self._addresses[name] + rows.start * self._row_bytes[name]
        self._memory.upload(address, stored.nbytes, stored.ctypes.data, stored.nbytes, 1)
        self._memory.synchronize()  # `stored` does not outlive this call


def _rotary(images: Images, positions: Sequence[int]) -> NDArray[Any]:
    """After the last image, all three positions count on from the table's last."""
    table, wanted = images.rotary_positions, np.asarray(positions)
    listed = np.minimum(wanted, len(table) - 1)
    return np.asarray(table[listed] + (wanted - listed)[:, None])


def _in_type(values: NDArray[np.float32], dtype: str) -> NDArray[Any]:
    if dtype == "bfloat16":  # NumPy lacks it. It is the upper half of a float32.
        return ((values.view(np.uint32) + 0x8000) >> 16).astype(np.uint16)
    return values.astype(dtype, copy=False)
