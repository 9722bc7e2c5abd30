"""The export from end to end: first what is cheap to refuse, then each model's graphs and their checks."""

import contextlib
import dataclasses
import logging
import os
import shutil
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from specdec.bundle import Manifest, ModelEntry, write_manifest
from specdec.bundle.hf_config import end_tokens, sampling_defaults
from specdec.bundle.licenses import Credit, carry_license
from specdec.bundle.staging import staged
from specdec.errors import BundleError
from specdec.text import Tokenizer
from specdec_export.check import BrokenGraph, Reference, check_variant
from specdec_export.configuration import rotary_switch
from specdec_export.fused import export_fused
from specdec_export.job import Job
from specdec_export.reference import save_reference
from specdec_export.stock import admit_stock, export_stock
from specdec_export.tokenizer import write_tokenizer

log = logging.getLogger("specdec.export")

CHECKED_POSITIONS = 600


def write_bundle(jobs: Sequence[Job], output: str | os.PathLike[str], *, force: bool) -> Manifest:
    """`jobs` are the target's and perhaps the draft's."""
    for job in jobs:
        _admit(job, Path(os.path.realpath(output)))
    settings = jobs[0].checkpoint.generation_folder
    sampling = sampling_defaults(settings)
    with staged(output, force=force, needs_bytes=_disk_bytes(jobs, output)) as folder:
        scratch = folder / "scratch"  # in here, it goes with everything else if the export fails
        scratch.mkdir()
        for job in jobs:
            _carry_licenses(job, folder)
        tokenizers = _write_tokenizers(jobs, folder, scratch)
        ends = end_tokens(settings, Tokenizer.load(folder / tokenizers[0]))
        target, *draft = (
            _export_coarsest(job, folder, scratch / job.role, tokenizer)
            for job, tokenizer in zip(jobs, tokenizers, strict=True)
        )
        shutil.rmtree(scratch)
        return write_manifest(folder, Manifest(target, draft[0] if draft else None, ends, sampling))


def _admit(job: Job, output: Path) -> None:
    checkpoint = job.checkpoint
    if any(source.folder.is_relative_to(output) for source in (checkpoint.source, checkpoint.base)):
        raise BundleError(
            f"{str(output)!r} holds the {job.role}'s checkpoint. Name another folder for the bundle."
        )
    if job.obstacle:
        admit_stock(job)
    if switch := rotary_switch(checkpoint.config):
        log.warning(
            "%r changes its rotary frequencies past %d tokens, and a cache cannot follow that. %s",
            checkpoint.source.name,
            switch,
            f"The context is {checkpoint.context_length}; a --max-context above {switch} takes the long ones."
            if checkpoint.context_length <= switch
            else "The long ones serve at every length, so shorter texts differ a little from transformers'.",
        )


def _disk_bytes(jobs: Sequence[Job], output: str | os.PathLike[str]) -> int:
    """What the bundle's disk must have free. Downloads count if they go there too."""
    bundle, downloads = (
        sum(job.disk_bytes for job in jobs),
        sum(job.checkpoint.download_bytes for job in jobs),
    )
    if not downloads:
        return bundle
    cache = next(job.checkpoint.base.folder for job in jobs if job.checkpoint.download_bytes)
    if (free := shutil.disk_usage(cache).free) < downloads:
        raise BundleError(
            f"The download needs {downloads / 1e9:.2f} GB of disk space, and the hub's cache has "
            f"{free / 1e9:.2f} GB free. Free some space, or set HF_HOME to another disk."
        )
    nearest = next(parent for parent in Path(os.path.realpath(output), "_").parents if os.path.exists(parent))
    return bundle + downloads * (nearest.stat().st_dev == cache.stat().st_dev)


def _carry_licenses(job: Job, folder: Path) -> None:
    """An adapter is merged into its base model, so the terms of both apply."""
    source, base = job.checkpoint.source, job.checkpoint.base
    carry_license(source.folder, folder, Credit(job.role, source.name, source.revision))
    if base is not source:
        carry_license(base.folder, folder, Credit(f"{job.role}-base", base.name, base.revision))


def _write_tokenizers(jobs: Sequence[Job], folder: Path, scratch: Path) -> list[str]:
    """Each model's tokenizer folder."""
    names = ["tokenizer", "draft-tokenizer"][: len(jobs)]
    target, *draft = (
        write_tokenizer(job.checkpoint, folder / name, scratch) for job, name in zip(jobs, names, strict=True)
    )
    if draft and target.agrees_with(draft[0]):
        shutil.rmtree(folder / names[1])
        return [names[0]] * 2
    if draft:
        log.warning(
            "The draft has another tokenizer. The text stays exact, but fewer guesses will be accepted."
        )
    return names


def _export_coarsest(job: Job, folder: Path, scratch: Path, tokenizer_name: str) -> ModelEntry:
    """A tentative precision is kept only on our kernel, where it is faster, and if it passes its check."""
    tentative = {build.provider for build in job.builds if build.tentative}
    if tentative and not job.obstacle:
        with contextlib.suppress(BrokenGraph):
            entry = _export_model(job, folder, scratch, tokenizer_name)
            if all(v.check.status != "lossy" for v in entry.variants if v.provider in tentative):
                return entry
        log.info("The %s loses too much in that precision, so it is exported again in a finer one.", job.role)
        shutil.rmtree(folder / job.role)
        shutil.rmtree(scratch)
    return _export_model(job.cautious, folder, scratch, tokenizer_name)


def _export_model(job: Job, folder: Path, scratch: Path, tokenizer_name: str) -> ModelEntry:
    checkpoint, tokenizer = job.checkpoint, Tokenizer.load(folder / tokenizer_name)
    token_ids = _sample(job, tokenizer)
    scratch.mkdir()
    if job.obstacle:
        variants, logits = export_stock(job, folder, scratch, token_ids)
    else:
        variants, logits = export_fused(job, folder, scratch, tokenizer, token_ids)
    saved = f"{job.role}/reference.npz"
    save_reference(folder / saved, token_ids, logits)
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
    for i, variant in enumerate(variants):
        log.info("Checking the %s's %s graph against transformers.", job.role, variant.provider)
        check = check_variant(folder, entry, variant, job.role, Reference(token_ids, logits))
        variants[i] = dataclasses.replace(variant, check=check)
    return dataclasses.replace(entry, variants=tuple(variants))


def _sample(job: Job, tokenizer: Tokenizer) -> list[int]:
    """The text of the self-check: prose, chat and code. On random tokens even fp32 strays from fp64."""
    checkpoint = job.checkpoint
    text = resources.files("specdec_export").joinpath("sample.txt").read_text(encoding="utf-8")
    ids = tokenizer.encode(text)
    if max(ids, default=0) >= checkpoint.vocab_size or min(len(ids), checkpoint.context_length) < 8:
        raise BundleError(
            f"The tokenizer of {checkpoint.source.name!r} does not fit its model, which has "
            f"{checkpoint.vocab_size} tokens and {checkpoint.context_length} positions. Save its own with it."
        )
    return ids[: min(CHECKED_POSITIONS, checkpoint.context_length)]
