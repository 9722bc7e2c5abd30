"""Verify: one pass of the target over every sequence's last token and draft tokens."""

import contextlib
from typing import NamedTuple

from specdec.core.draft import Batch, Draft
from specdec.core.kv_cache_manager import KVCacheManager
from specdec.core.sequence import Sequence
from specdec.kv_cache import SequenceInput
from specdec.model import PendingScores


class Verification(NamedTuple):
    inputs: dict[Sequence, SequenceInput]
    pending: PendingScores
    """The scores of one input after another."""


def verify(
    cache: KVCacheManager, batch: Batch, drafts: dict[Sequence, Draft], background: bool
) -> Verification:
    inputs = {sequence: _input(cache, sequence, draft) for sequence, draft in drafts.items()} | batch.prefills
    return Verification(inputs, cache.target.forward(list(inputs.values()), background=background))


def _input(cache: KVCacheManager, sequence: Sequence, draft: Draft) -> SequenceInput:
    """The text's last token is the tree's root. The pass writes over the last round's rejected tokens."""
    return SequenceInput(
        cache.table(sequence).slot,
        start=len(sequence.tokens) - 1,
        tokens=[sequence.tokens[-1], *draft.tokens],
        num_logits=1 + len(draft.tokens),
        temperature=sequence.sampler.temperature,
        parents=[-1, *[parent + 1 for parent in draft.parents]] if draft.tokens else (),
        settled=len(sequence.tokens),  # only draft tokens are ever taken back
    )


def prepare_masks(batch: Batch, drafts: dict[Sequence, Draft]) -> None:
    """Have each grammar compute its masks along the trunk. It keeps them for when acceptance gets there."""
    for sequence, draft in drafts.items():
        sampler = sequence.sampler
        if sampler.grammar is None:
            continue
        # An error here is met again by acceptance, if the text really gets that far.
        with contextlib.suppress(BaseException):
            sampler.rewind(len(sequence.tokens))
            for drafted in draft.trunk():
                if not (batch.has_mask(sequence) and sampler.allows(drafted.token)):
                    break
                sampler.advance(drafted.token)
            else:
                sampler.grammar.is_ready(0)
