"""Times a few passes at load, so that the first request finds warm models and known costs."""

from collections.abc import Callable, Iterator

from specdec.kv_cache import Scorer, SequenceInput
from specdec.model import Head, Model
from specdec.speculation.costs import DraftCost, TargetCost
from specdec.speculation.planner import Planner

_STRIDE = 7919
"""A prime, whose multiples are spread over a vocabulary. Equal tokens would all activate the same experts."""


def calibrate(
    planner: Planner,
    target: Model,
    draft: Model | Head | None,
    clock: Callable[[], float],
    expert_share: float | None = None,
) -> None:
    """Give the planner its first cost estimates for the target and the draft model or head.

    `expert_share` is the share of the target's experts that one token activates, if it has experts.
    """
    planner.target_cost = TargetCost(expert_share)
    scorer = Scorer(target)
    for num_tokens, seconds in _timed_passes(scorer, (1, 3, 8, 24) if expert_share else (1, 8), clock):
        planner.target_cost.observe(target.padded(num_tokens), 1, 0, seconds)
    if draft is not None:
        head = draft if isinstance(draft, Head) else None
        drafter = Scorer(draft.model, scorer) if isinstance(draft, Head) else Scorer(draft)
        masks = head.block - 1 if head and head.block else 0
        planner.draft_cost = DraftCost(stepwise=not (head and head.block))
        num_logits = head.num_draft_tokens if head else 1
        for num_tokens, seconds in _timed_passes(drafter, (1 + masks, 32 + masks), clock, num_logits):
            planner.draft_cost.observe(max(1, num_tokens - masks), seconds)
        drafter.clear()
    scorer.clear()


def _timed_passes(
    scorer: Scorer[Model], sizes: tuple[int, ...], clock: Callable[[], float], num_logits: int | None = None
) -> Iterator[tuple[int, float]]:
    model = scorer.model
    for size in sizes:
        size = min(size, model.max_logits, model.context_length)
        tokens = [i * _STRIDE % model.vocab_size for i in range(size)]
        times = []
        # Each size runs twice, because the first pass also allocates memory and pages the weights in.
        for _ in range(2):
            start = clock()
            scorer.forward([SequenceInput(0, 0, tokens, min(num_logits or size, size))])
            times.append(clock() - start)
        yield size, min(times)
