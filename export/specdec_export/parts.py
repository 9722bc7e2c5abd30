"""The parts of a decoder that become fused operators. They hold no weights, only ways to read them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]
Reader = Callable[[], Array]
Role = Literal["qkv", "o", "gate_up", "down", "head", "other"]
Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]

PLACEHOLDER = "Part"
"""The type of the node that stands for a part in a trace."""


@dataclass(frozen=True)
class Product:
    """y = x @ weight.T + bias. Projections that read the same input are packed into one."""

    name: str
    """Unique in a model: the path of the first module that it packs."""
    role: Role
    """`gate_up` is the up projection alone where the feed-forward has no gate."""
    layer: int | None
    shape: tuple[int, int]
    """(N, K): outputs, inputs."""
    weight: Reader
    """Reads the [N, K] weight from the checkpoint, anew on every call."""
    bias: Reader | None


@dataclass(frozen=True)
class Embedding:
    name: str
    shape: tuple[int, int]
    """(rows, hidden size)."""
    weight: Reader
    tied_to: Product | None = None
    """The head, where it has this very weight."""
    scale: float = 1.0


@dataclass(frozen=True)
class Norm:
    name: str
    size: int
    epsilon: float
    centred: bool
    """LayerNorm subtracts the mean; RMSNorm does not."""
    weight: Reader
    bias: Reader | None


@dataclass(frozen=True)
class Rotary:
    name: str
    size: int
    """How many of a head's channels turn."""
    tables: Callable[[], tuple[Array, Array]]
    """Cosines and sines, each [capacity, size / 2]."""


@dataclass(frozen=True)
class Attention:
    layer: int
    qkv: Product
    out: Product
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None
    """How many positions a token sees, its own included."""
    softcap: float | None
    rotary: Rotary | None
    query_norm: Norm | None
    key_norm: Norm | None

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The widths of query, key and value in the output of `qkv`."""
        return self.heads * self.head_size, self.kv_heads * self.head_size, self.kv_heads * self.head_size


@dataclass(frozen=True)
class FeedForward:
    up: Product
    down: Product
    activation: Activation

    @property
    def gated(self) -> bool:
        """Whether `up` holds the gate's rows first, and then its own."""
        return self.up.shape[0] == 2 * self.down.shape[1]


Part = Embedding | Norm | Attention | FeedForward | Product
"""A product that stands alone is the head."""


def products_of(part: Part) -> tuple[Product, ...]:
    match part:
        case Attention():
            return part.qkv, part.out
        case FeedForward():
            return part.up, part.down
        case Product():
            return (part,)
    return ()
