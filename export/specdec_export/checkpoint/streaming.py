"""transformers' model with the weights of one module in memory at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from specdec.backend.machine import return_freed_memory
from specdec_export.checkpoint.model import Checkpoint

MAMBA_CHUNK = 64
"""transformers scans in chunks, and its memory grows with their size. Any size computes the same."""


def streamed_model(checkpoint: Checkpoint, on_progress: Callable[[], object] = lambda: None) -> Any:
    """Each module reads its weights when it is called, and drops them after. `on_progress` counts those.

    Our merge of an adapter is not used: PEFT runs it around the base model's modules, or merges it itself.
    """
    model = checkpoint.empty_model()
    model.load_state_dict(
        {name: checkpoint.read_reference(name) for name in checkpoint.buffer_names}, strict=False
    )

    def load(path: str, names: list[str], module: Any, *_: Any) -> None:
        for name in names:
            _set(module, name, checkpoint.read_reference(f"{path}.{name}"))
            on_progress()

    paths = {module: path for path, module in model.named_modules()}
    for module in paths:
        if hasattr(module, "ssm_state_size") and hasattr(module, "chunk_size"):
            module.chunk_size = min(module.chunk_size, MAMBA_CHUNK)
        _drop(module, _read_by(module))
    placeholders = set(model.parameters())
    starts = checkpoint.attach_adapter(model)
    wrappers = {layer.get_base_layer(): layer for layer in starts}
    for module, path in paths.items():
        # A parameter that the adapter stores has been replaced, and stays in memory.
        names = [name for name in _read_by(module) if module.get_parameter(name) in placeholders]
        if names:
            called = wrappers.get(module, module)
            called.register_forward_pre_hook(partial(load, path, names, module))
            called.register_forward_hook(partial(_unload, names, module))
    for layer, start in starts.items():
        layer.register_forward_pre_hook(lambda *_, start=start: start())
    return model


def _read_by(module: Any) -> list[str]:
    """A module's own parameters, and those of its convolutions, which it may use without calling them."""
    if isinstance(module, torch.nn.Conv1d):
        return []
    names = [name for name, _ in module.named_parameters(recurse=False)]
    for path, child in module.named_children():
        if isinstance(child, torch.nn.Conv1d):
            names += [name for name, _ in child.named_parameters(path)]
    return names


def _unload(names: list[str], module: Any, *_: Any) -> None:
    _drop(module, names)
    return_freed_memory()  # or glibc's heap keeps nearly every weight under 32 MB that has been read


def _drop(module: Any, names: list[str]) -> None:
    # An expanded scalar keeps the shape and takes no memory. A meta tensor would not do, since
    # models take their device from their weights: Llama 4 moves the ids there before it embeds them.
    for name in names:
        _set(module, name, torch.zeros(()).expand(module.get_parameter(name).shape))


def _set(module: Any, name: str, tensor: Any) -> None:
    path, _, kind = name.rpartition(".")
    setattr(module.get_submodule(path), kind, torch.nn.Parameter(tensor, requires_grad=False))
