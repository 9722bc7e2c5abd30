"""The names and shapes of a graph's inputs and outputs, as docs/bundle.md gives them, and a check of them."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from specdec.bundle import BLOCK_SIZE, CacheShape, ModelEntry, StateShape, Variant
from specdec.errors import BundleError
from specdec.model import TOP_CANDIDATES

FEATURES, HIDDEN_STATES = "features", "hidden_states"
"""A head's input, and the output of a head or of its target that feeds it."""
TRANSITION_INPUTS = "transition_inputs"
PARENTS = "parents"
BLOCK_TABLE = "block_table"
IS_TEXT, IMAGE_FEATURES, ROTARY_POSITIONS = "is_text", "image_features", "rotary_positions"
"""The inputs of a graph that takes images. The features are numbered, from `image_features.0` on."""
PATCHES, COORDINATES = "patches", "coordinates"
"""A vision encoder's inputs."""
LOOKAHEAD = "lookahead"
"""For the CPU kernel: how many of the tokens after it each token attends to."""
RAGGED_INPUTS = {"query_seqlens", "spread_index", "gather_index"}
_COMMON_INPUTS = {"input_ids", "logit_index", "inverse_temperature"}
_REQUIRED = {
    "fused": {"seqlens_k", "total_sequence_length"},
    "in-place": {"seqlens_k", "key_positions", *RAGGED_INPUTS},
    "standard": {"past_length"},
    "paged": {"row_offsets", "past_lengths", BLOCK_TABLE, "attention_bounds"},
    "kernel": {"position_ids", "cells", PARENTS, "runs", BLOCK_TABLE},
}
RUN_FIELDS = 4
"""A run of tokens is its first token, their number, its row of the block table, and its fork."""
TYPE_NAMES = {"float32": "float", "float16": "float16", "bfloat16": "bfloat16", "int32": "int32"}

Types = Mapping[str, tuple[tuple[int, ...], str]]
"""The shape and the element type of some tensors, by name."""


def cache_names(layers: int, paged: bool = False) -> list[tuple[str, str]]:
    """(input, output) for each tensor of the cache."""
    parts = [f"{layer}.{part}" for layer in range(layers) for part in ("key", "value")]
    past, present = ("past_blocks", "present_blocks") if paged else ("past_key_values", "present")
    return [(f"{past}.{part}", f"{present}.{part}") for part in parts]


class CacheTensor(NamedTuple):
    """The keys, or the values, of one layer."""

    names: list[tuple[str, str]]
    """(input, output) of that layer, and of each that shares its buffers."""
    heads: int
    head_size: int


def cache_tensors(shape: CacheShape, paged: bool = False) -> list[CacheTensor]:
    """The buffers that a cache needs."""
    tensors: dict[int, CacheTensor] = {}
    layers = shape.each_layer
    for index, pair in enumerate(cache_names(shape.layers, paged)):
        layer = layers[index // 2]
        owner = index if layer.shares is None else 2 * layer.shares + index % 2
        is_value = index % 2 == 1
        size = shape.latent_size if is_value and shape.latent_size else layer.head_size
        tensors.setdefault(owner, CacheTensor([], layer.heads, size)).names.append(pair)
    return list(tensors.values())


class StateTensor(NamedTuple):
    """One buffer of a recurrent layer."""

    past: str
    present: str
    shape: tuple[int, ...]
    """For one slot."""
    dtype: str


def state_tensors(state: StateShape) -> list[StateTensor]:
    kinds: dict[str, tuple[tuple[int, ...], str]] = {
        "history": ((state.history, state.channels), state.dtype)
    }
    if state.matrix:
        kinds["matrix"] = state.matrix, "float32"
    return [
        StateTensor(f"past_state.{layer}.{name}", f"present_state.{layer}.{name}", *kind)
        for layer in range(state.layers)
        for name, kind in kinds.items()
    ]


class StateSizes(NamedTuple):
    """The dimensions that a hybrid adds to a pass."""

    history: int
    taps: int
    settled: int
    """The positions that the states take in, padding included."""
    open: int
    """The positions after those, padding included."""

    def inputs(self, slots: int, tokens: int) -> Types:
        shapes = {
            "history_index": (slots, self.history),
            "run_index": (slots * self.history + tokens + self.taps,),
            "run_offsets": (2,),
            "token_index": (tokens,),
            "settled_index": (self.settled,),
            "settled_offsets": (slots + 1,),
            "open_index": (self.open,),
            "open_offsets": (slots + 1,),
            "result_index": (tokens,),
        }
        return {name: (shape, "int32") for name, shape in shapes.items()}


class Shape(NamedTuple):
    """The dimensions of a pass of a graph that takes a ragged batch as cells."""

    span: range
    """The slots that are bound: B of them."""
    side: int
    """Which of a standard graph's two caches it reads."""
    tokens: int
    """T, padding included."""
    widest: int
    """S, the most tokens of one sequence."""
    num_logits: int
    """R, padding included."""
    keys: int = 0
    """L, how much of the cache an in-place graph reads."""
    captured: bool = False
    table_width: int = 0
    """The blocks in a row of the CPU kernel's block table."""

    def inputs(self) -> Types:
        slots = len(self.span)
        return {
            **_token_inputs(self.tokens, self.num_logits),
            "seqlens_k": ((slots,), "int32"),
            "total_sequence_length": ((1,), "int32"),
            "query_seqlens": ((slots,), "int32"),
            "spread_index": ((slots, self.widest), "int32"),
            "gather_index": ((1, self.tokens), "int32"),
            "past_length": ((1,), "int32"),
            "key_positions": ((self.keys,), "int32"),
            BLOCK_TABLE: ((slots, self.table_width), "int32"),
            PARENTS: ((self.tokens,), "int32"),
        }


class PagedShape(NamedTuple):
    """The dimensions of a pass of CUDA's paged graph."""

    tokens: int
    rows: int
    table_width: int
    num_logits: int
    attention_bounds: tuple[int, int, int] = (1, 1, 1)
    """The most tokens of a row, and an upper and a lower bound on the longest context."""
    by_token: bool = False
    span: range = range(0)
    """The slots whose recurrent states are bound."""
    captured: bool = False

    def inputs(self) -> Types:
        return {
            **_token_inputs(self.tokens, self.num_logits),
            "row_offsets": ((self.rows + 1,), "int32"),
            "past_lengths": ((self.rows,), "int32"),
            BLOCK_TABLE: ((self.rows, self.table_width), "int32"),
            "attention_bounds": ((3,), "int32"),
        }


class CudaKernelShape(NamedTuple):
    """The dimensions of a pass of the graph for our CUDA kernel."""

    tokens: int
    runs: int
    rows: int
    table_width: int
    num_logits: int
    span: range = range(0)
    """The slots whose recurrent states are bound."""
    captured: bool = False

    def inputs(self) -> Types:
        return {
            **_token_inputs(self.tokens, self.num_logits),
            "cells": ((self.tokens,), "int32"),
            PARENTS: ((self.tokens,), "int32"),
            "runs": ((self.runs, RUN_FIELDS), "int32"),
            BLOCK_TABLE: ((self.rows, self.table_width), "int32"),
        }


PagedKind = Literal["paged", "kernel"]
"""CUDA's two graphs with a paged cache: for PagedAttention, and for our kernel."""


def _token_inputs(tokens: int, num_logits: int) -> Types:
    return {
        "input_ids": ((1, tokens), "int32"),
        "position_ids": ((1, tokens), "int32"),
        "logit_index": ((num_logits,), "int32"),
        "inverse_temperature": ((num_logits, 1), "float32"),
    }


def output_types(num_logits: int, vocab_size: int) -> Types:
    top = min(TOP_CANDIDATES, vocab_size)
    return {
        "top_ids": ((num_logits, top), "int32"),
        "top_logits": ((num_logits, top), "float32"),
        "mass": ((num_logits, 1), "float32"),
        "logits": ((num_logits, vocab_size), "float32"),
    }


def check_graph(
    session: Any,
    entry: ModelEntry,
    variant: Variant,
    name: str,
    paged_kind: PagedKind | None = None,
    is_head: bool = False,
) -> set[str]:
    """The graph's inputs, cache apart. Buffers are bound by address, so their sizes must be right."""

    def mismatch(what: str) -> BundleError:
        return BundleError(
            f"The graph of the {name} does not fit its manifest: {what}. Export the bundle again."
        )

    def check(argument: Any, shape: Sequence[int | None], dtype: str) -> None:
        """None stands for a dimension that changes from pass to pass."""
        declared = argument.shape
        sizes = zip(declared, shape, strict=False)
        fits = len(declared) == len(shape) and all(not isinstance(a, int) or b in (a, None) for a, b in sizes)
        if not fits or argument.type != f"tensor({TYPE_NAMES[dtype]})":
            raise mismatch(f"{argument.name!r} is {argument.type} {declared}, not {dtype} {list(shape)}")

    inputs = {argument.name: argument for argument in session.get_inputs()}
    outputs = {argument.name: argument for argument in session.get_outputs()}
    cache = variant.cache
    paged = paged_kind is not None
    if sum(key.startswith(("past_key_values.", "past_blocks.")) for key in inputs) != 2 * cache.layers:
        raise mismatch(f"its cache does not have {cache.layers} layers")
    state = cache.state
    state_layers = state.layers if state else 0
    if sum(key.startswith("past_state.") and key.endswith(".history") for key in inputs) != state_layers:
        raise mismatch(f"it does not have {state_layers} recurrent layers")
    states = state_tensors(state) if state else []
    pairs = cache_names(cache.layers, paged) + [(tensor.past, tensor.present) for tensor in states]
    results = output_types(1, entry.vocab_size)
    pasts = {past for past, _ in pairs} | ({FEATURES} if is_head else set())
    of_kind = {
        "paged": PagedShape(1, 1, 1, 1).inputs(),
        "kernel": CudaKernelShape(1, 1, 1, 1, 1).inputs(),
        None: Shape(range(1), 0, 1, 1, 1).inputs(),
    }
    known = {
        **of_kind[paged_kind],
        **(StateSizes(1, 1, 1, 1).inputs(1, 1) if state else {}),
    }
    missing = (_COMMON_INPUTS | _REQUIRED[paged_kind or variant.kind] | pasts) - inputs.keys()
    missing |= {*results, *(present for _, present in pairs)} - outputs.keys()
    if missing:
        raise mismatch(f"it lacks {min(missing)!r}")
    for_images = {
        IS_TEXT,
        ROTARY_POSITIONS,
        LOOKAHEAD,
        *(f"{IMAGE_FEATURES}.{n}" for n in range(len(inputs))),
    }
    if unknown := inputs.keys() - pasts - known.keys() - (for_images if IS_TEXT in inputs else set()):
        raise mismatch(f"it has an unknown input {min(unknown)!r}")
    for names, heads, head_size in cache_tensors(cache, paged):
        middle = (BLOCK_SIZE, heads) if paged else (heads, None)
        for past, _ in names:
            check(inputs[past], (None, *middle, head_size), cache.dtype)
    for tensor in states:
        check(inputs[tensor.past], (None, *tensor.shape), tensor.dtype)
    for key, (shape, dtype) in results.items():
        check(outputs[key], (None, shape[1]), dtype)
    return inputs.keys() - pasts
