"""Finds a layer's MLP, or its mixture of experts."""

import dataclasses
from typing import Any

import numpy as np

from specdec_export.plan.families import FAMILIES
from specdec_export.trace.parts import Activation, Experts, FeedForward, Norm, Part, Reader
from specdec_export.trace.reader import ModuleReader

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


def activation_name(config: Any) -> str:
    field = FAMILIES[config.model_type].activation
    return str(getattr(config, field)) if field else "silu"


def find_feed_forward(modules: ModuleReader, path: str, layer: int) -> dict[str, Part]:
    """The parts that follow the attention of the layer at `path`."""
    block = modules.child(path, "mlp", "feed_forward", "block_sparse_moe", "shared_mlp")
    assert block is not None
    if router := modules.child(block, "gate", "router.layer", "router"):
        return {block: _experts(modules, block, modules.child(block, "experts") or block, router, layer)}
    parts: dict[str, Part] = {block: _mlp(modules, block, layer)}
    if router := modules.child(path, "router"):  # Gemma 4 has experts beside its MLP
        experts = _experts(modules, f"{path}.experts", f"{path}.experts", f"{router}.proj", layer)
        factors = modules.tensor(f"{router}.per_expert_scale")
        parts |= {
            router: _router_norm(modules, router),
            experts.name: dataclasses.replace(experts, factors=factors),
        }
    return parts


def _mlp(modules: ModuleReader, path: str, layer: int) -> FeedForward:
    return FeedForward(
        up=modules.linear([f"{path}.{name}" for name in modules.family.up], "gate_up", layer),
        down=modules.linear([f"{path}.{modules.family.down}"], "down", layer),
        activation=ACTIVATIONS[activation_name(modules.config)],
    )


def _experts(modules: ModuleReader, block: str, held: str, router: str, layer: int) -> Experts:
    """`block` is the module that the part stands for, and `held` the one with the experts' weights."""
    config, routing = modules.config, modules.family.routing
    assert routing is not None
    linear = modules.linear([router], "router", layer)
    shared = modules.child(block, "shared_expert", "shared_experts")
    shared_gate = modules.child(block, "shared_expert_gate")
    has_choice_bias = hasattr(modules[router], "e_score_correction_bias")
    return Experts(
        name=block,
        router=linear,
        experts=tuple(_expert(modules, held, index, layer) for index in range(linear.shape[0])),
        top_k=getattr(config, "num_experts_per_tok", None) or config.top_k_experts,
        scoring=routing.scoring,
        normalized=_is_normalized(modules[block], modules[router], routing.scoring),
        choice_bias=modules.tensor(f"{router}.e_score_correction_bias") if has_choice_bias else None,
        factors=_same_factor(getattr(config, "routed_scaling_factor", 1), linear.shape[0]),
        weighs_input=routing.weighs_input,
        clamp=(modules[held].alpha, modules[held].limit) if hasattr(modules[held], "limit") else None,
        shared=_mlp(modules, shared, layer) if shared else None,
        shared_gate=modules.linear([shared_gate], "router", layer) if shared_gate else None,
    )


def _is_normalized(block: Any, router: Any, scoring: str) -> bool:
    """A softmax over the chosen experts alone is the softmax over all, normalised."""
    return bool(getattr(router, "norm_topk_prob", getattr(block, "norm_topk_prob", scoring == "softmax")))


def _same_factor(factor: float, count: int) -> Reader | None:
    return None if factor == 1 else lambda: np.full(count, factor, np.float32)


def _expert(modules: ModuleReader, held: str, index: int, layer: int) -> FeedForward:
    """transformers 4 mostly has a module for each expert, and 5 stacks them all in two parameters."""
    if f"{held}.{index}" in modules:
        return _mlp(modules, f"{held}.{index}", layer)
    routing, shapes = modules.family.routing, modules.checkpoint.shapes
    assert routing is not None
    up, down = f"{held}.gate_up_proj", f"{held}.down_proj"
    if up not in shapes:
        up, down = f"{held}.input_linear.weight", f"{held}.output_linear.weight"
    order = np.arange(shapes[up][2]).reshape(-1, 2).T.ravel() if routing.interleaved else None
    return FeedForward(
        up=modules.stacked_linear(up, index, "gate_up", layer, routing.transposed, order),
        down=modules.stacked_linear(down, index, "down", layer, routing.transposed),
        activation=ACTIVATIONS[activation_name(modules.config)],
    )


def _router_norm(modules: ModuleReader, router: str) -> Norm:
    """Gemma 4's router normalises and scales its input. The rest of it belongs to the experts' part."""
    size, scale = modules.config.hidden_size, modules.tensor(f"{router}.scale")
    norm = modules.norm(f"{router}.norm", size=size)
    return dataclasses.replace(norm, name=router, weight=lambda: scale() * np.float32(size**-0.5))
