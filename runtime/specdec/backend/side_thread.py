"""A thread on which a CPU model runs a pass while the engine's thread drafts on."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future

from specdec.model import Scores


class BackgroundPass:
    """A `PendingScores`."""

    in_flight = True

    def __init__(self) -> None:
        self.future: Future[Scores] = Future()

    def wait(self) -> Scores:
        return self.future.result()


class SideThread:
    """`ThreadPoolExecutor` would not do: it refuses work once the main thread has returned."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[BackgroundPass, Callable[[], Scores]] | None] = (
            queue.SimpleQueue()
        )
        self._thread = threading.Thread(target=self._work, name="specdec-target", daemon=True)
        self._thread.start()

    def submit(self, run: Callable[[], Scores]) -> BackgroundPass:
        pending = BackgroundPass()
        self._jobs.put((pending, run))
        return pending

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join()

    def _work(self) -> None:
        for pending, run in iter(self._jobs.get, None):
            try:
                pending.future.set_result(run())
            except BaseException as error:
                pending.future.set_exception(error)
