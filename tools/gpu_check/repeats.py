"""Whether the same pass gives the same bits: replayed, repeated, and after its loading thread has ended."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from specdec.errors import ProviderError

from .bench import BUILT_IN, Bench, Failure, Figures
from .bundles import Model
from .card import HostProgram
from .internals import BareModel, Input
from .logits import LENGTH, LIMITS, Logits, Pass, checked_logits, errors, every_kind_of_pass
from .script import random_text


def _modes(bench: Bench, model: Model) -> dict[str, dict[str, Any]]:
    """Our operators if they run here, and the built-in ones at full speed and with `reproducible=True`."""
    operators = bench.operators(model)
    built_in = operators.pop(BUILT_IN)
    return operators | {"fast": built_in, "reproducible": built_in | {"reproducible": True}}


def replays(bench: Bench, models: list[Model], host_program: bool = True) -> Figures:
    """Replays have the bits of plain runs, on another thread, while a host program uses CUDA too."""
    neighbour = HostProgram()
    differing: dict[str, list[str]] = {}
    if host_program and bench.on_gpu:
        neighbour.start()
    try:
        for mode, settings in _modes(bench, models[0]).items():
            replay, second_replay = _twice(bench, models[0], graph_capture=True, **settings)
            plain, second_plain = _twice(bench, models[0], graph_capture=False, **settings)
            differing[f"{mode}, replay against plain"] = _differing(replay, plain)
            differing[f"{mode}, replay against replay"] = _differing(replay, second_replay)
            differing[f"{mode}, plain against plain"] = _differing(plain, second_plain)
    finally:
        neighbour.stop()
    figures = {"passes": len(replay), "differing": differing, "calls of the host program": neighbour.calls}
    faults = [f"{label}: {passes[0]}" for label, passes in differing.items() if passes]
    if neighbour.error or faults:
        raise Failure(neighbour.error or faults[0], figures)
    return figures


def one_pass_many_times(bench: Bench, models: list[Model]) -> Figures:
    """How many of 100 runs of one pass differ from the first. A kernel that adds in any order shows here.

    That is a failure unless the runtime knows of it, and so refuses `reproducible=True`.
    """
    figures: Figures = {}
    faults = []
    for model in models:
        counts: dict[str, int] = {}
        refusal = {}
        for mode, settings in _modes(bench, model).items():
            try:
                loaded = bench.bare_model(model, context_length=LENGTH, **settings)
            except ProviderError as error:
                if "cannot run with reproducible=True" not in str(error):
                    raise
                refusal[mode] = str(error)
                continue
            for num_tokens in (1, 8, 32):
                inputs = [Input(0, 0, random_text(loaded.vocab_size, num_tokens), num_tokens)]
                first, *others = (checked_logits(loaded, inputs) for _ in range(100))
                counts[f"{mode}, {num_tokens} tokens"] = sum(not _same_bits(first, other) for other in others)
            loaded.close()
        precision = model[1].precision
        figures[precision] = counts | refusal
        faults += [
            f"{n} of 99 repeats differ ({label}, {precision})"
            for label, n in counts.items()
            if n and not refusal
        ]
    if faults:
        raise Failure(faults[0], figures)
    return figures


def after_the_loading_thread(bench: Bench, models: list[Model]) -> Figures:
    """Captured graphs still work when the thread that loaded them has ended, and taken its cuDNN plans."""
    largest = 0.0
    for settings in bench.operators(models[0]).values():
        with ThreadPoolExecutor(1) as thread:
            orphan = thread.submit(_load, bench, models[0], **settings).result()
        # The second model is loaded before the first runs, so that it takes any memory that the thread freed.
        usual = _load(bench, models[0], **settings)
        pairs = zip(_run(orphan), _run(usual), strict=True)
        largest = max(largest, *(max(errors(found.logits, right.logits)) for found, right in pairs))
        orphan.close()
        usual.close()
    figures = {"largest error": largest}
    if figures["largest error"] > LIMITS["float16"]:
        raise Failure("wrong logits after the loading thread ended", figures)
    return figures


def _load(bench: Bench, model: Model, **settings: Any) -> BareModel:
    # Left open, the form of attention is chosen by timing, and two loads could choose differently.
    return bench.bare_model(model, slots=3, context_length=LENGTH, drafts_by_token=True, **settings)


def _run(model: BareModel) -> list[Pass]:
    return list(every_kind_of_pass(model, [random_text(model.vocab_size, LENGTH)] * 3))


def _twice(bench: Bench, model: Model, **settings: Any) -> list[list[Pass]]:
    loaded = _load(bench, model, **settings)
    with ThreadPoolExecutor(1) as elsewhere:
        runs = list(elsewhere.map(_run, [loaded] * 2))
    loaded.close()
    return runs


def _same_bits(first: Logits, second: Logits) -> bool:
    return first.tobytes() == second.tobytes() and not np.isnan(first).any()


def _differing(first: list[Pass], second: list[Pass]) -> list[str]:
    """A line for each pass that differs. Passes are counted from 1."""
    lines = []
    for number, (one, other) in enumerate(zip(first, second, strict=True), 1):
        if not _same_bits(one.logits, other.logits):
            shape = " and ".join(f"{len(each.tokens)} tokens after {each.start}" for each in one.inputs)
            gap = np.abs(one.logits - other.logits).max()
            fault = "has invalid logits" if np.isnan(gap) else f"differs by up to {gap:.2g}"
            lines.append(f"pass {number} ({one.stage}, {shape}) {fault}")
    return lines
