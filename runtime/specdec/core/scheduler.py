"""Continuous batching: the one thread that owns the models. Requests join and leave between rounds."""

import logging
import threading
from collections import deque

from specdec.core.round import Round
from specdec.core.sequence import Sequence
from specdec.errors import InvalidRequest, Overloaded, ProviderError, SpecdecError

log = logging.getLogger("specdec.scheduler")


class Scheduler:
    def __init__(self, round_: Round, max_queue: int, token_budget: int) -> None:
        """`token_budget` bounds the tokens that all slots together may come to hold."""
        self._round, self._target = round_, round_.target
        self._max_queue, self._token_budget = max_queue, token_budget
        self._running: list[Sequence] = []
        self._waiting: deque[Sequence] = deque()
        self._free = list(range(self._target.model.slots))  # the longest unused first
        self._touched = [0] * self._target.model.slots  # tokens whose pages each slot may have made resident
        self._changed = threading.Condition(threading.RLock())
        self._closed = False

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def submit(self, sequence: Sequence, bounded: bool = True) -> None:
        with self._changed:
            if self._closed:
                raise InvalidRequest("The engine is closed. Load it again.")
            if bounded and len(self._waiting) >= self._max_queue + self._vacancies(
                [*self._waiting, sequence]
            ):
                raise Overloaded(
                    f"The queue is full, with {self.running} requests running and {self.waiting} waiting. "
                    "Try again later, or raise max_queue, max_sequences or memory_limit."
                )
            self._waiting.append(sequence)
            self._changed.notify()

    def close(self) -> None:
        """Cancel everything. `serve` returns within a round."""
        with self._changed:
            self._closed = True
            for sequence in (*self._running, *self._waiting):
                sequence.cancelled = True
            self._changed.notify()

    def serve(self) -> None:
        while True:
            with self._changed:
                while not (self._running or self._waiting):
                    if self._closed:
                        return
                    self._changed.wait()
            self.step()

    def step(self) -> None:
        """Let requests leave and join, and run one round."""
        self._retire()
        try:
            self._admit()
            if self._running:
                served = self._round.run(self._running)
                if len(served) < len(self._running):  # the others go first next time
                    self._running = [
                        sequence for sequence in self._running if sequence not in served
                    ] + served
        except Exception as error:
            # A whole pass failed, and nothing says for whose sake. The engine must outlive it.
            if not isinstance(error, SpecdecError):
                log.exception("A round failed")
            for sequence in self._running:
                if sequence.finish_reason is None:
                    sequence.fail(_for_caller(error))
        self._retire()

    def _retire(self) -> None:
        now, finished = self._round.clock(), []
        with self._changed:
            for sequence in (*self._running, *self._waiting):
                sequence.check_interruptions(now)
                if sequence.finish_reason is not None:
                    finished.append(sequence)
            for sequence in finished:
                if sequence.slot < 0:
                    self._waiting.remove(sequence)
                    continue
                self._running.remove(sequence)
                self._free.append(sequence.slot)
                self._touched[sequence.slot] = max(self._touched[sequence.slot], len(sequence.tokens))
        for sequence in finished:  # after the slot is free, so that a caller's next request finds it
            sequence.conclude()

    def _vacancies(self, queue: list[Sequence]) -> int:
        """How many of the queue's first requests could start now."""
        room = self._token_budget - sum(sequence.max_length for sequence in self._running)
        for count, sequence in enumerate(queue):
            room -= sequence.max_length
            if room < 0 or count == len(self._free):
                return count
        return len(queue)

    def _admit(self) -> None:
        while self._waiting and self._vacancies([self._waiting[0]]):
            slot = self._best_slot(self._waiting[0])
            with self._changed:
                sequence = self._waiting.popleft()
                sequence.slot = slot
                self._free.remove(slot)
                self._running.append(sequence)
            self._make_room()
            sequence.stats.cached_tokens = self._target.adopt(
                slot, sequence.tokens, sequence.options.cache_key
            )

    def _best_slot(self, sequence: Sequence) -> int:
        """A slot whose text this request goes on with; or else one whose loss costs least."""
        held, key = self._target.held, sequence.options.cache_key
        reusable = {slot: self._target.reusable(slot, sequence.tokens, key) for slot in self._free}
        closest = max(reusable, key=reusable.__getitem__)
        if 2 * reusable[closest] > len(held[closest]):
            return closest
        if not self._target.prefix_cache:
            return min(self._free)
        empty = [slot for slot in self._free if not held[slot]]
        return min(empty) if empty else self._free[0]

    def _make_room(self) -> None:
        """Drop cached texts until what is resident, and what is promised, fit the budget."""

        def excess() -> int:
            promised = sum(max(s.max_length, self._touched[s.slot]) for s in self._running)
            return promised + sum(self._touched[slot] for slot in self._free) - self._token_budget

        for slot in self._free:
            if self._touched[slot] and excess() > 0:
                self._release(slot)
        if excess() > 0:  # only the newcomer's slot can be to blame, with pages left from a longer text
            self._release(self._running[-1].slot)

    def _release(self, slot: int) -> None:
        self._touched[slot] = 0
        self._target.release(slot)
        if (drafter := self._round.proposer.model_drafter) is not None:
            drafter.release(slot)


def _for_caller(error: Exception) -> SpecdecError:
    """An error of its own for each caller, since raising one changes its traceback."""
    if isinstance(error, SpecdecError):
        copy = type(error)(*error.args)
    else:
        copy = ProviderError(f"Decoding failed with {type(error).__name__}: {error}. Please report this.")
    copy.__cause__ = error
    return copy
