"""Calibrates a mixture of experts for the CPU kernel, with one expert's weights in memory at a time."""

import numpy as np
from numpy.typing import NDArray

from specdec_export.quantize.conditioning import OUTLIERS, Conditioner
from specdec_export.trace.parts import Array, Experts, Linear

_FEWEST_TOKENS = 64
"""An expert that fewer tokens chose is also calibrated on those that came nearest to choosing it."""
_INPUTS_PER_OUTLIER = 128
"""Experts are narrow. At this rate their outliers add under 2% to what a pass reads in int8."""


def fit_experts(part: Experts, inputs: Array, router_inputs: Array) -> dict[str, Conditioner]:
    """The conditioner of each expert's two projections, by name. Both inputs are [tokens, hidden size].

    The up projections share one: the kernel then prepares a token once, and the whole text calibrates it.
    """
    weights, margins = _route(part, _apply(part.router, part.router.weight(), router_inputs))
    squares, down = np.zeros(inputs.shape[1], np.float32), {}
    for index, expert in enumerate(part.experts):
        margin, up = margins[:, index], expert.up.weight()
        count = max(_FEWEST_TOKENS, np.count_nonzero(margin >= 0))
        tokens = np.sort(np.argsort(-margin, kind="stable")[:count])
        x = inputs[tokens] * weights[tokens, index, None] if part.weighs_input else inputs[tokens]
        down[expert.down.name] = _fit(expert.down.weight(), _activate(part, _apply(expert.up, up, x)))
        squares += np.einsum("nk,nk->k", up, up) / len(up)
    # A conditioner sees only the size of each column, so one row can stand for all experts' rows.
    shared = _fit(np.sqrt(squares / len(down))[None], inputs)
    return down | {expert.up.name: shared for expert in part.experts}


def _fit(weight: Array, inputs: Array) -> Conditioner:
    return Conditioner.fit(weight, inputs, min(OUTLIERS, -(-weight.shape[1] // _INPUTS_PER_OUTLIER)))


def _apply(linear: Linear, weight: Array, x: Array) -> Array:
    return x @ weight.T + linear.bias() if linear.bias else x @ weight.T


def _route(part: Experts, logits: Array) -> tuple[NDArray[np.floating], NDArray[np.floating]]:
    """Each token's weight for each expert, and that expert's lead over the last one chosen."""
    if part.scoring == "sigmoid":
        weights = _sigmoid(logits)
    else:
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
        weights /= weights.sum(axis=1, keepdims=True)
    ranks = weights + part.choice_bias() if part.choice_bias else logits
    margins = ranks - np.sort(ranks, axis=1)[:, -part.top_k, None]
    if part.normalized:
        weights = weights / (np.sum(weights, axis=1, keepdims=True, where=margins >= 0) + 1e-20)
    return weights * part.factors() if part.factors else weights, margins


def _activate(part: Experts, projected: Array) -> Array:
    """The down projection's input. Only its statistics count, so a sigmoid stands in for either GELU."""
    gate, up = (
        np.split(projected, 2, axis=1) if part.experts[0].gated else (projected, np.ones(1, np.float32))
    )
    activation = part.experts[0].activation
    if part.clamp:
        alpha, limit = part.clamp
        gate, up = np.minimum(gate, limit), up.clip(-limit, limit) + 1
    elif activation == "relu":
        return np.asarray(np.maximum(gate, 0) * up, np.float32)
    else:
        alpha = 1.0 if activation == "silu" else 1.702
    return np.asarray(gate * _sigmoid(alpha * gate) * up, np.float32)


def _sigmoid(x: NDArray[np.floating]) -> NDArray[np.floating]:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))
