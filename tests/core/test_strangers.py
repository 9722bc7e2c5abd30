"""Invariant 7, by comparison: two engines get the same traffic but for one message, and answer others alike.

The traffic is full of guesses at that message. On one engine they are right up to some token, and on the
other they are wrong from the first.
"""

import contextlib

import numpy as np
import pytest

from core.test_prefixes import text
from scripted import Loop, ScriptedHead, ScriptedModel, StatefulModel, random_logits
from specdec.kv_cache import DiskCache

SYSTEM, CLOSING = text(27, 1), [5, 5, 5]
SECRET = text(60, 2)
OTHER_SECRET = [(token + 1) % 6 for token in SECRET]
FORGETFUL = random_logits(6, 0, memory=3)
"""After `CLOSING` it gives one answer, so that only the cache could show what came before."""

MODELS = {
    "plain": lambda: [ScriptedModel(FORGETFUL, 6, context_length=160)],
    "hybrid": lambda: [StatefulModel(FORGETFUL, 6, context_length=160, snapshots=6)],
    "draft": lambda: [ScriptedModel(FORGETFUL, 6, context_length=160), ScriptedModel(FORGETFUL, 6)],
    "head": lambda: [ScriptedModel(FORGETFUL, 6, context_length=160), ScriptedHead(FORGETFUL, 6)],
}
DRAFTING = {name: {"speculate": name, "draft_tokens": 2} for name in ("draft", "head")}
"""Not prompt lookup, by which the stranger's own speed depends on the stranger's own text."""


def chat(message):
    ends = [len(SYSTEM), len(SYSTEM) + len(message) + 1]
    return {"prompt": SYSTEM + message + CLOSING, "boundaries": ends, "between_messages": ends}


def probe(rng):
    """A guess, as a chat or as a raw prompt, or else a text that only takes up room."""
    guess = SECRET[: rng.integers(1, len(SECRET))] + text(rng.choice([0, 0, 30]), rng.integers(3))
    kind = rng.choice([chat(guess), {"prompt": SYSTEM + guess}, {"prompt": text(70, rng.integers(99))}])
    return kind | {"max_tokens": int(rng.choice([0, 1, 12])), "prompt_logprobs": rng.choice([0, *[None] * 5])}


def replies(secret, seed, models, budget, folder, public):
    """All that the other callers are told, with the time that it took."""
    rng = np.random.default_rng(seed)
    probes = [probe(rng) for _ in range(12)]
    seen = []
    for _ in range(2 if folder else 1):  # with a restart
        with contextlib.closing(DiskCache(folder, 1 << 20)) if folder else contextlib.nullcontext() as disk:
            loop = Loop(*MODELS[models](), budget=budget, disk=disk)
            if public:
                loop.pin(SYSTEM[:20], public=True)
                loop.drain()
            for turn in range(16):
                options = {"anonymous": True, "speculate": "off"} | DRAFTING.get(models, {})
                requests = [loop.submit(**probes[i], **options) for i in rng.integers(12, size=turn % 3)]
                if turn % 5 == 2:
                    victim = loop.submit(**chat(secret), max_tokens=int(rng.integers(20)), **options)
                    requests.append(loop.submit(**probes[rng.integers(12)], **options))
                    for _ in range(rng.integers(8)):
                        loop.step()
                    if rng.random() < 0.5 and victim.sequence in loop.scheduler.running:
                        loop.scheduler._preempt(victim.sequence)
                    victim.sequence.cancelled = rng.random() < 0.3
                loop.drain()
                if disk:
                    disk.flush()
                seen += [(request.chunks, request.outcome) for request in requests]
            seen.append(
                [[(i.start, len(i.tokens)) for i in inputs] for inputs in (loop.draft or loop.target).passes]
            )
    return seen


@pytest.mark.parametrize("models", MODELS)
@pytest.mark.parametrize("budget", [None, 300], ids=["roomy", "evicting"])
@pytest.mark.parametrize("extra", ["", "disk", "public"])
def test_no_reply_depends_on_how_much_of_a_strangers_message_is_guessed(tmp_path, models, budget, extra):
    for seed in range(2):
        first, second = (
            replies(
                secret,
                seed,
                models,
                budget,
                extra == "disk" and tmp_path / f"{seed}-{name}",
                extra == "public",
            )
            for name, secret in enumerate((SECRET, OTHER_SECRET))
        )
        assert first == second, seed
