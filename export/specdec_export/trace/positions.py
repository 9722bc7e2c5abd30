"""What an attention layer makes of positions: its window, its rotary angles and any scale of its queries."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from specdec.bundle import MAX_STEP
from specdec.bundle.context import rotary_switch
from specdec_export.trace.arithmetic import visible
from specdec_export.trace.parts import Array, Reader, Rotary
from specdec_export.trace.probe import refusal
from specdec_export.trace.reader import ModuleReader
from specdec_export.trace.rehearsal import Call, RotaryCall


def find_window(modules: ModuleReader, path: str, call: Call) -> tuple[int | None, int | None]:
    """The sliding window and the chunk, from the mask that the model builds at the end of its context."""
    if call.mask is None:
        return None, None
    queries = call.text.positions
    keys = torch.arange(int(queries[-1]) + 1)
    if call.mask.shape[:-1] == (1, 1, len(queries)) and call.mask.shape[-1] >= len(keys):
        seen = call.mask[0, 0, :, : len(keys)] == 0
        chunk = getattr(modules.config, "attention_chunk_size", None)
        for limits in ((None, None), (int(seen[-1].sum()), None), (None, chunk)):
            if torch.equal(seen, visible(queries, keys, *limits)):
                return limits
    raise refusal(modules, path, "is given a mask other than a causal one with a window or chunks")


def find_rotary(modules: ModuleReader, calls: Sequence[Call]) -> Rotary | None:
    """The angles that a layer is given. It may still not use them."""
    start, end = calls[0], calls[-1]
    if start.rotary is None or end.rotary is None:
        return None
    made, context = end.rotary, modules.checkpoint.context_length
    alone = angles(start)
    together = _angles_at(made, torch.cat([start.text.positions, end.text.positions]))
    # A switch that config.json states has been dealt with: the context ends there, or the user chose a side.
    is_steady = rotary_switch(modules.config.to_dict()) or torch.allclose(
        alone[1], together[1][: len(alone[1])], atol=1e-5
    )
    if not is_steady:
        raise refusal(
            modules, made.path, "changes its frequencies as the text grows, which a cache cannot follow"
        )

    def tables() -> tuple[Array, Array]:
        # Only padding lies past the context, and a larger position could trigger RoPE scaling.
        cos, sin = _angles_at(made, torch.arange(context + MAX_STEP).clamp(max=context - 1))
        return cos.numpy(), sin.numpy()

    kinds = [value for value in made.arguments.values() if isinstance(value, str)]  # Gemma's kinds of layer
    name = made.path.removeprefix(f"{modules.checkpoint.base_model_prefix}.")
    return Rotary(".".join([name, *kinds]), 2 * alone[0].shape[1], tables)


def angles(call: Call) -> tuple[Any, Any]:
    """The rows of the rotary tables for a call's positions, made as the graph's tables are."""
    assert call.rotary is not None
    return _angles_at(call.rotary, call.text.positions)


def possible_query_scales(module: Any, config: Any, context: int) -> Iterator[Reader | None]:
    """Llama 4 and Ministral 3 sharpen their attention in steps, as the text grows."""
    yield None
    rope = getattr(config, "rope_parameters", None) or {}
    if getattr(module, "attn_temperature_tuning", False):
        yield functools.partial(_query_scales, context, 1, module.floor_scale, module.attn_scale)
    if (strength := rope.get("llama_4_scaling_beta")) and (
        step := rope.get("original_max_position_embeddings")
    ):
        yield functools.partial(_query_scales, context, 0, step, strength)


@functools.lru_cache(maxsize=1)
def _query_scales(context: int, first: int, step: int, strength: float) -> Array:
    steps = (first + np.arange(context + MAX_STEP)[:, None]) // step
    return np.asarray(1 + strength * np.log1p(steps), np.float32)


def _angles_at(made: RotaryCall, positions: Any) -> tuple[Any, Any]:
    """Cosines and sines, each [positions, pairs of channels], by the same call for other positions."""
    arguments = dict(made.arguments)
    takes_length = "seq_len" in arguments  # Phi-MoE's, in transformers 4, gives a table up to there
    if takes_length:
        arguments["seq_len"] = int(positions.max()) + 1
    else:
        for name, value in made.arguments.items():
            if torch.is_tensor(value):
                arguments[name] = positions.expand(*value.shape[:-1], -1)
    result = made.module(torch.zeros(1), **arguments)
    tables = result if isinstance(result, tuple) else (result.real, result.imag)
    cos, sin = (table[positions] if takes_length else table.reshape(len(positions), -1) for table in tables)
    # Most modules give each angle twice: in two halves, or side by side.
    half = sin.shape[1] // 2
    for first, second in ((slice(half), slice(half, None)), (slice(0, None, 2), slice(1, None, 2))):
        if torch.equal(sin[:, first], sin[:, second]):
            return cos[:, first], sin[:, first]
    return cos, sin
