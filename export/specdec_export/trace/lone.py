"""Finds the parts that are a single module: an embedding, a linear layer or a norm."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import torch

from specdec_export.trace import arithmetic
from specdec_export.trace.parts import Embedding, Linear, Norm, Role
from specdec_export.trace.probe import Probe, fit, refusal
from specdec_export.trace.reader import ModuleReader
from specdec_export.trace.rehearsal import Call
from specdec_export.trace.tree import NARROW, ModuleTree, random_rows


def find_embedding(modules: ModuleReader, path: str) -> Embedding:
    def candidates(tree: ModuleReader) -> Iterator[Embedding]:
        scale = float(getattr(tree[path], "embed_scale", 1))
        yield Embedding(path, tuple(tree[path].weight.shape), tree.tensor(f"{path}.weight"), scale=scale)

    def probe(tree: ModuleReader) -> Probe[ModuleReader, Embedding]:
        small, ids = tree.miniature([path], _narrow), torch.arange(4)[None]
        small[path].padding_idx = None  # it only stops a gradient, and may lie past the miniature's rows
        return Probe(
            small,
            lambda: [small[path](ids)],
            lambda part: [torch.from_numpy(part.weight())[ids] * part.scale],
        )

    return fit(modules, path, "a plain table of embeddings", candidates, probe)


def find_linear(modules: ModuleReader, path: str, role: Role) -> Linear:
    def probe(tree: ModuleReader) -> Probe[ModuleReader, Linear]:
        small, x = tree.miniature([path], _narrow), random_rows(np.logspace(-1, 3, 4), NARROW)
        return Probe(small, lambda: [small[path](x)], lambda part: [arithmetic.linear(part, x)])

    return fit(modules, path, "a linear layer", lambda tree: iter([tree.linear([path], role, None)]), probe)


def is_norm(modules: ModuleTree, path: str) -> bool:
    return "Norm" in type(modules[path]).__name__ and not modules.children(path)


def find_norm(modules: ModuleReader, path: str, call: Call) -> Norm:
    """A token may have several vectors side by side, as Gemma 4 has an embedding for each layer."""
    norm = modules.norm(path, size=call.shape[-1])
    if norm.heads > 1:
        raise refusal(modules, path, "has a matrix of weights, which only a norm of queries or keys may")
    return dataclasses.replace(norm, groups=int(np.prod(call.shape[:-1])) // len(call.text.positions))


def _narrow(_: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    return (NARROW,) * len(shape)
