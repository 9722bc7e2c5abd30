"""specdec.Embedding and specdec.Norm on CUDA, which each make one row of activations for a token."""

import ctypes
from ctypes import c_float, c_int, c_void_p

from specdec.backend.kernels.cuda.call import (
    FLOAT_TYPES,
    Call,
    Kernel,
    Launch,
    Operator,
    checked,
    divide_up,
    fields,
    optional_address,
    require,
)
from specdec.backend.kernels.cuda.matrix import read_matrix

_PIECE = 8  # numbers that a thread moves at once


class _EmbeddingArguments(ctypes.Structure):
    _fields_ = fields((c_void_p, "ids values scales y"), (c_int, "rows size"))


class _NormArguments(ctypes.Structure):
    _fields_ = fields((c_void_p, "x weight bias y"), (c_int, "size centred"), (c_float, "epsilon"))


def _plan_embedding(call: Call) -> list[Launch]:
    ids, values, scales = call.inputs
    size = call.attributes["output_size"]
    require(size > 0 and size % _PIECE == 0, f"the size is no multiple of {_PIECE}")
    matrix = read_matrix(values, scales, size)
    ids = checked(ids, "ids", "int32", None)
    (tokens,) = ids.shape
    y = call.output(0, (tokens, size))
    require(y.dtype == matrix.dtype, "the output has another type than the weights")
    arguments = _EmbeddingArguments(ids.address, matrix.values, matrix.scales, y.address, matrix.rows, size)
    kernel = Kernel("embedding.cuh", f"Embedding<{matrix.format}>")
    return [Launch(kernel, (divide_up(size, 128 * _PIECE), tokens), 128, 0, arguments)]


def _plan_norm(call: Call) -> list[Launch]:
    x, weight, bias = call.inputs
    dtype = x.dtype if x else ""
    require(dtype in FLOAT_TYPES, "x is not of floats of 16 bits")
    x = checked(x, "x", dtype, None, None)
    rows, size = x.shape
    require(size % _PIECE == 0, f"the size is no multiple of {_PIECE}")
    arguments = _NormArguments(
        x.address,
        checked(weight, "weight", dtype, size).address,
        optional_address(bias, "bias", dtype, size),
        call.output(0, x.shape).address,
        size,
        bool(call.attributes["centred"]),
        call.attributes["epsilon"],
    )
    threads = 32 if size <= 32 * _PIECE else 256
    kernel = Kernel("norm.cuh", f"Norm<{FLOAT_TYPES[dtype]}, {threads}>")
    return [Launch(kernel, (rows, 1), threads, 8 * threads // 32, arguments)]


EMBEDDING = Operator(
    "Embedding",
    inputs={"ids": "int32", "values": "weights", "scales": "T"},
    required_inputs=2,
    outputs={"y": "T"},
    attributes={"output_size": 0},
    plan=_plan_embedding,
)
NORM = Operator(
    "Norm",
    inputs={"x": "T", "weight": "T", "bias": "T"},
    required_inputs=2,
    outputs={"y": "T"},
    attributes={"epsilon": 0.0, "centred": 0},
    plan=_plan_norm,
)
