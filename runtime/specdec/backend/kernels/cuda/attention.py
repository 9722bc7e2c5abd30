"""specdec.Attention on CUDA: one kernel updates the cache, and a second attends."""

import ctypes
from ctypes import c_float, c_int, c_void_p
from typing import NamedTuple

from specdec.backend.kernels.cuda.call import (
    ALIGNMENT,
    FLOAT_TYPES,
    Call,
    Card,
    Kernel,
    Launch,
    Operator,
    checked,
    divide_up,
    fields,
    optional_address,
    require,
)
from specdec.bundle import BLOCK_SIZE

LARGEST_HEAD = 256
WIDEST_SPLIT = 32
"""Up to so many tokens, each segment of a context goes to a block of its own."""
_LONGEST_CONTEXT = 1 << 28  # so that positions stay far within an int32


class _Arguments(ctypes.Structure):
    _fields_ = fields(
        (c_void_p, "qkv keys values attended positions cells parents runs block_table"),
        (c_void_p, "cos sin sinks query_norm key_norm arrivals partials"),
        (c_int, "tokens heads kv_heads blocks run_count table_rows table_width segments"),
        (c_int, "rotary_half rotary_positions window bidirectional"),
        (c_float, "scale softcap epsilon"),
    )


class Schedule(NamedTuple):
    """How the work is cut into blocks. Every choice gives the same bits."""

    query_warps: int
    """A block takes so many times 16 queries."""
    stages: int
    """The steps of 64 keys that shared memory holds."""
    split: bool
    blocks_per_multiprocessor: int

    def shared_bytes(self, head_size: int) -> int:
        """The size of the kernel's `Shared`."""
        queries = 16 * self.query_warps
        pitch = 2 * head_size + (0 if head_size in (64, 128) else 16)
        stages_or_partials = max(self.stages * 128 * pitch, 16 * queries * (head_size + 8))
        totals = 4 * queries * (head_size + 16)
        return queries * pitch + stages_or_partials + totals + 128


def segments(context: int) -> int:
    """How many segments a context of this length has. See `segment_of` in kernels/cuda/attention.cuh."""
    last = context - 1
    doublings = max(0, last.bit_length() - 12)
    return 8 * doublings + (last >> (8 + doublings)) + 1


def choose_schedule(tokens: int, heads: int, head_size: int, is_lone: bool, card: Card) -> Schedule:
    """A pass that `is_lone` has one sequence. Any other may have many, each too short for a large tile."""
    small_tiles = tokens * heads / 16 / card.multiprocessors  # for each multiprocessor
    split = tokens <= WIDEST_SPLIT
    choices = []
    # A larger head leaves no registers for more warps.
    if is_lone and small_tiles >= 3 and head_size <= 64:
        choices.append(Schedule(4, 3, split, 1))
    if (is_lone or tokens > 128) and small_tiles >= 1.5 and head_size <= 128:
        choices.append(Schedule(2, 3, split, 1))
    # Where there are more tiles than multiprocessors, two blocks share one, and hide each other's waits.
    choices.append(Schedule(1, 3, split, 1) if tokens <= 4 else Schedule(1, 2 if split else 3, split, 2))
    choices += [choices[-1]._replace(stages=stages) for stages in (2, 1)]
    return next(each for each in choices if each.shared_bytes(head_size) <= card.shared_bytes)


def _plan(call: Call) -> list[Launch]:
    qkv, keys, values, positions, cells, parents, runs, table, cos, sin, sinks, *norms = call.inputs
    attributes = call.attributes
    dtype = qkv.dtype if qkv else ""
    require(dtype in FLOAT_TYPES, "qkv is not of floats of 16 bits")
    keys = checked(keys, "keys", dtype, None, BLOCK_SIZE, None, None)
    values = checked(values, "values", dtype, *keys.shape)
    blocks, _, kv_heads, head_size = keys.shape
    heads = attributes["heads"]
    require(heads > 0 and heads % kv_heads == 0, "the heads do not fit the cache")
    require(head_size % 16 == 0 and head_size <= LARGEST_HEAD, "this size of head is not supported")
    qkv = checked(qkv, "qkv", dtype, None, (heads + 2 * kv_heads) * head_size)
    tokens = qkv.shape[0]
    runs = checked(runs, "runs", "int32", None, 4)
    table = checked(table, "block_table", "int32", None, None)
    require(max(blocks, table.shape[1]) * BLOCK_SIZE <= _LONGEST_CONTEXT, "the cache is too long")
    require(0 <= attributes["window"] <= _LONGEST_CONTEXT, "the window is no length")
    require(bool(norms[0]) == bool(norms[1]), "only one of the queries and the keys has a norm")

    arguments = _Arguments(
        qkv=qkv.address,
        keys=keys.address,
        values=values.address,
        positions=checked(positions, "position_ids", "int32", 1, tokens).address,
        cells=checked(cells, "cells", "int32", tokens).address,
        parents=checked(parents, "parents", "int32", tokens).address,
        runs=runs.address,
        block_table=table.address,
        sinks=optional_address(sinks, "sinks", dtype, heads),
        query_norm=optional_address(norms[0], "query_norm", dtype, head_size),
        key_norm=optional_address(norms[1], "key_norm", dtype, head_size),
        tokens=tokens,
        heads=heads,
        kv_heads=kv_heads,
        blocks=blocks,
        run_count=runs.shape[0],
        table_rows=table.shape[0],
        table_width=table.shape[1],
        segments=segments(table.shape[1] * BLOCK_SIZE),
        window=attributes["window"],
        bidirectional=bool(attributes["bidirectional"]),
        scale=attributes["scale"],
        softcap=attributes["softcap"],
        epsilon=attributes["epsilon"],
    )
    if cos or sin:
        cos = checked(cos, "cos", dtype, None, None)
        require(2 * cos.shape[1] <= head_size, "the rotary tables are wider than a head")
        arguments.cos = cos.address
        arguments.sin = checked(sin, "sin", dtype, *cos.shape).address
        arguments.rotary_positions, arguments.rotary_half = cos.shape

    arguments.attended = call.output(0, (tokens, heads * head_size)).address
    for index, past in enumerate((keys, values), start=1):
        present = call.output(index, past.shape)
        require(present.address == past.address, "the cache's output is not bound to its input")
    schedule = choose_schedule(tokens, heads, head_size, table.shape[0] == 1, call.card)
    arrivals_bytes = divide_up(4 * tokens * heads, ALIGNMENT) * ALIGNMENT
    partials_bytes = 4 * tokens * heads * arguments.segments * (head_size + 2)
    scratch = call.output(3, (arrivals_bytes + partials_bytes if schedule.split else 0,))
    if schedule.split:
        arguments.arrivals = scratch.address
        arguments.partials = scratch.address + arrivals_bytes

    types = f"{FLOAT_TYPES[dtype]}, {head_size}"
    update = Kernel("cache_update.cuh", f"CacheUpdate<{types}>")
    attend = Kernel("attention.cuh", f"Attention<{types}, {schedule.query_warps}, {schedule.stages}>")
    blocks_per_head = max(1, schedule.blocks_per_multiprocessor * call.card.multiprocessors // kv_heads)
    threads = 128 * schedule.query_warps
    return [
        Launch(update, (divide_up(heads + 2 * kv_heads, 4), tokens), 128, 0, arguments),
        Launch(attend, (blocks_per_head, kv_heads), threads, schedule.shared_bytes(head_size), arguments),
    ]


ATTENTION = Operator(
    "Attention",
    inputs={
        **dict.fromkeys(("qkv", "keys", "values"), "T"),
        **dict.fromkeys(("position_ids", "cells", "parents", "runs", "block_table"), "int32"),
        **dict.fromkeys(("cos", "sin", "sinks", "query_norm", "key_norm"), "T"),
    },
    required_inputs=8,
    outputs={"attended": "T", "present_keys": "T", "present_values": "T", "scratch": "uint8"},
    attributes={"heads": 0, "scale": 0.0, "window": 0, "softcap": 0.0, "bidirectional": 0, "epsilon": 0.0},
    plan=_plan,
)
