"""Finds the layers that keep a recurrent state in place of keys and values."""

from collections.abc import Iterator

import numpy as np

from specdec_export.trace import arithmetic
from specdec_export.trace.mamba import find_mamba, is_mamba
from specdec_export.trace.parts import Convolution, DeltaNet, Recurrent, ShortConvolution
from specdec_export.trace.probe import Probe, fit, refusal
from specdec_export.trace.reader import ModuleReader, Order
from specdec_export.trace.rehearsal import Call
from specdec_export.trace.tree import NARROW, random_rows

_LAYOUTS = (
    {"in_proj", "conv", "out_proj"},
    {"in_proj_qkvz", "in_proj_ba", "conv1d", "norm", "out_proj"},
    {"in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "conv1d", "norm", "out_proj"},
)
"""The modules with weights in a short convolution, and in the two ways to store a gated delta rule."""


def check_layout(modules: ModuleReader, path: str) -> None:
    """Refuse a module with a convolution over positions, unless it is built as one of ours is."""
    if modules.weighted_children(path) not in _LAYOUTS and not is_mamba(modules, path):
        raise refusal(modules, path, "keeps a recurrent state of a kind that has no fused form")


def find_recurrent(modules: ModuleReader, path: str, layer: int, index: int, call: Call) -> Recurrent:
    """`layer` is its layer of the model, and `index` counts the recurrent layers before it."""
    if is_mamba(modules, path):
        return find_mamba(modules, path, layer, index, call)

    def candidates(tree: ModuleReader) -> Iterator[Recurrent]:
        yield _describe(tree, path, layer, index)

    def probe(tree: ModuleReader) -> Probe[ModuleReader, Recurrent]:
        small = tree.narrowed(path, f"{path}.out_proj")
        x = random_rows(np.linspace(0.5, 2, len(call.text.positions)), NARROW)
        return Probe(
            small,
            lambda: [call.repeat(small[path], x, cached=False)],
            lambda part: [arithmetic.recurrent(part, x[0])],
        )

    return fit(modules, path, "a short convolution or a gated delta rule", candidates, probe)


def _describe(modules: ModuleReader, path: str, layer: int, index: int) -> Recurrent:
    module, out = modules[path], modules.linear([f"{path}.out_proj"], "o", layer)
    if f"{path}.in_proj" in modules:
        projection = modules.linear([f"{path}.in_proj"], "other", layer)
        return ShortConvolution(index, projection, _convolution(modules, f"{path}.conv"), out)
    sizes = module.num_k_heads, module.num_v_heads, module.head_k_dim, module.head_v_dim
    by_head = f"{path}.in_proj_qkvz" in modules
    names = ("qkvz", "ba") if by_head else ("qkv", "z", "b", "a")
    paths, order = [f"{path}.in_proj_{name}" for name in names], _ungrouped(*sizes) if by_head else None
    return DeltaNet(
        index,
        modules.linear(paths, "other", layer, order),
        _convolution(modules, f"{path}.conv1d"),
        next(modules.possible_norms(f"{path}.norm")),
        out,
        *sizes,
        a_log=modules.tensor(f"{path}.A_log"),
        dt_bias=modules.tensor(f"{path}.dt_bias"),
    )


def _convolution(modules: ModuleReader, path: str) -> Convolution:
    (channels, _, taps), stored = modules[path].weight.shape, modules.tensor(f"{path}.weight")
    return Convolution(path, (channels, taps), lambda: stored()[:, 0], modules.bias(path))


def _ungrouped(key_heads: int, value_heads: int, key_size: int, value_size: int) -> Order:
    """Qwen3-Next stores q, k, v and z, and then b and a, key head after key head."""
    group, order, first = value_heads // key_heads, [], 0
    for widths in ([key_size, key_size, group * value_size, group * value_size], [group, group]):
        rows = first + np.arange(key_heads * sum(widths)).reshape(key_heads, -1)
        order += [piece.ravel() for piece in np.split(rows, np.cumsum(widths)[:-1], axis=1)]
        first += rows.size
    return np.concatenate(order)
