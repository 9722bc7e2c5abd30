"""Gives a graph's attention nodes the block table of the CPU kernel's paged cache, and the parents of a tree.

A graph is stored without them: the built-in operators that stand in for the kernel need a contiguous cache.
Layers in which an image's tokens attend to its later ones also get the lookahead, which those cannot take.
"""

from typing import Any

from specdec.backend.graph import BLOCK_TABLE, LOOKAHEAD, PARENTS
from specdec.backend.kernels import DOMAIN
from specdec.backend.kernels.int8_cache import declare_int8_cache
from specdec.bundle import CacheShape
from specdec.bundle.onnx_proto import model_class

_INT32 = 6
_INPUTS_BEFORE_TABLE = 11  # BLOCK_TABLE in kernels/cpu/operators/attention.c


def with_paging(graph: bytes, int8_cache: CacheShape | None = None) -> bytes:
    """`int8_cache` is the shape that the cache takes instead of its own, if it is to be in 8 bits."""
    model = model_class(editable=True).FromString(graph)
    _declare(model.graph, BLOCK_TABLE, rank=2)
    _declare(model.graph, PARENTS, rank=1)
    for node in model.graph.node:
        if (node.domain, node.op_type) == (DOMAIN, "Attention"):
            node.input.extend([*[""] * (_INPUTS_BEFORE_TABLE - len(node.input)), BLOCK_TABLE, PARENTS])
            if any(attribute.name == "whole_images" for attribute in node.attribute):
                node.input.append(LOOKAHEAD)
    if any(LOOKAHEAD in node.input for node in model.graph.node):
        _declare(model.graph, LOOKAHEAD, rank=1)
    if int8_cache:
        declare_int8_cache(model.graph, int8_cache)
    del model.functions[:]  # the stand-ins, which take no table
    return bytes(model.SerializeToString())


def _declare(graph: Any, name: str, rank: int) -> None:
    tensor = graph.input.add(name=name).type.tensor_type
    tensor.elem_type = _INT32
    for _ in range(rank):
        tensor.shape.dim.add()
