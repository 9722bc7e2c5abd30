"""Continuous batching: which sequences run, and which of those share the next pass."""

import threading
from collections import Counter
from collections.abc import Callable

from specdec.core.draft import Batch
from specdec.core.kv_cache_manager import KVCacheManager
from specdec.core.sequence import Sequence
from specdec.errors import InvalidRequest, Overloaded
from specdec.model import Row, fitting

SHARED_PREFILL = 64
"""The prefill tokens in a pass that other requests are waiting on."""
GROUP_SIZE = 128
"""Up to so many requests of one group take one place in the queue."""


class Scheduler:
    """Any thread may submit and close. All else belongs to the engine's thread.

    Slots go first to the group of requests that has the fewest. When memory runs out, the youngest sequence
    is preempted: it gives up its cache, waits, and is computed again.
    """

    def __init__(self, cache: KVCacheManager, max_queue: int, on_release: Callable[[Sequence], None]) -> None:
        """`on_release` hears of each sequence that gives up its slot."""
        self._cache, self._max_queue, self._on_release = cache, max_queue, on_release
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        self._changed = threading.Condition(threading.RLock())
        self._closed = False

    def submit(self, *sequences: Sequence, bounded: bool = True) -> None:
        with self._changed:
            if self._closed:
                raise InvalidRequest("The engine is closed. Load it again.")
            if bounded and self._places_taken([*self.waiting, *sequences]) > self._max_queue:
                raise Overloaded(
                    f"The queue is full, with {len(self.running)} requests running and {len(self.waiting)} "
                    "waiting. Try again later, or raise max_queue, max_sequences or memory_limit."
                )
            self.waiting.extend(sequences)
            self._changed.notify()

    def close(self) -> None:
        """Cancel everything, and take no more."""
        with self._changed:
            self._closed = True
            for sequence in (*self.running, *self.waiting):
                sequence.cancelled = True
            self._changed.notify()

    def wait_for_work(self) -> bool:
        """False once the scheduler is closed and has nothing left."""
        with self._changed:
            self._changed.wait_for(lambda: self.running or self.waiting or self._closed)
            return bool(self.running or self.waiting)

    def schedule(self) -> Batch | None:
        """The next pass, or None if nothing runs."""
        with self._changed:
            for sequence in list(self.running):
                while sequence in self.running and not self._cache.extend(sequence):
                    self._preempt(_youngest(self.running))
            self._admit()
            return self._pack() if self.running else None

    def retire(self, now: float) -> None:
        """Let go of the sequences that have ended, been cancelled or run out of time."""
        with self._changed:
            ended = [sequence for sequence in (*self.running, *self.waiting) if sequence.has_ended(now)]
            for sequence in ended:
                if sequence in self.running:
                    # What a failed request leaves may be NaN, and so is no prefix to reuse.
                    self._release(sequence, reusable=sequence.finish_reason != "error")
                else:
                    self.waiting.remove(sequence)
        for sequence in ended:  # after its slot is free, so that a caller's next request finds that
            sequence.conclude()

    def _places_taken(self, queue: list[Sequence]) -> int:
        """In the queue, by those that cannot start at once. A preempted sequence has had its place."""
        groups = Counter(s.group for s in queue[self._cache.vacancies(queue) :] if not s.stats.preemptions)
        return sum(-(-count // GROUP_SIZE) for count in groups.values())

    def _admit(self) -> None:
        while self.waiting:
            shares = Counter(sequence.group for sequence in self.running)
            sequence = min(self.waiting, key=lambda waiting: shares[waiting.group])  # the first of equals
            if self._cache.allocate(sequence):
                self.waiting.remove(sequence)
                self.running.append(sequence)
                if not sequence.stats.preemptions:
                    sequence.stats.cached_tokens = sequence.num_computed_tokens
                continue
            ((largest, share),) = shares.most_common(1)
            if share < shares[sequence.group] + 2:  # taking a slot from it would only turn the tables
                return
            self._preempt(_youngest([running for running in self.running if running.group == largest]))

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence, reusable=True)
        sequence.stats.preemptions += 1
        self.waiting.insert(0, sequence)

    def _release(self, sequence: Sequence, *, reusable: bool) -> None:
        self.running.remove(sequence)
        self._cache.free(sequence, reusable=reusable)
        self._on_release(sequence)

    def _pack(self) -> Batch:
        """Share out one pass, the first sequences first. Those that it leaves out go first next time."""
        model = self._cache.target.model
        decoding: list[Sequence] = []
        prefills: dict[Sequence, Row] = {}
        width, num_logits = model.max_width, model.max_logits
        prefill_width = width if all(sequence.prefilling for sequence in self.running) else SHARED_PREFILL
        for sequence in self.running[: model.max_rows]:
            start = sequence.num_computed_tokens
            size = len(sequence.tokens) - start
            if not sequence.prefilling:
                if size <= num_logits and model.padded(size) <= width:
                    decoding.append(sequence)
                    width, num_logits = width - model.padded(size), num_logits - size
            elif num_logits and (chunk := fitting(model, min(size, prefill_width), width)):
                slot = self._cache.slot(sequence)
                chunk = self._cache.target.chunk(
                    slot, start, min(chunk, num_logits) if sequence.scoring else chunk
                )
                scored = chunk if sequence.scoring else int(chunk == size)
                tokens, temperature = sequence.tokens[start : start + chunk], sequence.sampler.temperature
                prefills[sequence] = Row(slot, start, tokens, scored, temperature)
                width, num_logits, prefill_width = (
                    width - model.padded(chunk),
                    num_logits - max(scored, 1),
                    prefill_width - chunk,
                )
        if len(decoding) + len(prefills) < len(self.running):
            self.running.sort(key=lambda sequence: sequence in prefills or sequence in decoding)
        return Batch(decoding, prefills, num_logits, alone=len(self.running) == 1)


def _youngest(sequences: list[Sequence]) -> Sequence:
    return max(reversed(sequences), key=lambda sequence: sequence.arrival)
