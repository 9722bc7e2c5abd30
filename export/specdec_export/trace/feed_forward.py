"""Finds an MLP."""

import itertools
from collections.abc import Iterator

import numpy as np

from specdec_export.trace import arithmetic
from specdec_export.trace.parts import Array, FeedForward, Reader
from specdec_export.trace.probe import Probe, fit
from specdec_export.trace.reader import ModuleReader, scaled
from specdec_export.trace.tree import common_divisor, random_rows

_KIND = "an MLP with SiLU, GELU, ReLU, squared ReLU or xIELU"


def is_mlp(modules: ModuleReader, path: str) -> bool:
    return len(modules.linears(path)) in (2, 3)


def find_mlp(modules: ModuleReader, path: str, layer: int) -> FeedForward:
    def probe(tree: ModuleReader) -> Probe[ModuleReader, FeedForward]:
        widths = {width for linear in tree.linears(path) for width in tree[linear].weight.shape}
        divisor = common_divisor(widths)
        small = tree.miniature(
            [path], lambda _, shape: tuple(n // divisor if n in widths else n for n in shape), divisor
        )
        x = random_rows(np.logspace(-1, 3, 12), small.hidden_size)  # the large rows show any clipping
        return Probe(small, lambda: [small[path](x.clone())], lambda part: [arithmetic.feed_forward(part, x)])

    return fit(modules, path, _KIND, lambda tree: _candidates(tree, path, layer), probe)


def _candidates(modules: ModuleReader, path: str, layer: int) -> Iterator[FeedForward]:
    """Any of the linear layers may be the gate, the up projection or the down projection."""
    coefficients = _xielu(modules, path)
    for *ups, last in itertools.permutations(modules.linears(path)):
        down = modules.linear([last], "down", layer)
        size, inner = down.shape
        shapes = [modules.linear([up], "gate_up", layer).shape for up in ups]
        fitting = ([(inner, size)], [(2 * inner, size)], [(inner, size)] * 2)
        if size != modules.hidden_size or shapes not in fitting:
            continue
        up = modules.linear(ups, "gate_up", layer)
        if len(ups) == 2:  # Falcon-H1 multiplies the gate, and the result
            gate, result = (getattr(modules[path], f"{name}_multiplier", 1.0) for name in ("gate", "down"))
            up = scaled(up, np.repeat(np.array([gate, 1], np.float32), inner))
            down = scaled(down, result)
        if coefficients:
            yield FeedForward(up, down, "xielu", coefficients)
        else:
            yield from (FeedForward(up, down, activation) for activation in arithmetic.ACTIVATIONS)


def _xielu(modules: ModuleReader, path: str) -> Reader | None:
    """The coefficients of the one activation that has weights, if the MLP has it."""
    names = ("alpha_p", "alpha_n", "beta", "eps")
    for child in modules.children(path):
        if all(f"{child}.{name}" in modules.checkpoint.shapes for name in names):
            break
    else:
        return None

    def read() -> Array:
        positive, negative, slope, ceiling = (modules.read(f"{child}.{name}").item() for name in names)
        return np.array(
            [np.logaddexp(0, positive), slope + np.logaddexp(0, negative), slope, ceiling], np.float32
        )

    return read
