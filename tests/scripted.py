"""Scripted models, and the decoding loop around them, for tests that run in milliseconds."""

import functools
import time

import numpy as np

from specdec.backend.snapshots import Snapshots
from specdec.core import loop
from specdec.core.kv_cache_manager import KVCacheManager
from specdec.core.sequence import Sequence
from specdec.engine.assembly import assemble
from specdec.model import Head, RollsBackByLength, Scores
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


class ScriptedModel(RollsBackByLength):
    """Has a cache like a real model, and so gives wrong scores if the loop rolls back wrongly."""

    def __init__(self, logits, vocab_size, *, cost=None, top=64, least=1, sleep=0.0, **limits):
        self.logits, self.vocab_size, self.top, self.least, self.sleep = logits, vocab_size, top, least, sleep
        self.cost, self.clock = cost or (lambda width, context: 0.01), Clock()
        self.name, self.context_length, self.slots = "scripted model", 4096, 4
        self.max_rows, self.max_width, self.max_logits = 64, 128, 64
        self.takes_alternatives, self.on_device = least == 1, False
        vars(self).update(limits)
        self.cache, self.scored = [[] for _ in range(self.slots)], vocab_size
        self.passes, self.rows_fetched = [], 0

    def padded(self, width):
        return max(width, self.least)

    def forward(self, rows):
        width = sum(self.padded(len(row.tokens)) + len(row.alternatives) for row in rows)
        assert 0 < len({row.slot for row in rows}) == len(rows) <= self.max_rows
        assert width <= self.max_width
        assert sum(row.num_logits + len(row.alternatives) for row in rows) <= self.max_logits
        self.passes.append(rows)
        self.clock.now += self.cost(width, sum(row.start for row in rows))
        if self.sleep:
            time.sleep(self.sleep)
        logits, temperatures = [], []
        for slot, start, tokens, wanted, temperature, alternatives in rows:
            assert start <= len(self.cache[slot]) and start + len(tokens) <= self.context_length
            assert all(0 <= token < self.vocab_size for token in tokens)
            text = self.cache[slot] = self.cache[slot][:start] + list(tokens)
            logits += [self.logits(text[:end]) for end in range(len(text) - wanted + 1, len(text) + 1)]
            for position, token in alternatives:
                assert self.takes_alternatives and start <= position < len(text) and token < self.vocab_size
                logits.append(self.logits([*text[:position], token]))
            temperatures += [temperature] * (wanted + len(alternatives))
        logits = np.array(logits, float).reshape(-1, self.scored)
        ids = np.argsort(logits, axis=1, kind="stable")[:, ::-1][:, : self.top]  # ties: the highest id first
        shifted = (logits - logits.max(axis=1, keepdims=True)) / np.array(temperatures).reshape(-1, 1)

        def fetch(index):
            self.rows_fetched += 1
            return logits[index]

        return Scores(
            ids, np.take_along_axis(logits, ids, 1), np.exp(shifted).sum(axis=1), fetch, self.on_device
        )

    def copy_prefix(self, source, destination, length):
        assert length <= len(self.cache[source])
        self.cache[destination] = self.cache[source][:length]
        return True

    def release(self, slot):
        self.cache[slot] = []


class StatefulModel(ScriptedModel):
    """Like a hybrid, it has a state that cannot be cut back. A row that starts where none is kept fails."""

    def __init__(self, logits, vocab_size, *, window=4, snapshots=4, **limits):
        super().__init__(logits, vocab_size, **limits)
        self.max_rollback, self.takes_alternatives = window, False
        self.states, self.promises, self.faults = {}, {}, []
        self.snapshots = Snapshots(self, self.slots, snapshots)

    def copy(self, source, destination):
        self.states[destination] = self.states[source]

    def clear(self, place):
        self.states[place] = []

    def resume_point(self, slot, length):
        return self.snapshots.resume_point(slot, length)

    def settle(self, slot, length):
        self.promises[slot] = length

    def snapshot(self, slot):
        self.snapshots.take(slot)

    def forward(self, rows):
        for slot, start, tokens, *_ in rows:
            if self.resume_point(slot, start) != start:
                self.faults.append((slot, start))  # since a drafter's failure is passed over
            self.snapshots.go_back(slot, start)
            self.cache[slot][:start] = self.states[slot][:start]  # so a wrong state gives wrong scores
            end, settled = start + len(tokens), self.snapshots.live[slot].start
            settled = max(settled, end - self.max_rollback, min(self.promises.pop(slot, 0), end))
            self.snapshots.live[slot] = range(settled, end + 1)
            self.states[slot] = self.states[slot][:start] + list(tokens)
        return super().forward(rows)

    def copy_prefix(self, source, destination, length):
        self.snapshots.share(source, destination, length)
        return super().copy_prefix(source, destination, length)

    def release(self, slot):
        self.snapshots.release(slot)
        super().release(slot)


class ScriptedHead(ScriptedModel):
    """Guesses as `logits` would after the text that its cache stands for, in either form of head."""

    def __init__(self, logits, vocab_size, block=0, **limits):
        def after_shifted(cached):  # it never reads a text's first token
            return logits([0, *cached])

        def in_block(cached):  # context ids lie past the vocabulary; a mask's guess is for its own position
            return logits([token % vocab_size for token in cached[:-1]])

        super().__init__(in_block if block else after_shifted, vocab_size, **limits)
        self.vocab_size *= 2 if block else 1
        self.head = Head(self, lambda slot, alternative: None, block, max(1, block - 1), 0, vocab_size)


class Letters:
    """Token n is the nth letter."""

    stopped = False

    def push(self, token):
        return chr(ord("a") + token)

    def flush(self):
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
        budget=10**9,
        warm=True,
        tokenizers=None,
    ):
        self.target, self.draft, self.end_tokens, self.clock = target, draft, end_tokens, target.clock
        if draft:
            draft.clock = self.clock
        self.planner = Planner(target.padded, target.max_width, target.max_rollback)
        head = draft.head if isinstance(draft, ScriptedHead) else None
        if warm:
            calibrate(self.planner, target, head or draft, self.clock)
            for model in filter(None, (target, draft)):
                model.passes.clear()
        self.cache = KVCacheManager(target, budget)
        self.round = assemble(
            Resources(self.cache, None if head else draft, tokenizers, head),
            self.planner,
            max_queue,
            self.clock,
            beside,
        )
        self.scheduler = self.round.scheduler

    def step(self):
        loop.step(self.round)

    def submit(self, prompt, *, chance=None, rule=None, **options):
        request = Request()
        sampler = Sampler(Options(**options), prompt, self.target.vocab_size, rule, chance, self.end_tokens)
        request.sequence = Sequence(
            prompt, sampler, Letters(), self.end_tokens, self.target.context_length, request, self.clock()
        )
        self.scheduler.submit(request.sequence)
        return request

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
