"""Calibrates a drafting head on the target's hidden states, and checks its graph against torch."""

import contextlib
import dataclasses
import logging
from functools import partial
from pathlib import Path
from typing import Any

import torch

from specdec.backend import Provider, load_decoder, load_head
from specdec.bundle import Bundle, Check, HeadEntry, ModelEntry
from specdec.kv_cache import Scorer, SequenceInput
from specdec_export.check.compare import (
    all_logits,
    check_settings,
    grade,
    provider_for,
    unsealed,
    why_not_checked,
)
from specdec_export.check.reference import Observer, watch
from specdec_export.checkpoint.head import HeadCheckpoint
from specdec_export.checkpoint.streaming import streamed_model
from specdec_export.trace.parts import Array, Head

log = logging.getLogger("specdec.export")

_SCORED = 32
"""The last positions of the sample at which a head that drafts step by step is checked."""


class HeadReference:
    """Listens to the target's reference pass, and then runs the head in torch on what it has heard."""

    def __init__(self, checkpoint: HeadCheckpoint, head: Head) -> None:
        self.checkpoint, self.head = checkpoint, head
        self._heard: dict[str, Any] = {}
        self._ids: list[int] = []
        self._logits: Array

    def listen(self, target: Any) -> None:
        for path in ("", *self.head.taps):  # the model's own input is the ids
            target.get_submodule(path).register_forward_pre_hook(partial(self._keep, path), prepend=True)

    def run(self, observer: Observer) -> None:
        """The first row is the sample. `observer` sees any others, which hold the calibration text."""
        options, model, ids = self.checkpoint.options, streamed_model(self.checkpoint), self._heard[""]
        if len(ids) > 1:
            watch(model, self.head.own_parts, observer, slice(ids.shape[1], None))
        scored = options.guesses if options.block else _SCORED
        model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: (inputs[0][0, -scored:],))
        with torch.no_grad():
            self._logits = model(ids, [self._heard[path] for path in self.head.taps]).numpy()
        self._ids, self._heard = ids[0].tolist(), {}

    def check(self, folder: Path, target: ModelEntry, entry: HeadEntry) -> HeadEntry:
        """Returns the entry with the result of each graph's check. Raises if one is broken."""
        checked = []
        for variant in entry.model.variants:
            own = next(other for other in target.variants if other.provider == variant.provider)
            bundle, provider = unsealed(folder, target, own, entry), provider_for(own.provider)
            if reason := why_not_checked(bundle, own, provider):
                check = Check("not run", note=reason)
            else:
                stage = ("its last positions", self._graph_logits(bundle, provider), self._logits)
                check = grade(f"head {entry.model.source}", [stage], variant.precision)
                where = f"The head on {own.provider} in {variant.precision}"
                if check.status == "passed":
                    log.info("%s matches torch: KL %.2g.", where, check.kl)
                else:
                    log.warning(
                        "%s is lossy: KL %.2g from torch. Fewer draft tokens will be accepted.",
                        where,
                        check.kl,
                    )
            checked.append(dataclasses.replace(variant, check=check))
        return dataclasses.replace(entry, model=dataclasses.replace(entry.model, variants=tuple(checked)))

    def _graph_logits(self, bundle: Bundle, provider: Provider) -> Array:
        ids, scored = self._ids, len(self._logits)
        context = len(ids) + self.checkpoint.options.block
        settings = check_settings(provider, context)
        with contextlib.ExitStack() as stack:
            target = load_decoder(bundle, bundle.manifest.target, provider, settings, "target")
            stack.callback(target.close)
            model, head = load_head(bundle, target, settings)
            stack.callback(model.close)
            tokens = ids[1:]
            if head.block:
                masks = [head.mask_token] * (head.block - 1)
                tokens = [*(head.context_offset + token for token in ids[:-1]), ids[-1], *masks]
            last = len(tokens) - max(head.block, scored)
            target_scorer = Scorer(target)
            target_scorer.prefill(0, ids[:-1])
            scorer = Scorer(model, target_scorer)
            scorer.prefill(0, tokens[:last])
            return all_logits(scorer, SequenceInput(0, last, tokens[last:], scored))

    def _keep(self, path: str, _: Any, inputs: Any) -> None:
        room = self.checkpoint.context_length - self.checkpoint.options.block  # a block follows the text
        self._heard[path] = inputs[0][:, :room].clone()
