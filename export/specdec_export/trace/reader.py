"""Describes single modules of a model that has no weights loaded."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.pytorch_utils import Conv1D

from specdec_export.checkpoint.integers import Integers
from specdec_export.checkpoint.model import Checkpoint
from specdec_export.plan.families import FAMILIES
from specdec_export.trace.parts import Array, Linear, Norm, Reader, Role

Order = NDArray[np.intp]
"""For each output of a layer, the row of the stored weight that gives it."""


class ModuleReader:
    """Turns modules, named by their paths, into parts that read their weights when asked."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.config = checkpoint.config
        self.family = FAMILIES[self.config.model_type]
        self.model = checkpoint.empty_model()
        self._modules: dict[str, Any] = dict(self.model.named_modules())

    def __getitem__(self, path: str) -> Any:
        return self._modules[path]

    def __contains__(self, path: str) -> bool:
        return path in self._modules

    def child(self, path: str, *names: str) -> str | None:
        """The path of the first of these submodules that exists."""
        return next((f"{path}.{name}" for name in names if f"{path}.{name}" in self), None)

    def tensor(self, name: str) -> Reader:
        return lambda: np.asarray(self.checkpoint.read(name).numpy())

    def bias(self, path: str) -> Reader | None:
        return self.tensor(f"{path}.bias") if getattr(self[path], "bias", None) is not None else None

    def norm(self, path: str, *, size: int = 0, offset: float | None = None) -> Norm:
        """`size` is needed only for a norm without a weight."""
        module, stored = self[path], self.tensor(f"{path}.weight")
        added = np.float32(self.family.norm_offset if offset is None else offset)
        weighted = hasattr(module, "weight")
        return Norm(
            name=path,
            size=len(module.weight) if weighted else size,
            epsilon=module.eps if hasattr(module, "eps") else module.variance_epsilon,
            centred=isinstance(module, torch.nn.LayerNorm),
            weight=lambda: stored() + added if weighted else np.ones(size, np.float32),
            bias=self.bias(path),
        )

    def linear(
        self, paths: Sequence[str], role: Role, layer: int | None, order: Order | None = None
    ) -> Linear:
        """One Linear for the modules at `paths`, with their outputs concatenated and then put in `order`."""
        modules = [self[path] for path in paths]
        transposed = isinstance(modules[0], Conv1D)  # GPT-2 stores [K, N]
        shapes = [module.weight.shape[:: -1 if transposed else 1] for module in modules]

        def read(kind: str) -> Array:
            pieces = [self.tensor(f"{path}.{kind}")() for path in paths]
            return _arrange(np.concatenate(pieces) if len(pieces) > 1 else pieces[0], transposed, order)

        def integers() -> Integers | None:
            stored = self.checkpoint.integers([f"{path}.weight" for path in paths])
            return stored if stored is None or order is None else stored.rows(order)

        shape = (sum(rows for rows, _ in shapes), shapes[0][1])
        bias = self.bias(paths[0]) and partial(read, "bias")
        weight = partial(read, "weight")
        return Linear(paths[0], role, layer, shape, weight, bias, integers, tuple(paths), order)

    def stacked_linear(
        self, name: str, expert: int, role: Role, layer: int, transposed: bool, order: Order | None = None
    ) -> Linear:
        """One expert's share of the parameter `name`, which stacks those of all experts."""
        checkpoint = self.checkpoint
        rows, columns = checkpoint.shapes[name][1:][:: -1 if transposed else 1]

        def read(parameter: str) -> Array:
            return _arrange(checkpoint.read(parameter, expert).numpy(), transposed, order)

        def integers() -> Integers | None:
            stored = checkpoint.integers([name], expert)
            return stored if stored is None or order is None else stored.rows(order)

        bias = partial(read, f"{name}_bias") if f"{name}_bias" in checkpoint.shapes else None
        return Linear(f"{name}.{expert}", role, layer, (rows, columns), partial(read, name), bias, integers)


def _arrange(stored: Array, transposed: bool, order: Order | None) -> Array:
    rows = stored.T if transposed else stored
    return np.ascontiguousarray(rows if order is None else rows[order])
