"""The self-check: a new graph, driven by the runtime's own decoder, against transformers' logits."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from specdec.backend import PROVIDERS, LoadSettings, Provider, Role, available_memory, load_decoder
from specdec.backend.kernels import KernelUnavailable, find_kernel
from specdec.bundle import (
    Bundle,
    Check,
    File,
    HeadEntry,
    Manifest,
    ModelEntry,
    Precision,
    ProviderName,
    SamplingDefaults,
    Variant,
)
from specdec.bundle.vision import Encoder
from specdec.errors import BundleError
from specdec.kv_cache import Scorer, SequenceInput
from specdec.model import Model
from specdec_export.check.reference import Reference
from specdec_export.graph.experts import runs_only_on_cuda
from specdec_export.plan.builds import ABILITIES, Build
from specdec_export.trace.parts import Array

log = logging.getLogger("specdec.export")

MAX_FP32_DIFFERENCE = 0.002
MAX_KL: dict[Precision, float] = {"fp16": 0.001, "bf16": 0.01, "int8": 0.005, "fp8": 0.02, "int4": 0.18}
"""Beyond these a graph is lossy."""

MAX_DEFAULT_KL = MAX_KL["int8"]
"""What a target may lose in a precision that nobody chose, where its provider has no finer one."""

MAX_ERROR: dict[Precision, float] = {
    "fp32": 0.005,
    "fp16": 0.1,
    "bf16": 0.3,
    "int8": 0.4,
    "fp8": 0.6,
    "int4": 0.9,
}
"""Beyond these, in any one stage, a graph is broken: rounding does not explain that much. The error is
relative to the standard deviation of the logits, so it means the same for flat and sharp distributions."""

_FP16_MAX = 65504
_SINGLE_STEPS = 6
_WIDE_STEP = 8


class BrokenGraph(BundleError):
    """A graph's logits are too far from transformers' to be of use."""


def check_variant(
    folder: Path, entry: ModelEntry, variant: Variant, role: Role, reference: Reference
) -> Check:
    """Check one graph of the unfinished bundle in `folder`. Raises if it is broken."""
    provider = provider_for(variant.provider)
    bundle = unsealed(folder, entry, variant)
    if reason := why_not_checked(bundle, variant, provider):
        _check_range(variant, role, reference)
        return Check("not run", note=reason)
    settings = check_settings(provider, len(reference.token_ids))
    model = load_decoder(bundle, bundle.manifest.target, provider, settings, role)
    try:
        check = compare_logits(model, reference, variant.precision)
    finally:
        model.close()
    if provider.name != variant.provider:
        check = dataclasses.replace(check, note=f"run on the {provider.name} provider")
    return check


def _check_range(variant: Variant, role: Role, reference: Reference) -> None:
    """Even where a graph cannot run, transformers' activations show whether it would overflow."""
    abilities = ABILITIES[variant.provider]
    if variant.cache.dtype == "float16" and not abilities.kernel and reference.peak > _FP16_MAX:
        flag = "--draft-precision" if role == "draft" else "--precision"
        wider = "bf16" if "bf16" in abilities.precisions else "fp32"
        raise BrokenGraph(
            f"The {role}'s activations reach {reference.peak:.3g}, and its {variant.provider} graph computes "
            f"in fp16, which ends at {_FP16_MAX}. Export it with {flag} {variant.provider}={wider}."
        )


def check_settings(provider: Provider, context: int) -> LoadSettings:
    """Capture only costs time here, but without it CUDA would not take its default operators."""
    return LoadSettings(graph_capture=provider.paged, reproducible=False, context_length=context)


def unsealed(
    folder: Path,
    entry: ModelEntry,
    variant: Variant,
    head: HeadEntry | None = None,
    encoder: Encoder | None = None,
) -> Bundle:
    """A bundle of this graph alone, or of its encoder. Loading needs no hashes, which the manifest adds."""
    paths = (path for path in (folder / (encoder or variant).graph).parent.rglob("*") if path.is_file())
    files = {path.relative_to(folder).as_posix(): File(path.stat().st_size, "") for path in paths}
    entry = dataclasses.replace(entry, variants=(variant,))
    return Bundle(folder, Manifest(entry, None, (), SamplingDefaults(), files, head=head))


def compare_logits(model: Model, reference: Reference, precision: Precision) -> Check:
    """Run `model` on the reference's tokens, and grade it by the limits of `precision`."""
    stages = (
        (stage, logits, reference.logits[start : start + len(logits)])
        for stage, start, logits in _run_stages(model, reference.token_ids)
    )
    return grade(model.name, stages, precision)


def grade(name: str, stages: Iterable[tuple[str, Array, Array]], precision: Precision) -> Check:
    """Each stage has its name, a graph's logits, and those that are expected."""
    difference, divergences, agreements = 0.0, [], []
    for stage, logits, expected in stages:
        if not np.isfinite(logits).all():
            overflows = np.isfinite(expected).all()
            kind = BrokenGraph if overflows else BundleError
            cure = "Export it in bf16 or fp32." if overflows else "Its checkpoint is damaged."
            raise kind(f"The {name} gives NaN or infinite logits in its self-check. {cure}")
        error = float(np.std(logits - expected, axis=1).mean() / (np.std(expected, axis=1).mean() + 1e-9))
        if not error <= MAX_ERROR[precision]:
            cure = "Report this, with its config.json." if precision == "fp32" else "Try a higher precision."
            raise BrokenGraph(
                f"The {name} fails its self-check: in {stage}, its logits differ from transformers' by "
                f"{error:.1%} of their spread. {cure}"
            )
        p, q = _log_softmax(expected), _log_softmax(logits)
        divergences.extend((np.exp(p) * (p - q)).sum(axis=1))
        agreements.extend(expected.argmax(axis=1) == logits.argmax(axis=1))
        difference = max(difference, float(np.abs(logits - expected).max()))
    kl = max(0.0, float(np.mean(divergences)))
    passed = difference <= MAX_FP32_DIFFERENCE if precision == "fp32" else kl <= MAX_KL[precision]
    return Check("passed" if passed else "lossy", difference, kl, float(np.mean(agreements)))


def all_logits(scorer: Scorer[Any], item: SequenceInput) -> Array:
    scores = scorer.forward([item])
    return np.array([np.array(scores.logits(index)) for index in range(item.num_logits)], np.float32)


def _run_stages(model: Model, ids: Sequence[int]) -> Iterator[tuple[str, int, Array]]:
    """Score every position once, in all the ways that decoding does: (stage, start, logits) for each pass."""

    scorer = Scorer(model)

    def run(start: int, tokens: Sequence[int]) -> Array:
        return all_logits(scorer, SequenceInput(0, start, tokens, len(tokens)))

    ids = ids[: model.context_length]
    wide = min(_WIDE_STEP, model.max_logits, len(ids) // 4)
    steps = min(_SINGLE_STEPS, len(ids) // 4)
    prefill = len(ids) - steps - 2 * wide
    for start in range(0, prefill, model.max_logits):
        yield "prefill", start, run(start, ids[start : min(start + model.max_logits, prefill)])
    yield (
        "single steps",
        prefill,
        np.concatenate([run(i, ids[i : i + 1]) for i in range(prefill, prefill + steps)]),
    )
    start = prefill + steps
    yield "a wide step", start, run(start, ids[start : start + wide])
    start += wide
    run(start, ids[:wide])  # rejected draft tokens, which the next passes must overwrite
    after = [run(start, ids[start : start + 1]), run(start + 1, ids[start + 1 :])]
    yield "the steps after a rollback", start, np.concatenate(after)


def provider_for(name: ProviderName) -> Provider:
    """The provider on which a graph for the provider `name` is checked."""
    # TensorRT would spend minutes on an engine for this short context alone. CUDA runs the same graph.
    own = PROVIDERS["cuda" if name == "tensorrt" else name]
    return PROVIDERS["cpu"] if own.why_unavailable() else own


def why_not_checked(bundle: Bundle, variant: Variant, provider: Provider) -> str | None:
    size = sum(file.size for file in bundle.manifest.files.values())
    if reason := why_not_runnable(variant.provider, variant.precision, variant.cache.dtype, size):
        return reason
    if provider.on_host and variant.provider == "cuda":
        graph = onnx.load(bundle.folder / variant.graph, load_external_data=False).graph
        if runs_only_on_cuda(graph):
            return "only CUDA runs experts with GELU; `specdec doctor` checks them there"
    return None


def why_not_runnable(provider: ProviderName, precision: Precision, dtype: str, size: int) -> str | None:
    """The reasons that are known before a graph is written. `size` is that of its files."""
    if provider == "tensorrt" and dtype == "bfloat16" and precision != "bf16":
        return (
            "only TensorRT runs quantised weights with bf16 activations; `specdec doctor` checks them there"
        )
    if not provider_for(provider).on_host:
        return None
    if dtype == "bfloat16":
        return "bf16 needs a GPU, and this machine has none that loads"
    if (needed := checking_bytes(provider, precision, size)) > available_memory():
        return f"running it takes {needed / 1e9:.0f} GB of memory, more than this machine has"
    return None


def checking_bytes(provider: ProviderName, precision: Precision, size: int) -> int:
    """The memory that a graph of `size` bytes takes on the CPU, whose built-in operators widen fp16."""
    if provider == "cpu":
        with contextlib.suppress(KernelUnavailable):
            find_kernel()
            return size
    return size * (3 if precision == "fp16" else 1)


def unchecked_default(build: Build, reason: str | None) -> BundleError:
    return BundleError(
        f"The target's {build.provider} graph would be in {build.precision} by default, and what that loses "
        f"cannot be checked here: {reason}. Export on a machine that can run the graph, or take it "
        f"unchecked with --precision {build.provider}={build.precision}."
    )


def check_build(
    folder: Path, entry: ModelEntry, variant: Variant, build: Build, reference: Reference
) -> Check | None:
    """Check a graph, and act on the verdict. None if it loses too much and `build.finer` must replace it."""
    role: Role = "draft" if build.is_draft else "target"
    name = f"{role} on {variant.provider} in {variant.precision}"
    has_finer = build.finer is not None and variant.precision != "fp32"  # as an Optimum graph's floats are
    try:
        check = check_variant(folder, entry, variant, role, reference)
    except BrokenGraph:
        if not has_finer:
            raise
        log.info("The %s is far from transformers, so it is exported again in a finer precision.", name)
        return None
    if check.status == "not run":
        if build.needs_check:
            raise unchecked_default(build, check.note)
        log.warning("The %s's %s graph was not checked: %s.", role, variant.provider, check.note)
        return check
    figures = (
        f"largest difference {check.max_difference:.2g}, KL {check.kl:.2g}, "
        f"same top token {check.top_agreement:.1%}{f' ({check.note})' if check.note else ''}"
    )
    # Kept integers in 4 bits take the place of int8 as the default, and so must be as close as that.
    is_kept_default = build.needs_check and build.keeps_integers_on_cpu
    if check.status == "passed" and not (is_kept_default and (check.kl or 0.0) > MAX_DEFAULT_KL):
        log.info("The %s matches transformers: %s.", name, figures)
    elif has_finer:
        log.info("The %s is lossy, so it is exported again in a finer precision: %s.", name, figures)
        return None
    elif role == "draft":
        log.info("The %s is lossy, which can cost speed but never changes the text: %s.", name, figures)
    elif not build.by_default:
        log.warning(
            "The %s is lossy: %s. A higher --precision stays closer to the checkpoint.", name, figures
        )
    elif (check.kl or 0.0) <= MAX_DEFAULT_KL:
        log.info("The %s has no finer precision, and is as close as int8 has to be: %s.", name, figures)
    else:
        raise BundleError(
            f"The {name} is lossy, and that provider has no finer precision: {figures}. Take another "
            f"--provider, or accept the loss with --precision {variant.provider}={build.precision}."
        )
    return check


def _log_softmax(logits: Array) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))
