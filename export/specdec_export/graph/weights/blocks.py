"""Weights of 8 or 4 bits for ONNX Runtime's MatMulNBits: on GPUs, and in Optimum graphs."""

import logging
from typing import NamedTuple

import numpy as np

from specdec_export.checkpoint.integers import Integers
from specdec_export.graph.builder import CONTRIB, Graph
from specdec_export.graph.weights.base import Matrix
from specdec_export.graph.weights.floats import FloatWeights, add_bias
from specdec_export.plan.builds import Build
from specdec_export.quantize.blocks import BLOCK, kept_integers, largest_block, pack, round_to_blocks
from specdec_export.trace.parts import Array, Embedding, Linear

log = logging.getLogger("specdec.export")

CUDA_ROWS = 64
"""CUDA's quantised kernels need a multiple of this many outputs, or they dequantise in every pass."""


class StoredBlocks(NamedTuple):
    """A quantised weight in the graph: the names of its tensors, and its layout."""

    codes: str
    scales: str
    shape: tuple[int, ...]
    bits: int
    block: int
    zeros: str = ""
    """Empty if the weight is symmetric."""
    inputs: str = ""
    """The input that each column meets. Empty if they are in order."""


def store_blocks(graph: Graph, name: str, weight: Array, bits: int, block: int) -> StoredBlocks:
    codes, scales = round_to_blocks(weight, bits, block)
    names = graph.weight(f"{name}.codes", codes), graph.weight(f"{name}.scales", scales.astype(graph.dtype))
    return StoredBlocks(*names, weight.shape, bits, block)


def store_integers(graph: Graph, name: str, integers: Integers) -> StoredBlocks:
    codes, scales, zeros, bits, inputs = integers
    return StoredBlocks(
        graph.weight(f"{name}.codes", pack(codes.reshape(*scales.shape, -1), bits)),
        graph.weight(f"{name}.scales", scales.astype(graph.dtype)),
        codes.shape,
        bits,
        integers.group,
        "" if integers.symmetric else graph.weight(f"{name}.zeros", pack(zeros, bits)),
        "" if inputs is None else graph.weight(f"{name}.inputs", inputs.astype(np.int32)),
    )


def matmul_nbits(graph: Graph, build: Build, x: str, stored: StoredBlocks) -> str:
    if stored.inputs:  # the operator's own `g_idx` would take CUDA off its fused kernels
        x = graph.op("Gather", x, stored.inputs, axis=-1)
    return graph.op(
        "MatMulNBits",
        x,
        stored.codes,
        stored.scales,
        stored.zeros,
        domain=CONTRIB,
        N=stored.shape[0],
        K=stored.shape[1],
        bits=stored.bits,
        block_size=stored.block,
        # The CPU is fast only if it may round the activations to int8 too.
        accuracy_level=4 if build.provider == "cpu" else 0,
    )


class BlockWeights:
    """Implements `Weights` with round-to-nearest blocks, or with a quantised checkpoint's own."""

    def __init__(self, graph: Graph, build: Build) -> None:
        self._graph = graph
        self._build = build
        self._stored: dict[str, StoredBlocks] = {}
        self._floats = FloatWeights(graph)  # for an embedding that cannot read the LM head's blocks
        self._has_warned = False

    def linear(self, linear: Linear, x: str) -> str:
        graph, stored, rows = self._graph, self._store(linear), linear.shape[0]
        y = matmul_nbits(graph, self._build, x, stored)
        if stored.shape[0] > rows:
            y = graph.op("Slice", y, graph.constant([0]), graph.constant([rows]), graph.constant([1]))
        return add_bias(graph, linear, y)

    def embedding(self, embedding: Embedding, ids: str) -> str:
        graph, columns = self._graph, embedding.shape[1]
        if embedding.tied_to is None or columns % BLOCK:
            return self._floats.embedding(embedding, ids)
        stored = self._store(embedding.tied_to)
        if stored.zeros or stored.inputs:
            return self._floats.embedding(embedding, ids)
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

    def matrix(self, part: Linear | Embedding) -> Matrix | None:
        if isinstance(part, Embedding) and (table := self._floats.matrix(part)):
            return table
        linear = part.tied_to if isinstance(part, Embedding) else part
        stored = self._stored.get(linear.name) if linear else None
        if stored is None or stored.zeros or stored.inputs or stored.block < BLOCK:
            return None
        rows, columns = stored.shape
        # The operators read whole blocks, and the scales in pairs.
        if columns % stored.block or rows * (columns // stored.block) % 2:
            return None
        return Matrix(stored.codes, stored.scales)

    def _store(self, linear: Linear) -> StoredBlocks:
        if linear.name not in self._stored:
            integers = kept_integers(linear, self._build)
            self._stored[linear.name] = (
                store_integers(self._graph, linear.name, integers) if integers else self._round(linear)
            )
        return self._stored[linear.name]

    def _round(self, linear: Linear) -> StoredBlocks:
        build, bits, block = self._build, self._build.bits, BLOCK
        if build.provider == "cpu" and linear.role == "head" and not build.is_draft:
            bits = 8  # its rounding errors go straight into the logits
        if build.provider == "cpu" and (build.is_draft or linear.role == "head"):
            block = largest_block(linear.shape[1], 128 if bits == 8 else 64)  # faster, a little coarser
        if build.keeps_values:
            bits = 8  # as a rule, the checkpoint's author left this layer in floats since it is sensitive
            if linear.role != "head" and not self._has_warned:
                self._has_warned = True
                log.info(
                    "%s has no integers that the %s graph can keep. Such layers are rounded to 8 bits.",
                    linear.name,
                    build.name,
                )
        weight = linear.weight()
        if build.provider == "cuda" and linear.role == "head" and (missing := -len(weight) % CUDA_ROWS):
            weight = np.pad(weight, ((0, missing), (0, 0)))
        return store_blocks(self._graph, linear.name, weight, bits, block)
