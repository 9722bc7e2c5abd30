"""Whether a real checkpoint answers under the default settings, with the tokens that the CPU gives.

python -m tools.gpu_check.real BUNDLE FILE        records the CPU's answers, as tools.gpu_kit does
"""

import argparse
import json
import math
from pathlib import Path
from typing import NamedTuple

from specdec import Engine

from .bench import Bench, Failure, Figures, rounded

AGREEMENT = 0.9
"""The least share of the tokens that must be the CPU's first choice after the same text."""
NEAR_TIE = 0.75
"""How far below that choice the CPU may put any other token, in log probability."""

_TOKENS = 48
_LOG = " ".join(f"On day {day} the ship sailed {3 * day + 40} miles to the west." for day in range(1, 21))
_QUESTIONS = (
    "Why is the sea salty?",
    "Write a Python function that reverses a string.",
    # This one is longer than a block of the cache, and gives prompt lookup something to draft.
    f"{_LOG}\nRepeat the text above, word for word.",
)


class Recorded(NamedTuple):
    """The CPU's greedy answer to one question."""

    prompt: list[int]
    token_ids: list[int]
    candidates: list[list[tuple[int, float]]]
    """For each position, the likeliest tokens with their log probabilities, the best first."""


def record(bundle: Path, cache_dir: Path | None = None) -> list[Recorded]:
    """The CPU provider takes the bundle's CPU graph if it has one, and otherwise its CUDA graph."""
    with Engine.load(bundle, provider="cpu", cache_dir=cache_dir, reproducible=False) as engine:
        prompts = [engine.tokenize([{"role": "user", "content": question}]) for question in _QUESTIONS]
        prompts = [prompt[_TOKENS - engine.context_length :] for prompt in prompts]  # for a short context
        results = engine.generate_batch(
            prompts, max_tokens=_TOKENS, temperature=0, speculate="off", logprobs=10
        )
    return [
        Recorded(prompt, result.token_ids, [list(token.top) for token in result.logprobs or ()])
        for prompt, result in zip(prompts, results, strict=True)
    ]


def answers(bench: Bench, _: object) -> Figures:
    """Greedy answers to each question alone, and then to all at once from their cached prefixes."""
    assert bench.real_bundle
    cache_dir = bench.work / "cache"
    if bench.recorded_answers:
        expected = [Recorded(*each) for each in json.loads(bench.recorded_answers.read_bytes())]
    else:
        expected = record(bench.real_bundle, cache_dir)
    provider = "auto" if bench.on_gpu else "cpu"
    with Engine.load(bench.real_bundle, provider=provider, cache_dir=cache_dir) as engine:
        figures: Figures = {"model": engine.manifest.target.source, "provider": engine.provider}
        figures |= {"kernel": engine.kernel, "reproducible": engine.reproducible}
        if engine.provider != bench.provider:
            raise Failure(f"the default provider is {engine.provider}, not {bench.provider}", figures)
        results = [engine.generate(each.prompt, max_tokens=_TOKENS, temperature=0) for each in expected]
        gaps = [gap for each in expected for gap in _differences(engine, [each])]
        gaps += _differences(engine, expected)

    total, largest = 2 * sum(len(each.token_ids) for each in expected), max(gaps, default=0)
    figures |= {
        "answers": [result.text for result in results],
        "tokens/s": [rounded(result.stats.tokens_per_second) for result in results],
        "accepted draft tokens": sum(result.stats.accepted for result in results),
        "tokens compared": total,
        "tokens that differ from the CPU's": len(gaps),
        "largest gap in log probability": rounded(largest)
        if largest < math.inf
        else "beyond the CPU's top 10",
    }
    if not total or len(gaps) > (1 - AGREEMENT) * total or largest > NEAR_TIE:
        reason = f"{len(gaps)} of {total} tokens differ from the CPU's, with a gap of up to {largest:.2f}"
        raise Failure(reason, figures)
    return figures


def _differences(engine: Engine, expected: list[Recorded]) -> list[float]:
    """For each token that is not the CPU's, how far below its own choice the CPU puts it.

    After a difference the request goes on from the CPU's token, so one near tie does not spoil the rest.
    """
    gaps: list[float] = []
    pending = [(answer, 0) for answer in expected]
    while pending := [(answer, start) for answer, start in pending if start < len(answer.token_ids)]:
        prompts = [answer.prompt + answer.token_ids[:start] for answer, start in pending]
        most = max(len(answer.token_ids) - start for answer, start in pending)
        results = engine.generate_batch(prompts, max_tokens=most, temperature=0)
        resumed = []
        for (answer, start), result in zip(pending, results, strict=True):
            found = dict(enumerate(result.token_ids, start))
            for position in range(start, len(answer.token_ids)):
                if found.get(position) != answer.token_ids[position]:
                    candidates = answer.candidates[position]
                    gaps.append(candidates[0][1] - dict(candidates).get(found.get(position, -1), -math.inf))
                    resumed.append((answer, position + 1))
                    break
        pending = resumed
    return gaps


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_check.real", description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("file", type=Path)
    arguments = parser.parse_args()
    arguments.file.write_text(json.dumps(record(arguments.bundle)), encoding="utf-8")
