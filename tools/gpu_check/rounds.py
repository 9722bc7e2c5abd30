"""What an engine makes of a drafter at a scripted acceptance, with the default settings."""

import gc
import time
from collections import Counter
from typing import Any

import numpy as np

from .bench import Bench, Failure, Figures, at_least, rounded
from .bundles import Model
from .internals import ScriptedEngine
from .script import acceptance_for, random_text

PROMPT = 260
"""Just over one block, so that a repeated prompt leaves almost nothing to prefill."""
CHAIN = 7
TOKENS_A_ROUND = 3.5
"""About what is published for EAGLE-3 beside Llama 3.1 8B, with a chain of 7."""
_DRAFT_ACCEPTANCE = 0.7


class Requests:
    """Times greedy requests whose prompts are in the cache. Each gets a text that no earlier one had."""

    def __init__(self, bench: Bench, loaded: ScriptedEngine) -> None:
        self._bench, self._loaded = bench, loaded
        self._prompts = [random_text(loaded.vocab_size, bench.scaled(PROMPT), seed) for seed in range(32)]

    def measure(self, count: int, tokens: int, acceptance: float | None, **options: Any) -> Figures:
        """`count` requests at once. An `acceptance` of None leaves the models their own choices."""
        # A request that waited for a slot would get the text of the one before it.
        count = min(count, self._loaded.engine.max_sequences)
        tokens = self._bench.scaled(tokens)
        self._run(count, max(2, tokens // 3), acceptance, options)  # The planner learns the costs.
        return self._run(count, tokens, acceptance, options)

    def plain(self, count: int, tokens: int = 150) -> Figures:
        return self.measure(count, tokens, _DRAFT_ACCEPTANCE, speculate="off")

    def _run(self, count: int, tokens: int, acceptance: float | None, options: dict[str, Any]) -> Figures:
        loaded, script = self._loaded, self._loaded.script
        script.target = script.drafter = ()
        if acceptance is not None:
            length = PROMPT + tokens + 64  # A block of draft tokens can reach past the answer's end.
            script.write(loaded.vocab_size, acceptance, loaded.engine.max_sequences, length)
        script.seconds = 0
        gc.collect()  # Otherwise the garbage of loading could be collected within the timed run.
        before, start = loaded.usage(), time.perf_counter()
        results = loaded.engine.generate_batch(self._prompts[:count], max_tokens=tokens, **options)
        seconds = time.perf_counter() - start
        busy, uploaded, downloaded = np.subtract(loaded.usage(), before)

        made = sum(len(result.token_ids) for result in results)
        rounds = sum(result.stats.rounds for result in results)
        accepted = sum((Counter(result.stats.accepted_by) for result in results), Counter[str]())
        figures: Figures = {
            "tokens/s": rounded(made / seconds),
            "tokens a round": rounded(made / rounds),
            "draft tokens a round": rounded(sum(result.stats.drafted for result in results) / rounds),
            "accepted, by drafter": dict(accepted),
        }
        if count > 1:
            return figures | {"requests at once": count}
        figures["round, ms"] = rounded(1000 * seconds / rounds)
        figures["bytes a round, up and down"] = [round(uploaded / rounds), round(downloaded / rounds)]
        if loaded.side_by_side:
            return figures | {"overlapped rounds": rounded(results[0].stats.overlapped_rounds / rounds)}
        return figures | {"host, ms": rounded(1000 * (seconds - busy - script.seconds) / rounds)}


def with_a_head(bench: Bench, models: list[Model], **load: Any) -> Figures:
    """One, 8 and 32 requests against plain decoding. The planner chooses the length of each draft."""
    loaded, acceptance = bench.engine(models, **load), acceptance_for(TOKENS_A_ROUND, CHAIN)
    requests = Requests(bench, loaded)
    with loaded.engine:
        figures = _about(loaded) | {"scripted acceptance": acceptance}
        figures["1 request"] = _against_plain(requests, 1, acceptance)
        chain = requests.measure(1, 600, acceptance, speculate="head", draft_tokens=CHAIN)
        figures[f"1 request, a fixed chain of {CHAIN}"] = chain
        if not chain["accepted, by drafter"].get("head"):
            raise Failure("no draft token of the head was accepted", figures)
        for count in (8, 32):
            figures[f"{count} requests"] = _against_plain(requests, count, acceptance)
    return figures | {"goals": bench.judged(goals(figures, models[0][1].bits))}


def goals(figures: Figures, bits: int = 16) -> list[Figures]:
    """The figures of `with_a_head`, against what specdec aims for with an 8B on an H100."""
    alone = figures["1 request"]
    rows = [
        at_least("1 request, times plain", alone["speed-up"], 2.3),
        at_least("1 request, tokens/s", alone["speculative"]["tokens/s"], 450 if bits == 16 else 700),
    ]
    for count in (8, 32):
        batch = figures[f"{count} requests"]
        row = at_least(f"{count} requests, times plain", batch["speed-up"], 1.3)
        if (at_once := batch["plain"].get("requests at once", 1)) < count:
            row |= {"measure": f"{row['measure']} (only {at_once} fit)", "met": False}
        rows.append(row)
    host = alone["speculative"]["host, ms"]
    return [
        *rows,
        {"measure": "host time a round, ms", "measured": host, "goal": "under 0.3", "met": host < 0.3},
    ]


def with_a_draft_model(bench: Bench, models: list[Model], thorough: bool = False, **load: Any) -> Figures:
    """One request against plain decoding. `thorough` adds more acceptances, batches and sampling."""
    loaded = bench.engine(models, **load)
    requests = Requests(bench, loaded)
    with loaded.engine:
        figures = _about(loaded)
        for acceptance in (0.5, 0.9, _DRAFT_ACCEPTANCE) if thorough else (_DRAFT_ACCEPTANCE,):
            figures[f"scripted acceptance {acceptance}"] = _against_plain(requests, 1, acceptance)
        for count in (8, 32) if thorough else ():
            name = f"{count} requests, scripted acceptance {_DRAFT_ACCEPTANCE}"
            figures[name] = _against_plain(requests, count, _DRAFT_ACCEPTANCE)
        # A small run on CUDA is a rehearsal on the null driver, which has no logits to sample from.
        if thorough and not (bench.small and bench.on_gpu):
            figures["untruncated sampling, plain"] = requests.measure(
                1, 150, None, temperature=1, speculate="off"
            )
            figures["untruncated sampling, 4 rejected draft tokens"] = requests.measure(
                1, 150, None, temperature=1, speculate="draft", draft_tokens=4
            )
    return figures


def _about(loaded: ScriptedEngine) -> Figures:
    engine = loaded.engine
    return {
        "paged": loaded.paged,
        "kernel": engine.kernel,
        "slots": engine.max_sequences,
        "context": engine.context_length,
        "reproducible": engine.reproducible,
    }


def _against_plain(requests: Requests, count: int, acceptance: float) -> Figures:
    plain = requests.plain(count, 150 if count == 1 else 192)
    speculative = requests.measure(count, 600 if count == 1 else 192, acceptance)
    speed_up = rounded(speculative["tokens/s"] / plain["tokens/s"])
    return {"plain": plain, "speculative": speculative, "speed-up": speed_up}
