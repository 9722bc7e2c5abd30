"""What single passes cost. These only measure: a missed goal is no failure."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from . import card
from .bench import BUILT_IN, OURS, Bench, Figures, at_least, at_most, rounded
from .blueprints import blueprint
from .bundles import Model
from .internals import BareModel, Input, weight_bytes
from .script import random_text
from .shapes import CONTEXT, LONG_CONTEXT

_NUM_TOKENS = (1, 2, 4, 8, 16, 32, 64)
_SHORT_TEXT = 256
_READ = "read of the weights, ms"
_READ_GOALS = {"fp16": 1.15, "int8": 1.25}


def by_size(bench: Bench, models: list[Model], **settings: Any) -> Figures:
    """Milliseconds for a pass of each size after a short and a long text, and the speed of a prefill."""
    return _in_turns(bench, models[0], {"": settings})[""]


def of_both_operators(bench: Bench, models: list[Model]) -> Figures:
    """The same for our operators and for ONNX Runtime's, which take turns."""
    figures: Figures = _in_turns(bench, models[0], bench.operators(models[0]))
    precision = models[0][1].precision
    if OURS in figures and models[0] == bench.target(precision) and precision in _READ_GOALS:
        figures["goals"] = bench.judged(goals(figures, _READ_GOALS[precision]))
    return figures


def goals(figures: Figures, times_the_read: float) -> list[Figures]:
    """The figures of `of_both_operators`, against what specdec aims for with an 8B on an H100."""
    ours, times = figures[OURS], figures[OURS][f"ms after {_SHORT_TEXT} tokens"]
    prefill = ours["prefill, tokens/s"] / figures[BUILT_IN]["prefill, tokens/s"]
    return [
        at_most("a pass of 1, times the read of the weights", times[1] / ours[_READ], times_the_read),
        at_most("a pass of 16, times a pass of 1", times[16] / times[1], 1.1),
        at_least("prefill, times that of the built-in operators", prefill, 0.7),
    ]


def _in_turns(bench: Bench, model: Model, contenders: dict[str, dict[str, Any]]) -> dict[str, Figures]:
    """`contenders` has the settings of each."""
    read = rounded(1000 * _bytes_read(bench, model) / _bandwidth(bench))
    loaded: dict[str, BareModel] = {}
    figures: dict[str, Figures] = {}
    for name, settings in contenders.items():
        start = time.perf_counter()
        sizes: dict[str, Any] = {"slots": 8, "context_length": CONTEXT}
        loaded[name] = bench.bare_model(model, **sizes | settings)
        figures[name] = {
            "load, s": round(time.perf_counter() - start, 1),
            "context": loaded[name].context_length,
            _READ: read,
            "draft tokens verified by token": loaded[name].drafts_by_token,
        }

    def seconds(action: Callable[..., object], argument: object, repeats: int) -> dict[str, float]:
        return _median_seconds(
            {n: functools.partial(action, each, argument) for n, each in loaded.items()}, repeats
        )

    first = next(iter(loaded.values()))
    text, prompt, long = random_text(first.vocab_size), bench.scaled(2048), bench.scaled(4000)
    for name, taken in seconds(_prefill, text[:prompt], 2).items():
        figures[name]["prefill, tokens/s"] = round(prompt / taken)
    for each in loaded.values():
        _prefill(each, text[:long])
    for past in (long, _SHORT_TEXT):
        for size in (size for size in _NUM_TOKENS if size <= first.max_logits):
            inputs = [Input(0, past, text[:size], size)]
            for name, taken in seconds(BareModel.forward, inputs, bench.scaled(15)).items():
                figures[name].setdefault(f"ms after {past} tokens", {})[size] = rounded(1000 * taken)
    for each in loaded.values():
        each.close()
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
    return 2 * size / _median_seconds({"copy": lambda: np.copyto(destination, source)}, 5)["copy"]


def _median_seconds(actions: dict[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """The actions take turns. The first turn only warms up."""
    times: dict[str, list[float]] = {name: [] for name in actions}
    for _ in range(1 + repeats):
        for name, action in actions.items():
            start = time.perf_counter()
            action()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each[1:]) for name, each in times.items()}
