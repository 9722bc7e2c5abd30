"""Gives a graph's attention nodes the block table with which the CPU kernel reads a paged cache.

A graph is stored without it: the built-in operators that stand in for the kernel need a contiguous cache.
"""

from specdec.backend.graph import BLOCK_TABLE
from specdec.backend.kernels import DOMAIN
from specdec.bundle.onnx_proto import model_class

_INT32 = 6
_INPUTS_BEFORE_TABLE = 11  # BLOCK_TABLE in kernels/operators/attention.c


def with_block_table(graph: bytes) -> bytes:
    model = model_class(editable=True).FromString(graph)
    table = model.graph.input.add(name=BLOCK_TABLE).type.tensor_type
    table.elem_type = _INT32
    table.shape.dim.add()  # sequences
    table.shape.dim.add()  # blocks
    for node in model.graph.node:
        if (node.domain, node.op_type) == (DOMAIN, "Attention"):
            node.input.extend([*[""] * (_INPUTS_BEFORE_TABLE - len(node.input)), BLOCK_TABLE])
    del model.functions[:]  # the stand-ins, which take no table
    return bytes(model.SerializeToString())
