"""The package's one public function."""

import logging
import os
from collections.abc import Sequence

from specdec.backend import PROVIDERS
from specdec.bundle import Manifest
from specdec.errors import BundleError, ProviderError, SpecdecError
from specdec_export.checkpoint.source import Source
from specdec_export.plan.precisions import plan_builds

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
    allow_pickle: bool = False,
    force: bool = False,
    progress: bool = False,
) -> Manifest:
    """Export `target` and `draft`, each a hub id or a folder, to a bundle at `output`.

    The options are those of `specdec-export`. A precision is "int8", or "cuda=fp16" for one provider.
    Notices go to the logger "specdec.export". A failure is a `SpecdecError`, and leaves no half bundle.
    """
    if draft is None and (draft_precision or draft_revision):
        raise BundleError("A precision or revision is given for the draft, but no draft. Add --draft.")
    if max_context is not None and (type(max_context) is not int or max_context < 16):
        raise BundleError(f"max_context is {max_context!r}. Give a whole number of tokens, 16 or more.")
    target_builds, draft_builds = plan_builds(providers, precision, draft_precision)
    try:  # only now, since torch takes seconds to import
        from specdec_export.checkpoint.model import Checkpoint
        from specdec_export.job import Job
        from specdec_export.pipeline import write_bundle
    except ImportError as error:
        raise BundleError(
            f"Export cannot import what it needs ({error}). Install it: pip install 'specdec-onnx[export]'."
        ) from error

    models = [(target, revision, target_builds), (draft, draft_revision, draft_builds)]
    jobs = []
    for name, model_revision, builds in models:
        if name is not None:
            source = Source.find(name, model_revision, progress=progress)
            jobs.append(Job(Checkpoint(source, max_context, allow_pickle), builds, progress))
    try:
        manifest = write_bundle(jobs, output, force=force)
    except MemoryError as error:
        raise BundleError("The export ran out of memory. Free some, or lower --max-context.") from error
    if any(build.provider == "tensorrt" for build in target_builds):
        _build_engines(output)
    return manifest


def _build_engines(bundle: str | os.PathLike[str]) -> None:
    """TensorRT engines are specific to one GPU, so they are cached outside the bundle."""
    from specdec.engine.warmup import warm_up

    if PROVIDERS["tensorrt"].obstacle():
        log.info("TensorRT does not load here. Build the engines where they will run, with `specdec warmup`.")
        return
    try:
        log.info("%s", warm_up(bundle, provider="tensorrt"))
    except SpecdecError as error:
        raise ProviderError(
            f"The bundle is written, but `specdec warmup` has yet to succeed. {error}"
        ) from error
