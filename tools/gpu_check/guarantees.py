"""Whether an engine keeps two promises on this provider: the same text, and its memory limit."""

from typing import Any

from . import card
from .bench import OURS, Bench, Failure, Figures
from .bundles import Model
from .internals import bytes_beside_the_cache
from .script import random_text, with_errors
from .shapes import CONTEXT

_SAMPLINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "seeded": {"temperature": 1, "seed": 1},
}


def same_text(bench: Bench, models: list[Model], **load: Any) -> Figures:
    """Neither draft tokens nor neighbours change a token or a log probability.

    Our operators must keep this under the defaults, and the built-in ones with `reproducible=True`.
    """
    if load.get("cuda_kernel") is False or OURS not in bench.operators(models[0]):
        load["reproducible"] = True
    requests = 4 if bench.small else 32
    loaded = bench.engine(models, max_sequences=requests, max_context=CONTEXT, **load)
    prompt, other = (random_text(loaded.vocab_size, bench.scaled(4000), seed) for seed in (2, 3))
    prompts = [other[index : index + 77 + 37 * index] for index in range(requests)]
    prompts[1] = prompt
    figures: Figures = {"prompt": len(prompt), "requests": requests, "kernel": loaded.engine.kernel, **load}
    with loaded.engine as engine:
        for name, sampling in _SAMPLINGS.items():
            options: dict[str, Any] = sampling | {"max_tokens": bench.scaled(200), "logprobs": 1}
            plain = engine.generate(prompt, speculate="off", cache_key=f"{name} plain", **options)
            loaded.script.drafter = [with_errors(prompt + plain.token_ids, 0.7, loaded.vocab_size)]
            drafting: dict[str, Any] = options | {"speculate": "draft", "draft_tokens": 4}
            alone = engine.generate(prompt, **drafting)
            together = engine.generate_batch(prompts, cache_key=name, **drafting)[1]
            figures[name] = {
                "tokens": len(plain.token_ids),
                "accepted draft tokens": alone.stats.accepted,
                "same": plain.logprobs == alone.logprobs == together.logprobs,
                "plain tokens/s": round(plain.stats.tokens_per_second, 1),
                "first token, ms": round(1000 * plain.stats.time_to_first_token),
            }
        if not engine.reproducible:
            raise Failure("the engine is not reproducible", figures)
    if not all(figures[name]["same"] for name in _SAMPLINGS):
        raise Failure("the text changed", figures)
    return figures


def memory_limit(bench: Bench, models: list[Model]) -> Figures:
    """Under a limit a little above the models' needs, more requests than fit all end, within the limit."""
    opened = bench.bundle(*models)
    bytes_per_token = sum(entry.variants[0].cache.bytes_per_token for entry in opened.manifest.models)
    limit = bench.scaled(24_000) * bytes_per_token
    if bench.on_gpu:
        limit += bytes_beside_the_cache(opened, bench.provider, bench.scaled(4096))
    before = card.free_memory() if bench.on_gpu else 0
    loaded = bench.engine(models, memory_limit=limit, max_context=bench.scaled(4096))
    prompts = [random_text(loaded.vocab_size, bench.scaled(2000), seed) for seed in range(16)]
    loaded.script.target = loaded.script.drafter = [random_text(loaded.vocab_size)]
    with loaded.engine as engine:
        results = engine.generate_batch(
            prompts, max_tokens=8, temperature=0, speculate="draft", draft_tokens=3
        )
        figures = {
            "limit, MB": limit >> 20,
            "tokens in the cache": loaded.cache_tokens,
            "slots": engine.max_sequences,
        }
        used = before - card.free_memory() if bench.on_gpu else 0
    if bench.on_gpu:
        figures |= {"used, MB": used >> 20, "left after closing, MB": (before - card.free_memory()) >> 20}
    if used > limit or any(len(result.token_ids) != 8 for result in results):
        raise Failure("it took more than the limit" if used > limit else "a request was cut short", figures)
    return figures
