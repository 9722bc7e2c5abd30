"""The checks that run before any weight is fetched, so that a hopeless export fails at once."""

import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from specdec.errors import BundleError
from specdec.installing import extra_hint
from specdec_export.check.compare import unchecked_default, why_not_runnable
from specdec_export.checkpoint.configuration import switch_in_context
from specdec_export.checkpoint.head import HeadCheckpoint
from specdec_export.estimate import estimate
from specdec_export.job import Job
from specdec_export.plan.extras import OPTIMUM_DECODERS, UNFIT_DECODERS, has_transformers_5
from specdec_export.trace.head import why_head_not_fused
from specdec_export.trace.modules import why_not_fused

log = logging.getLogger("specdec.export")


def check_job(job: Job, output: str | os.PathLike[str]) -> None:
    """Refuse a model that cannot be exported to `output`, and warn of any limit that its graphs will have."""
    checkpoint, output = job.checkpoint, Path(os.path.realpath(output))
    if any(source.folder.is_relative_to(output) for source in job.sources):
        raise BundleError(
            f"{str(output)!r} holds the {job.role}'s checkpoint. Name another folder for the bundle."
        )
    if job.head:
        _check_head(job, job.head)
    if job.why_not_fused:
        _check_stock(job)
    if switch_in_context(checkpoint.config) == checkpoint.context_length:
        log.warning(
            "%r changes its rotary frequencies past %d tokens, and a cache cannot follow that. "
            "The context ends there. For a longer one, pass --max-context and --long-rope.",
            checkpoint.source.name,
            checkpoint.context_length,
        )


def refuse_unchecked_defaults(job: Job) -> None:
    """The self-check would refuse these too, but only once the graphs are written."""
    if job.why_not_fused or not any(build.needs_check for build in job.builds):
        return
    for build, graph in zip(job.typed_builds, estimate(job).graphs, strict=True):
        reason = why_not_runnable(build.provider, build.precision, build.dtype, graph.file_bytes)
        if reason and build.needs_check:
            raise unchecked_default(build, reason)


def needed_disk_bytes(jobs: Sequence[Job], output: str | os.PathLike[str]) -> int:
    """What the bundle's disk must have free. Downloads count if the hub's cache is on that disk too."""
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


def _check_head(job: Job, head: HeadCheckpoint) -> None:
    name, unable = head.source.name, [build.provider for build in job.builds if not build.abilities.heads]
    if reason := job.why_not_fused or why_head_not_fused(head):
        raise BundleError(f"The head {name!r} needs a fused graph, and {reason}. Give a draft model instead.")
    if len(unable) == len(job.builds):
        raise BundleError(f"The head {name!r} cannot run on {unable[0]}. Take --provider cpu or cuda.")
    if unable:
        log.warning("Heads do not run on %s, so there the bundle speculates by lookup.", " or ".join(unable))


def _check_stock(job: Job) -> None:
    """Refuse a model that cannot have an Optimum graph either; else tell the user what that graph costs."""
    checkpoint, reason = job.checkpoint, job.why_not_fused
    name = checkpoint.source.name
    if checkpoint.config.model_type not in OPTIMUM_DECODERS - UNFIT_DECODERS:
        cure = "Export it to ONNX by other means, and use `specdec pack`."
        lacking = "usable decoder" if checkpoint.config.model_type in UNFIT_DECODERS else "decoder"
        able = "cpu" if why_not_fused(checkpoint, ["cuda"]) else "cpu or cuda"
        raise BundleError(
            f"{name!r} cannot be exported: {reason}, and Optimum has no {lacking} for it. "
            + (cure if why_not_fused(checkpoint) else f"Take --provider {able}.")
        )
    if any(build.provider == "tensorrt" for build in job.builds):
        raise BundleError(f"{name!r} has no TensorRT graph: {reason}. Take --provider cuda instead.")
    if (switch := switch_in_context(checkpoint.config)) and checkpoint.context_length > switch:
        raise BundleError(
            f"{name!r} takes an Optimum graph, since {reason}. That has the rotary frequencies of a text of "
            f"up to {switch} tokens, and no others. Lower --max-context to {switch}."
        )
    if has_transformers_5():
        raise BundleError(f"{name!r} needs an Optimum graph, since {reason}. {extra_hint('export')}")
    log.warning(
        "%r takes an Optimum graph, since %s. That graph copies its cache on every step, has fp32 in "
        "place of fp16 and bf16, and takes about %.1f GB of memory to export.",
        name,
        reason,
        checkpoint.parameter_count * 14 / 1e9 + 1,  # three and a half copies of the weights, and torch
    )
