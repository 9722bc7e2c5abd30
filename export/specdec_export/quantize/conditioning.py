"""Transforms a linear layer so that its weights and activations can be quantised in large groups.

With one scale for hundreds of inputs, each further token in a pass costs little but integer arithmetic. But
activations have channels hundreds of times the rest, which would take all of such a group's range. Three
changes, none of which alters the result, deal with them:

1. The worst channels are set aside and multiplied in floats (after Dettmers et al., LLM.int8()).
2. The others are scaled, so that weights and activations share the difficulty (Xiao et al., SmoothQuant).
3. Groups of channels are rotated, which spreads what peaks remain (Ashkboos et al., QuaRot).
"""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from specdec_export.trace.parts import Array

GROUP = 64
"""How many channels are rotated together."""
OUTLIERS = 16
"""How many channels stay in floats."""

_Number = TypeVar("_Number", bound=np.generic)


def pad_columns(matrix: NDArray[_Number], multiple: int) -> NDArray[_Number]:
    missing = -matrix.shape[1] % multiple
    return np.pad(matrix, ((0, 0), (0, missing))) if missing else matrix


def rotation() -> Array:
    """Sylvester's Hadamard matrix, orthonormal: [GROUP, GROUP]."""
    matrix = np.ones((1, 1))
    while len(matrix) < GROUP:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return np.asarray(matrix / np.sqrt(GROUP), np.float32)


@dataclass(frozen=True)
class Conditioner:
    """The outlier channels and the channel scales of one linear layer.

    x @ W.T == rotate(x * factors) @ condition(W).T + x[:, outliers] @ W[:, outliers].T
    """

    outliers: NDArray[np.int32]
    factors: Array
    """[K, padded to a multiple of GROUP]. Zero for the outliers and the padding."""

    @classmethod
    def fit(cls, weight: Array, inputs: Array, outlier_count: int = OUTLIERS) -> "Conditioner":
        """Calibrate on the weight [N, K] and its inputs [tokens, K]."""
        weight_size = _column_norms(weight)
        effect = np.square(inputs * weight_size, dtype=np.float64)
        energy = effect.sum(axis=1, keepdims=True) + 1e-30
        share = effect / energy  # of each channel in each token's output
        # A text's first token has massive channels of its own, and every later token attends to it.
        importance = share.mean(axis=0) + 0.2 * share[0] + 0.02 * share.max(axis=0)
        outliers = np.sort(np.argsort(-importance, kind="stable")[:outlier_count]).astype(np.int32)

        input_size = _with_floor(np.sqrt((np.square(inputs) * _token_weights(energy)).mean(axis=0)))
        # Random signs, or channels that rise and fall together would add up in one rotated channel.
        signs = np.random.default_rng(0).choice([-1, 1], len(input_size))
        factors = signs * np.sqrt(weight_size / input_size)
        # Conditioned weights are about 1 in size, so that their scales lie well inside fp16's range.
        factors *= np.sqrt(np.mean(weight_size * input_size) / len(weight))
        factors[outliers] = 0
        return cls(outliers, pad_columns(factors.astype(np.float32)[None], GROUP)[0])

    def condition(self, weight: Array) -> Array:
        """The weight [N, K], divided by the factors and rotated."""
        inverse = np.divide(1, self.factors, out=np.zeros_like(self.factors), where=self.factors != 0)
        return _rotate(pad_columns(weight, GROUP) * inverse)

    def restore(self, conditioned: Array) -> Array:
        """The inverse of `condition`, with zeros in the columns of the outliers and the padding."""
        return _rotate(conditioned) * self.factors

    def condition_inputs(self, inputs: Array) -> Array:
        """[tokens, K] scaled and rotated as at run time, for GPTQ. Tokens of huge norm are scaled down."""
        rotated = _rotate(pad_columns(inputs, GROUP) * self.factors)
        energy = np.square(rotated).sum(axis=1, keepdims=True) + 1e-30
        return np.asarray(rotated * np.sqrt(_token_weights(energy)), np.float32)


def _token_weights(energy: NDArray[np.floating]) -> NDArray[np.floating]:
    """A weight for each token, so that one with massive activations does not dominate the statistics."""
    return np.asarray(np.minimum(1, 4 * np.median(energy) / energy))


def _rotate(rows: Array) -> Array:
    return (rows.reshape(-1, GROUP) @ rotation()).reshape(rows.shape)


def _column_norms(weight: Array) -> NDArray[np.floating]:
    """[N, K] -> [K]: the norm of each input channel's weights."""
    return _with_floor(np.sqrt(np.einsum("nk,nk->k", weight, weight)))


def _with_floor(sizes: NDArray[np.floating]) -> NDArray[np.floating]:
    """Raise tiny values, since a channel that is near zero on this text may be large on another."""
    floored: NDArray[np.floating] = np.maximum(sizes, 0.05 * sizes.mean() + 1e-12)
    return floored
