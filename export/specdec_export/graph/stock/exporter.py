"""Exports any other decoder as Optimum writes it, with a cache that is copied on every step."""

import dataclasses
import gc
import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path

import optimum.exporters.onnx.model_configs  # noqa: F401  (registers the architectures)
import torch
from optimum.exporters.onnx import onnx_export_from_model

from specdec.bundle import Variant
from specdec.bundle.pack import pack_model
from specdec.bundle.pack.packer import Role
from specdec.errors import BundleError, SpecdecError
from specdec_export.checkpoint.model import Checkpoint
from specdec_export.graph.builder import GRAPH_FILE
from specdec_export.graph.stock.quantized import write_quantized
from specdec_export.plan.builds import Build
from specdec_export.trace.parts import Array

_TASK = "text-generation-with-past"


def run_optimum(checkpoint: Checkpoint, folder: Path, token_ids: Sequence[int]) -> Array:
    """Write Optimum's graph into `folder`. Returns transformers' logits for `token_ids`."""
    try:
        model = checkpoint.load_reference()
        with torch.no_grad():
            logits: Array = model(torch.tensor([token_ids]), use_cache=False).logits[0].numpy()
        if checkpoint.base is not checkpoint.source:  # the graph gets the adapter merged
            del model  # so that the two are not in memory together
            gc.collect()
            model = checkpoint.load()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the self-check finds what the tracer only suspects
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


def pack_stock(
    checkpoint: Checkpoint, exported: Path, folder: Path, role: Role, builds: Sequence[Build]
) -> list[Variant]:
    """Move Optimum's graph from `exported` into the bundle in `folder`, quantised where a build asks."""
    providers = [build.provider for build in builds]
    try:
        packed = pack_model(exported, folder, role, providers=providers, move=True).variants
    except BundleError as error:
        raise BundleError(
            f"Optimum's graph of {checkpoint.source.name!r} lacks the plain key and value cache that a "
            "rollback needs. Take a model of another architecture."
        ) from error
    stock, variants = folder / packed[0].graph, []
    for build, variant in zip(builds, packed, strict=True):
        if build.quantized:
            home = f"{role}/{build.name}"
            write_quantized(stock, folder / home, build, checkpoint)
            variant = dataclasses.replace(variant, precision=build.precision, graph=f"{home}/{GRAPH_FILE}")
        variants.append(variant)
    if all(build.quantized for build in builds):
        shutil.rmtree(stock.parent)
    return variants
