"""transformers' own logits in fp32, with one layer's weights in memory at a time."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import torch

from specdec.errors import BundleError
from specdec.model import TOP_CANDIDATES
from specdec.text import Tokenizer
from specdec_export.checkpoint.configuration import rotary_switch
from specdec_export.checkpoint.model import Checkpoint
from specdec_export.trace.parts import Array, Linear

CHECKED_POSITIONS = 600

Observer = Callable[[Linear, Array, Array], None]
"""Gets a linear layer, its weight [N, K], and its inputs [tokens, K] on the calibration text."""


@dataclass(frozen=True)
class Reference:
    """The sample text, and the logits that a graph should give for it."""

    token_ids: Sequence[int]
    logits: Array
    """[tokens, vocabulary], from transformers."""


def sample_token_ids(checkpoint: Checkpoint, tokenizer: Tokenizer) -> list[int]:
    """The text of the self-check: prose, chat and code. Random tokens would magnify rounding errors."""
    text = resources.files("specdec_export.check").joinpath("sample.txt").read_text(encoding="utf-8")
    ids = tokenizer.encode(text)
    if max(ids, default=0) >= checkpoint.vocab_size or min(len(ids), checkpoint.context_length) < 8:
        raise BundleError(
            f"The tokenizer of {checkpoint.source.name!r} does not fit its model, which has "
            f"{checkpoint.vocab_size} tokens and {checkpoint.context_length} positions. Save its own with it."
        )
    return ids[: min(CHECKED_POSITIONS, checkpoint.context_length)]


def reference_logits(
    checkpoint: Checkpoint,
    token_ids: Sequence[int],
    *,
    calibration_ids: Sequence[int] = (),
    linears: Iterable[Linear] = (),
    observe: Observer | None = None,
    on_progress: Callable[[], object] = lambda: None,
) -> Array:
    """The logits [len(token_ids), vocabulary]. `on_progress` is called for each parameter read.

    The calibration text is cut into further rows of the batch, each as long as `token_ids`, and
    `observe` sees those rows alone.
    """
    model = checkpoint.empty_model()
    for path, module in model.named_modules():
        if names := [name for name, _ in module.named_parameters(recurse=False)]:
            module.register_forward_pre_hook(partial(_load, checkpoint, path, names, on_progress))
            module.register_forward_hook(partial(_unload, names))
    if observe and calibration_ids:
        for linear in linears:
            hook = partial(_observe_inputs, observe, linear, len(calibration_ids))
            model.get_submodule(linear.name).register_forward_pre_hook(hook, prepend=True)
    # Only the first row needs logits, which are the largest tensor of all.
    model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: (inputs[0][:1],))
    _pin_rotary_frequencies(model, checkpoint)

    ids = [*token_ids, *calibration_ids, *[0] * (-len(calibration_ids) % len(token_ids))]
    with torch.no_grad():
        logits: Array = model(torch.tensor(ids).view(-1, len(token_ids)), use_cache=False).logits[0].numpy()
    return logits


def save_reference(path: Path, reference: Reference) -> None:
    """Keep the likeliest tokens of each position, for `specdec doctor`."""
    logits = reference.logits
    top = torch.from_numpy(logits).log_softmax(dim=-1).topk(min(TOP_CANDIDATES, logits.shape[1]))
    np.savez(
        path,
        token_ids=np.array(reference.token_ids, np.int32),
        top_ids=top.indices.numpy().astype(np.int32),
        top_logprobs=top.values.numpy(),
    )


def _load(
    checkpoint: Checkpoint,
    path: str,
    names: list[str],
    on_progress: Callable[[], object],
    module: Any,
    _: Any,
) -> None:
    for name in names:
        setattr(module, name, torch.nn.Parameter(checkpoint.read(f"{path}.{name}"), requires_grad=False))
        on_progress()


def _unload(names: list[str], module: Any, *_: Any) -> None:
    # An expanded scalar keeps the shape and frees the memory. A meta tensor would not do, since
    # models take their device from their weights.
    for name in names:
        empty = torch.zeros(()).expand(getattr(module, name).shape)
        setattr(module, name, torch.nn.Parameter(empty, requires_grad=False))


def _observe_inputs(observe: Observer, linear: Linear, count: int, _: Any, inputs: Any) -> None:
    observe(linear, linear.weight(), inputs[0][1:].flatten(0, 1)[:count].numpy())


def _pin_rotary_frequencies(model: Any, checkpoint: Checkpoint) -> None:
    """Give a short text the frequencies that the graph has, which are those of its whole context."""
    if rotary_switch(checkpoint.config) and (rotary := getattr(model.base_model, "rotary_emb", None)):
        angles = rotary(torch.zeros(1), torch.arange(checkpoint.context_length)[None])
        rotary.forward = lambda x, position_ids: tuple(table[0][position_ids] for table in angles)
