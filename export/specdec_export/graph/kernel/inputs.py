"""The inputs of specdec.Linear, in the order of kernels/operators/linear.c."""

from typing import NamedTuple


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
