"""Exports any other decoder as Optimum writes it: fp32, with a cache that is copied on every step."""

import contextlib
import logging
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import optimum.exporters.onnx.model_configs  # noqa: F401  (registers the architectures)
import torch
from optimum.exporters.onnx import onnx_export_from_model
from optimum.exporters.tasks import TasksManager

from specdec.bundle import Variant
from specdec.errors import BundleError, SpecdecError
from specdec.pack import pack_model
from specdec_export.job import Job
from specdec_export.parts import Array

log = logging.getLogger("specdec.export")

_TASK = "text-generation-with-past"
_PROTOBUF_LIMIT = 2 << 30


def admit_stock(job: Job) -> None:
    """Refuse a model that this path cannot take either; else tell the user what it costs."""
    checkpoint = job.checkpoint
    name, kind = checkpoint.source.name, checkpoint.config.model_type
    try:
        tasks = TasksManager.get_supported_tasks_for_model_type(kind, "onnx", library_name="transformers")
    except KeyError:
        tasks = {}
    if _TASK not in tasks:
        raise BundleError(
            f"{name!r} cannot be exported: {job.obstacle}, and Optimum has no decoder for it. "
            "Export it to ONNX by other means, and use `specdec pack`."
        )
    if any(build.provider == "tensorrt" for build in job.builds):
        raise BundleError(f"{name!r} has no TensorRT graph: {job.obstacle}. Take --provider cuda instead.")
    log.warning(
        "%r takes Optimum's stock graph, since %s. That graph is fp32 whatever the precision asked for, "
        "copies its cache on every step, and takes about %.1f GB of memory to export.",
        name,
        job.obstacle,
        checkpoint.parameter_count * 14 / 1e9 + 1,  # three and a half copies of the weights, and torch
    )


def export_stock(
    job: Job, folder: Path, scratch: Path, token_ids: Sequence[int]
) -> tuple[list[Variant], Array]:
    """One graph that serves all providers, not yet checked, and transformers' logits for `token_ids`."""
    checkpoint, written = job.checkpoint, scratch / "stock"
    with job.bar("Optimum's graph", 2) as bar, _optimum_at_work(checkpoint.source.name):
        model = checkpoint.load()
        with torch.no_grad():
            logits: Array = model(torch.tensor([token_ids]), use_cache=False).logits[0].numpy()
        bar.update()
        # Merging tied weights loads the graph as one protobuf message, which fails for a large model.
        is_large = 2 * 4 * checkpoint.parameter_count > _PROTOBUF_LIMIT
        onnx_export_from_model(model, written, task=_TASK, do_validation=False, no_post_process=is_large)
        bar.update()
    providers = [build.provider for build in job.builds]
    return list(pack_model(written, folder, job.role, providers=providers, move=True).variants), logits


@contextlib.contextmanager
def _optimum_at_work(name: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the tracer's guesses at what may go wrong; the self-check tells
            yield
    except (SpecdecError, OSError):
        raise
    except Exception as error:  # anything in a model's code
        raise BundleError(
            f"Optimum cannot export {name!r}: {error!r:.300}. Export it otherwise, and use `specdec pack`."
        ) from error
