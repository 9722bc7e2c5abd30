"""What single passes cost. These only measure: the figures are judged by whoever reads them."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from . import card
from .bench import Bench, Figures, rounded
from .blueprints import blueprint
from .bundles import Model
from .internals import BareModel, Input, weight_bytes
from .script import random_text
from .shapes import CONTEXT, LONG_CONTEXT

_NUM_TOKENS = (1, 2, 4, 8, 16, 32, 64)
_SHORT_TEXT = 256


def by_size(bench: Bench, models: list[Model], **settings: Any) -> Figures:
    """Milliseconds for a pass of each size after a short and a long text, and the speed of a prefill."""
    settings = {"slots": 8, "context_length": CONTEXT} | settings
    start = time.perf_counter()
    model = bench.bare_model(models[0], **settings)
    figures: Figures = {"load, s": round(time.perf_counter() - start, 1), "context": model.context_length}
    figures["read of the weights, ms"] = rounded(1000 * _bytes_read(bench, models[0]) / _bandwidth(bench))
    figures["draft tokens verified by token"] = model.drafts_by_token
    text, long = random_text(model.vocab_size), bench.scaled(4000)
    prefill = functools.partial(_prefill, model, text[: bench.scaled(2048)])
    figures["prefill, tokens/s"] = round(bench.scaled(2048) / _median_seconds(prefill, 2))
    _prefill(model, text[:long])
    for past in (long, _SHORT_TEXT):
        times = figures[f"ms after {past} tokens"] = {}
        for size in (size for size in _NUM_TOKENS if size <= model.max_logits):
            run = functools.partial(model.forward, [Input(0, past, text[:size], size)])
            times[size] = rounded(1000 * _median_seconds(run, bench.scaled(15)))
    model.close()
    return figures


def by_context(bench: Bench, models: list[Model]) -> Figures:
    """The contiguous cache at two capacities. Flash attention may split its work by capacity, not length."""
    contexts = (CONTEXT // 8, CONTEXT) if bench.small else (CONTEXT, LONG_CONTEXT)
    short, long = (
        by_size(bench, models, paged_cache=False, slots=1, context_length=context) for context in contexts
    )
    key = f"ms after {bench.scaled(4000)} tokens"
    lost = rounded(long[key][1] - short[key][1])
    return {"short context": short, "long context": long, f"one token, more {key}": lost}


def _prefill(model: BareModel, text: list[int]) -> None:
    for start in range(0, len(text), model.max_batch_tokens):
        model.forward([Input(0, start, text[start : start + model.max_batch_tokens], 1)])


def _bytes_read(bench: Bench, model: Model) -> int:
    """What a pass must read: every weight but an embedding that the LM head does not share."""
    tables = [part for part in blueprint(model[0]).parts.values() if getattr(part, "tied_to", True) is None]
    unread = sum(2 * int(np.prod(getattr(table, "shape", 0))) for table in tables)
    return weight_bytes(bench.bundle(model)) - unread


def _bandwidth(bench: Bench) -> float:
    """Bytes a second in a large copy, those read and those written together."""
    size = 1 << (22 if bench.small else 30)
    if bench.on_gpu:
        return 2 * size / card.copy_seconds(size)
    source, destination = np.ones((2, size), np.uint8)
    return 2 * size / _median_seconds(lambda: np.copyto(destination, source), 5)


def _median_seconds(action: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])
