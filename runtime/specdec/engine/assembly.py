"""Puts the decoding loop together around two models."""

from collections.abc import Callable
from concurrent.futures import Executor

from specdec.core.round import Round
from specdec.core.scheduler import Scheduler
from specdec.core.verify import Verifier
from specdec.speculation.drafters import Resources, make_drafters
from specdec.speculation.planner import Planner
from specdec.speculation.proposer import PlannedProposer


def assemble(
    resources: Resources,
    planner: Planner,
    max_queue: int,
    clock: Callable[[], float],
    beside: Executor | None,
) -> Round:
    cache = resources.cache
    proposer = PlannedProposer(cache.target.model, planner, make_drafters(resources), clock)
    scheduler = Scheduler(cache, max_queue, on_release=proposer.release)
    return Round(scheduler, proposer, Verifier(cache, proposer, clock, beside), clock)
