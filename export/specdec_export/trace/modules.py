"""Finds the parts of a decoder among transformers' own modules, without loading a weight.

A module's structure says which kind of part it may be, and probe.py then tests that. Nothing is assumed of
what a layer holds, or in which order.
"""

import dataclasses
from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch

from specdec_export.checkpoint.model import Checkpoint
from specdec_export.trace.attention import check_projections, find_attention, is_attention
from specdec_export.trace.experts import find_experts, is_mixture
from specdec_export.trace.feed_forward import find_mlp, is_mlp
from specdec_export.trace.latent import check_latent_layout, find_latent_attention, is_latent_attention
from specdec_export.trace.lone import find_embedding, find_linear, find_norm, is_norm
from specdec_export.trace.parts import Attention, Embedding, Experts, Linear, Part, Recurrent
from specdec_export.trace.probe import Unrecognised, refusal
from specdec_export.trace.providers import why_not_on
from specdec_export.trace.reader import ModuleReader
from specdec_export.trace.recurrent import check_layout, find_recurrent
from specdec_export.trace.rehearsal import Call, StandIn, is_rotary, rehearse


class Recognised(NamedTuple):
    parts: dict[str, Part]
    results: dict[str, tuple[bool, ...]]
    """For each part, the tuple that its caller expects, with True for the hidden states. Or empty."""


def why_not_fused(checkpoint: Checkpoint, providers: Collection[str] = ()) -> str | None:
    """Why a model has no fused form on all these providers, or None if it has one."""
    try:
        parts = recognise(checkpoint).parts.values()
    except Unrecognised as error:
        return str(error)
    return next(filter(None, (why_not_on(provider, parts) for provider in providers)), None)


def find_parts(checkpoint: Checkpoint) -> dict[str, Part]:
    """The parts, by the path of the module that each one stands for. The LM head comes first."""
    parts = dict(recognise(checkpoint).parts)
    head, embedding = parts[checkpoint._head], parts[checkpoint._embedding]
    if checkpoint.tied:  # which only the weights settle
        assert isinstance(head, Linear) and isinstance(embedding, Embedding)
        parts[embedding.name] = dataclasses.replace(embedding, tied_to=head)
    return parts


def recognise(checkpoint: Checkpoint) -> Recognised:
    """Raises `Unrecognised`. Either outcome is kept with the checkpoint."""
    if checkpoint.recognised is None:
        try:
            checkpoint.recognised = _Walk(ModuleReader(checkpoint)).finish()
        except Unrecognised as error:
            checkpoint.recognised = str(error)
    if not isinstance(checkpoint.recognised, Recognised):
        raise Unrecognised(checkpoint.recognised)
    return checkpoint.recognised


def find_feed_forward(modules: ModuleReader, path: str, layer: int) -> dict[str, Part]:
    """The parts for an MLP or a mixture of experts."""
    if is_mixture(modules, path):
        return find_experts(modules, path, layer)
    return {path: find_mlp(modules, path, layer)}


def _find_layers(modules: ModuleReader) -> str:
    """The path of the outermost list of modules. Of several, that with the most weights has the layers."""
    lists = list(_outermost_lists(modules, ""))
    if not lists:
        raise Unrecognised("it has no list of layers")
    return max(lists, key=lambda path: (-path.count("."), sum(t.numel() for t in modules[path].parameters())))


class _Walk:
    """Sorts a model's modules into kinds. Those whose form depends on their call wait for the rehearsal."""

    def __init__(self, modules: ModuleReader) -> None:
        self._modules = modules
        self._layers = _find_layers(modules)
        self._parts: dict[str, Part] = {}
        self._norms: list[str] = []
        self._attention: dict[str, int] = {}  # the layer of each
        self._recurrent: dict[str, int] = {}

    def finish(self) -> Recognised:
        modules, parts = self._modules, self._parts
        found = list(self._members("", None))
        # What mixes the tokens says the most about a model, so it is the first reason to refuse one.
        for path, layer in found:
            if layer is not None:
                self._sort_mixer(path, layer)
        # Experts take their router with them, so they come before the rest.
        for path, layer in sorted(
            found, key=lambda each: each[1] is None or not is_mixture(modules, each[0])
        ):
            if path not in parts and path not in self._attention and path not in self._recurrent:
                self._sort(path, layer)
        if not self._attention:
            raise Unrecognised(
                "it has no attention layer, and the runtime keeps track of a text by its KV cache"
            )
        calls = rehearse(modules, self._stand_ins())
        self._find_the_rest(calls)
        head = modules.checkpoint._head
        for path in (head, modules.checkpoint._embedding):
            if path not in calls:
                raise refusal(modules, path, "does not run as a module by itself")
        lone = {*self._norms, *(path for path, part in parts.items() if isinstance(part, Embedding | Linear))}
        in_layers = [path for path in calls if path not in lone]
        order = [head, *in_layers, *(path for path, _ in found if path in lone and path in calls)]
        return Recognised({path: parts[path] for path in order}, modules.results)

    def _members(self, path: str, layer: int | None) -> Iterator[tuple[str, int | None]]:
        """The modules that may be parts, each with its layer: those beside the layers, and those in each."""
        for index, child in enumerate(self._modules.children(path)):
            if path == self._layers:
                yield from self._members(child, index)
            elif f"{self._layers}.".startswith(f"{child}."):
                yield from self._members(child, None)
            else:
                yield child, layer

    def _sort_mixer(self, path: str, layer: int) -> None:
        modules = self._modules
        if any(isinstance(inner, torch.nn.Conv1d) for inner in modules[path].modules()):
            check_layout(modules, path)
            self._recurrent[path] = layer
        elif is_latent_attention(modules, path):
            check_latent_layout(modules, path)
            self._attention[path] = layer
        elif is_attention(modules, path):
            check_projections(modules, path)
            self._attention[path] = layer
        elif type(modules[path]).__name__.endswith("Attention"):  # its name only makes a refusal more exact
            check_projections(modules, path)

    def _sort(self, path: str, layer: int | None) -> None:
        modules, module = self._modules, self._modules[path]
        if isinstance(module, torch.nn.Embedding):
            self._parts[path] = find_embedding(modules, path)
        elif isinstance(module, torch.nn.Linear):
            is_head = path == modules.checkpoint._head
            self._parts[path] = find_linear(modules, path, "head" if is_head else "other")
        elif is_norm(modules, path):
            self._norms.append(path)
        elif layer is not None and (is_mixture(modules, path) or is_mlp(modules, path)):
            self._parts |= find_feed_forward(modules, path, layer)
        elif not is_rotary(module) and any(
            name in modules.checkpoint.shapes for name in modules.tensors(path)
        ):
            raise refusal(modules, path, "is built like none of the modules that have a fused form")

    def _stand_ins(self) -> dict[str, StandIn]:
        stand_ins = dict.fromkeys([*self._norms, *self._recurrent], StandIn())
        stand_ins |= dict.fromkeys(self._attention, StandIn((True, False)))
        for path, part in self._parts.items():
            if isinstance(part, Embedding):
                stand_ins[path] = StandIn(width=part.shape[1], looks_up=True)
            else:
                width = part.shape[0] if isinstance(part, Linear) else None
                stand_ins[path] = StandIn(self._modules.results[path], width)
        return stand_ins

    def _find_the_rest(self, calls: dict[str, list[Call]]) -> None:
        modules, parts = self._modules, self._parts
        attention: list[Attention] = []
        recurrent: list[Recurrent] = []
        for path, own in calls.items():
            if path in self._attention:
                attention.append(self._find_attention(path, attention, own))
                parts[path] = attention[-1]
            elif path in self._recurrent:
                recurrent.append(find_recurrent(modules, path, self._recurrent[path], len(recurrent), own[0]))
                parts[path] = recurrent[-1]
            else:
                if path in self._norms:
                    parts[path] = find_norm(modules, path, own[0])
                self._check_arguments(path, own[0])

    def _find_attention(self, path: str, earlier: list[Attention], calls: list[Call]) -> Attention:
        modules, layer = self._modules, self._attention[path]
        if is_latent_attention(modules, path):
            part = find_latent_attention(modules, path, layer, len(earlier), calls)
        else:
            part = find_attention(modules, path, layer, earlier, calls)
        if earlier and _latent_cache(part) != _latent_cache(earlier[0]):
            raise refusal(modules, path, "differs from the first layer in its cache, as a latent one may not")
        return part

    def _check_arguments(self, path: str, call: Call) -> None:
        """These parts were probed on hidden states alone, or on the choice of a router beside them."""
        part = self._parts[path]
        has_router_beside = isinstance(part, Experts) and not part.router.name.startswith(f"{path}.")
        others = [name for name, value in call.arguments.items() if value is not None]
        if others != (call.other_states if has_router_beside else []):
            raise refusal(self._modules, path, f"reads more than the hidden states: {others[0]!r}")


def _latent_cache(part: Attention) -> tuple[int, int] | None:
    return (part.head_size, part.latent.size) if part.latent else None


def _outermost_lists(modules: ModuleReader, path: str) -> Iterator[str]:
    for child in modules.children(path):
        if isinstance(modules[child], torch.nn.ModuleList):
            yield child
        else:
            yield from _outermost_lists(modules, child)
