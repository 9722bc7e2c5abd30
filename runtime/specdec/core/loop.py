"""The engine's thread: it runs rounds while there is work, and outlives any that fails."""

import logging

from specdec.core.round import Round
from specdec.errors import ProviderError, SpecdecError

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
    except Exception as error:  # a whole pass failed, and nothing says for whose sake
        if not isinstance(error, SpecdecError):
            log.exception("A round failed")
        for sequence in scheduler.running or scheduler.waiting[:1]:  # one must end, or this would repeat
            if sequence.finish_reason is None:
                sequence.fail(_for_caller(error))
    scheduler.retire(round_.clock())


def _for_caller(error: Exception) -> SpecdecError:
    """An error of its own for each caller, since raising one changes its traceback."""
    if isinstance(error, SpecdecError):
        copy = type(error)(*error.args)
    else:
        copy = ProviderError(f"Decoding failed with {type(error).__name__}: {error}. Please report this.")
    copy.__cause__ = error
    return copy
