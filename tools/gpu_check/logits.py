"""Whether a provider computes the right logits, in passes of every kind that decoding makes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from specdec.errors import ProviderError
from specdec_export.plan.builds import ABILITIES, Build

from .bench import BUILT_IN, Bench, Failure, Figures
from .blueprints import has_experts
from .bundles import Model
from .internals import BareModel, Input, has_paged_graph
from .script import random_text

Logits = NDArray[np.float32]

LIMITS = {"float16": 0.02, "bfloat16": 0.12}
"""The largest error of any position, as a share of the logits' spread: several times what rounding gives."""
FP8_LIMIT = 0.3
"""The same for FP8 weights, whose reference has the weights before they were rounded."""
BUILDS = [
    Build("cuda", "fp16"),
    Build("cuda", "bf16"),
    *(Build("cuda", bits, trained_in=kind) for bits in ("int8", "int4") for kind in LIMITS),  # type: ignore[arg-type]
]
TENSORRT_BUILD = Build("tensorrt", "fp16")
LENGTH = 640
_FORMS: dict[str, dict[str, Any]] = {
    "paged by token": {"cuda_kernel": False, "drafts_by_token": True},
    "paged by sequence": {"cuda_kernel": False, "drafts_by_token": False},
    "contiguous": {"paged_cache": False},
}


class Pass(NamedTuple):
    stage: str
    inputs: list[Input]
    logits: Logits


def reference_of(model: Model) -> Model:
    """The same weights, rounded alike, in a graph with fp32 activations and no padded batch."""
    name, build = model
    if name == "llama4_text":  # Its chunks need the padded batch, which only a graph in 16 bits has.
        return name, next(b for b in BUILDS if b.bits == build.bits and b.dtype == "float16")
    rounds_alike = build.quantized and build.precision in ABILITIES["webgpu"].precisions
    return name, Build("webgpu", build.precision if rounds_alike else "fp32")


def against_the_cpu(bench: Bench, models: list[Model], provider: str | None = None) -> Figures:
    """The largest error at each stage, against the CPU provider, with each cache that the provider has.

    With experts it is the median: where two nearly tie, rounding picks the other, which is far off.
    Where a graph promises the same bits in any pass, they must be those of a plain prefill.
    """
    figures: Figures = {}
    faults = []
    for model in models:
        name, build = model
        paged = has_paged_graph(bench.bundle(model), provider or bench.provider)
        summary = np.median if has_experts(name) else np.max
        limit = FP8_LIMIT if build.precision == "fp8" else LIMITS[build.dtype]
        reference = bench.bare_model(reference_of(model), "cpu", threads=1, context_length=LENGTH)
        first, second = (random_text(reference.vocab_size, LENGTH, seed) for seed in (0, 1))
        texts = [first, second, first[:300] + second[300:]]
        expected = [_read_whole(reference, text) for text in texts]
        forms = {name: each for name, each in bench.operators(model, provider).items() if name != BUILT_IN}
        for form, settings in (forms | _FORMS if paged else {"contiguous": {}}).items():
            label = f"{build.name} in {build.dtype}, {form}"
            try:
                tested = bench.bare_model(
                    model, provider, slots=3, context_length=LENGTH, threads=1, **settings
                )
            except ProviderError as error:
                if form != "contiguous" or "attention sinks" not in str(error):
                    raise
                figures[label] = f"refused: {error}"  # The runtime knows that these logits would be wrong.
                continue
            own = [_read_whole(tested, text) for text in texts] if tested.width_invariant else None
            by_stage: dict[str, list[float]] = {}
            for stage, inputs, found in every_kind_of_pass(tested, texts):
                by_stage.setdefault(stage, []).extend(errors(found, _scored_by(inputs, expected)))
                if own and found.tobytes() != _scored_by(inputs, own).tobytes():
                    faults.append(f"{stage} ({label}), whose bits are not those of a prefill")
            tested.close()
            figures[label] = {stage: round(float(summary(each)), 4) for stage, each in by_stage.items()}
            faults += [f"{stage} ({label})" for stage, error in figures[label].items() if error > limit]
    if faults:
        raise Failure(f"wrong logits in {', '.join(faults[:4])}", figures)
    return figures


def every_kind_of_pass(model: BareModel, texts: list[list[int]]) -> Iterator[Pass]:
    """The model needs three slots. Slot n holds a beginning of `texts[n]`."""

    def run(stage: str, *cuts: tuple[int, int, int]) -> Iterator[Pass]:
        inputs = [
            Input(slot, start, texts[slot][start:end], min(end - start, 12)) for slot, start, end in cuts
        ]
        one_by_one = [[chunk] for each in inputs for chunk in _chunks(each, model.max_batch_tokens)]
        for batch in [inputs] if model.fits(inputs) else one_by_one:
            yield Pass(stage, batch, checked_logits(model, batch))

    yield from run("prefill", (0, 0, 200))
    yield from run("prefill", (0, 200, 250))
    start = 250
    for num_tokens in (1, 1, 3, 5, 1, 8, 16, 31, 1):  # These cross the edge of a block.
        yield from run("steps", (0, start, start + num_tokens))
        start += num_tokens
    model.forward([Input(0, start, texts[1][:9], 9)])  # These rejected draft tokens must leave no trace.
    yield from run("rollback", (0, start, start + 2))
    yield from run("rollback", (0, 254, 320))
    yield from run("batch", (1, 0, 100), (0, 320, 324))
    yield from run("batch", (0, 324, 325), (1, 100, 106))
    yield from run("batch", (1, 103, 104), (0, 325, 328))
    if not model.share_prefix(0, 2, 300):
        raise Failure("the cache cannot share a prefix", {})
    yield from run("prefix", (2, 300, 305), (0, 328, 330))
    yield from run("prefix", (0, 290, 310), (1, 104, 105), (2, 305, 306))
    model.release(0)
    yield from run("prefix", (0, 0, 40))
    yield from run("prefix", (2, 306, 510))
    for start, end in ((510, 511), (511, 515), (515, 516), (516, LENGTH - 3), (LENGTH - 3, LENGTH)):
        yield from run("long", (2, start, end))


def checked_logits(model: BareModel, inputs: list[Input]) -> Logits:
    """NaN where the top candidates or the denominator do not fit the logits."""
    scores = model.forward(inputs)
    whole = np.array([scores.logits(index) for index in range(len(scores.denominator))], np.float32)
    best = np.sort(whole, axis=1)[:, ::-1][:, : scores.top_ids.shape[1]]
    picked = np.take_along_axis(whole, scores.top_ids.clip(0, model.vocab_size - 1), axis=1)
    fit = (best == picked).all(axis=1) & (best == scores.top_logits).all(axis=1)
    fit &= np.isclose(scores.denominator, np.exp(whole - best[:, :1]).sum(axis=1), rtol=1e-4)
    return np.where(fit[:, None], whole, np.float32("nan"))


def errors(found: Logits, right: Logits) -> list[float]:
    """Of each position, as a share of the logits' spread."""
    with np.errstate(invalid="ignore"):
        return list(map(float, np.nan_to_num(np.std(found - right, axis=1) / np.std(right, axis=1), nan=1e9)))


def _scored_by(inputs: list[Input], of_each_text: list[Logits]) -> Logits:
    return np.concatenate(
        [of_each_text[slot][: start + len(tokens)][-n:] for slot, start, tokens, n in inputs]
    )


def _chunks(whole: Input, size: int) -> Iterator[Input]:
    for offset in range(0, len(whole.tokens), size):
        tokens = whole.tokens[offset : offset + size]
        yield Input(whole.slot, whole.start + offset, tokens, min(len(tokens), whole.num_logits))


def _read_whole(model: BareModel, text: list[int]) -> Logits:
    return np.concatenate([checked_logits(model, [chunk]) for chunk in _chunks(Input(0, 0, text, 64), 64)])
