"""Finds a layer's attention."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from specdec_export.checkpoint.keys import some
from specdec_export.trace import arithmetic
from specdec_export.trace.parts import Attention, Norm, Reader, Rotary
from specdec_export.trace.positions import angles, find_rotary, find_window, possible_query_scales
from specdec_export.trace.probe import Probe, Unrecognised, fit, refusal
from specdec_export.trace.reader import ModuleReader, Order
from specdec_export.trace.rehearsal import Call
from specdec_export.trace.tree import NARROW, random_rows

_ROLES = {
    "qkv": r"qkv_proj|query_key_value|c_attn|Wqkv",
    "query": r"q_proj",
    "key": r"k_proj",
    "value": r"v_proj",
    "gate": r"g(ate)?_proj",
    "out": r"o_proj|out_proj|c_proj|dense",
}
"""The usual names of the projections."""

_LOUD = 1000
"""The size of one trial's last token. It shows any clipping or cap, but hides its own query's scale."""


class _Layout(NamedTuple):
    """How the projections make up query, key, value and any gate."""

    paths: list[str]
    kv_heads: int
    rows: Order | None = None
    gated: bool = False
    source: Attention | None = None
    """The layer that has the keys and values, if this one has none."""


def is_attention(modules: ModuleReader, path: str) -> bool:
    roles = _projections(modules, path)
    return "out" in roles and ("qkv" in roles or "query" in roles)


def check_projections(modules: ModuleReader, path: str) -> None:
    """Refuse attention that has further linear layers."""
    if others := set(modules.linears(path)) - set(_projections(modules, path).values()):
        names = some([other.rpartition(".")[2] for other in others])
        raise refusal(modules, path, f"has linear layers that have no place in fused attention: {names}")


def find_attention(
    modules: ModuleReader, path: str, layer: int, earlier: Sequence[Attention], calls: Sequence[Call]
) -> Attention:
    """`layer` is its layer of the model, and `earlier` is the attention of those before."""
    if others := calls[0].other_states:
        raise refusal(modules, path, f"reads more than the layer's hidden states: {some(others)}")
    if (size := _head_size(modules, path)) % 8:
        raise Unrecognised(f"fused attention needs a head size that is a multiple of 8, not {size}")
    limits, rotary = find_window(modules, path, calls[-1]), find_rotary(modules, calls)

    def probe(tree: ModuleReader) -> Probe[ModuleReader, Attention]:
        small = tree.narrowed(path, _projections(tree, path)["out"])
        return attention_probe(small, path, calls, rotary)

    def candidates(tree: ModuleReader) -> Iterator[Attention]:
        return _candidates(tree, path, layer, earlier, limits, rotary)

    return fit(modules, path, "fused attention", candidates, probe, path)


def attention_probe(
    small: ModuleReader, path: str, calls: Sequence[Call], rotary: Rotary | None
) -> Probe[ModuleReader, Attention]:
    """`small` is a miniature that reads and gives NARROW channels."""
    trials = []
    for call, last in ((calls[0], _LOUD), *((call, 2) for call in calls)):
        x = random_rows([*np.linspace(0.5, 2, len(call.text.positions) - 1), last], NARROW)
        trials.append((call, x, angles(call) if rotary else None))
    return Probe(
        small,
        lambda: [call.repeat(small[path], x) for call, x, _ in trials],
        lambda part: [arithmetic.attention(part, x[0], call.text, rows) for call, x, rows in trials],
    )


def _candidates(
    modules: ModuleReader,
    path: str,
    layer: int,
    earlier: Sequence[Attention],
    limits: tuple[int | None, int | None],
    rotary: Rotary | None,
) -> Iterator[Attention]:
    module, size = modules[path], _head_size(modules, path)
    out = modules.linear([_projections(modules, path)["out"]], "o", layer)
    heads = out.shape[1] // size
    query_norm, key_norm, value_norm = (
        _norm(modules, path, name, size) for name in ("q|query", "k|key", "v")
    )
    if both := _norm(modules, path, "qk", size):
        query_norm = key_norm = both
    rotations: list[tuple[Rotary | None, bool]] = [(None, False)]
    if rotary and rotary.size <= size:
        rotations = [(rotary, False), (rotary, True), (None, False)]
    for scale, query_scales, after, layout, (own_rotary, interleaved) in itertools.product(
        _possible_scales(module, size, layer),
        list(possible_query_scales(module, modules.config, modules.checkpoint.context_length)),
        (False, True) if query_norm or key_norm else (False,),
        list(_layouts(modules, path, heads, size, earlier)),
        rotations,
    ):
        channels = pairs_in_halves(size, own_rotary.size) if own_rotary and interleaved else None
        yield Attention(
            layer=len(earlier),
            qkv=modules.linear(layout.paths, "qkv", layer, _row_order(modules, layout, heads, channels)),
            out=out,
            heads=heads,
            kv_heads=layout.kv_heads,
            head_size=size,
            scale=scale,
            window=limits[0],
            softcap=getattr(module, "attn_logit_softcapping", None),
            rotary=own_rotary,
            query_norm=_reordered(query_norm, channels),
            key_norm=_reordered(key_norm, channels),
            value_norm=value_norm,
            chunk=limits[1],
            sinks=modules.tensor(f"{path}.sinks") if modules.held(f"{path}.sinks") is not None else None,
            query_scales=query_scales,
            gated=layout.gated,
            shares=layout.source.layer if layout.source else None,
            norms_after_rotary=after,
        )


def _projections(modules: ModuleReader, path: str) -> dict[str, str]:
    """Their paths, by their roles."""
    return {
        role: linear
        for role, pattern in _ROLES.items()
        for linear in modules.linears(path)
        if re.fullmatch(pattern, linear.rpartition(".")[2])
    }


def _head_size(modules: ModuleReader, path: str) -> int:
    module = modules[path]
    size = getattr(module, "head_dim", None) or getattr(module, "head_size", None)
    return int(size or modules.original.hidden_size // modules.config.num_attention_heads)


def _layouts(
    modules: ModuleReader, path: str, heads: int, size: int, earlier: Sequence[Attention]
) -> Iterator[_Layout]:
    roles = _projections(modules, path)
    counts = {role: modules.linear([own], "qkv", None).shape[0] / size for role, own in roles.items()}
    if "qkv" in roles:
        kv_heads = int(counts["qkv"] - heads) // 2
        if kv_heads > 0 and counts["qkv"] == heads + 2 * kv_heads and heads % kv_heads == 0:
            yield _Layout([roles["qkv"]], kv_heads)
            # Or each key head follows its queries, and its values follow it, as in GPT-NeoX.
            rows = np.arange((heads + 2 * kv_heads) * size).reshape(kv_heads, -1, size)
            pieces = (rows[:, :-2], rows[:, -2], rows[:, -1])
            yield _Layout([roles["qkv"]], kv_heads, np.concatenate([piece.ravel() for piece in pieces]))
        return
    if "key" not in roles:  # Gemma 4's last layers read the keys and values of an earlier one
        for source in reversed(earlier):
            if source.shares is None and (source.heads, source.head_size) == (counts["query"], size):
                yield _Layout([roles["query"]], source.kv_heads, source=source)
        return
    value = "value" if "value" in roles else "key"  # Gemma 4 can take its values from the key projection
    paths, kv_heads = [roles["query"], roles["key"], roles[value]], int(counts["key"])
    if not kv_heads or heads % kv_heads or not counts["key"] == counts[value] == kv_heads:
        return
    if counts["query"] == counts.get("gate") == heads:
        yield _Layout([*paths, roles["gate"]], kv_heads, gated=True)
    elif counts["query"] == heads:
        yield _Layout(paths, kv_heads)
    elif counts["query"] == 2 * heads:  # each head's query is followed by a gate for its output
        each = np.arange((2 * heads + 2 * kv_heads) * size).reshape(-1, size)
        order = np.concatenate([each[: 2 * heads : 2], each[2 * heads :], each[1 : 2 * heads : 2]])
        yield _Layout(paths, kv_heads, order.ravel(), gated=True)


def pairs_in_halves(size: int, rotated: int) -> Order:
    """Some models rotate each even channel with the next. A score is the same in any order of channels."""
    return np.concatenate([np.arange(0, rotated, 2), np.arange(1, rotated, 2), np.arange(rotated, size)])


def _row_order(modules: ModuleReader, layout: _Layout, heads: int, channels: Order | None) -> Order | None:
    """The layout's, with the channels of each query and key head in the given order."""
    if channels is None:
        return layout.rows
    count = modules.linear(layout.paths, "qkv", None).shape[0]
    rows = (np.arange(count) if layout.rows is None else layout.rows.copy()).reshape(-1, len(channels))
    rows[: heads + layout.kv_heads] = rows[: heads + layout.kv_heads, channels]
    return rows.ravel()


def _norm(modules: ModuleReader, path: str, prefixes: str, size: int) -> Norm | None:
    for child in modules.children(path):
        is_named = re.fullmatch(rf"({prefixes})_(layer_?)?norm", child.rpartition(".")[2])
        if is_named and "Norm" in type(modules[child]).__name__:
            return modules.norm(child, size=size)
    return None


def _reordered(norm: Norm | None, channels: Order | None) -> Norm | None:
    if norm is None or channels is None:
        return norm

    def in_order(read: Reader) -> Reader:
        return lambda: read().reshape(-1, len(channels))[:, channels].ravel()

    return dataclasses.replace(norm, weight=in_order(norm.weight), bias=norm.bias and in_order(norm.bias))


def _possible_scales(module: Any, size: int, layer: int) -> list[float]:
    """GPT-2 may leave the usual one out, and may divide by the number of the layer."""
    own = getattr(module, "scaling", None)
    if isinstance(own, int | float):
        own *= getattr(module, "key_multiplier", 1)  # Falcon-H1's
    usual = [size**-0.5, 1.0, size**-0.5 / (layer + 1), 1 / (layer + 1)]
    return list(dict.fromkeys([float(own), usual[0]] if isinstance(own, int | float) else usual))
