"""Puts the decoding loop together around two models."""

from collections.abc import Callable

from specdec.core.round import Round
from specdec.core.scheduler import Scheduler
from specdec.speculation.drafters import Resources, make_drafters
from specdec.speculation.planner import Planner
from specdec.speculation.proposer import PlannedProposer


def assemble(
    resources: Resources, planner: Planner, max_queue: int, clock: Callable[[], float], side_by_side: bool
) -> Round:
    """`side_by_side`: the draft model has a device or threads of its own, and can run beside the target."""
    cache = resources.cache
    proposer = PlannedProposer(cache.target.model, planner, make_drafters(resources), clock, side_by_side)
    return Round(Scheduler(cache, max_queue, on_release=proposer.release), proposer, cache, clock)
