"""The export from end to end: checkpoint -> trace -> quantize -> graph -> check, for each model."""

import dataclasses
import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx

from specdec.backend import PROVIDERS
from specdec.bundle import Check, HeadEntry, Manifest, ModelEntry, Variant, write_manifest
from specdec.bundle.hf_config import sampling_defaults
from specdec.bundle.licenses import Credit, carry_license
from specdec.bundle.staging import staged
from specdec.tokenizer import Tokenizer
from specdec.version import __version__
from specdec_export.check.compare import check_build
from specdec_export.check.head import HeadReference
from specdec_export.check.reference import (
    PeakMeter,
    Reference,
    reference_logits,
    sample_token_ids,
    save_reference,
)
from specdec_export.checkpoint.rounding import read_rounding
from specdec_export.checkpoint.tokenizer import checkpoint_end_tokens, write_tokenizers
from specdec_export.graph.builder import GRAPH_FILE
from specdec_export.graph.lower import graph_kind, write_graph
from specdec_export.graph.weights.fp8 import in_standard_operators
from specdec_export.heads import (
    check_weights_and_choose_head,
    head_entry,
    is_worth_keeping,
    write_transitions,
)
from specdec_export.job import Job
from specdec_export.plan_images import with_draft_that_can_see
from specdec_export.preflight import check_job, needed_disk_bytes, refuse_unchecked_defaults
from specdec_export.quantize.quantizer import Quantizer
from specdec_export.trace.head import find_head
from specdec_export.trace.modules import find_parts
from specdec_export.trace.parts import AnyHead, Experts, Part
from specdec_export.trace.tracer import trace
from specdec_export.vision import VisionExport

log = logging.getLogger("specdec.export")

_Exported = tuple[ModelEntry, HeadEntry | None]


class _TooCoarse(Exception):
    """A graph has lost too much in a precision that nobody chose. `job` has a finer one in its place."""

    def __init__(self, job: Job) -> None:
        self.job = job


def write_bundle(jobs: Sequence[Job], output: str | os.PathLike[str], *, force: bool) -> Manifest:
    """Write the bundle of the target's job and, if there is a second one, the draft's."""
    for job in jobs:
        check_job(job, output)
    refuse_unchecked_defaults(jobs[0])
    sampling = sampling_defaults(jobs[0].checkpoint.generation_folder)
    with staged(output, force=force, needs_bytes=needed_disk_bytes(jobs, output)) as folder:
        scratch = folder / "scratch"  # inside the staging folder, so that a failed export removes it too
        scratch.mkdir()
        for job in jobs:
            _carry_licenses(job, folder)
        tokenizers = write_tokenizers([job.checkpoint for job in jobs], folder, scratch)
        ends = checkpoint_end_tokens(jobs[0].checkpoint, Tokenizer.load(folder / tokenizers[0]))
        jobs = with_draft_that_can_see(jobs, [folder / name for name in tokenizers])
        (target, head), *draft = (
            _export_finely_enough(job, folder, scratch / job.role, tokenizer)
            for job, tokenizer in zip(jobs, tokenizers, strict=True)
        )
        shutil.rmtree(scratch)
        draft_entry = draft[0][0] if draft else None
        manifest = Manifest(target, draft_entry, ends, sampling, head=head, exporter_version=__version__)
        return write_manifest(folder, manifest)


def _export_model(job: Job, folder: Path, scratch: Path, tokenizer_name: str) -> _Exported:
    """Take one model through the stages, with its head if it has one."""
    checkpoint, tokenizer = job.checkpoint, Tokenizer.load(folder / tokenizer_name)
    sample = sample_token_ids(checkpoint, tokenizer)
    scratch.mkdir()
    shares, head = [], None
    images = VisionExport(job, tokenizer, sample) if job.vision else None
    if job.why_not_fused:
        variants, reference = _write_stock_graphs(job, folder, scratch, sample)
    else:
        head_checkpoint = check_weights_and_choose_head(job)
        parts = find_parts(checkpoint)
        if head_checkpoint:
            head = HeadReference(head_checkpoint, find_head(head_checkpoint, parts))
        traced = trace(checkpoint, parts, scratch, checkpoint.read_buffers())
        quantizer, reference = _calibrate(job, parts, tokenizer, sample, head)
        if head and not is_worth_keeping(job, head.acceptance(reference), reference):
            head = None
        variants = _write_graphs(job, folder, traced, parts, quantizer, head.head if head else None, images)
        shares = [part.top_k / len(part.experts) for part in parts.values() if isinstance(part, Experts)]
    with in_standard_operators(_fp8_graphs_without_a_gpu(folder, variants)):
        entry = _check_graphs(job, folder, tokenizer_name, variants, reference)
        entry = dataclasses.replace(entry, expert_share=max(shares, default=None))
        if images:
            entry = images.add_encoders(folder, scratch, entry)
        if head is None:
            return entry, None
        write_transitions(job, head.checkpoint, folder)
        unchecked = head_entry(job, entry, head.checkpoint, head.head, head.acceptance(reference))
        return entry, head.check(folder, entry, unchecked)


def _fp8_graphs_without_a_gpu(folder: Path, variants: Sequence[Variant]) -> list[Path]:
    """The files of CUDA's FP8 variants, if the self-check has to run them on the CPU."""
    homes = [(folder / v.graph).parent for v in variants if (v.provider, v.precision) == ("cuda", "fp8")]
    if not homes or not PROVIDERS["cuda"].why_unavailable():
        return []
    return [path for home in homes for path in home.glob("*.onnx")]


def _calibrate(
    job: Job, parts: dict[str, Part], tokenizer: Tokenizer, sample: Sequence[int], head: HeadReference | None
) -> tuple[Quantizer, Reference]:
    """One forward pass of transformers both calibrates the quantiser and gives the self-check's logits."""
    checkpoint = job.checkpoint
    quantizer = Quantizer(job.builds, read_rounding(checkpoint))
    calibration = tokenizer.encode(quantizer.calibration_text) if quantizer.calibration_text else []
    meter = PeakMeter()

    def listen(model: Any) -> None:
        meter.listen(model, parts)
        if head:
            head.listen(model)

    with job.bar("reference", len(checkpoint.shapes)) as bar:
        logits = reference_logits(
            checkpoint,
            sample,
            calibration_ids=[id_ for id_ in calibration if id_ < checkpoint.vocab_size],
            parts=parts,
            observer=quantizer,
            on_progress=bar.update,
            listen=listen,
        )
    if head:
        head.run(quantizer)
    return quantizer, Reference(sample, logits, meter.peak)


def _write_graphs(
    job: Job,
    folder: Path,
    traced: onnx.GraphProto,
    parts: dict[str, Part],
    quantizer: Quantizer,
    head: AnyHead | None,
    images: VisionExport | None,
) -> list[Variant]:
    variants = []
    for build in job.typed_builds:
        home = f"{job.role}/{build.name}"
        with job.bar(f"write {build.name}", len(parts)) as bar:
            own_head = head if build.abilities.heads else None
            decoder = images.decoder(build, traced, parts) if images else (traced, parts)
            cache = write_graph(folder / home, *decoder, build, quantizer, bar.update, own_head)
        graph, kind = f"{home}/{GRAPH_FILE}", graph_kind(build, parts)
        newer = build.keeps_integers_on_cpu or (
            build.abilities.kernel and any(map(_is_newer_mixture, parts.values()))
        )
        variants.append(Variant(build.provider, build.precision, kind, graph, cache, Check("not run"), newer))
    return variants


def _is_newer_mixture(part: Part) -> bool:
    return isinstance(part, Experts) and bool(
        part.groups or part.margin is not None or not part.experts[0].gated
    )


def _write_stock_graphs(
    job: Job, folder: Path, scratch: Path, sample: Sequence[int]
) -> tuple[list[Variant], Reference]:
    """Optimum exports the whole model in one call, which replaces our tracing and calibration."""
    from specdec_export.graph.stock.exporter import pack_stock, run_optimum  # only one extra has Optimum

    with job.bar("Optimum's graph", 1) as bar:
        logits = run_optimum(job.checkpoint, scratch / "stock", sample)
        bar.update()
    variants = pack_stock(job.checkpoint, scratch / "stock", folder, job.role, job.builds)
    return variants, Reference(sample, logits)


def _check_graphs(
    job: Job, folder: Path, tokenizer_name: str, variants: Sequence[Variant], reference: Reference
) -> ModelEntry:
    """Returns the model's entry in the manifest, with the result of each graph's check."""
    checkpoint, saved = job.checkpoint, f"{job.role}/reference.npz"
    save_reference(folder / saved, reference)
    entry = ModelEntry(
        source=checkpoint.source.name,
        revision=checkpoint.source.revision,
        architecture=checkpoint.config.model_type,
        vocab_size=checkpoint.vocab_size,
        context_length=checkpoint.context_length,
        tokenizer=tokenizer_name,
        variants=tuple(variants),
        reference=saved,
    )
    checked, builds = [], []
    for build, variant in zip(job.builds, variants, strict=True):
        log.info("Checking the %s's %s graph against transformers.", job.role, variant.provider)
        if check := check_build(folder, entry, variant, build, reference):
            checked.append(dataclasses.replace(variant, check=check))
            builds.append(build)
        else:
            builds.append(build.finer or build)
    if len(checked) < len(variants):
        raise _TooCoarse(dataclasses.replace(job, builds=tuple(builds)))
    return dataclasses.replace(entry, variants=tuple(checked))


def _export_finely_enough(job: Job, folder: Path, scratch: Path, tokenizer_name: str) -> _Exported:
    """Export a model, and again for as long as a precision that nobody chose has to give way.

    An Optimum graph skips a draft's tentative precision, which is faster only on our own kernel.
    """
    job = job.fallback if job.why_not_fused else job
    while True:
        try:
            return _export_model(job, folder, scratch, tokenizer_name)
        except _TooCoarse as coarse:
            job = coarse.job
        shutil.rmtree(folder / job.role)
        shutil.rmtree(scratch)


def _carry_licenses(job: Job, folder: Path) -> None:
    """An adapter is merged into its base model, so the terms of both apply."""
    source, base = job.checkpoint.source, job.checkpoint.base
    carry_license(source.folder, folder, Credit(job.role, source.name, source.revision))
    if base is not source:
        carry_license(base.folder, folder, Credit(f"{job.role}-base", base.name, base.revision))
    if job.head:
        head = job.head.source
        carry_license(head.folder, folder, Credit("head", head.name, head.revision))
