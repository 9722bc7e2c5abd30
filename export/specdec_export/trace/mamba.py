"""Finds a Mamba-2 layer."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import numpy as np

from specdec_export.trace import arithmetic
from specdec_export.trace.parts import Convolution, Linear, Mamba, Norm
from specdec_export.trace.probe import Probe, fit, refusal
from specdec_export.trace.reader import ModuleReader, Order, scaled
from specdec_export.trace.rehearsal import Call
from specdec_export.trace.tree import NARROW, random_rows

_LAYOUTS = ({"in_proj", "conv1d", "norm", "out_proj"}, {"in_proj", "conv1d", "out_proj"})
"""Its modules with weights. Mamba-1 has further projections."""
_LARGEST_SIZE = 256  # MAX_DELTA_SIZE of the CPU kernel
_LARGEST_MATRIX = 128 * 256  # MAX_DELTA_MATRIX
_PROBED_CHUNK = 8


def is_mamba(modules: ModuleReader, path: str) -> bool:
    has_vectors = all(modules.held(f"{path}.{name}") is not None for name in ("A_log", "dt_bias", "D"))
    return has_vectors and modules.weighted_children(path) in _LAYOUTS


def find_mamba(modules: ModuleReader, path: str, layer: int, index: int, call: Call) -> Mamba:
    """`layer` is its layer of the model, and `index` counts the recurrent layers before it."""

    def probe(tree: ModuleReader) -> Probe[ModuleReader, Mamba]:
        small = tree.narrowed(path, f"{path}.out_proj")
        # transformers pads a text to a whole chunk, which at the usual size takes gigabytes.
        small[path].chunk_size = _PROBED_CHUNK
        x = random_rows(np.geomspace(0.5, 6, len(call.text.positions)), NARROW)  # large rows meet the limits
        return Probe(
            small,
            lambda: [call.repeat(small[path], x, cached=False)],
            lambda part: [arithmetic.recurrent(part, x[0])],
        )

    part = fit(modules, path, "a Mamba-2 layer", lambda tree: _candidates(tree, path, layer, index), probe)
    if (
        max(part.key_size, part.value_size) > _LARGEST_SIZE
        or part.key_size * part.value_size > _LARGEST_MATRIX
    ):
        raise refusal(modules, path, "has a larger state for each head than the CPU kernel's 128 by 256")
    return part


def _candidates(modules: ModuleReader, path: str, layer: int, index: int) -> Iterator[Mamba]:
    module, out = modules[path], modules.linear([f"{path}.out_proj"], "o", layer)
    heads, values, groups = len(module.A_log), out.shape[1], getattr(module, "n_groups", 1)
    channels, _, taps = module.conv1d.weight.shape
    key_size = (channels - values) // (2 * groups)
    fits_heads = values % heads == heads % groups == 0 and channels == values + 2 * groups * key_size
    if not fits_heads or len(module.in_proj.weight) != values + channels + heads:
        return
    # The convolution is stored as x, B and C, and the projection has z before those and dt after them.
    x, b, c = np.split(np.arange(channels), [values, values + groups * key_size])
    order = np.concatenate([c, b, x])
    rows = np.concatenate([values + order, np.arange(values), values + channels + np.arange(heads)])
    weight, bias = modules.tensor(f"{path}.conv1d.weight"), modules.bias(f"{path}.conv1d")
    convolution = Convolution(
        f"{path}.conv1d",
        (channels, taps),
        lambda: weight()[order, 0],
        (lambda: bias()[order]) if bias else None,
    )
    lowest, highest = getattr(module, "time_step_limit", None) or (0, math.inf)
    for norm, norm_before_gate in itertools.product(_possible_norms(modules, path, groups), (False, True)):
        yield Mamba(
            layer=index,
            projection=_projection(modules, path, layer, rows),
            convolution=convolution,
            norm=norm,
            out=out,
            key_heads=groups,
            value_heads=heads,
            key_size=key_size,
            value_size=values // heads,
            a_log=modules.tensor(f"{path}.A_log"),
            dt_bias=modules.tensor(f"{path}.dt_bias"),
            skip=modules.tensor(f"{path}.D"),
            step_limits=(float(lowest), float(highest)),
            norm_before_gate=norm_before_gate,
        )


def _projection(modules: ModuleReader, path: str, layer: int, rows: Order) -> Linear:
    """Falcon-H1 multiplies its input by a number, and its output by a vector. Both go into the weights."""
    projection = modules.linear([f"{path}.in_proj"], "other", layer, rows)
    vector = modules.computed(f"{path}.mup_vector")
    factors = 1.0 if vector is None else vector.ravel()[rows]
    return scaled(projection, factors, before=getattr(modules[path], "ssm_in_multiplier", 1.0))


def _possible_norms(modules: ModuleReader, path: str, groups: int) -> Iterator[Norm | None]:
    """Some models normalise each group by itself, and others all channels together."""
    if "norm" not in modules.weighted_children(path):
        yield None
        return
    whole = next(modules.possible_norms(f"{path}.norm"))
    for count in dict.fromkeys((1, groups)):
        yield dataclasses.replace(whole, size=whole.size // count, heads=count)
