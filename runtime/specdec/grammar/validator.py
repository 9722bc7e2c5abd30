"""Checks finished texts against their schemas, in worker processes."""

from dataclasses import dataclass

from specdec.errors import InvalidRequest
from specdec.grammar import limits
from specdec.grammar.limits import TimeLimits
from specdec.grammar.process import Worker, WorkerLost
from specdec.grammar.worker import MEMORY


@dataclass(frozen=True)
class Validator:
    """Some compiled schemas, by name. Any thread may use it."""

    worker: Worker
    """Each check runs in a fork of it."""
    time_limits: TimeLimits

    def fault(self, name: str, text: str) -> str:
        """What is wrong with `text` under that schema, or ""."""

        def attempt(seconds: float) -> str | None:
            try:
                return self.worker.fork().call("validate", name, text, seconds=seconds)[0] or ""
            except WorkerLost:
                return None

        if (fault := self.time_limits.run(attempt, f"{name} is slow to check")) is None:
            raise InvalidRequest(
                f"{name} is too costly to check: it takes more than {limits.SLOW_SECONDS:g} s or "
                f"{MEMORY >> 20} MB for this answer. Simplify it."
            )
        # It quotes the model's text, and may be printed.
        return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in fault)
