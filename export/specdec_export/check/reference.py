"""transformers' own logits in fp32, with one layer's weights in memory at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from specdec.errors import BundleError
from specdec.model import TOP_CANDIDATES
from specdec.tokenizer import Tokenizer
from specdec_export.checkpoint.configuration import switch_in_context
from specdec_export.checkpoint.model import Checkpoint
from specdec_export.checkpoint.streaming import streamed_model
from specdec_export.trace.parts import Array, Experts, Linear, Part, linears_of

CHECKED_POSITIONS = 600


class Observer(Protocol):
    """Sees the activations on the calibration text, [tokens, K]."""

    def observe(self, linear: Linear, weight: Array, inputs: Array) -> None: ...

    def observe_experts(self, part: Experts, inputs: Array, router_inputs: Array) -> None: ...


@dataclass(frozen=True)
class Reference:
    """The sample text, and the logits that a graph should give for it."""

    token_ids: Sequence[int]
    logits: Array
    """[tokens, vocabulary], from transformers."""
    peak: float = 0.0
    """The largest activation that `PeakMeter` saw. 0 for an Optimum graph, which computes in fp32."""


class PeakMeter:
    """Measures what enters and leaves each part and linear layer, which a graph holds in its own type."""

    def __init__(self) -> None:
        self.peak = 0.0

    def listen(self, model: Any, parts: Mapping[str, Part]) -> None:
        linears = {linear.name for part in parts.values() for linear in linears_of(part)}
        for path, module in model.named_modules():
            if path in parts or path in linears:
                module.register_forward_hook(self._measure)

    def _measure(self, _: Any, inputs: tuple[Any, ...], output: Any) -> None:
        # Only the first of each is an activation. A later one may be a mask, whose values are huge.
        for tensor in (*inputs[:1], output[0] if isinstance(output, tuple) else output):
            if torch.is_tensor(tensor) and tensor.is_floating_point() and tensor.numel():
                self.peak = max(self.peak, float(tensor.max()), -float(tensor.min()))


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
    parts: Mapping[str, Part] | None = None,
    observer: Observer | None = None,
    on_progress: Callable[[], object] = lambda: None,
    listen: Callable[[Any], object] = lambda _: None,
) -> Array:
    """The logits [len(token_ids), vocabulary]. `on_progress` is called for each parameter read.

    The calibration text is cut into further rows of the batch, each as long as `token_ids`, and
    `observer` sees those rows alone. `listen` gets the model before it runs.
    """
    model = streamed_model(checkpoint, on_progress)
    listen(model)
    if observer and calibration_ids:
        watch(model, parts or {}, observer, slice(len(token_ids), len(token_ids) + len(calibration_ids)))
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


def watch(model: Any, parts: Mapping[str, Part], observer: Observer, tokens: slice) -> None:
    """Show `observer` the inputs of every linear layer and every mixture of experts."""
    router_inputs: dict[str, Array] = {}

    def before(path: str, action: Callable[[Array], object]) -> None:
        def hook(_: Any, inputs: Any) -> None:
            action(inputs[0].flatten(0, -2)[tokens].numpy())

        model.get_submodule(path).register_forward_pre_hook(hook, prepend=True)

    def observe_linear(linear: Linear, inputs: Array) -> None:
        observer.observe(linear, linear.weight(), inputs)

    def observe_experts(part: Experts, inputs: Array) -> None:
        observer.observe_experts(part, inputs, router_inputs.pop(part.name, inputs))

    for part in parts.values():
        for linear in linears_of(part):
            before(linear.name, partial(observe_linear, linear))
        if isinstance(part, Experts):
            before(part.name, partial(observe_experts, part))
            if not part.router.name.startswith(f"{part.name}."):  # it runs first, on an input of its own
                before(part.router.name, partial(router_inputs.__setitem__, part.name))


def _pin_rotary_frequencies(model: Any, checkpoint: Checkpoint) -> None:
    """Give a short text the frequencies that the graph has, which are those of its whole context."""
    if switch_in_context(checkpoint.config) and (rotary := getattr(model.base_model, "rotary_emb", None)):
        angles = rotary(torch.zeros(1), torch.arange(checkpoint.context_length)[None])
        rotary.forward = lambda x, position_ids: tuple(table[0][position_ids] for table in angles)
