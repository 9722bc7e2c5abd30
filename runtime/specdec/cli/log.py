"""The log, as lines on stderr."""

import json
import logging
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from specdec.cli.terminal import inert, note

MAX_WAITING_LINES = 10_000
_LAST_LINES_SECONDS = 2.0


class Notes(logging.Handler):
    """Writes each record at once, as text, unless a server changes that."""

    def __init__(self) -> None:
        super().__init__()
        self.as_json = False
        self.write: Callable[[str], None] = note

    def emit(self, record: logging.LogRecord) -> None:
        if self.as_json:
            when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
            fields = getattr(record, "fields", None) or {"message": self.format(record)}
            self.write(json.dumps({"time": when, "level": record.levelname.lower(), **fields}))
        else:
            prefix = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
            self.write(prefix + self.format(record))


@contextmanager
def servers_log(as_json: bool) -> Iterator[None]:
    """Write the log on a thread of its own, so that a pipe which nobody reads cannot stall the requests.

    Lines are dropped while too many wait. The libraries' warnings take the same way and form.
    """
    lines: queue.Queue[str | None] = queue.Queue(MAX_WAITING_LINES)

    def put(line: str | None) -> None:
        with suppress(queue.Full):
            lines.put_nowait(line)

    def write_all() -> None:
        # Not through sys.stderr, whose lock a stalled write would still hold when Python exits.
        with suppress(OSError):
            while (line := lines.get()) is not None:
                os.write(2, f"{inert(line)}\n".encode(sys.stderr.encoding, "backslashreplace"))

    [handler] = (each for each in logging.getLogger("specdec").handlers if isinstance(each, Notes))
    writer = threading.Thread(target=write_all, name="specdec-log", daemon=True)
    writer.start()
    last_resort, logging.lastResort = logging.lastResort, handler
    handler.as_json, handler.write = as_json, put
    try:
        yield
    finally:
        logging.lastResort, handler.write = last_resort, note
        put(None)
        writer.join(_LAST_LINES_SECONDS)
