"""Weights of 8 or 4 bits in symmetric blocks, rounded to the nearest level."""

import numpy as np
from numpy.typing import NDArray

from specdec_export.builds import Build
from specdec_export.graph import CONTRIB, Graph
from specdec_export.parts import Array, Embedding, Product
from specdec_export.quantize.floats import FloatWeights, add_bias

BLOCK = 32
_ROWS_AT_ONCE = 256  # keeps the temporaries in the processor's cache


def round_to_blocks(weight: Array, bits: int) -> tuple[NDArray[np.uint8], Array]:
    """[N, K] -> codes [N, blocks, BLOCK * bits / 8] and scales [N, blocks]. Code 2 ** (bits - 1) is zero."""
    zero = 1 << (bits - 1)
    codes, scales = [], []
    for start in range(0, len(weight), _ROWS_AT_ONCE):
        rows = weight[start : start + _ROWS_AT_ONCE]
        blocks = np.pad(rows, ((0, 0), (0, -rows.shape[1] % BLOCK))).reshape(len(rows), -1, BLOCK)
        # The value farthest from zero takes the lowest code, since that side has one level more.
        scale = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=2, keepdims=True), axis=2) / -zero
        levels = np.rint(blocks / np.where(scale == 0, 1, scale)) + zero
        code = levels.clip(0, 2 * zero - 1).astype(np.uint8)
        codes.append(code if bits == 8 else code[..., 0::2] | code[..., 1::2] << 4)
        scales.append(scale[..., 0])
    return np.concatenate(codes), np.concatenate(scales)


class BlockWeights:
    def __init__(self, graph: Graph, build: Build) -> None:
        self._graph = graph
        self._build = build
        self._stored: dict[str, tuple[str, str]] = {}

    def product(self, product: Product, x: str) -> str:
        rows, columns = product.shape
        y = self._graph.op(
            "MatMulNBits",
            x,
            *self._store(product),
            domain=CONTRIB,
            N=rows,
            K=columns,
            bits=self._build.bits,
            block_size=BLOCK,
            # The CPU is fast only if it may round the activations to int8 too.
            accuracy_level=4 if self._build.provider == "cpu" else 0,
        )
        return add_bias(self._graph, product, y)

    def embedding(self, embedding: Embedding, ids: str) -> str:
        graph, (rows, columns) = self._graph, embedding.shape
        if embedding.tied_to is None or columns % BLOCK:
            return FloatWeights(graph).embedding(embedding, ids)
        codes, scales = self._store(embedding.tied_to)
        blocks = graph.op(
            "GatherBlockQuantized",
            codes,
            ids,
            graph.reshape(scales, rows, -1, 1),
            domain=CONTRIB,
            bits=self._build.bits,
            block_size=BLOCK,
            gather_axis=0,
            quantize_axis=2,
        )
        return graph.reshape(blocks, -1, columns)

    def _store(self, product: Product) -> tuple[str, str]:
        if product.name not in self._stored:
            codes, scales = round_to_blocks(product.weight(), self._build.bits)
            self._stored[product.name] = (
                self._graph.weight(f"{product.name}.codes", codes),
                self._graph.weight(f"{product.name}.scales", scales.astype(self._graph.dtype)),
            )
        return self._stored[product.name]
