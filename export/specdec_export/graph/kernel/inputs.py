"""The inputs of specdec.Linear and specdec.Experts, in the order of their files in kernels/cpu/operators."""

from typing import NamedTuple

XIELU_ATTRIBUTES = ("positive", "negative", "slope", "ceiling")
"""The attributes of a Linear that hold `FeedForward.coefficients`."""


class LinearInputs(NamedTuple):
    """Names of values; "" is an input left out. specdec.Embedding takes the first six, with ids for `x`."""

    x: str
    values: str
    scales: str = ""
    factors: str = ""
    outliers: str = ""
    outlier_weights: str = ""
    norm_weight: str = ""
    norm_bias: str = ""
    bias: str = ""
    residual: str = ""
    zeros: str = ""
    order: str = ""


class ExpertsInputs(NamedTuple):
    """The same for specdec.Experts. Each projection has a Linear's inputs for weights, but no `order`."""

    x: str
    logits: str
    up_values: str
    up_scales: str = ""
    up_factors: str = ""
    up_outliers: str = ""
    up_outlier_weights: str = ""
    down_values: str = ""
    down_scales: str = ""
    down_factors: str = ""
    down_outliers: str = ""
    down_outlier_weights: str = ""
    up_bias: str = ""
    down_bias: str = ""
    choice_bias: str = ""
    factors: str = ""
    norm_weight: str = ""
    norm_bias: str = ""
    residual: str = ""
    up_zeros: str = ""
    down_zeros: str = ""
