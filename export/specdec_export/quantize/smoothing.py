"""A draft's small products, rounded with one scale for all the activations of a pass.

That is a single node, and reads a prompt far faster than blocks do. A token's result then depends on
its neighbours, which a target could not allow; a draft only guesses. Channels are first scaled as in
conditioning.py, and a product whose inputs are still too peaked keeps its blocks.
"""

import numpy as np

from specdec_export.builds import Build
from specdec_export.parts import Array
from specdec_export.quantize.conditioning import column_sizes, with_floor

MAX_ERROR = 0.005
"""Of a token's output, as a share of its energy."""


def serves(build: Build) -> bool:
    return build.is_draft and build.provider == "cpu" and build.precision == "int8"


def fit(weight: Array, inputs: Array) -> Array | None:
    """Factors [K] for the inputs [tokens, K] of the weight [N, K], or None if too much would be lost."""
    weight_size = column_sizes(weight)
    factors = np.sqrt(weight_size / with_floor(np.abs(inputs).max(axis=0))).astype(np.float32)
    scaled = inputs * factors
    step = (max(scaled.max(), 0) - min(scaled.min(), 0)) / 255
    noise = step**2 / 12 * np.square(weight_size / factors).sum()
    error = np.mean(noise / (np.square(inputs @ weight.T).sum(axis=1) + 1e-30))
    return factors if error <= MAX_ERROR else None
