"""The package's one public function, and its two halves, which the command calls."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from specdec.backend import PROVIDERS
from specdec.bundle import Manifest
from specdec.errors import BundleError, ProviderError, SpecdecError
from specdec.installing import export_extra, extra_hint
from specdec_export.checkpoint.source import Source
from specdec_export.plan.builds import Build
from specdec_export.plan.precisions import plan_builds, suit_checkpoint

if TYPE_CHECKING:
    from specdec_export.job import Job

log = logging.getLogger("specdec.export")


def export_bundle(
    target: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    draft: str | os.PathLike[str] | None = None,
    providers: str | Sequence[str] = (),
    precision: str | Sequence[str] = (),
    draft_precision: str | Sequence[str] = (),
    revision: str | None = None,
    draft_revision: str | None = None,
    max_context: int | None = None,
    long_rope: bool = False,
    text_only: bool = False,
    allow_pickle: bool = False,
    force: bool = False,
    progress: bool = False,
) -> Manifest:
    """Export `target` and `draft`, each a hub id or a folder, to a bundle at `output`.

    `draft` is a small model or a trained head. The options are those of `specdec-export`. A precision is
    "int8", or "cuda=fp16" for one provider. Notices go to the logger "specdec.export". A failure is a
    `SpecdecError`, and leaves no half bundle.
    """
    jobs = plan_jobs(
        target,
        draft=draft,
        providers=providers,
        precision=precision,
        draft_precision=draft_precision,
        revision=revision,
        draft_revision=draft_revision,
        max_context=max_context,
        long_rope=long_rope,
        text_only=text_only,
        allow_pickle=allow_pickle,
        progress=progress,
    )
    return run_jobs(jobs, output, force=force)


def plan_jobs(
    target: str | os.PathLike[str],
    *,
    draft: str | os.PathLike[str] | None = None,
    providers: str | Sequence[str] = (),
    precision: str | Sequence[str] = (),
    draft_precision: str | Sequence[str] = (),
    revision: str | None = None,
    draft_revision: str | None = None,
    max_context: int | None = None,
    long_rope: bool = False,
    text_only: bool = False,
    allow_pickle: bool = False,
    progress: bool = False,
    optional_draft: bool = False,
    fetch_draft: bool = False,
) -> "list[Job]":
    """The target's job, and then a draft model's, from their configurations. A head joins the target's job.

    An optional draft is left out, with a warning, if it cannot be had. `fetch_draft` tries its weights too.
    """
    if draft is None and (draft_precision or draft_revision):
        raise BundleError("A precision or revision is given for the draft, but no draft. Add --draft.")
    if max_context is not None and (type(max_context) is not int or max_context < 16):
        raise BundleError(f"max_context is {max_context!r}. Give a whole number of tokens, 16 or more.")
    target_builds, draft_builds = plan_builds(providers, precision, draft_precision)
    with _needing_the_extra():  # only now, since torch takes seconds to import
        from specdec_export.checkpoint.configuration import check_long_rope
        from specdec_export.checkpoint.head import HeadCheckpoint
        from specdec_export.checkpoint.head_config import load_head_config
        from specdec_export.checkpoint.head_formats import is_head
        from specdec_export.checkpoint.model import Checkpoint
        from specdec_export.job import Job
        from specdec_export.plan_images import with_images

    def plan(source: Source, builds: Sequence[Build], images: bool) -> Job:
        checkpoint = Checkpoint(source, max_context, allow_pickle)
        job = Job(checkpoint, suit_checkpoint(builds, checkpoint.quantization, source.name), progress)
        return with_images(job) if images else job

    job = plan(Source.find(target, revision, progress=progress), target_builds, images=not text_only)
    check_long_rope(
        job.checkpoint.source.name, job.checkpoint.config, job.checkpoint.context_length, long_rope
    )
    if draft is None:
        return [job]
    drafter: Checkpoint
    try:
        source = Source.find(draft, draft_revision, progress=progress)
        if not is_head(source):
            jobs = [replace(job, has_draft=True), plan(source, draft_builds, images=job.vision is not None)]
            drafter = jobs[1].checkpoint
        elif draft_precision:
            raise BundleError(
                f"The head {source.name!r} takes the target's precision. Leave --draft-precision out."
            )
        else:
            drafter = HeadCheckpoint(source, load_head_config(source, job.checkpoint), job.checkpoint)
            jobs = [replace(job, head=drafter)]
        if fetch_draft:
            drafter.check_weights()
    except BundleError as error:
        if not optional_draft:
            raise
        log.warning("The recipe's draft is left out, so the bundle will speculate by lookup alone. %s", error)
        return [job]
    return jobs


def run_jobs(jobs: "Sequence[Job]", output: str | os.PathLike[str], *, force: bool) -> Manifest:
    with _needing_the_extra():
        from specdec_export.pipeline import write_bundle
    try:
        manifest = write_bundle(jobs, output, force=force)
    except MemoryError as error:
        raise BundleError("The export ran out of memory. Free some, or lower --max-context.") from error
    if any(build.provider == "tensorrt" for build in jobs[0].builds):
        _build_engines(output)
    return manifest


@contextmanager
def _needing_the_extra() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise BundleError(
            f"Export cannot import what it needs ({error}). {extra_hint(export_extra())}"
        ) from error


def _build_engines(bundle: str | os.PathLike[str]) -> None:
    """TensorRT engines are specific to one GPU, so they are cached outside the bundle."""
    from specdec.engine.warmup import warm_up

    if PROVIDERS["tensorrt"].why_unavailable():
        log.info("TensorRT does not load here. Build the engines where they will run, with `specdec warmup`.")
        return
    try:
        log.info("%s", warm_up(bundle, provider="tensorrt"))
    except SpecdecError as error:
        raise ProviderError(
            f"The bundle is written, but `specdec warmup` has yet to succeed. {error}"
        ) from error
