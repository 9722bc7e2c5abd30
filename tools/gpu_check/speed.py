"""What passes and rounds cost. These only measure: the figures are judged by whoever reads them."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from specdec import Engine
from specdec.backend import LoadedModel
from specdec.backend.cuda.runtime import ON_DEVICE, Stream
from specdec.bundle.outline import read_outline
from specdec.model import Row
from specdec.options import RequestOptions

from .bench import Bench, Figures
from .blueprints import blueprint
from .bundles import Model
from .script import Scripted, random_text, with_errors

WIDTHS = (1, 2, 4, 8, 16, 32, 64)
PROMPT = 256


def passes(bench: Bench, models: list[Model], **settings: Any) -> Figures:
    """Milliseconds for a pass of each width after a short and a long text, and the speed of a prefill."""
    start = time.perf_counter()
    model = bench.decoder(models[0], slots=8, **settings)
    figures: Figures = {"load, s": round(time.perf_counter() - start, 1)}
    figures["read of the weights, ms"] = _rounded(1000 * _bytes_read(bench, models[0]) / _bandwidth(bench))
    figures["guesses verified by token"] = getattr(model, "drafts_by_token", None)
    text, long = random_text(model.vocab_size), bench.scaled(4000)
    prefill = functools.partial(_prefill, model, text[: bench.scaled(2048)])
    figures["prefill, tokens/s"] = round(bench.scaled(2048) / _median_seconds(prefill, 2))
    _prefill(model, text[:long])
    for past in (long, PROMPT):
        rows = {width: [Row(0, past, text[:width], width)] for width in WIDTHS if width <= model.max_logits}
        figures[f"ms after {past} tokens"] = {
            width: _rounded(1000 * _median_seconds(functools.partial(model.forward, row), bench.scaled(15)))
            for width, row in rows.items()
        }
    model.close()
    return figures


def rounds(bench: Bench, models: list[Model], acceptances: tuple[float, ...], **load: Any) -> Figures:
    """One request, and then many. All speed-ups are at a scripted acceptance, with the planner in charge."""
    loaded, settings = bench.models(*models, max_sequences=32, **load)  # type: ignore[call-arg]
    assert loaded.draft is not None
    vocab_size, meters = loaded.target.vocab_size, (loaded.target.meter, loaded.draft.meter)
    text = random_text(vocab_size)
    target, draft = Scripted(loaded.target, text), Scripted(loaded.draft)
    # The script goes by position, so prompts of one length would all meet its errors in the same round.
    prompts = [random_text(vocab_size, bench.scaled(PROMPT - 4 * index), 1 + index) for index in range(32)]

    def alone(engine: Engine, tokens: int = 150, **options: Any) -> Figures:
        """The prompt is in the cache by then, so no prefill counts."""
        engine.generate(prompts[0], max_tokens=bench.scaled(tokens // 4), **options)  # the planner learns
        before = [
            sum(vars(meter)[name] for meter in meters) for name in ("seconds", "uploaded", "downloaded")
        ]
        start = time.perf_counter()
        result = engine.generate(prompts[0], max_tokens=bench.scaled(tokens), **options)
        seconds, count = time.perf_counter() - start, result.stats.rounds
        after = [sum(vars(meter)[name] for meter in meters) for name in ("seconds", "uploaded", "downloaded")]
        busy, up, down = np.subtract(after, before)
        figures = {
            "tokens/s": _rounded(len(result.token_ids) / seconds),
            "tokens a round": _rounded(len(result.token_ids) / count),
            "guesses a round": _rounded(result.stats.drafted / count),
            "round, ms": _rounded(1000 * seconds / count),
            "bytes a round, up and down": [round(up / count), round(down / count)],
        }
        if loaded.side_by_side:
            return figures | {"overlapped rounds": _rounded(result.stats.overlapped_rounds / count)}
        return figures | {"host, ms": _rounded(1000 * (seconds - busy) / count)}

    def together(engine: Engine, count: int, **options: Any) -> float:
        """Tokens a second over all requests, whose prompts are in the cache."""
        engine.generate_batch(prompts[:count], max_tokens=bench.scaled(96), **options)
        start = time.perf_counter()
        results = engine.generate_batch(prompts[:count], max_tokens=bench.scaled(192), **options)
        return _rounded(sum(len(result.token_ids) for result in results) / (time.perf_counter() - start))

    off: RequestOptions = {"temperature": 0, "speculate": "off"}
    on: RequestOptions = {"temperature": 0, "speculate": "auto"}
    with bench.engine(loaded, settings, target=target, draft=draft) as engine:
        figures: Figures = {"reproducible": engine.reproducible, "plain": alone(engine, **off)}
        for acceptance in acceptances:
            draft.text = with_errors(text, acceptance, vocab_size)
            run = figures[f"scripted acceptance {acceptance}"] = alone(engine, 600, **on)
            run["speed-up"] = _rounded(run["tokens/s"] / figures["plain"]["tokens/s"])
        if not loaded.side_by_side:
            draft.text = with_errors(text, 0.7, vocab_size)
            figures["tokens/s by requests: plain, scripted acceptance 0.7"] = {
                count: [together(engine, count, **options) for options in (off, on)] for count in (1, 8, 32)
            }
            if bench.small and bench.provider == "cuda":  # the null driver has no logits to sample from
                return figures
            target.text = draft.text = ()
            figures["untruncated sampling, plain"] = alone(engine, temperature=1, speculate="off")
            figures["untruncated sampling, 4 wrong guesses"] = alone(
                engine, temperature=1, speculate="draft", draft_tokens=4
            )
    return figures


def _prefill(model: LoadedModel, text: list[int]) -> None:
    for start in range(0, len(text), model.max_width):
        model.forward([Row(0, start, text[start : start + model.max_width], 1)])


def _bytes_read(bench: Bench, model: Model) -> int:
    """What a pass must read: every weight but an embedding that the head does not share."""
    opened = bench.bundle(model)
    total = read_outline(opened.path(opened.manifest.target.variants[0].graph)).weight_bytes
    tables = [part for part in blueprint(model[0]).parts.values() if getattr(part, "tied_to", True) is None]
    return total - sum(2 * int(np.prod(getattr(table, "shape", 0))) for table in tables)


def _bandwidth(bench: Bench) -> float:
    """Bytes a second in a large copy, those read and those written together."""
    size = 1 << (22 if bench.small else 30)
    if bench.provider == "cpu":
        source, destination = np.ones((2, size), np.uint8)
        return 2 * size / _median_seconds(lambda: np.copyto(destination, source), 5)
    stream = Stream(0)
    start = stream.allocate(2 * size)

    def copy() -> None:
        for _ in range(4):
            stream.copy(start + size, start, size, ON_DEVICE)
        stream.synchronize()

    seconds = _median_seconds(copy, 5)
    stream.close()
    return 8 * size / seconds


def _median_seconds(action: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
