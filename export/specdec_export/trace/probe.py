"""Recognises a module by what it computes.

A finder lists the parts that a module could be. The module's miniature then runs on made-up inputs, and the
first part that gives the same outputs, from all of the same weights, is the one. If none does, the module is
refused. So no name or setting is trusted: they only suggest what to try.
"""

import itertools
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from specdec_export.checkpoint.keys import some
from specdec_export.trace.tree import ModuleTree

_Tree = TypeVar("_Tree", bound=ModuleTree)
_Part = TypeVar("_Part")

_TOLERANCE = 5e-5
"""Of a token's largest output. fp32 errs by about 1e-6, and the two forms of GELU differ by about 3e-4."""


class Unrecognised(Exception):
    """The model has no fused form. The message says why, as a clause."""


@dataclass(frozen=True)
class Probe(Generic[_Tree, _Part]):
    """One module's miniature, and how to compare it with a part."""

    miniature: _Tree
    run: Callable[[], Sequence[Any]]
    """What transformers' module returns, for each made-up input."""
    compute: Callable[[_Part], Sequence[Any]]
    """What a part gives for the same inputs."""
    paths: Sequence[str] = ()
    """Any other modules that the part stands for."""


def fit(
    modules: _Tree,
    path: str,
    kind: str,
    candidates: Callable[[_Tree], Iterator[_Part]],
    probe: Callable[[_Tree], Probe[_Tree, _Part]],
    context: Hashable = None,
) -> _Part:
    """The first of the `candidates` that computes what the module at `path` does.

    They must come in the same order for a miniature. `kind` names them in a refusal. Modules of one form are
    probed once, unless they differ in `context`.
    """
    original = modules.original
    key = (kind, context, _form(original[path]))
    if key not in original.findings:
        with torch.no_grad():
            original.findings[key] = _search(path, kind, candidates, probe(original))
    index, original.results[path] = original.findings[key]
    return next(itertools.islice(candidates(modules), index, None))


def refusal(modules: ModuleTree, path: str, predicate: str) -> Unrecognised:
    return Unrecognised(f"{path} ({type(modules[path]).__name__}) {predicate}")


def agree(ours: Any, theirs: Any) -> bool:
    """Whether each token's vector is the same in both, as far as fp32 goes."""
    if ours.numel() != theirs.numel():
        return False
    theirs = theirs.reshape(ours.shape)
    return bool(((ours - theirs).abs().amax(-1) <= _TOLERANCE * theirs.abs().amax(-1)).all())


def _search(
    path: str, kind: str, candidates: Callable[[_Tree], Iterator[_Part]], probe: Probe[_Tree, _Part]
) -> tuple[int, tuple[bool, ...]]:
    """The index of the candidate that fits, and the tuple that the module returns."""
    small, parts = probe.miniature, candidates(probe.miniature)
    first = next(parts, None)
    if first is None:
        raise refusal(small, path, f"does not have the weights of {kind}")
    probe.compute(first)
    if unused := _unused_tensors(small, [path, *probe.paths]):
        raise refusal(small, path, f"has weights that have no place in {kind}: {some(unused)}")
    try:
        returned = probe.run()
    except Exception as error:  # whatever transformers' code raises
        raise refusal(small, path, f"does not run as {kind} does ({error!r:.100})") from error
    is_tuple = isinstance(returned[0], tuple)
    wanted = [each[0] if is_tuple else each for each in returned]
    for index, part in enumerate(itertools.chain([first], parts)):
        if all(map(agree, probe.compute(part), wanted)):
            return index, (True, *[False] * (len(returned[0]) - 1)) if is_tuple else ()
    raise refusal(small, path, f"computes something other than {kind}")


def _unused_tensors(small: ModuleTree, paths: Sequence[str]) -> set[str]:
    """They might matter only in a long text, as those that pick the keys of sparse attention do."""
    used = {re.sub(r"\.\d+\.", ".", name) for name in small.used}  # a few tokens do not reach every expert
    return {
        name.removeprefix(f"{path}.")
        for path in paths
        for name, tensor in small.tensors(path).items()
        if re.sub(r"\.\d+\.", ".", name) not in used and not _is_harmless(small, name, tensor)
    }


def _is_harmless(small: ModuleTree, name: str, tensor: Any) -> bool:
    """What no checkpoint stores: a scalar, rotary frequencies, or a mask whose last token sees all others."""
    is_causal_mask = tensor.dtype == torch.bool and tensor.ndim == 4 and bool(tensor[..., -1, :].all())
    return name not in small.checkpoint.shapes and (
        tensor.numel() == 1 or name.endswith("inv_freq") or is_causal_mask
    )


def _form(module: Any) -> tuple[Any, ...]:
    """Equal for two modules that differ only in their weights."""
    settings = tuple(
        (name, repr(value) if isinstance(value, list | tuple | dict | torch.Tensor) else _identity(value))
        for name, value in vars(module).items()
        if name not in _OF_EVERY_MODULE
    )
    held = [*module._parameters.items(), *module._buffers.items()]
    shapes = tuple((name, tensor.shape) for name, tensor in held if tensor is not None)
    children = tuple((name, _form(child)) for name, child in module._modules.items() if child is not None)
    return type(module), settings, shapes, children


def _identity(value: Any) -> Hashable:
    return value if isinstance(value, int | float | str) else id(value)


_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
