"""Weights of 8 or 4 bits for ONNX Runtime's MatMulNBits: on GPUs, and in Optimum's stock graphs."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specdec_export.builds import Build
from specdec_export.graph import CONTRIB, Graph
from specdec_export.parts import Array, Embedding, Product
from specdec_export.quantize.conditioning import pad_columns
from specdec_export.quantize.floats import FloatWeights, add_bias
from specdec_export.quantize.rounding import round_to_nearest

BLOCK = 32
CUDA_ROWS = 64
"""CUDA's quantised kernels want a multiple of this many outputs. Other weights are expanded in every pass."""


class StoredBlocks(NamedTuple):
    codes: str
    scales: str
    shape: tuple[int, ...]
    bits: int
    block: int


def largest_block(columns: int, limit: int) -> int:
    """The largest size up to `limit` that the kernels know and that leaves no block part empty."""
    return next((block for block in (256, 128, 64) if block <= limit and columns % block == 0), BLOCK)


def round_to_blocks(weight: Array, bits: int, block: int) -> tuple[NDArray[np.uint8], Array]:
    """[N, K] -> codes [N, blocks, block * bits / 8] and scales [N, blocks]. Code 2 ** (bits - 1) is zero."""
    codes, scales = round_to_nearest(pad_columns(weight, block), bits, block)
    codes = codes.reshape(len(codes), -1, block)
    return codes if bits == 8 else codes[..., 0::2] | codes[..., 1::2] << np.uint8(4), scales


def store_blocks(graph: Graph, name: str, weight: Array, bits: int, block: int) -> StoredBlocks:
    codes, scales = round_to_blocks(weight, bits, block)
    names = graph.weight(f"{name}.codes", codes), graph.weight(f"{name}.scales", scales.astype(graph.dtype))
    return StoredBlocks(*names, weight.shape, bits, block)


def block_product(graph: Graph, build: Build, x: str, stored: StoredBlocks) -> str:
    return graph.op(
        "MatMulNBits",
        x,
        stored.codes,
        stored.scales,
        domain=CONTRIB,
        N=stored.shape[0],
        K=stored.shape[1],
        bits=stored.bits,
        block_size=stored.block,
        # The CPU is fast only if it may round the activations to int8 too.
        accuracy_level=4 if build.provider == "cpu" else 0,
    )


class BlockWeights:
    def __init__(self, graph: Graph, build: Build) -> None:
        self._graph = graph
        self._build = build
        self._stored: dict[str, StoredBlocks] = {}

    def product(self, product: Product, x: str) -> str:
        graph, stored, rows = self._graph, self._store(product), product.shape[0]
        y = block_product(graph, self._build, x, stored)
        if stored.shape[0] > rows:
            y = graph.op("Slice", y, graph.constant([0]), graph.constant([rows]), graph.constant([1]))
        return add_bias(graph, product, y)

    def embedding(self, embedding: Embedding, ids: str) -> str:
        graph, columns = self._graph, embedding.shape[1]
        if embedding.tied_to is None or columns % BLOCK:
            return FloatWeights(graph).embedding(embedding, ids)
        stored = self._store(embedding.tied_to)
        blocks = graph.op(
            "GatherBlockQuantized",
            stored.codes,
            ids,
            graph.reshape(stored.scales, stored.shape[0], -1, 1),
            domain=CONTRIB,
            bits=stored.bits,
            block_size=stored.block,
            gather_axis=0,
            quantize_axis=2,
        )
        return graph.reshape(blocks, -1, columns)

    def _store(self, product: Product) -> StoredBlocks:
        if product.name not in self._stored:
            build, bits, block = self._build, self._build.bits, BLOCK
            if build.provider == "cpu" and product.role == "head" and not build.is_draft:
                bits = 8  # its errors reach the logits undamped
            if build.provider == "cpu" and (build.is_draft or product.role == "head"):
                block = largest_block(product.shape[1], 128 if bits == 8 else 64)  # faster, a little coarser
            weight = product.weight()
            if build.provider == "cuda" and product.role == "head" and (missing := -len(weight) % CUDA_ROWS):
                weight = np.pad(weight, ((0, missing), (0, 0)))
            self._stored[product.name] = store_blocks(self._graph, product.name, weight, bits, block)
        return self._stored[product.name]
