"""Describes the modules of a vision encoder that has no weights loaded."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from specdec_export.checkpoint.image_processor import NoImages
from specdec_export.checkpoint.vision import VisionCheckpoint
from specdec_export.trace.parts import (
    Activation,
    Array,
    Attention,
    FeedForward,
    Linear,
    Norm,
    Part,
    Reader,
    Role,
)
from specdec_export.trace.vision_parts import Clipped

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")
_QKV = (("q_proj", "k_proj", "v_proj"), ("qkv",))
_OUT = (("out_proj",), ("o_proj",), ("proj",))
_UP = (("gate_proj", "up_proj"), ("fc1",), ("linear_fc1",))
_DOWN = (("down_proj",), ("fc2",), ("linear_fc2",))


class VisionReader:
    """Turns modules, named by their paths in the whole model, into parts that read weights when asked."""

    def __init__(self, checkpoint: VisionCheckpoint) -> None:
        self.config = checkpoint.config
        self.vision = checkpoint.config.vision_config
        self.clipped: dict[str, tuple[Clipped, ...]] = {}
        self._checkpoint = checkpoint
        self._modules: dict[str, Any] = dict(checkpoint.empty_model().named_modules())

    def __contains__(self, path: str) -> bool:
        return path in self._modules

    def tensor(self, name: str) -> Reader:
        return lambda: np.asarray(self._checkpoint.read(name).numpy())

    def norm(self, path: str, *, size: int = 0, offset: float = 0.0) -> Norm:
        """`size` is needed only for a norm without a weight."""
        module, stored = self._modules[path], self.tensor(f"{path}.weight")
        shape = self._checkpoint.shapes.get(f"{path}.weight")
        return Norm(
            name=path,
            size=shape[0] if shape else size,
            epsilon=module.eps if hasattr(module, "eps") else module.variance_epsilon,
            centred=isinstance(module, torch.nn.LayerNorm),
            weight=lambda: stored() + np.float32(offset) if shape else np.ones(size, np.float32),
            bias=self.tensor(f"{path}.bias") if f"{path}.bias" in self._checkpoint.shapes else None,
        )

    def linear(self, *paths: str, role: Role = "other", layer: int | None = None) -> Linear:
        """One Linear for these modules, with their outputs concatenated."""
        paths = tuple(f"{path}.linear" if f"{path}.linear" in self else path for path in paths)
        shapes = [self._checkpoint.shapes[f"{path}.weight"] for path in paths]

        def joined(kind: str) -> Reader:
            return lambda: np.concatenate([self.tensor(f"{path}.{kind}")() for path in paths])

        bias = joined("bias") if f"{paths[0]}.bias" in self._checkpoint.shapes else None
        shape = sum(shape[0] for shape in shapes), shapes[0][1]
        return Linear(paths[0], role, layer, shape, joined("weight"), bias, modules=paths)

    def rearranged(self, name: str, shape: tuple[int, int], arrange: Callable[[Array], Array]) -> Linear:
        """A parameter that acts as a linear layer once `arrange` has made a matrix of `shape` of it."""
        path = name.removesuffix(".weight")
        bias = self.tensor(f"{path}.bias") if f"{path}.bias" in self._checkpoint.shapes else None
        return Linear(path, "other", None, shape, lambda: arrange(self.tensor(name)()).reshape(shape), bias)

    def patch_embedding(self, path: str) -> Linear:
        """A convolution whose stride is its size. Qwen's spans two frames, and an image is both."""
        size, *_, side = self._checkpoint.shapes[f"{path}.weight"]

        def arrange(weight: Array) -> Array:
            frames = weight.reshape(size, 3, -1, side, side)
            return np.asarray(frames.sum(axis=2).transpose(0, 2, 3, 1))

        return self.rearranged(f"{path}.weight", (size, 3 * side * side), arrange)

    def layers(self, stack: str, activation: str) -> tuple[tuple[str, ...], dict[str, Part]]:
        """The paths of a stack's layers, and their parts. The trace finds how those are wired."""
        paths = tuple(f"{stack}.{index}" for index in range(len(self._modules[stack])))
        parts: dict[str, Part] = {}
        for layer, path in enumerate(paths):
            for name, module in self._modules[path].named_children():
                child = f"{path}.{name}"
                if type(module).__name__.endswith("Norm"):
                    parts[child] = self.norm(child)
                elif hasattr(module, "head_dim"):
                    parts[child] = self._attention(child, layer)
                else:
                    up = self._projection(child, _UP, "gate_up", layer)
                    down = self._projection(child, _DOWN, "down", layer)
                    parts[child] = FeedForward(up, down, find_activation(activation))
        return paths, parts

    def _attention(self, path: str, layer: int) -> Attention:
        module = self._modules[path]
        qkv, out = self._projection(path, _QKV, "qkv", layer), self._projection(path, _OUT, "o", layer)
        size = module.head_dim
        heads = out.shape[1] // size
        if qkv.shape[0] != 3 * out.shape[1]:
            raise NoImages("its vision encoder has fewer heads for keys than for queries")
        query, key, value = (
            self.norm(f"{path}.{name}", size=size) if f"{path}.{name}" in self else None
            for name in ("q_norm", "k_norm", "v_norm")
        )
        scale = float(module.scaling if hasattr(module, "scaling") else module.scale)
        return Attention(
            layer, qkv, out, heads, heads, size, scale, None, None, None, query, key, value, causal=False
        )

    def _projection(self, path: str, choices: Sequence[Sequence[str]], role: Role, layer: int) -> Linear:
        names = next(names for names in choices if f"{path}.{names[0]}" in self)
        modules = [f"{path}.{name}" for name in names]
        linear = self.linear(*modules, role=role, layer=layer)
        if f"{modules[0]}.{_BOUNDS[0]}" in self._checkpoint.shapes:
            self.clipped[linear.name] = tuple(
                Clipped(self.linear(module, role=role, layer=layer), self._bounds(module))
                for module in modules
            )
        return linear

    def _bounds(self, path: str) -> Reader:
        return lambda: np.array([self.tensor(f"{path}.{name}")() for name in _BOUNDS])


def find_activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise NoImages(f"its vision encoder has the activation {name!r}, which has no fused form")
    return _ACTIVATIONS[name]
