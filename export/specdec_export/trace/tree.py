"""A model's modules by their paths, and miniatures: copies of one module, with small made-up weights."""

import copy
import math
import re
import zlib
from collections.abc import Callable, Collection, Hashable
from typing import Any, Self

import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

from specdec_export.checkpoint.model import Checkpoint

Shape = tuple[int, ...]
Resize = Callable[[str, Shape], Shape]
"""From a stored tensor's name and shape, its shape in a miniature."""

NARROW = 32
"""A miniature's layers are at least this wide."""

_COUNTS = re.compile(r"^(n|num)_|top_?k|^k$|idx|index|_id$")  # attributes that are no widths


class ModuleTree:
    """The modules of a model that has no weights loaded."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.config = checkpoint.config
        self.model = checkpoint.empty_model()
        embedding_size = checkpoint.shapes[f"{checkpoint._embedding}.weight"][-1]
        self.hidden_size: int = getattr(self.config, "hidden_size", None) or embedding_size
        self.original: Any = self
        """The tree that this is a miniature of, or else itself."""
        self.findings: dict[Hashable, tuple[int, tuple[bool, ...]]] = {}
        """What `probe.fit` found for each form of module."""
        self.results: dict[str, tuple[bool, ...]] = {}
        """The tuple that each probed module returns, with True for the hidden states. Or empty."""
        self.used: set[str] = set()
        """The names of the made-up tensors that have been read."""
        self._modules: dict[str, Any] = dict(self.model.named_modules(remove_duplicate=False))

    def __getitem__(self, path: str) -> Any:
        return self._modules[path]

    def __contains__(self, path: str) -> bool:
        return path in self._modules

    def child(self, path: str, *names: str) -> str | None:
        """The path of the first of these submodules that exists."""
        return next((f"{path}.{name}" for name in names if f"{path}.{name}" in self), None)

    def children(self, path: str) -> list[str]:
        names = (name for name, module in self[path]._modules.items() if module is not None)
        return [f"{path}.{name}" if path else name for name in names]

    def weighted_children(self, path: str) -> set[str]:
        """The names, without the path, of the module's own submodules that have weights."""
        return {child.rpartition(".")[2] for child in self.children(path) if self.tensors(child)}

    def linears(self, path: str) -> list[str]:
        """The paths of the module's own linear layers."""
        return [child for child in self.children(path) if isinstance(self[child], torch.nn.Linear | Conv1D)]

    def tensors(self, path: str) -> dict[str, Any]:
        """The parameters and buffers of a module and of all those inside it, by their full names."""
        return dict([*self[path].named_parameters(path), *self[path].named_buffers(path)])

    def held(self, name: str) -> Any:
        """The parameter or buffer of this name, or None."""
        path, _, kind = name.rpartition(".")
        return getattr(self[path], kind, None)

    def read(self, name: str, expert: int | None = None) -> Any:
        if self.original is self:
            return self.checkpoint.read(name, expert)
        self.used.add(name)
        return self.held(name).data if expert is None else self.held(name).data[expert]

    def miniature(self, paths: Collection[str], resize: Resize, divisor: int = 1) -> Self:
        """A tree of copies of these modules, which can run. They keep transformers' code and settings.

        `divisor` divides the hidden size, and each attribute that repeats a width that has shrunk.
        """
        small = copy.copy(self)
        small.hidden_size = self.hidden_size // divisor
        small.used = set()
        small._modules = {}
        widths: set[int] = set()
        for path in paths:
            small._add_copy(path, resize, widths)
        for module in small._modules.values() if divisor > 1 else ():
            _divide_widths(module, widths, divisor)
            if "config" in vars(module):
                module.config = copy.copy(module.config)
                _divide_widths(module.config, widths, divisor)
        return small

    def narrowed(self, path: str, out: str) -> Self:
        """A miniature that reads and gives NARROW channels, and has its real size between its projections."""
        linears = self.linears(path)

        def resize(name: str, shape: Shape) -> Shape:
            owner, _, kind = name.rpartition(".")
            if owner not in linears or (kind == "bias" and owner != out):
                return shape
            rows_shrink = (owner == out) != isinstance(self[owner], Conv1D)
            return (NARROW, *shape[1:]) if rows_shrink or kind == "bias" else (shape[0], NARROW)

        return self.miniature([path], resize)

    def _add_copy(self, path: str, resize: Resize, widths: set[int]) -> Any:
        """`widths` gains the sizes that shrink."""
        original = self.original[path]
        module = self._modules[path] = copy.copy(original)
        module._parameters = dict(original._parameters)
        module._buffers = dict(original._buffers)
        for held in (module._parameters, module._buffers):
            for kind, tensor in held.items():
                name = f"{path}.{kind}"
                if tensor is not None and name in self.checkpoint.shapes and tensor.is_floating_point():
                    shape = resize(name, tuple(tensor.shape))
                    widths.update(old for old, new in zip(tensor.shape, shape, strict=True) if old != new)
                    held[kind] = _made_up(name, shape)
        if isinstance(module, Conv1D):
            module.nf = module.weight.shape[1]
        module._modules = {
            name: None if child is None else self._add_copy(f"{path}.{name}", resize, widths)
            for name, child in original._modules.items()
        }
        return module


def common_divisor(widths: Collection[int]) -> int:
    """The largest number that divides all these widths, and leaves each NARROW or more."""
    common = math.gcd(*widths)
    return next(n for n in range(max(1, min(widths) // NARROW), 0, -1) if common % n == 0)


def random_rows(magnitudes: Any, width: int) -> Any:
    """[1, len(magnitudes), width]: hidden states of these sizes, whose mean is not 0."""
    values = np.random.default_rng(len(magnitudes)).normal(0.2, 1, (1, len(magnitudes), width))
    return torch.from_numpy(values * np.asarray(magnitudes)[:, None]).float()


def _divide_widths(owner: Any, widths: Collection[int], divisor: int) -> None:
    for name, value in vars(owner).items():
        if type(value) is int and value in widths and not _COUNTS.search(name):
            vars(owner)[name] = value // divisor


def _made_up(name: str, shape: Shape) -> Any:
    random = np.random.default_rng(zlib.crc32(name.encode()))
    if name.endswith("bias"):
        values = random.uniform(0, 0.3, shape)
    elif len(shape) < 2:
        values = random.uniform(0.5, 1.5, shape)
    else:
        values = random.normal(0, shape[-1] ** -0.5, shape)
    return torch.tensor(values, dtype=torch.float32)
