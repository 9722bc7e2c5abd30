"""Scripted models, and the decoding loop around them, for tests that run in milliseconds."""

import functools
import pickle
import time
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import numpy as np

from specdec.backend.layouts.base import PagedStorage
from specdec.core import loop
from specdec.core.kv_cache_manager import CachePolicy, KVCacheManager
from specdec.core.sequence import Sequence
from specdec.engine.assembly import assemble
from specdec.kv_cache import PUBLIC, SequenceInput
from specdec.kv_cache.matching import DiskTier
from specdec.model import (
    ANY_LENGTH,
    STATE_AFTER,
    STATE_BEFORE,
    Finished,
    Head,
    Scores,
    blocks_for,
)
from specdec.options import Options
from specdec.results import Chunk
from specdec.sampling.sampler import Sampler
from specdec.speculation.calibration import calibrate
from specdec.speculation.drafters import Resources
from specdec.speculation.planner import Planner


class Clock:
    """Time passes only when a scripted model runs."""

    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


def random_logits(vocab_size, seed, scale=1.5, memory=None):
    """Logits that are a fixed, random function of the history, or of its last `memory` tokens."""

    @functools.cache
    def logits(history):
        return np.random.default_rng([seed, len(history), *history]).normal(0, scale, vocab_size)

    return lambda history: logits(tuple(history[-memory:] if memory else history))


def near(logits, vocab_size, seed, noise=0.7):
    """A draft for `logits`."""
    error = random_logits(vocab_size, seed, noise)
    return lambda history: logits(history) + error(history)


def reciting(text, vocab_size):
    """Logits that say text[n] after any n tokens."""
    return lambda history: 30.0 * (np.arange(vocab_size) == text[len(history) % len(text)])


class ScriptedStorage(PagedStorage):
    """A block holds its tokens, and a hash of the text before them, on which real keys and values depend."""

    def __init__(self, block_size, num_blocks):
        super().__init__(block_size, num_blocks)
        self.blocks = {}

    def copy(self, slot, index, source, destination):
        self.blocks[destination] = self.blocks[source]

    def discard(self, block):
        self.blocks.pop(block, None)

    def read(self, slot, index, block):
        return memoryview(pickle.dumps(self.blocks[block]))

    def write(self, slot, index, block, data):
        self.blocks[block] = pickle.loads(data)

    def text(self, table, length):
        """The first tokens of a table. It fails where a block was computed after another text."""
        text, before = [], 0
        for block in table[: blocks_for(length, self.block_size)]:
            context, tokens = self.blocks[block]
            assert context == before
            before = hash((before, tokens))
            text += tokens
        assert len(text) >= length
        return text[:length]

    def store(self, table, start, text):
        size, first = self.block_size, start // self.block_size
        for index in range(first, blocks_for(len(text), size)):
            assert 0 < table[index] <= self.num_blocks
            before = hash(self.blocks[table[index - 1]]) if index else 0
            self.blocks[table[index]] = before, tuple(text[index * size : (index + 1) * size])


def text_up_to(item, trunk_text, index):
    """The text that ends in this token of an input."""
    branch = []
    while item.start + index >= len(trunk_text):
        branch.insert(0, item.tokens[index])
        index = item.parents[index]
    return trunk_text[: item.start + index + 1] + branch


def generous_planner(depth, rows=31):
    return mock.patch.multiple(Planner, **generous_methods(depth, rows))


def generous_methods(depth, rows=31):
    """For a planner that takes `depth` draft steps and gives `rows` nodes a row, at any cost."""
    give_rows = Planner.give_rows

    def give_all(self, nodes):
        self._verify_price = self._price = 0.0
        return give_rows(self, nodes[:rows])

    def worth_asking(self, questions):
        self.steps_taken = self.steps_taken + 1 if getattr(self, "round", None) == self._rounds else 1
        self.round = self._rounds
        return [self.steps_taken <= depth] * len(questions)

    return {
        "max_depth": depth,
        "least_chance": lambda self, needs_masks: 0.0,
        "worth_asking": worth_asking,
        "reserve_if_it_pays": lambda self, stats, count, _: self.reserve(stats, count),
        "give_rows": give_all,
    }


class ScriptedModel:
    """Reads its history through the block tables, and so gives wrong scores if the cache is wrong."""

    recurrent_states = None
    max_rollback = ANY_LENGTH

    def __init__(self, logits, vocab_size, *, cost=None, top=64, least=1, sleep=0.0, block_size=16, **limits):
        self.logits, self.vocab_size, self.top, self.least, self.sleep = logits, vocab_size, top, least, sleep
        self.cost, self.clock = cost or (lambda width, context: 0.01), Clock()
        self.name, self.context_length, self.slots = "scripted model", 4096, 4
        self.max_batch_sequences, self.max_batch_tokens, self.max_logits = 64, 128, 64
        self.max_branch_tokens, self.on_device, self.max_chained_passes = 64 * (least == 1), False, 1
        self.executor = None  # where it runs a pass in the background
        vars(self).update(limits)
        self.storage, self.scored = ScriptedStorage(block_size, 1 << 20), vocab_size
        self.texts = [[] for _ in range(self.slots)]  # a record of what each slot's last pass saw
        self.passes, self.rows_fetched, self.waits = [], 0, 0
        self.faults = []  # since a drafter's failure is passed over

    def padded(self, width):
        return max(width, self.least)

    def forward(self, batch, background=False):
        if background:
            return SimpleNamespace(in_flight=True, wait=self.executor.submit(self.run, batch).result)
        self.waits += not batch.chained
        return Finished(self.run(batch), in_flight=self.on_device)

    def run(self, batch):
        try:
            inputs = self._inputs(batch)
            texts = [self._extend(batch, index, item) for index, item in enumerate(inputs)]
        except (AssertionError, LookupError) as error:
            self.faults.append(error)
            raise
        width = sum(self.padded(len(item.tokens)) for item in inputs)
        self.passes.append(inputs)
        self.clock.now += self.cost(width, sum(item.start for item in inputs))
        if self.sleep:
            time.sleep(self.sleep)
        self._last = {item.slot: (item, text) for item, text in zip(inputs, texts, strict=True)}
        logits = [
            self.logits(text_up_to(item, text, index))
            for item, text in self._last.values()
            for index in range(len(item.tokens) - item.num_logits, len(item.tokens))
        ]
        logits = np.array(logits, float).reshape(-1, self.scored)
        ids = np.argsort(logits, axis=1, kind="stable")[:, ::-1][:, : self.top]  # ties: the highest id first
        shifted = (logits - logits.max(axis=1, keepdims=True)) * np.array(batch.inverse_temperatures)[:, None]
        self._top_ids = ids[:, 0].tolist()

        def fetch(index):
            self.rows_fetched += 1
            return logits[index]

        return Scores(
            ids, np.take_along_axis(logits, ids, 1), np.exp(shifted).sum(axis=1), fetch, self.on_device
        )

    def keep(self, slot, branch, table):
        item, text = self._last[slot]
        text = self.texts[slot] = text_up_to(item, text, branch[-1])
        assert text[-len(branch) :] == [item.tokens[index] for index in branch]
        assert self.storage.text(table, len(text) - len(branch)) == text[: -len(branch)]
        self.storage.store(table, len(text) - len(branch), text)

    def _inputs(self, batch):
        """The batch, sequence by sequence."""
        tokens, inputs = self._top_ids if batch.chained else list(batch.tokens), []
        assert len(tokens) == len(batch.tokens) and all(0 <= token < self.vocab_size for token in tokens)
        for slot, first, end, length in zip(
            batch.slots, batch.offsets, batch.offsets[1:], batch.lengths, strict=False
        ):
            start, middle = batch.positions[first], first + length
            assert list(batch.parents[first:middle]) == [-1, *range(first, middle - 1)]
            parents = [-1, *(parent - first for parent in batch.parents[first + 1 : end])]
            for index, parent in enumerate(parents[1:], 1):
                assert 0 <= parent < index
                assert batch.positions[first + index] == batch.positions[first + parent] + 1
            num_logits = sum(first <= index < end for index in batch.logit_indices)
            inputs.append(
                SequenceInput(slot, start, tokens[first:end], num_logits, 1.0, parents * (middle < end))
            )
        assert max(batch.positions) < self.context_length
        assert len(tokens) - sum(batch.lengths) <= self.max_branch_tokens
        assert 0 < len(set(batch.slots)) == len(inputs) <= self.max_batch_sequences
        assert (
            sum(map(self.padded, batch.lengths)) + len(tokens) - sum(batch.lengths) <= self.max_batch_tokens
        )
        assert len(batch.logit_indices) <= self.max_logits
        return inputs

    def _extend(self, batch, index, item):
        table = batch.block_tables[index]
        text = self.texts[item.slot] = self.storage.text(table, item.start) + item.tokens[: item.trunk_length]
        self.storage.store(table, item.start, text)
        return text


class ScriptedStates:
    """A state is the text that it has seen, and how much of that it has taken in for good."""

    def __init__(self, num_snapshots):
        self.num_snapshots, self.places = num_snapshots, {}

    def copy(self, source, destination):
        self.places[destination] = self.places[source]

    def clear(self, place):
        self.places[place] = [], 0

    def read(self, place):
        return memoryview(pickle.dumps(self.places[place]))

    def write(self, place, data):
        self.places[place] = pickle.loads(data)


class StatefulModel(ScriptedModel):
    """Like a hybrid, it has a state that cannot be cut back. A pass that starts where none is kept fails."""

    def __init__(self, logits, vocab_size, *, window=4, snapshots=4, **limits):
        super().__init__(logits, vocab_size, **limits)
        self.max_rollback, self.max_branch_tokens = window, 0
        self.recurrent_states = ScriptedStates(snapshots)

    def _extend(self, batch, index, item):
        text = super()._extend(batch, index, item)
        seen, taken_in = self.recurrent_states.places[item.slot]
        settled = batch.extras[STATE_AFTER][index]
        assert taken_in == batch.extras[STATE_BEFORE][index] <= item.start <= len(seen)
        assert seen[: item.start] == text[: item.start]
        assert max(taken_in, len(text) - self.max_rollback) <= settled <= len(text)
        self.recurrent_states.places[item.slot] = text, settled
        return text


class ScriptedHead(ScriptedModel):
    """Drafts as `logits` would after the text that its cache stands for, in either form of head."""

    def __init__(self, logits, vocab_size, block=0, **limits):
        def after_shifted(cached):  # it never reads a text's first token
            return logits([0, *cached])

        def in_block(cached):  # context ids lie past the vocabulary; a mask drafts for its own position
            return logits([token % vocab_size for token in cached[:-1]])

        super().__init__(in_block if block else after_shifted, vocab_size, **limits)
        self.vocab_size *= 2 if block else 1
        self.head = Head(self, block, max(1, block - 1), 0, vocab_size)


class Letters:
    """Token n is the nth letter."""

    stopped = False

    def push(self, token):
        return chr(ord("a") + token)

    def flush(self, ends_turn=False):
        return ""


class Request:
    def __init__(self):
        self.chunks, self.outcome, self.sequence = [], None, None

    def __call__(self, event):
        assert self.outcome is None
        if isinstance(event, Chunk):
            self.chunks.append(event)
        else:
            self.outcome = event


class Loop:
    """What an Engine puts together, stepped by hand."""

    def __init__(
        self,
        target,
        draft=None,
        *,
        end_tokens=(),
        beside=None,
        max_queue=64,
        budget=None,
        prefix_cache=True,
        disk=None,
        warm=True,
        tokenizers=None,
    ):
        self.target, self.draft, self.end_tokens, self.clock = target, draft, end_tokens, target.clock
        if draft:
            draft.clock = self.clock
        models = list(filter(None, (target, draft)))
        for model in models if budget else ():  # as the loader sizes a cache of so many tokens
            model.context_length = min(model.context_length, budget)
            model.storage.num_blocks = blocks_for(budget, model.storage.block_size) + 1
            model.storage.max_pinned_blocks = model.storage.num_blocks
        target.executor = beside
        self.planner = Planner(target.padded, target.max_batch_tokens, target.max_rollback)
        head = draft.head if isinstance(draft, ScriptedHead) else None
        if warm:
            calibrate(self.planner, target, head or draft, self.clock)
            for model in models:
                model.passes.clear()
                model.texts = [[] for _ in model.texts]
        tiers = {model: DiskTier(disk, str(index)) for index, model in enumerate(models) if disk}
        self.cache = KVCacheManager(target, CachePolicy(prefix_cache, disk=tiers))
        self.round = assemble(
            Resources(self.cache, None if head else draft, tokenizers, head),
            self.planner,
            max_queue,
            self.clock,
            side_by_side=beside is not None,
        )
        self.scheduler = self.round.scheduler

    def step(self):
        loop.step(self.round)

    def submit(self, prompt, *, rng=None, rule=None, boundaries=(), between_messages=None, **options):
        request = Request()
        sampler = Sampler(Options(**options), prompt, self.target.vocab_size, rule, rng, self.end_tokens)
        context = self.target.context_length
        request.sequence = Sequence(
            prompt,
            sampler,
            Letters(),
            self.end_tokens,
            context,
            request,
            self.clock(),
            boundaries,
            between_messages,
        )
        self.scheduler.submit(request.sequence)
        return request

    def pin(self, prompt, public=False, **options):
        """Returns what `KVCacheManager.unpin` takes."""
        sequence = self.submit(prompt, max_tokens=0, **options).sequence
        sequence.pins_prompt, sequence.owner = True, PUBLIC if public else sequence.owner
        return sequence

    def drain(self):
        for _ in range(100_000):
            if not (self.scheduler.running or self.scheduler.waiting):
                return
            self.step()
        raise AssertionError("the loop makes no progress")

    def generate(self, prompt, **options):
        request = self.submit(prompt, **options)
        self.drain()
        if isinstance(request.outcome, Exception):
            raise request.outcome
        return request.outcome


class NoRepeats:
    """A grammar: no token follows itself, and 0 is always followed by 1."""

    def __init__(self, vocab_size):
        self.vocab_size, self.tokens = vocab_size, []

    @staticmethod
    def permits(before, token):
        return not before or (token == 1 if before[-1] == 0 else token != before[-1])

    def allows(self, token):
        return self.permits(self.tokens, token)

    def mask(self):
        return np.array([self.allows(token) for token in range(self.vocab_size)])

    def is_ready(self, patience):
        return True

    def forced(self):
        return 1 if self.tokens[-1:] == [0] else None

    def advance(self, token):
        assert self.allows(token)
        self.tokens.append(token)

    def rewind(self, length):
        assert length <= len(self.tokens)
        del self.tokens[length:]

    def close(self):
        self.tokens = None


class LateMasks(NoRepeats):
    """The mask after one of `slow_tokens` is ready only when it has been asked for `delay` times before."""

    def __init__(self, vocab_size, slow_tokens=(1, 2), delay=2):
        super().__init__(vocab_size)
        self.slow_tokens, self.delay, self.asked, self.forced_waits = slow_tokens, delay, Counter(), 0

    def is_ready(self, patience):
        self.asked[tuple(self.tokens)] += 1
        return self._has_come()

    def mask(self):
        self.forced_waits += not self._has_come()
        return super().mask()

    def _has_come(self):
        is_slow = self.tokens and self.tokens[-1] in self.slow_tokens
        return not is_slow or self.asked[tuple(self.tokens)] > self.delay


def reference_distribution(logits, prompt, generated, options, rule=False):
    """p, written the slow and obvious way, with nothing from the product."""
    logits = [float(value) for value in logits]
    for token in range(len(logits)):
        if token in prompt or token in generated:
            penalty = options.get("repetition_penalty", 1)
            logits[token] *= 1 / penalty if logits[token] > 0 else penalty
        logits[token] -= options.get("frequency_penalty", 0) * generated.count(token)
        logits[token] -= options.get("presence_penalty", 0) * (token in generated)
        logits[token] += options.get("logit_bias", {}).get(token, 0)
    kept = [token for token in range(len(logits)) if not rule or NoRepeats.permits(generated, token)]
    kept.sort(key=lambda token: (-logits[token], token))
    if not options.get("temperature"):
        return {kept[0]: 1.0}
    kept = kept[: options.get("top_k") or None]
    weights = [np.exp((logits[token] - logits[kept[0]]) / options["temperature"]) for token in kept]
    if options.get("top_p", 1) < 1:
        before = np.cumsum([0, *weights[:-1]]) / sum(weights)
        weights = weights[: max(1, int((before < options["top_p"]).sum()))]
    weights = [weight for weight in weights if weight >= options.get("min_p", 0)]
    return {token: weight / sum(weights) for token, weight in zip(kept, weights, strict=False)}
