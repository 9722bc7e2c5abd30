"""specdec.ReduceLogits on CUDA."""

import ctypes
from ctypes import c_int, c_void_p

from specdec.backend.kernels.cuda.call import (
    Call,
    Kernel,
    Launch,
    Operator,
    checked,
    divide_up,
    fields,
    require,
)
from specdec.model import TOP_CANDIDATES

_THREADS = 256
_COUNTS = (16, 32)
"""How many logits a thread may take. The second kernel gives it as many of the chunks' candidates."""


class _Arguments(ctypes.Structure):
    _fields_ = fields(
        (c_void_p, "logits inverse_temperatures top_logits top_ids denominators chunk_tops chunk_sums"),
        (c_int, "vocab_size chunks"),
    )


def _plan(call: Call) -> list[Launch]:
    logits = checked(call.inputs[0], "logits", "float32", None, None)
    rows, vocab_size = logits.shape
    inverse_temperatures = checked(call.inputs[1], "inverse_temperature", "float32", rows, 1)
    fitting = [count for count in _COUNTS if vocab_size * TOP_CANDIDATES <= (count * _THREADS) ** 2]
    require(fitting, "the vocabulary is too large")
    count = fitting[0]
    chunks = divide_up(vocab_size, count * _THREADS)
    top = (rows, min(TOP_CANDIDATES, vocab_size))
    results = [call.output(index, shape).address for index, shape in enumerate((top, top, (rows, 1)))]
    tops_bytes = 8 * rows * chunks * TOP_CANDIDATES
    scratch = call.output(3, (tops_bytes + 4 * rows * chunks,)).address
    arguments = _Arguments(
        logits.address,
        inverse_temperatures.address,
        *results,
        scratch,
        scratch + tops_bytes,
        vocab_size,
        chunks,
    )
    shared_bytes = 8 * (_THREADS * (count + 1) + TOP_CANDIDATES) + 104  # the kernel's `Selection`
    return [
        Launch(
            Kernel("logits.cuh", f"ReduceChunks<{count}>"), (chunks, rows), _THREADS, shared_bytes, arguments
        ),
        Launch(Kernel("logits.cuh", f"MergeChunks<{count}>"), (rows, 1), _THREADS, shared_bytes, arguments),
    ]


REDUCE_LOGITS = Operator(
    "ReduceLogits",
    inputs={"logits": "float32", "inverse_temperature": "float32"},
    required_inputs=2,
    outputs={"top_logits": "float32", "top_ids": "int32", "mass": "float32", "scratch": "uint8"},
    attributes={},
    plan=_plan,
)
