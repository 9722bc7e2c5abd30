"""Whether the provider computes the right logits, and the engine the right text."""

import ctypes
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specdec.backend import PROVIDERS, LoadedModel
from specdec.backend.cuda.runtime import TO_HOST, CudaError, cudart, free_memory
from specdec.bundle import PAGED_GRAPH, Precision
from specdec.engine.sizing import footprint
from specdec.model import Row
from specdec_export.plan.builds import Build

from .bench import Bench, Failure, Figures
from .blueprints import has_experts
from .bundles import Model
from .script import Scripted, random_text, with_errors

Logits = NDArray[np.float32]

LIMITS = {"float16": 0.02, "bfloat16": 0.12}
"""The largest error of any position, as a share of the logits' spread: several times what rounding gives."""
BUILDS = [
    Build("cuda", "fp16"),
    Build("cuda", "bf16"),
    *(Build("cuda", bits, trained_in=kind) for bits in ("int8", "int4") for kind in LIMITS),  # type: ignore[arg-type]
]
TENSORRT_BUILDS = [Build("tensorrt", "fp16")]
"""TensorRT's graph, on this provider. That shows the graph and its driving right, and nothing of TensorRT."""
_LENGTH = 640
_FORMS: dict[str, dict[str, Any]] = {
    "paged by token": {"drafts_by_token": True},
    "paged by row": {"drafts_by_token": False},
    "contiguous": {"paged_cache": False},
}


def reference_of(model: Model) -> Model:
    """The same weights, rounded alike, in a graph with fp32 activations and no padded batch."""
    name, build = model
    if name == "llama4_text":  # its chunks need the padded batch, which only a graph in 16 bits has
        return name, next(b for b in BUILDS if b.bits == build.bits and b.dtype == "float16")
    precision: Precision = build.precision if build.quantized else "fp32"
    return name, Build("webgpu", precision)


def logits(bench: Bench, models: list[Model]) -> Figures:
    """The largest error at each stage, against the CPU provider, with each cache that the provider has.

    With experts it is the median: where two nearly tie, rounding picks the other, which is far off.
    """
    figures: Figures = {}
    faults = []
    for model in models:
        build = model[1]
        has_paged = any(file.endswith(PAGED_GRAPH) for file in bench.bundle(model).manifest.files)
        paged, summary = (
            PROVIDERS[bench.provider].paged and has_paged,
            np.median if has_experts(model[0]) else np.max,
        )
        reference = bench.decoder(reference_of(model), "cpu", threads=1, context_length=_LENGTH)
        first, second = (random_text(reference.vocab_size, _LENGTH, seed) for seed in (0, 1))
        texts = [first, second, first[:300] + second[300:]]
        expected = [_read_whole(reference, text) for text in texts]
        for form, settings in _FORMS.items() if paged else [("contiguous", {})]:
            decoder = bench.decoder(model, slots=3, context_length=_LENGTH, threads=1, **settings)
            by_stage: dict[str, list[float]] = {}
            for stage, rows, found in _stages(decoder, texts):
                right = np.concatenate(
                    [expected[r.slot][: r.start + len(r.tokens)][-r.num_logits :] for r in rows]
                )
                by_stage.setdefault(stage, []).extend(_errors(found, right))
            decoder.close()
            errors = {stage: round(float(summary(each)), 4) for stage, each in by_stage.items()}
            label = f"{build.name} in {build.dtype}, {form}"
            figures[label] = errors
            faults += [f"{stage} ({label})" for stage, error in errors.items() if error > LIMITS[build.dtype]]
    if faults:
        raise Failure(f"wrong logits in {', '.join(faults[:4])}", figures)
    return figures


def _stages(model: LoadedModel, texts: list[list[int]]) -> Iterator[tuple[str, list[Row], Logits]]:
    """Passes of every kind that decoding makes. Slot n holds a beginning of `texts[n]`."""

    def run(stage: str, *cuts: tuple[int, int, int]) -> Iterator[tuple[str, list[Row], Logits]]:
        rows = [Row(slot, start, texts[slot][start:end], min(end - start, 12)) for slot, start, end in cuts]
        fits = model.max_rows > 1 and sum(model.padded(len(row.tokens)) for row in rows) <= model.max_width
        for batch in [rows] if fits else [[piece] for row in rows for piece in _pieces(row, model.max_width)]:
            yield stage, batch, _checked_logits(model, batch)

    yield from run("prefill", (0, 0, 200))
    yield from run("prefill", (0, 200, 250))
    start = 250
    for width in (1, 1, 3, 5, 1, 8, 16, 31, 1):  # across the edge of a block
        yield from run("steps", (0, start, start + width))
        start += width
    model.forward([Row(0, start, texts[1][:9], 9)])  # wrong guesses, which must leave no trace
    yield from run("rollback", (0, start, start + 2))
    yield from run("rollback", (0, 254, 320))
    yield from run("batch", (1, 0, 100), (0, 320, 324))
    yield from run("batch", (0, 324, 325), (1, 100, 106))
    yield from run("batch", (1, 103, 104), (0, 325, 328))
    if not model.copy_prefix(0, 2, 300):
        raise Failure("the cache cannot share a prefix", {})
    yield from run("prefix", (2, 300, 305), (0, 328, 330))
    yield from run("prefix", (0, 290, 310), (1, 104, 105), (2, 305, 306))
    model.release(0)
    yield from run("prefix", (0, 0, 40))
    yield from run("prefix", (2, 306, 510))
    for start, end in ((510, 511), (511, 515), (515, 516), (516, _LENGTH - 3), (_LENGTH - 3, _LENGTH)):
        yield from run("long", (2, start, end))


def _pieces(row: Row, width: int) -> Iterator[Row]:
    for offset in range(0, len(row.tokens), width):
        tokens = row.tokens[offset : offset + width]
        yield Row(row.slot, row.start + offset, tokens, min(len(tokens), row.num_logits))


def _checked_logits(model: LoadedModel, rows: list[Row]) -> Logits:
    """NaN where the top candidates or the denominator do not fit the logits."""
    scores = model.forward(rows)
    whole = np.array([scores.logits(index) for index in range(len(scores.denominator))], np.float32)
    best = np.sort(whole, axis=1)[:, ::-1][:, : scores.top_ids.shape[1]]
    picked = np.take_along_axis(whole, scores.top_ids.clip(0, model.vocab_size - 1), axis=1)
    fit = (best == picked).all(axis=1) & (best == scores.top_logits).all(axis=1)
    fit &= np.isclose(scores.denominator, np.exp(whole - best[:, :1]).sum(axis=1), rtol=1e-4)
    return np.where(fit[:, None], whole, np.float32("nan"))


def _read_whole(model: LoadedModel, text: list[int]) -> Logits:
    starts = range(0, len(text), 64)
    return np.concatenate([_checked_logits(model, [Row(0, at, text[at : at + 64], 64)]) for at in starts])


def capture(bench: Bench, models: list[Model]) -> Figures:
    """Replays against plain runs, on another thread than the load's, while the host program uses CUDA too.

    With reproducible=True they must agree to the bit. The fast kernels promise only to round alike.
    """
    neighbour, faults = _HostProgram(), []
    figures: Figures = {}
    if bench.provider == "cuda":
        neighbour.start()
    try:
        for name, reproducible in (("reproducible", True), ("fast", False)):
            runs = {
                captured: _three_runs(bench, models[0], captured, reproducible) for captured in (True, False)
            }
            first = runs[True][0]
            pairs = {"replay against replay": runs[True][1:], "replay against plain": runs[False]}
            for label, others in pairs.items():
                errors = [max(_errors(a, b)) for other in others for a, b in zip(first, other, strict=True)]
                figures[f"{name}, {label}"] = {
                    "passes": len(errors),
                    "differing": int(np.count_nonzero(errors)),
                    "largest error": max(errors),
                }
                faults += [f"{label} ({name})"] * (max(errors) > LIMITS["float16"] * (not reproducible))
    finally:
        neighbour.stop()
    if faults or neighbour.error:
        raise Failure(neighbour.error or f"wrong logits in {faults[0]}", figures)
    return figures | {"calls of the host program": neighbour.calls}


def _three_runs(bench: Bench, model: Model, captured: bool, reproducible: bool) -> list[list[Logits]]:
    settings: dict[str, Any] = {
        "graph_capture": captured,
        "reproducible": reproducible,
        "drafts_by_token": True,
    }
    decoder = bench.decoder(model, slots=3, context_length=_LENGTH, **settings)
    texts = [random_text(decoder.vocab_size, _LENGTH)] * 3
    with ThreadPoolExecutor(1) as elsewhere:
        runs = list(elsewhere.map(lambda _: [found for *_, found in _stages(decoder, texts)], range(3)))
    decoder.close()
    return runs


def _errors(found: Logits, right: Logits) -> list[float]:
    """Of each position, as a share of the logits' spread."""
    with np.errstate(invalid="ignore"):
        return list(map(float, np.nan_to_num(np.std(found - right, axis=1) / np.std(right, axis=1), nan=1e9)))


class _HostProgram(threading.Thread):
    """Allocates and copies on the default stream: calls that a capture in global mode would forbid."""

    calls, error, _stopping = 0, "", False

    def run(self) -> None:
        address, word = ctypes.c_void_p(), ctypes.c_int()
        try:
            cudart().cudaMalloc(ctypes.byref(address), 4)
            while not self._stopping:
                cudart().cudaMemcpyAsync(ctypes.addressof(word), address, 4, TO_HOST, None)
                cudart().cudaStreamSynchronize(None)
                if self.calls < 2000:
                    cudart().cudaMalloc(ctypes.byref(ctypes.c_void_p()), 4)
                self.calls += 1
                threading.Event().wait(0.001)
        except CudaError as error:
            self.error = f"the host program's CUDA failed: {error}"

    def stop(self) -> None:
        self._stopping = True
        if self.ident:
            self.join()


def same_text(bench: Bench, models: list[Model]) -> Figures:
    """With reproducible=True, neither guesses nor neighbours change a token or a log probability."""
    loaded, settings = bench.models(*models, reproducible=True, max_sequences=4)  # type: ignore[call-arg]
    assert loaded.draft is not None
    vocab_size, draft = loaded.target.vocab_size, Scripted(loaded.draft)
    prompt, other = (random_text(vocab_size, bench.scaled(4000), seed) for seed in (2, 3))
    figures: Figures = {"prompt": len(prompt), "padding": str(loaded.target.padding)}
    samplings: dict[str, dict[str, Any]] = {
        "greedy": {"temperature": 0},
        "seeded": {"temperature": 1, "seed": 1},
    }
    with bench.engine(loaded, settings, draft=draft) as engine:
        for name, sampling in samplings.items():
            options: dict[str, Any] = sampling | {"max_tokens": bench.scaled(200), "logprobs": 1}
            plain = engine.generate(prompt, speculate="off", cache_key=f"{name} plain", **options)
            draft.text = with_errors(prompt + plain.token_ids, 0.7, vocab_size)
            guessing: dict[str, Any] = options | {"speculate": "draft", "draft_tokens": 4}
            alone = engine.generate(prompt, **guessing)
            together = engine.generate_batch([other[:77], prompt, other[:333]], cache_key=name, **guessing)[1]
            figures[name] = {
                "tokens": len(plain.token_ids),
                "accepted guesses": alone.stats.accepted,
                "same": plain.logprobs == alone.logprobs == together.logprobs,
                "plain tokens/s": round(plain.stats.tokens_per_second, 1),
                "first token, ms": round(1000 * plain.stats.time_to_first_token),
            }
        if not (engine.reproducible and all(figures[name]["same"] for name in samplings)):
            raise Failure(
                "the text changed" if engine.reproducible else "the engine is not reproducible", figures
            )
    return figures


def memory_limit(bench: Bench, models: list[Model]) -> Figures:
    """Under a limit a little above the models' needs, more requests than fit all end, within the limit."""
    opened, provider = bench.bundle(*models), PROVIDERS[bench.provider]
    on_gpu, entries = bench.provider == "cuda", opened.manifest.models
    cache = bench.scaled(24_000) * sum(entry.variants[0].cache.bytes_per_token for entry in entries)
    limit = cache + on_gpu * sum(footprint(opened, entry, provider, 64) for entry in entries)
    before = on_gpu and free_memory(0)
    loaded, settings = bench.models(*models, memory_limit=limit, max_context=bench.scaled(4096))  # type: ignore[call-arg]
    prompts = [random_text(loaded.target.vocab_size, bench.scaled(2000), seed) for seed in range(16)]
    assert loaded.draft is not None
    text = random_text(loaded.target.vocab_size)
    target, draft = Scripted(loaded.target, text), Scripted(loaded.draft, text)
    with bench.engine(loaded, settings, target=target, draft=draft) as engine:
        results = engine.generate_batch(
            prompts, max_tokens=8, temperature=0, speculate="draft", draft_tokens=3
        )
        figures = {
            "limit, MB": limit >> 20,
            "tokens in the cache": loaded.token_budget,
            "slots": engine.max_sequences,
        }
        used = on_gpu and before - free_memory(0)
    if on_gpu:
        figures |= {"used, MB": used >> 20, "left after closing, MB": (before - free_memory(0)) >> 20}
    if used > limit or any(len(result.token_ids) != 8 for result in results):
        raise Failure("it took more than the limit" if used > limit else "a request was cut short", figures)
    return figures
