"""A mixture of experts as one node of specdec's own domain."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specdec.backend.kernels import DOMAIN
from specdec_export.graph.builder import Graph
from specdec_export.graph.kernel.inputs import ExpertsInputs
from specdec_export.graph.kernel.panels import (
    Panels,
    float_panels,
    in_panel_order,
    kept_panels,
    quantized_panels,
)
from specdec_export.plan.builds import Build
from specdec_export.quantize.kept import common_grid, kernel_integers
from specdec_export.quantize.quantizer import Quantizer
from specdec_export.trace.parts import Experts, Linear


def kernel_experts(
    graph: Graph, build: Build, quantizer: Quantizer, part: Experts, x: str, router_logits: str
) -> str:
    inputs = {"x": x, "logits": router_logits}
    gated = part.experts[0].gated
    for side in ("up", "down"):
        linears = [getattr(expert, side) for expert in part.experts]
        stored = _store(
            graph,
            build,
            quantizer,
            f"{part.name}.{side}",
            linears,
            is_up=side == "up",
            gated=side == "up" and gated,
        )
        inputs |= {f"{side}_{kind}": name for kind, name in stored.items()}
    for kind, read in (("choice_bias", part.choice_bias), ("factors", part.factors)):
        inputs[kind] = graph.weight(f"{part.name}.{kind}", read()) if read else ""
    (size, inner_size), (alpha, limit) = part.experts[0].down.shape, part.clamp or (None, None)
    return graph.op(
        "Experts",
        *ExpertsInputs(**inputs),
        domain=DOMAIN,
        input_size=size,
        inner_size=inner_size,
        top_k=part.top_k,
        sigmoid=int(part.scoring == "sigmoid"),
        normalized=int(part.normalized),
        weighs_input=int(part.weighs_input),
        ungated=None if gated else 1,
        activation=part.experts[0].activation,
        alpha=alpha and float(alpha),
        limit=limit and float(limit),
        groups=part.groups and part.groups.count,
        chosen_groups=part.groups and part.groups.chosen,
        scored_by=part.groups and part.groups.scored_by,
        sparsemixer=None if part.margin is None else 1,
        margin=None if part.margin is None else float(part.margin),
    )


def _store(
    graph: Graph,
    build: Build,
    quantizer: Quantizer,
    name: str,
    linears: Sequence[Linear],
    *,
    is_up: bool,
    gated: bool,
) -> dict[str, str]:
    """One projection of every expert. The up ones make one matrix; the down ones keep an axis of experts."""
    small: list[dict[str, Any]] = []
    join = np.concatenate if is_up else np.stack
    grid = common_grid(linears, build)

    def panels(linear: Linear) -> Panels:
        integers = kernel_integers(linear, build) if grid else None
        if grid and integers:
            outliers = quantizer.conditioners[linear.name].outliers
            return kept_panels(integers.widened(grid.bits).regrouped(grid.group), outliers, gated=gated)
        weight = linear.weight()
        if not build.quantized:
            return float_panels(weight, build.float_type, gated=gated)
        return quantized_panels(weight, *quantizer.round_for_kernel(linear, weight, build), gated=gated)

    def values() -> Iterator[NDArray[Any]]:
        for linear in linears:
            small.append(panels(linear)._asdict())
            yield small[-1].pop("values") if is_up else small[-1].pop("values")[None]

    stored = {"values": graph.weight_in_pieces(f"{name}.values", values())}
    for kind, first in small[0].items():
        if first is not None:
            shared = is_up and kind in ("factors", "outliers")
            stored[kind] = graph.weight(f"{name}.{kind}", first if shared else join([s[kind] for s in small]))
    if biases := [in_panel_order(linear.bias(), gated=gated) for linear in linears if linear.bias]:
        stored["bias"] = graph.weight(f"{name}.bias", np.stack(biases))
    return stored
