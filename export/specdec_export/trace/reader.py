"""Describes single modules of a model that has no weights loaded."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray
from transformers.pytorch_utils import Conv1D

from specdec_export.checkpoint.integers import Integers
from specdec_export.trace import arithmetic
from specdec_export.trace.parts import Array, Linear, Norm, Reader, Role
from specdec_export.trace.probe import Probe, fit
from specdec_export.trace.tree import ModuleTree, random_rows

Order = NDArray[np.intp]
"""For each output of a layer, the row of the stored weight that gives it."""

_USUAL_EPSILONS = (1e-5, 1e-6)  # for a norm that has its own written into its code


class ModuleReader(ModuleTree):
    """Turns modules, named by their paths, into parts that read their weights when asked."""

    def tensor(self, name: str) -> Reader:
        return lambda: np.asarray(self.read(name).numpy())

    def bias(self, path: str) -> Reader | None:
        return self.tensor(f"{path}.bias") if self.held(f"{path}.bias") is not None else None

    def computed(self, name: str) -> Array | None:
        """A buffer that the model computes from its configuration, if it has one of this name."""
        buffer = self.held(name)
        if buffer is None or name in self.checkpoint.shapes:
            return None
        self.used.add(name)
        return np.asarray(buffer.numpy(), np.float32)

    def norm(self, path: str, *, size: int = 0) -> Norm:
        """`size` is needed only for a norm without a weight."""
        weight = self.held(f"{path}.weight")
        shape = (size,) if weight is None else tuple(weight.shape)

        def probe(modules: ModuleReader) -> Probe[ModuleReader, Norm]:
            small = modules.miniature([path], lambda _, stored: stored)
            # Epsilon shows in the small rows, and clipping in the large ones.
            x = random_rows(np.logspace(-4, 3, 8), int(np.prod(shape)))
            return Probe(
                small,
                lambda: [small[path](x.reshape(1, -1, *shape))],
                lambda part: [arithmetic.norm(part, x)],
            )

        kind = "an RMSNorm or a LayerNorm"
        return fit(self, path, kind, lambda modules: modules.possible_norms(path, size), probe, shape)

    def possible_norms(self, path: str, size: int = 0) -> Iterator[Norm]:
        """The plain RMSNorm comes first. Gemma's norms add 1 to their stored weight."""
        weight, stored = self.held(f"{path}.weight"), self.tensor(f"{path}.weight")
        shape = (size,) if weight is None else tuple(weight.shape)
        settings = vars(self[path]).items()
        own = [value for name, value in settings if "eps" in name and isinstance(value, float)]

        def read(offset: int) -> Array:
            return np.ones(size, np.float32) if weight is None else stored().ravel() + np.float32(offset)

        heads = int(np.prod(shape[:-1]))
        for epsilon, centred, offset in itertools.product(own or _USUAL_EPSILONS, (False, True), (0, 1)):
            bias = self.bias(path) if heads == 1 else None
            yield Norm(path, shape[-1], epsilon, centred, partial(read, offset), bias, heads=heads)

    def linear(
        self, paths: Sequence[str], role: Role, layer: int | None, order: Order | None = None
    ) -> Linear:
        """One Linear for the modules at `paths`, with their outputs concatenated and then put in `order`."""
        modules = [self[path] for path in paths]
        transposed = isinstance(modules[0], Conv1D)  # GPT-2 stores [K, N]
        shapes = [module.weight.shape[:: -1 if transposed else 1] for module in modules]
        biases = [self.bias(path) for path in paths]

        def weight() -> Array:
            pieces = [self.tensor(f"{path}.weight")() for path in paths]
            pieces = [piece.T for piece in pieces] if transposed else pieces
            return _arrange(np.concatenate(pieces) if len(pieces) > 1 else pieces[0], False, order)

        def bias() -> Array:
            pairs = zip(biases, shapes, strict=True)
            pieces = [read() if read else np.zeros(rows, np.float32) for read, (rows, _) in pairs]
            return _arrange(np.concatenate(pieces), False, order)

        def integers() -> Integers | None:
            stored = self.checkpoint.integers([f"{path}.weight" for path in paths])
            return stored if stored is None or order is None else stored.rows(order)

        shape = (sum(rows for rows, _ in shapes), shapes[0][1])
        own_bias = bias if any(biases) else None
        return Linear(paths[0], role, layer, shape, weight, own_bias, integers, tuple(paths), order)

    def stacked_linear(
        self, name: str, expert: int, role: Role, layer: int, transposed: bool, order: Order | None = None
    ) -> Linear:
        """One expert's share of the parameter `name`, which stacks those of all experts."""
        checkpoint = self.checkpoint
        rows, columns = self.held(name).shape[1:][:: -1 if transposed else 1]

        def read(parameter: str) -> Array:
            return _arrange(self.read(parameter, expert).numpy(), transposed, order)

        def integers() -> Integers | None:
            stored = checkpoint.integers([name], expert)
            return stored if stored is None or order is None else stored.rows(order)

        bias = partial(read, f"{name}_bias") if f"{name}_bias" in checkpoint.shapes else None
        return Linear(f"{name}.{expert}", role, layer, (rows, columns), partial(read, name), bias, integers)


def scaled(linear: Linear, factors: Array | float, *, before: float = 1.0) -> Linear:
    """The layer that gives linear(before * x) * factors. It no longer has the checkpoint's own weights."""
    if before == 1 and np.all(factors == 1):
        return linear
    by_row, bias = np.broadcast_to(np.float32(factors), linear.shape[:1]), linear.bias
    return dataclasses.replace(
        linear,
        weight=lambda: linear.weight() * (by_row * np.float32(before))[:, None],
        bias=(lambda: bias() * by_row) if bias else None,
        integers=None,
        modules=(),
    )


def _arrange(stored: Array, transposed: bool, order: Order | None) -> Array:
    rows = stored.T if transposed else stored
    return np.ascontiguousarray(rows if order is None else rows[order])
