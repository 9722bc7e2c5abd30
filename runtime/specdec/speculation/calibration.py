"""A few passes at load, so that the first request meets warm models and a planner that knows their costs."""

from collections.abc import Callable, Iterator

from specdec.model import Head, Model, Row
from specdec.speculation.costs import DraftCost, TargetCost
from specdec.speculation.planner import Planner

_STRIDE = 7919
"""A prime, whose multiples are spread over a vocabulary. Equal tokens would all wake the same experts."""


def calibrate(
    planner: Planner,
    target: Model,
    draft: Model | Head | None,
    clock: Callable[[], float],
    expert_share: float | None = None,
) -> None:
    """`expert_share` is the share of the target's experts that one token chooses, if it has any."""
    planner.target_cost = TargetCost(expert_share)
    for width, seconds in _timed_passes(target, (1, 3, 8, 24) if expert_share else (1, 8), clock):
        planner.target_cost.observe(target.padded(width), 1, 0, seconds)
    if draft is None:
        return
    model, block, guesses = (
        (draft.model, draft.block, draft.guesses) if isinstance(draft, Head) else (draft, 0, 1)
    )
    planner.draft_cost, masks = DraftCost(stepwise=not block), max(0, block - 1)
    for width, seconds in _timed_passes(model, (1 + masks, 32 + masks), clock, num_logits=guesses):
        planner.draft_cost.observe(max(1, width - masks), seconds)


def _timed_passes(
    model: Model, widths: tuple[int, ...], clock: Callable[[], float], num_logits: int | None = None
) -> Iterator[tuple[int, float]]:
    for width in widths:
        width = min(width, model.max_logits, model.context_length)
        tokens = [i * _STRIDE % model.vocab_size for i in range(width)]
        row, times = Row(0, 0, tokens, min(num_logits or width, width)), []
        for _ in range(2):  # the first pass of a shape also allocates, and pages the weights in
            start = clock()
            model.forward([row])
            times.append(clock() - start)
        yield width, min(times)
    model.release(0)
