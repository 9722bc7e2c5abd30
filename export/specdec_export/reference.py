"""transformers' own logits in fp32, with one layer's weights in memory at a time."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from specdec.model import TOP_CANDIDATES
from specdec_export.checkpoint import Checkpoint
from specdec_export.configuration import rotary_switch
from specdec_export.parts import Array, Product

Observer = Callable[[Product, Array, Array], None]
"""Gets a product, its weight [N, K], and its inputs [tokens, K] on the calibration text."""


def reference_logits(
    checkpoint: Checkpoint,
    token_ids: Sequence[int],
    *,
    calibration_ids: Sequence[int] = (),
    products: Iterable[Product] = (),
    observe: Observer | None = None,
    advance: Callable[[], object] = lambda: None,
) -> Array:
    """The logits [len(token_ids), vocabulary]. `advance` is called for each parameter read.

    The calibration text rides along as further rows of the batch, each as long as `token_ids`, and
    `observe` sees those rows alone.
    """
    model = checkpoint.skeleton()
    for path, module in model.named_modules():
        if names := [name for name, _ in module.named_parameters(recurse=False)]:
            module.register_forward_pre_hook(partial(_load, checkpoint, path, names, advance))
            module.register_forward_hook(partial(_unload, names))
    if observe and calibration_ids:
        for product in products:
            hook = partial(_show, observe, product, len(calibration_ids))
            model.get_submodule(product.name).register_forward_pre_hook(hook, prepend=True)
    # Only the first row needs logits, which are the largest tensor of all.
    model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: (inputs[0][:1],))
    _fix_rotary(model, checkpoint)

    ids = [*token_ids, *calibration_ids, *[0] * (-len(calibration_ids) % len(token_ids))]
    with torch.no_grad():
        logits: Array = model(torch.tensor(ids).view(-1, len(token_ids)), use_cache=False).logits[0].numpy()
    return logits


def save_reference(path: Path, token_ids: Sequence[int], logits: Array) -> None:
    """Keep the likeliest tokens of each position, for `specdec doctor`."""
    top = torch.from_numpy(logits).log_softmax(dim=-1).topk(min(TOP_CANDIDATES, logits.shape[1]))
    np.savez(
        path,
        token_ids=np.array(token_ids, np.int32),
        top_ids=top.indices.numpy().astype(np.int32),
        top_logprobs=top.values.numpy(),
    )


def _load(
    checkpoint: Checkpoint, path: str, names: list[str], advance: Callable[[], object], module: Any, _: Any
) -> None:
    for name in names:
        setattr(module, name, torch.nn.Parameter(checkpoint.read(f"{path}.{name}"), requires_grad=False))
        advance()


def _unload(names: list[str], module: Any, *_: Any) -> None:
    # The same shape in no memory. Not a meta tensor, since models ask their weights for the device.
    for name in names:
        empty = torch.zeros(()).expand(getattr(module, name).shape)
        setattr(module, name, torch.nn.Parameter(empty, requires_grad=False))


def _show(observe: Observer, product: Product, count: int, _: Any, inputs: Any) -> None:
    observe(product, product.weight(), inputs[0][1:].flatten(0, 1)[:count].numpy())


def _fix_rotary(model: Any, checkpoint: Checkpoint) -> None:
    """Give a short text the frequencies that the graph has, which are those of its whole context."""
    if rotary_switch(checkpoint.config) and (rotary := getattr(model.base_model, "rotary_emb", None)):
        angles = rotary(torch.zeros(1), torch.arange(checkpoint.context_length)[None])
        rotary.forward = lambda x, position_ids: tuple(table[0][position_ids] for table in angles)
