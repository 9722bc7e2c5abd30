"""Finds a mixture of experts."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
import torch

from specdec_export.trace import arithmetic
from specdec_export.trace.feed_forward import find_mlp, is_mlp
from specdec_export.trace.parts import ExpertGroups, Experts, FeedForward, Norm, Part, Reader
from specdec_export.trace.probe import Probe, fit, refusal
from specdec_export.trace.reader import ModuleReader
from specdec_export.trace.tree import Shape, common_divisor, random_rows

_KIND = "a fused mixture of experts"
_MOST_EXPERTS = 1024  # MAX_EXPERTS of the CPU kernel
_SCORINGS: tuple[Literal["softmax", "sigmoid"], ...] = ("softmax", "sigmoid")


def is_mixture(modules: ModuleReader, path: str) -> bool:
    return bool(_listed_experts(modules, path) or _stacks(modules, path))


def find_experts(modules: ModuleReader, block: str, layer: int) -> dict[str, Part]:
    """The part for the module `block`, and one for its router if that is a module beside it."""
    # In Gemma 4 the router has a norm and an input of its own, and the layer hands its choice to the experts.
    router = None if _router(modules, [block]) else modules.child(block.rpartition(".")[0], "router")
    paths = [block, router] if router else [block]
    if _count(modules, block) > _MOST_EXPERTS:
        raise refusal(modules, block, f"has more than {_MOST_EXPERTS} experts, which the fused graph cannot")

    def probe(tree: ModuleReader) -> Probe[ModuleReader, Experts]:
        small = _miniature(tree, paths)
        # The first channel shows any clipping. The router passes over it, or all its scores would be 0 or 1.
        x = random_rows(np.linspace(0.5, 2, 24), small.hidden_size)
        x[0, -6:, 0] = torch.logspace(1, 3.5, 6)
        if own_router := _router(small, paths):
            small[own_router].weight[:, 0] = 0

        def run() -> list[Any]:
            if router is None:
                return [small[block](x.clone())]
            _, weights, chosen = small[router](x[0])
            return [small[block](x[0], chosen, weights)]

        def compute(part: Experts) -> list[Any]:
            routed = arithmetic.norm(_router_norm(small, router), x[0]) if router else x[0]
            return [arithmetic.experts(part, x[0], routed)]

        return Probe(small, run, compute, paths[1:])

    part = fit(modules, block, _KIND, lambda tree: _candidates(tree, paths, layer), probe)
    if router is None:
        return {block: part}
    modules.results[router] = (False, True, False)  # the experts get its result in place of their weights
    return {router: _router_norm(modules, router), block: part}


def _candidates(modules: ModuleReader, paths: Sequence[str], layer: int) -> Iterator[Experts]:
    block, router, count = paths[0], _router(modules, paths), _count(modules, paths[0])
    top_k = _setting(modules, paths, "top_k", "num_experts_per_tok", "top_k_experts", "moe_topk")
    if router is None or not isinstance(top_k, int) or not 0 < top_k <= count:
        return
    shared = next((child for child in modules.children(block) if _is_shared(modules, child)), None)
    gate = next((linear for linear in modules.linears(block) if len(modules[linear].weight) == 1), None)
    vectors = {
        name: _flat(modules.tensor(name))
        for path in paths
        for name, tensor in modules.tensors(path).items()
        if tensor.numel() == tensor.shape[-1:].numel() == count and not name.endswith((".bias", ".weight"))
    }
    choice_bias = next((read for name, read in vectors.items() if name.endswith("bias")), None)
    own_factors = next((read for name, read in vectors.items() if name.endswith("expert_scale")), None)
    scale = _setting(modules, paths, "routed_scaling_factor", "router_scaling_factor", "route_scale")
    factors = [own_factors] if scale in (None, 1) else [lambda: np.full(count, scale, np.float32), None]
    alpha = _setting(modules, paths, "alpha", "swiglu_alpha")
    limit = _setting(modules, paths, "limit", "swiglu_limit")
    jitter = _setting(modules, paths, "router_jitter_noise")
    for experts in _possible_experts(modules, block, layer):
        plain = Experts(
            name=block,
            router=modules.linear([router], "router", layer),
            experts=experts,
            top_k=top_k,
            scoring="softmax",
            normalized=False,
            choice_bias=choice_bias,
            clamp=(alpha, limit) if alpha and limit and experts[0].gated else None,
            shared=find_mlp(modules, shared, layer) if shared else None,
            shared_gate=modules.linear([gate], "router", layer) if gate else None,
        )
        for weighs_input, factor, groups, scoring, normalized in itertools.product(
            (False, True), factors, _possible_groups(modules, paths, count, top_k), _SCORINGS, (True, False)
        ):
            routed = dataclasses.replace(plain, scoring=scoring, normalized=normalized, groups=groups)
            yield dataclasses.replace(routed, factors=factor, weighs_input=weighs_input)
        if jitter is not None and not choice_bias:
            yield dataclasses.replace(plain, margin=2 * jitter)


def _possible_groups(
    modules: ModuleReader, paths: Sequence[str], count: int, top_k: int
) -> list[ExpertGroups | None]:
    """DeepSeek V3 scores a group by its best two experts, and V2 by its best."""
    groups = _setting(modules, paths, "n_group", "num_group") or 1
    chosen = _setting(modules, paths, "topk_group") or groups
    size = count // groups
    if chosen >= groups or count % groups or chosen * size < top_k:
        return [None]
    return [*(ExpertGroups(groups, chosen, best) for best in (2, 1) if best <= size), None]


def _possible_experts(modules: ModuleReader, block: str, layer: int) -> Iterator[tuple[FeedForward, ...]]:
    """transformers 4 mostly has a module for each expert, and 5 stacks them all in two parameters."""
    if listed := _listed_experts(modules, block):
        experts = tuple(find_mlp(modules, path, layer) for path in listed)
        forms = {(expert.up.shape, expert.activation, expert.gated) for expert in experts}
        if len(forms) == 1 and not experts[0].coefficients:
            yield experts
        return
    stacks = _stacks(modules, block)
    for activation, (up, down), transposed, interleaved in itertools.product(
        arithmetic.ACTIVATIONS, itertools.permutations(stacks, 2), (False, True), (False, True)
    ):
        size, inner = stacks[down][1:][:: -1 if transposed else 1]
        fitting = [(2 * inner, size)] if interleaved else [(2 * inner, size), (inner, size)]
        if size != modules.hidden_size or stacks[up][1:][:: -1 if transposed else 1] not in fitting:
            continue
        order = np.arange(2 * inner).reshape(-1, 2).T.ravel() if interleaved else None
        yield tuple(
            FeedForward(
                modules.stacked_linear(up, index, "gate_up", layer, transposed, order),
                modules.stacked_linear(down, index, "down", layer, transposed),
                activation,
            )
            for index in range(stacks[up][0])
        )


def _listed_experts(modules: ModuleReader, block: str) -> list[str]:
    for child in modules.children(block):
        if isinstance(modules[child], torch.nn.ModuleList):
            listed = modules.children(child)
            if listed and all(is_mlp(modules, path) for path in listed):
                return listed
    return []


def _stacks(modules: ModuleReader, block: str) -> dict[str, Shape]:
    """The parameters that hold a matrix for each expert."""
    return {
        name: tuple(tensor.shape)
        for path in (block, *modules.children(block))
        if not isinstance(modules[path], torch.nn.Conv1d)
        for name, tensor in modules[path].named_parameters(path, recurse=False)
        if tensor.ndim == 3 and min(tensor.shape[1:]) > 1
    }


def _count(modules: ModuleReader, block: str) -> int:
    return len(_listed_experts(modules, block)) or next(iter(_stacks(modules, block).values()))[0]


def _router(modules: ModuleReader, paths: Sequence[str]) -> str | None:
    """The path of the module whose weight has a row for each expert."""
    shape = (_count(modules, paths[0]), modules.hidden_size)
    for path in paths:
        for child in modules.children(path):
            is_expert = isinstance(modules[child], torch.nn.ModuleList) or _is_shared(modules, child)
            for own in () if is_expert else (child, *modules.linears(child)):
                if getattr(modules.held(f"{own}.weight"), "shape", None) == shape:
                    return own
    return None


def _is_shared(modules: ModuleReader, path: str) -> bool:
    return is_mlp(modules, path) and "shared" in path.rpartition(".")[2]


def _setting(modules: ModuleReader, paths: Sequence[str], *names: str) -> Any:
    """The first of these that the modules have, or those directly inside them, or else the configuration."""
    owners = [modules[own] for path in paths for own in (path, *modules.children(path))]
    values = (getattr(owner, name, None) for owner in (*owners, modules.config) for name in names)
    return next((value for value in values if isinstance(value, int | float)), None)


def _miniature(modules: ModuleReader, paths: Sequence[str]) -> ModuleReader:
    """It has all the experts, and each is small."""
    count, router = _count(modules, paths[0]), _router(modules, paths)
    stacks = _stacks(modules, paths[0])

    def kept_axes(name: str, shape: Shape) -> int:
        """How many of a tensor's first axes count experts, or have one entry."""
        if name.removesuffix("_bias") in stacks or name in (f"{router}.weight", f"{router}.bias"):
            return 1
        is_for_each_expert = shape[-1:] == (count,) and not name.endswith((".bias", ".weight", ".scale"))
        return len(shape) if is_for_each_expert else int(shape[:1] == (1,))

    shapes = {name: tuple(tensor.shape) for path in paths for name, tensor in modules.tensors(path).items()}
    divisor = common_divisor({n for name, shape in shapes.items() for n in shape[kept_axes(name, shape) :]})

    def resize(name: str, shape: Shape) -> Shape:
        kept = kept_axes(name, shape)
        return *shape[:kept], *(width // divisor for width in shape[kept:])

    return modules.miniature(paths, resize, divisor)


def _flat(read: Reader) -> Reader:
    return lambda: read().ravel()


def _router_norm(modules: ModuleReader, router: str) -> Norm:
    """Gemma 4's router normalises and scales its input. The rest of it belongs to the experts' part."""
    if not all(hasattr(modules[router], name) for name in ("norm", "scale", "scalar_root_size")):
        raise refusal(modules, router, "is a router of a kind that has no fused form")
    scale, factor = modules.tensor(f"{router}.scale"), np.float32(modules[router].scalar_root_size)
    norm = modules.norm(f"{router}.norm", size=modules.hidden_size)
    return dataclasses.replace(norm, name=router, weight=lambda: scale() * factor)
