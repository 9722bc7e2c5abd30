"""The engine's thread: it runs rounds while there is work, and outlives any that fails."""

import logging

from specdec.core.round import Round
from specdec.core.sequence import for_caller
from specdec.errors import SpecdecError

log = logging.getLogger("specdec.scheduler")


def serve(round_: Round) -> None:
    """Returns within a round of the scheduler's closing."""
    while round_.scheduler.wait_for_work():
        step(round_)


def step(round_: Round) -> None:
    """One round, with the requests that end before or after it."""
    scheduler = round_.scheduler
    scheduler.retire(round_.clock())
    try:
        round_.run()
    except BaseException as error:  # a whole pass failed, and nothing says for whose sake
        if not isinstance(error, SpecdecError):
            log.exception("A round failed")
        for sequence in scheduler.running or scheduler.waiting[:1]:  # one must end, or this would repeat
            if sequence.finish_reason is None:
                sequence.fail(for_caller(error))
    scheduler.retire(round_.clock())
