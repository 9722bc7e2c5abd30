"""specdec.Linear on CUDA, and specdec.Logits, which is the same with its output in float32."""

import ctypes
import math
from ctypes import c_float, c_int, c_void_p

from specdec.backend.kernels.cuda import tiles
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
from specdec.backend.kernels.cuda.tile import UNIT

_ACTIVATIONS = ("", "silu", "gelu", "gelu_tanh", "relu")
_LARGEST_EXPONENT = 14  # of a power of two whose inverse is a normal float16 too


class _InputScaling(ctypes.Structure):
    _fields_ = fields((c_void_p, "factors"), (c_int, "normalizes"), (c_float, "epsilon headroom"))


class _ScaleInputArguments(ctypes.Structure):
    _fields_ = fields((c_void_p, "x scaled token_scales"), (_InputScaling, "scaling"), (c_int, "size"))


class _LinearArguments(ctypes.Structure):
    _fields_ = fields(
        (c_void_p, "x values scales bias residual y token_scales unscaled_x outliers outlier_weights"),
        (_InputScaling, "scaling"),
        (c_int, "tokens input_size output_size outlier_count gated activation is_float32"),
        (c_float, "scale"),
    )


def _plan(call: Call) -> list[Launch]:
    x, values, scales, _, outliers, outlier_weights, _, _, bias, residual = call.inputs
    attributes = call.attributes
    matrix = read_matrix(values, scales, x.shape[-1] if x and x.shape else 0)
    dtype = matrix.dtype
    x = checked(x, "x", dtype, None, None)
    tokens, size = x.shape
    outputs, gated = attributes["output_size"], bool(attributes["gated"])
    rows = 2 * outputs if gated else outputs
    require(size % UNIT == 0, f"the inputs are no multiple of {UNIT}")
    require(max(tokens, rows) * size < 1 << 32, "x or the weights are too large")
    require(rows == matrix.rows if gated else 0 < rows <= matrix.rows, "the weights do not fit the outputs")
    # The kernel copies scales two at a time.
    require(not scales or math.prod(scales.shape) % 2 == 0, "the number of scales is odd")
    require(attributes["activation"] in _ACTIVATIONS, "unknown activation")

    scaling = _input_scaling(call, dtype, size)
    arguments = _LinearArguments(
        x=x.address,
        values=matrix.values,
        scales=matrix.scales,
        bias=optional_address(bias, "bias", dtype, rows),
        residual=optional_address(residual, "residual", dtype, tokens, outputs),
        scaling=scaling,
        tokens=tokens,
        input_size=size,
        output_size=outputs,
        gated=gated,
        activation=_ACTIVATIONS.index(attributes["activation"]),
        scale=attributes["scale"] or 1,
    )
    if outliers or outlier_weights:
        require(not gated and not scaling.normalizes, "outliers go with neither a gate nor a norm")
        outliers = checked(outliers, "outliers", "int32", None)
        (count,) = outliers.shape
        arguments.unscaled_x = x.address
        arguments.outliers = outliers.address
        arguments.outlier_count = count
        arguments.outlier_weights = checked(outlier_weights, "outlier_weights", dtype, count, outputs).address
    y = call.output(0, (tokens, outputs))
    arguments.y = y.address
    arguments.is_float32 = y.dtype == "float32"

    schedule = tiles.choose_schedule(tokens, rows, matrix.bits, bool(scaling.factors), call.card)
    tile = schedule.tile
    scales_inside = bool(scaling.factors) and schedule.scales_input
    scales_before = bool(scaling.factors) and not schedule.scales_input
    scratch = call.output(1, (tokens * (2 * size + 4) if scales_before else 0,))
    launches = []
    if scales_before:
        arguments.x = scratch.address
        arguments.token_scales = scratch.address + 2 * tokens * size
        before = _ScaleInputArguments(x.address, arguments.x, arguments.token_scales, scaling, size)
        launches.append(
            Launch(
                Kernel("input_scaling.cuh", f"ScaleInput<{FLOAT_TYPES[dtype]}>"), (tokens, 1), 32, 0, before
            )
        )
    kernel = Kernel("linear.cuh", f"Linear<{matrix.format}, {int(scales_inside)}, {tile.name}>")
    grid = divide_up(tokens, tile.tokens), divide_up(rows, tile.rows)
    return [*launches, Launch(kernel, grid, tile.threads, tile.shared_bytes(matrix.bits), arguments)]


def _input_scaling(call: Call, dtype: str, size: int) -> _InputScaling:
    _, _, _, factors, _, _, norm_weight, norm_bias, _, _ = call.inputs
    require(not norm_bias, "a norm with a bias needs a node of its own")
    require(not (factors and norm_weight), "factors do not go with a norm")
    if not norm_weight:
        return _InputScaling(optional_address(factors, "factors", dtype, size), False, 0, 1)
    largest = call.attributes["largest_norm_weight"]
    require(0 <= largest < math.inf, "largest_norm_weight is no magnitude")
    exponent = math.ceil(math.log2(largest or 1))
    headroom = 2.0 ** -max(-_LARGEST_EXPONENT, min(exponent, _LARGEST_EXPONENT))
    address = checked(norm_weight, "norm_weight", dtype, size).address
    return _InputScaling(address, True, call.attributes["epsilon"], headroom)


LINEAR = Operator(
    "Linear",
    inputs={
        "x": "T",
        "values": "weights",
        "scales": "T",
        "factors": "T",
        "outliers": "int32",
        "outlier_weights": "T",
        "norm_weight": "T",
        "norm_bias": "T",
        "bias": "T",
        "residual": "T",
    },
    required_inputs=2,
    outputs={"y": "T", "scratch": "uint8"},
    attributes={
        "input_size": 0,  # for the node's ONNX function, which cannot see the shape of x
        "output_size": 0,
        "gated": 0,
        "activation": "",
        "scale": 0.0,
        "epsilon": 0.0,
        "largest_norm_weight": 0.0,
    },
    plan=_plan,
)
LOGITS = LINEAR._replace(name="Logits", outputs={"y": "float32", "scratch": "uint8"})
