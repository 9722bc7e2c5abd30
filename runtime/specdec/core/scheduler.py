"""Continuous batching: which sequences run, and which of those share the next pass."""

import logging
import threading
from collections import Counter
from collections.abc import Callable

from specdec.core.draft import Batch
from specdec.core.kv_cache_manager import KVCacheManager
from specdec.core.masks import LEAST_PATIENCE, MaskWaits
from specdec.core.sequence import Sequence, State, for_caller
from specdec.errors import InvalidRequest, Overloaded
from specdec.kv_cache import SequenceInput
from specdec.model import fitting

log = logging.getLogger("specdec.scheduler")

SHARED_PREFILL = 64
"""Chunked prefill: the prompt tokens in a pass that decoding sequences are waiting on."""
GROUP_SIZE = 128
"""Up to so many requests of one group take one place in the queue."""


class Scheduler:
    """Any thread may submit and close. All else belongs to the engine's thread.

    Slots go first to the group of requests that has the fewest. When memory runs out, the youngest sequence
    is preempted: it gives up its cache, waits, and is computed again.
    """

    def __init__(self, cache: KVCacheManager, max_queue: int, on_release: Callable[[Sequence], None]) -> None:
        """`on_release` hears of each sequence that gives up its slot."""
        self._cache = cache
        self._max_queue = max_queue
        self._on_release = on_release
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        self.masks = MaskWaits(is_alone=lambda: len(self.running) + len(self.waiting) == 1)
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
        """The next pass, or None if no sequence is ready for one."""
        with self._changed:
            preempted = [sequence for sequence in self.waiting if sequence.stats.preemptions]
        late = self.masks.begin_round([*self.running, *preempted])  # it may wait, so the lock is not held
        with self._changed:
            self._cache.drop_ended_pins()
            for sequence in self.running:
                if sequence.state is State.PREFILLING:
                    self._cache.catch_up(sequence)
            while len(self.running) > 1 and self._cache.available_blocks < 0:
                self._preempt(_youngest(self.running))
            self._admit()
            batch = self._pack([sequence for sequence in self.running if sequence not in late])
            if batch.decoding or batch.prefills:
                return batch
            if late or any(sequence.images for sequence in self.running):
                self._changed.wait(LEAST_PATIENCE)  # or the engine's thread would spin
            return None

    def retire(self, now: float) -> None:
        """Let go of the sequences that have ended, been cancelled or run out of time."""
        with self._changed:
            ended = [sequence for sequence in (*self.running, *self.waiting) if sequence.has_ended(now)]
            for sequence in ended:
                if sequence not in self.running:
                    self.waiting.remove(sequence)
                    continue
                try:
                    self._release(sequence)
                except Exception as error:  # freeing blocks can call the device, which may be lost
                    log.exception("A request's cache could not be freed")
                    sequence.fail(for_caller(error))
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
                continue
            ((largest, share),) = shares.most_common(1)
            # Preempt only if that group has two more slots; otherwise the two would swap for ever.
            if share < shares[sequence.group] + 2:
                return
            self._preempt(_youngest([running for running in self.running if running.group == largest]))

    def _preempt(self, sequence: Sequence) -> None:
        sequence.stats.preemptions += 1
        self.waiting.insert(0, sequence)  # first, so that an error below cannot lose it
        self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._on_release(sequence)
        self._cache.free(sequence)

    def _pack(self, ready: list[Sequence]) -> Batch:
        """Share out one pass, the first sequences first. Those that it leaves out go first next time."""
        model = self._cache.target.model
        decoding: list[Sequence] = []
        prefills: dict[Sequence, SequenceInput] = {}
        token_room = model.max_batch_tokens
        logit_room = model.max_logits
        nobody_decodes = all(sequence.state is State.PREFILLING for sequence in ready)
        prefill_room = token_room if nobody_decodes else SHARED_PREFILL
        for sequence in ready:
            if len(decoding) + len(prefills) == model.max_batch_sequences:
                break
            if sequence.state is State.DECODING:
                if logit_room and model.padded(1) <= token_room:  # for its last token, which is not cached
                    decoding.append(sequence)
                    token_room -= model.padded(1)
                    logit_room -= 1
                continue
            room = fitting(model, prefill_room, token_room)
            waits = self._cache.is_following(sequence) or self._cache.is_loading(sequence)
            if waits or sequence.awaits_images() or not (room and logit_room):
                continue
            chunk = self._next_chunk(sequence, room, logit_room)
            if model.padded(len(chunk.tokens)) <= token_room:  # else an image that must stay whole waits
                prefills[sequence] = chunk
                token_room -= model.padded(len(chunk.tokens))
                logit_room -= max(chunk.num_logits, 1)
                prefill_room -= len(chunk.tokens)
        if len(decoding) + len(prefills) < len(self.running):
            self.running.sort(key=lambda sequence: sequence in prefills or sequence in decoding)
        alone = len(self.running) == 1
        return Batch(model, decoding, prefills, logit_room, token_room, alone, self.masks.has_mask)

    def _next_chunk(self, sequence: Sequence, token_room: int, logit_room: int) -> SequenceInput:
        """The next tokens of a prefill. Only the prompt's last is scored, unless the caller wants all."""
        table = self._cache.table(sequence)
        start = sequence.num_computed_tokens
        unread = len(sequence.tokens) - start
        size = min(unread, token_room, logit_room if sequence.scoring else unread)
        size = self._cache.target.chunk(table, start, size)
        if sequence.images:
            size = sequence.images.chunk_end(start, start + size) - start
        num_logits = size if sequence.scoring else int(size == unread)
        tokens = sequence.cache_tokens[start : start + size]
        return SequenceInput(table.slot, start, tokens, num_logits, sequence.sampler.temperature)


def _youngest(sequences: list[Sequence]) -> Sequence:
    return max(reversed(sequences), key=lambda sequence: sequence.arrival)
