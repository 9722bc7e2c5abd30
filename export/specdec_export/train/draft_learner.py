"""A draft model that learns the target's distributions, with its weights rounded to 4 bits."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from specdec.errors import BundleError
from specdec.tokenizer import Tokenizer
from specdec_export.checkpoint.model import Checkpoint
from specdec_export.checkpoint.source import Source
from specdec_export.trace.modules import find_parts, why_not_fused
from specdec_export.trace.parts import Attention, Recurrent, linears_of
from specdec_export.train.draft_folder import load_tokenizer, write_draft
from specdec_export.train.objective import STEPS
from specdec_export.train.packing import Pack, packs
from specdec_export.train.rounded import RoundedLinear, calibrate
from specdec_export.train.store import Record

_LEARNING_RATE = 0.0006
_TEMPERATURE = 0.7
"""Of both models in the loss. Below 1, the few likeliest tokens that a record keeps hold nearly all mass."""
_KL_WEIGHT = 0.4
_CALIBRATION_TOKENS = 12_000
_PACK_TOKENS = 1024
"""A pack's attention is computed in full, so its cost grows with the square of this."""


def load_draft(source: Source, tokenizer: Tokenizer) -> Checkpoint:
    """The model to tune, unless it cannot learn from a target with this tokenizer. No weight is fetched."""
    checkpoint = Checkpoint(source)
    if reason := why_not_fused(checkpoint, ["cpu"]):
        raise BundleError(f"{source.name!r} cannot be distilled, since {reason}. Take another draft model.")
    if not tokenizer.agrees_with(load_tokenizer(checkpoint)):
        raise BundleError(
            f"{source.name!r} has another tokenizer than the target, so it cannot learn the target's "
            "distributions. Take a draft of the target's family, or train a head with train-head."
        )
    return checkpoint


class DraftLearner:
    """Implements `loop.Learner`."""

    reuse = 2

    def __init__(self, checkpoint: Checkpoint, output: Path, target_name: str, device: Any) -> None:
        checkpoint.check_weights()
        parts = find_parts(checkpoint).values()
        attention = [part for part in parts if isinstance(part, Attention)]
        self._device = device
        self.step_tokens = 8192 if device.type == "cuda" else 640
        # A pack's mask would replace a window, and a recurrent state would run on from text to text.
        is_local = any(layer.window or layer.chunk for layer in attention)
        is_recurrent = any(isinstance(part, Recurrent) for part in parts)
        self._pack_tokens = 0 if is_local or is_recurrent else _PACK_TOKENS

        self._model = checkpoint.load().to(device).requires_grad_(False)
        # SDPA is faster, but some of transformers' models leave a cap or a scale out of it.
        if all(not (a.softcap or a.sinks) and math.isclose(a.scale, a.head_size**-0.5) for a in attention):
            self._model.set_attn_implementation("sdpa")
        linears = [linear for part in parts for linear in linears_of(part)]
        self._layers = torch.nn.ModuleList(
            RoundedLinear(linear) for linear in linears if 0 < len(set(linear.modules)) == len(linear.modules)
        ).to(device)
        self._optimizer = torch.optim.Adam(self._layers.parameters(), betas=(0.9, 0.98), eps=1e-12)
        self._publish = partial(write_draft, output, checkpoint, target_name, self._model, self._layers)

    def start(self, records: Sequence[Record]) -> None:
        all_packs = packs(_first(records, _CALIBRATION_TOKENS), self._pack_tokens, self._device)
        calibrate(self._model, self._layers, [partial(pack.logits, self._model) for pack in all_packs])
        self._use_rounded_layers()

    def state(self) -> dict[str, Any]:
        return {"layers": self._layers.state_dict(), "optimizer": self._optimizer.state_dict()}

    def resume(self, state: dict[str, Any]) -> None:
        self._layers.load_state_dict(state["layers"])
        self._optimizer.load_state_dict(state["optimizer"])
        self._use_rounded_layers()

    def count(self, record: Record) -> None:
        """A draft model keeps its whole vocabulary, so it needs no counts of tokens."""

    def backward(self, records: Sequence[Record]) -> float:
        all_packs = list(packs(records, self._pack_tokens, self._device))
        weight = sum(pack.weights.sum() for pack in all_packs)
        total = 0.0
        for pack in all_packs:
            loss = (self._loss(pack) * pack.weights).sum() / weight
            loss.backward()
            total += loss.item()
        return total

    def update(self, rate: float) -> None:
        torch.nn.utils.clip_grad_norm_(self._layers.parameters(), 1.0)
        self._optimizer.param_groups[0]["lr"] = _LEARNING_RATE * rate
        self._optimizer.step()
        self._optimizer.zero_grad()

    @torch.no_grad()
    def acceptance(self, records: Sequence[Record]) -> list[float]:
        held, tried = [0] * STEPS, [0] * STEPS
        for start in range(0, len(records), 4):
            part = records[start : start + 4]
            is_right = [
                (pack.logits(self._model).argmax(1) == pack.label_ids[:, 0])[pack.answering]
                for pack in packs(part, self._pack_tokens, self._device)
            ]
            for answer in torch.cat(is_right).split([len(r) - r.prompt_length + 1 for r in part]):
                reached = torch.ones_like(answer)  # for each start of a draft
                for step in range(STEPS):
                    reached = reached[: len(answer[step:])]
                    tried[step] += int(reached.sum())
                    reached = reached & answer[step:]
                    held[step] += int(reached.sum())
        return [good / max(count, 1) for good, count in zip(held, tried, strict=True)]

    def publish(self) -> None:
        self._publish()

    def _loss(self, pack: Pack) -> Any:
        """At each position: the chance of a rejection, plus some of the KL divergence from the target.

        The first is what costs time. The second still teaches where the draft is so wrong that the first has
        no gradient.
        """
        log_p = (pack.label_logits / _TEMPERATURE).log_softmax(-1)
        logits = pack.logits(self._model) / _TEMPERATURE
        known = pack.label_ids < logits.shape[1]  # a target's matrix may have more rows than there are tokens
        log_q = logits.gather(1, pack.label_ids * known) - logits.logsumexp(1, keepdim=True)
        p = known * log_p.exp()
        return ((p - log_q.exp()).clamp(min=0) + _KL_WEIGHT * p * (log_p - log_q)).sum(1)

    def _use_rounded_layers(self) -> None:
        for layer in self._layers:
            layer.replace_modules(self._model)


def _first(records: Sequence[Record], tokens: int) -> list[Record]:
    lengths = torch.tensor([len(record) for record in records]).cumsum(0)
    return list(records[: 1 + int((lengths < tokens).sum())])
