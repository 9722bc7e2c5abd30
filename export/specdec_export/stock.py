"""Exports any other decoder as Optimum writes it, with a cache that is copied on every step."""

import dataclasses
import logging
import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path

import optimum.exporters.onnx.model_configs  # noqa: F401  (registers the architectures)
import torch
from optimum.exporters.onnx import onnx_export_from_model
from optimum.exporters.tasks import TasksManager

from specdec.bundle import Variant
from specdec.bundle.pack import pack_model
from specdec.errors import BundleError, SpecdecError
from specdec_export.checkpoint import Checkpoint
from specdec_export.graph import GRAPH_FILE
from specdec_export.job import Job
from specdec_export.parts import Array
from specdec_export.shrink import write_quantized

log = logging.getLogger("specdec.export")

_TASK = "text-generation-with-past"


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
        "%r takes Optimum's stock graph, since %s. That graph copies its cache on every step, has fp32 in "
        "place of fp16 and bf16, and takes about %.1f GB of memory to export.",
        name,
        job.obstacle,
        checkpoint.parameter_count * 14 / 1e9 + 1,  # three and a half copies of the weights, and torch
    )


def export_stock(
    job: Job, folder: Path, scratch: Path, token_ids: Sequence[int]
) -> tuple[list[Variant], Array]:
    """The graphs, not yet checked, and transformers' logits for `token_ids`."""
    with job.bar("Optimum's graph", 1) as bar:
        logits = _run_optimum(job.checkpoint, scratch / "stock", token_ids)
        bar.update()
    providers = [build.provider for build in job.builds]
    try:
        packed = pack_model(scratch / "stock", folder, job.role, providers=providers, move=True).variants
    except BundleError as error:
        raise BundleError(
            f"Optimum's graph of {job.checkpoint.source.name!r} lacks the plain key and value cache that a "
            "rollback needs. Take a model of another architecture."
        ) from error
    stock, variants = folder / packed[0].graph, []
    for build, variant in zip(job.builds, packed, strict=True):
        if build.quantized:
            home = f"{job.role}/{build.name}"
            write_quantized(stock, folder / home, build, job.checkpoint.vocab_size)
            variant = dataclasses.replace(variant, precision=build.precision, graph=f"{home}/{GRAPH_FILE}")
        variants.append(variant)
    if all(build.quantized for build in job.builds):
        shutil.rmtree(stock.parent)
    return variants, logits


def _run_optimum(checkpoint: Checkpoint, folder: Path, token_ids: Sequence[int]) -> Array:
    try:
        model = checkpoint.load()
        with torch.no_grad():
            logits: Array = model(torch.tensor([token_ids]), use_cache=False).logits[0].numpy()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the tracer's guesses at what may go wrong; the self-check tells
            # Post-processing saves the graph as one protobuf message, which fails beyond 2 GB.
            onnx_export_from_model(model, folder, task=_TASK, do_validation=False, no_post_process=True)
    except (SpecdecError, OSError, MemoryError):
        raise
    except Exception as error:  # anything in a model's code
        raise BundleError(
            f"Optimum cannot export {checkpoint.source.name!r}: {error!r:.300}. "
            "Export it by other means, and use `specdec pack`."
        ) from error
    return logits
