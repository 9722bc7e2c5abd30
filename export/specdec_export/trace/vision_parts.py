"""The parts of a vision encoder: some steps, a stack of transformer layers, and further steps."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from specdec_export.trace.parts import Activation, Array, Linear, Norm, Part, Reader


@dataclass(frozen=True)
class Positions:
    """Adds a learned embedding of each patch's place."""

    name: str
    kind: Literal["square", "interpolated", "axes"]
    """square: the table has a row for each patch of the one size of image. interpolated: such a table is
    stretched over the image. axes: it is [2, places, size], for the column and for the row, which add up."""
    table: Reader


@dataclass(frozen=True)
class Merge:
    """Makes one vector of the patches of each token."""

    kind: Literal["concatenate", "mean"]
    count: int
    size: int


@dataclass(frozen=True)
class Affine:
    """x * scale + shift, channel by channel."""

    name: str
    scale: Reader
    shift: Reader


@dataclass(frozen=True)
class Activate:
    activation: Activation


Step = Linear | Norm | Positions | Merge | Affine | Activate


@dataclass(frozen=True)
class AxialRotary:
    """RoPE in two dimensions: each pair of channels turns by the patch's row or by its column."""

    frequencies: Array
    axes: tuple[int, ...]
    """For each pair: 0 for the row, 1 for the column."""
    order: NDArray[np.intp] | None = None
    """Brings a head's channels into two halves whose channels pair up, if they do not lie so."""


@dataclass(frozen=True)
class Clipped:
    """One of Gemma 4's linear layers, whose inputs and outputs are clipped to stored bounds."""

    linear: Linear
    bounds: Reader
    """The least and the greatest input, and the same of the output."""


@dataclass(frozen=True)
class VisionEncoderParts:
    front: tuple[Step, ...]
    """From the patches to the first layer's input."""
    back: tuple[Step, ...]
    """From the last layer's output to the vectors that replace embeddings."""
    layers: tuple[str, ...] = ()
    """Their paths in transformers' model."""
    parts: Mapping[str, Part] = field(default_factory=dict)
    """Of the layers, by path."""
    rotary: AxialRotary | None = None
    clipped: Mapping[str, tuple[Clipped, ...]] = field(default_factory=dict)
    """By the name of a Linear among `parts`: what it stands for, if it cannot be one product."""
    taps: tuple[tuple[int, tuple[Step, ...]], ...] = ()
    """Qwen3-VL's DeepStack: a layer, and the steps from its output to further vectors of each token."""
