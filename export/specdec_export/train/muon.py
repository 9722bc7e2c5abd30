"""The Muon optimiser: momentum, orthogonalised.

`torch.optim.Muon` always works in bf16, which is several times slower than fp32 on a CPU that emulates it.
"""

from collections.abc import Iterable
from typing import Any

import torch

_MOMENTUM = 0.9
_WEIGHT_DECAY = 0.1
_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 4


class Muon:
    """An optimiser of matrices. A learning rate means about what it means to AdamW."""

    def __init__(self, weights: Iterable[Any], dtype: Any) -> None:
        self._weights, self._dtype = list(weights), dtype
        self.momenta = [torch.zeros_like(weight) for weight in self._weights]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Apply the gradients, and clear them."""
        for weight, momentum in zip(self._weights, self.momenta, strict=True):
            momentum.lerp_(weight.grad, 1 - _MOMENTUM)
            update = orthogonalised(weight.grad.lerp_(momentum, _MOMENTUM), self._dtype)
            weight.mul_(1 - rate * _WEIGHT_DECAY).sub_(update, alpha=0.2 * rate * max(weight.shape) ** 0.5)
            weight.grad = None


def orthogonalised(matrix: Any, dtype: Any) -> Any:
    """`matrix` with all but its smallest singular values near 1, by the Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T, dtype).T
    x = (matrix / matrix.norm().clamp(min=1e-20)).to(dtype)
    a, b, c = _QUINTIC
    for iteration in range(_ITERATIONS):
        gram = x @ x.T
        if (
            iteration == 0
        ):  # a closer bound on the largest singular value, so that the small ones start higher
            bound = gram.norm().clamp(min=1e-20)
            x, gram = x / bound.sqrt(), gram / bound
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
