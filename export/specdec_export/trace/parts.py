"""The parts of a decoder that become fused operators. They hold functions that read their weights."""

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
class Linear:
    """A linear layer, y = x @ weight.T + bias. Projections of one input, like q, k and v, are merged."""

    name: str
    """Unique in a model: the path of the first module that it merges."""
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
    """A table of token embeddings, or of learned position embeddings."""

    name: str
    shape: tuple[int, int]
    """(rows, hidden size)."""
    weight: Reader
    tied_to: Linear | None = None
    """The LM head, if the two share their weight."""
    scale: float = 1.0


@dataclass(frozen=True)
class Norm:
    """An RMSNorm or a LayerNorm."""

    name: str
    size: int
    epsilon: float
    centred: bool
    """LayerNorm subtracts the mean; RMSNorm does not."""
    weight: Reader
    bias: Reader | None


@dataclass(frozen=True)
class Rotary:
    """Rotary position embeddings (RoPE)."""

    name: str
    size: int
    """How many of a head's channels are rotated."""
    tables: Callable[[], tuple[Array, Array]]
    """Cosines and sines, each [positions, size / 2]."""


@dataclass(frozen=True)
class Attention:
    """One layer's self-attention, with its input and output projections."""

    layer: int
    qkv: Linear
    out: Linear
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None
    """The sliding window: how many positions a token attends to, its own included."""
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
    """One layer's MLP."""

    up: Linear
    down: Linear
    activation: Activation

    @property
    def gated(self) -> bool:
        """Whether `up` holds the rows of gate_proj, and then those of up_proj."""
        return self.up.shape[0] == 2 * self.down.shape[1]


Part = Embedding | Norm | Attention | FeedForward | Linear
"""The only Linear that is a part by itself is the LM head."""


def linears_of(part: Part) -> tuple[Linear, ...]:
    """The linear layers of a part, in the order in which they run."""
    match part:
        case Attention():
            return part.qkv, part.out
        case FeedForward():
            return part.up, part.down
        case Linear():
            return (part,)
    return ()
