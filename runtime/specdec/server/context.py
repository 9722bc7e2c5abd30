"""All that a protocol may know of one request, beside its body."""

from dataclasses import dataclass

from specdec.engine import Engine
from specdec.server.callers import Caller
from specdec.server.request_log import Record
from specdec.server.store import Recalled, ResponseStore


@dataclass(frozen=True)
class Context:
    engine: Engine
    model: str
    """The model's own name, even if the request gave an alias."""
    caller: Caller
    id: str
    """Of the reply. It gives access to a stored response, so it is not the id in the log."""
    record: Record
    store: ResponseStore
    recalled: Recalled
