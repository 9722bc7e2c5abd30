"""A few passes at load, so that the first request meets warm models and a planner that knows their costs."""

from collections.abc import Callable, Iterator

from specdec.model import Model, Row
from specdec.speculation.planner import Planner


def calibrate(planner: Planner, target: Model, draft: Model | None, clock: Callable[[], float]) -> None:
    for width, seconds in _timed_passes(target, (1, 8), clock):
        planner.target_cost.observe(target.padded(width), 1, 0, seconds)
    if draft is not None:
        for width, seconds in _timed_passes(draft, (1, 32), clock, num_logits=1):
            planner.draft_cost.observe(width, seconds)


def _timed_passes(
    model: Model, widths: tuple[int, ...], clock: Callable[[], float], num_logits: int | None = None
) -> Iterator[tuple[int, float]]:
    for width in widths:
        width = min(width, model.max_logits, model.context_length)
        row, times = Row(0, 0, [0] * width, num_logits or width), []
        for _ in range(2):  # the first pass of a shape also allocates, and pages the weights in
            start = clock()
            model.forward([row])
            times.append(clock() - start)
        yield width, min(times)
    model.release(0)
