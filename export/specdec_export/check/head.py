"""Calibrates a drafting head on the target's hidden states, and checks its graph against torch."""

import contextlib
import dataclasses
import logging
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from specdec.backend import Provider, load_decoder, load_head
from specdec.backend.transitions import Transitions
from specdec.bundle import Acceptance, Bundle, Check, HeadEntry, ModelEntry
from specdec.kv_cache import Scorer, SequenceInput
from specdec_export.check.acceptance import agreement
from specdec_export.check.compare import (
    all_logits,
    check_settings,
    grade,
    provider_for,
    unsealed,
    why_not_checked,
)
from specdec_export.check.reference import Observer, Reference, watch
from specdec_export.checkpoint.assistant_model import EXCLUDED
from specdec_export.checkpoint.head import HeadCheckpoint
from specdec_export.checkpoint.streaming import streamed_model
from specdec_export.trace.parts import AnyHead, Array, Head
from specdec_export.trace.transitions import read_tables

log = logging.getLogger("specdec.export")

_SCORED = 32
"""The last positions of the sample at which a head that drafts step by step is checked."""


class HeadReference:
    """Listens to the target's reference pass, and then runs the head in torch on what it has heard."""

    def __init__(self, checkpoint: HeadCheckpoint, head: AnyHead) -> None:
        self.checkpoint, self.head = checkpoint, head
        self._entry_norms = [f"{path}.{side}_norm" for path in checkpoint.shared_attention() for side in "kv"]
        """The target's modules that give the keys and values which an assistant reads."""
        self._heard: dict[str, Any] = {}
        self._ids: list[int] = []
        self._logits: Array
        self._anchors: list[int] = []
        self._drafted: list[int] = []  # the first draft token after each anchor

    def listen(self, target: Any) -> None:
        for path in ("", *self.head.taps):  # the model's own input is the ids
            target.get_submodule(path).register_forward_pre_hook(partial(self._keep, path), prepend=True)
        for path in self._entry_norms:
            target.get_submodule(path).register_forward_hook(
                lambda _, __, y, path=path: self._keep(path, _, [y])
            )

    def run(self, observer: Observer) -> None:
        """The first row is the sample. `observer` sees any others, which hold the calibration text."""
        options, model, ids = self.checkpoint.options, streamed_model(self.checkpoint), self._heard[""]
        if len(ids) > 1:
            watch(model, self.head.own_parts, observer, slice(ids.shape[1], None))
        with torch.no_grad():
            taps = [self._heard[path] for path in (*self.head.taps, *self._entry_norms)]
            logits, hidden = (result.numpy() for result in model(ids, taps))
        self._logits = np.array(logits[-(options.guesses if options.block else _SCORED) :])
        self._anchors = model.anchors(ids.shape[1]).tolist()
        self._ids, self._heard = ids[0].tolist(), {}
        self._drafted = self._first_tokens(logits[: len(self._anchors)], hidden[: len(self._anchors)])

    def _first_tokens(self, logits: Array, hidden: Array) -> list[int]:
        """The greedy draft token after each anchor. `hidden` is what the logits were made of."""
        entry = self.checkpoint.options.transitions
        if not entry:
            best, target_ids = logits.argmax(axis=1), self.head.target_ids
            return list((best if target_ids is None else target_ids[best]).tolist())
        inputs = hidden[:, :0]
        if isinstance(self.head, Head) and (projection := self.head.transition_projection):
            inputs = hidden @ projection.weight().T + (projection.bias() if projection.bias else 0)
        transitions = Transitions(entry, read_tables(self.checkpoint, entry))
        anchors = [self._ids[anchor] for anchor in self._anchors]
        return list(map(transitions.first_token, logits, anchors, inputs))

    def acceptance(self, target: Reference) -> Acceptance:
        """Against the target's greedy tokens on the sample. It comes after `run`."""
        return agreement(self._drafted, target.logits.argmax(axis=1)[self._anchors].tolist())

    def check(self, folder: Path, target: ModelEntry, entry: HeadEntry) -> HeadEntry:
        """Returns the entry with the result of each graph's check. Raises if one is broken."""
        checked = []
        for variant in entry.model.variants:
            own = next(other for other in target.variants if other.provider == variant.provider)
            bundle, provider = unsealed(folder, target, own, entry), provider_for(own.provider)
            if reason := why_not_checked(bundle, own, provider):
                check = Check("not run", note=reason)
            else:
                stage = ("its last positions", *_in_both(self._graph_logits(bundle, provider), self._logits))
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
            if self.checkpoint.options.wiring == "dflash":
                tokens = [*(head.context_offset + token for token in ids[:-1]), ids[-1]]
            tokens += [head.mask_token] * (head.block - 1)
            last = len(tokens) - max(head.block, scored)
            target_scorer = Scorer(target)
            target_scorer.prefill(0, ids[:-1])
            scorer = Scorer(model, target_scorer)
            scorer.prefill(0, tokens[:last])
            return all_logits(scorer, SequenceInput(0, last, tokens[last:], scored))

    def _keep(self, path: str, _: Any, inputs: Any) -> None:
        room = self.checkpoint.context_length - self.checkpoint.options.block  # a block follows the text
        self._heard[path] = inputs[0][:, :room].clone()


def _in_both(logits: Array, expected: Array) -> tuple[Array, Array]:
    """Sets aside the tokens that either side excludes, since rounding may swap an assistant's last cluster.

    A position at which most of the clusters differ stays as it is, and so fails the check.
    """
    wanted = expected != EXCLUDED
    both = wanted & (logits != EXCLUDED)
    aside = ~both & (2 * both.sum(axis=1) >= wanted.sum(axis=1))[:, None]
    floor = np.where(wanted, expected, np.inf).min(axis=1, keepdims=True)
    return np.where(aside, floor, logits), np.where(aside, floor, expected)
