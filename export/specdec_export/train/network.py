"""What the networks of all kinds of head share."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

NORM_EPSILON = 1e-6
ROPE_THETA = 1e7
"""So large that half of an attention head's channels hardly turn, and can match tokens at any distance."""


class Network(nn.Module):
    """Three fixed linear maps whiten the taps, the embedding and the output weights.

    That lets a short run get much further. They are folded into their neighbours on the way out.
    """

    def __init__(self, hidden: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.intermediate = -(-hidden * 8 // 3 // 128) * 128
        self.register_buffer("tap_map", torch.eye(hidden).repeat(3, 1, 1))
        self.register_buffer("embedding_map", torch.eye(hidden))
        self.register_buffer("output_map", torch.eye(hidden))
        self.register_buffer("feature_map", torch.eye(hidden))
        self.register_buffer("output_mean", torch.zeros(hidden))

    def whitened(self, taps: Any) -> Any:
        return torch.cat([tap @ map_ for tap, map_ in zip(taps.chunk(3, -1), self.tap_map, strict=True)], -1)

    def with_tap_maps(self, weight: Any) -> Any:
        """The weight that does to the bare taps what this one does to the whitened ones."""
        return torch.cat(
            [part @ map_.T for part, map_ in zip(weight.chunk(3, 1), self.tap_map, strict=True)], 1
        )

    def output_rows(self, weight: Any) -> Any:
        """Rows of the target's LM head, whitened. Taking off their mean shifts all logits alike."""
        return (weight.float() - self.output_mean) @ self.output_map

    def published(self, output_weight: Any, embedding: Any) -> dict[str, Any]:
        """The tensors under the names of `speculators`, for these rows of the target's LM head."""
        raise NotImplementedError


def attention_heads(hidden: int) -> int:
    """Heads of a size that every engine has a kernel for, and at least two of them."""
    return next(hidden // size for size in (64, 32, 16, 8, 4, 2) if hidden % size == 0 and hidden > size)


def linear(inputs: int, outputs: int) -> Any:
    return nn.Linear(inputs, outputs, bias=False)


def norm(x: Any) -> Any:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + NORM_EPSILON)


def rotate(positions: Any, *tensors: Any) -> Iterator[Any]:
    half = tensors[0].shape[-1] // 2
    angles = positions[:, None] * ROPE_THETA ** (-torch.arange(half, device=positions.device) / half)
    cos, sin = angles.cos(), angles.sin()
    for tensor in tensors:
        low, high = tensor.chunk(2, -1)
        yield torch.cat([low * cos - high * sin, high * cos + low * sin], -1)
