"""Exports a model of a known family: the reference, one trace, and a graph for each provider."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from specdec.bundle import Check, Variant
from specdec.text import Tokenizer
from specdec_export.graph import GRAPH_FILE
from specdec_export.job import Job
from specdec_export.lower import graph_kind, write_graph
from specdec_export.parts import Array, products_of
from specdec_export.quantize import Quantizer
from specdec_export.reference import reference_logits
from specdec_export.survey import survey
from specdec_export.trace import trace


def export_fused(
    job: Job, folder: Path, scratch: Path, tokenizer: Tokenizer, token_ids: Sequence[int]
) -> tuple[list[Variant], Array]:
    """The graphs, not yet checked, and transformers' logits for `token_ids`."""
    checkpoint = job.checkpoint
    checkpoint.check_weights()
    parts = survey(checkpoint)
    traced = trace(checkpoint, parts, scratch)
    quantizer = Quantizer(job.builds)
    calibration = tokenizer.encode(quantizer.calibration_text) if quantizer.calibration_text else []
    with job.bar("reference", len(checkpoint.shapes)) as bar:
        logits = reference_logits(
            checkpoint,
            token_ids,
            calibration_ids=[id_ for id_ in calibration if id_ < checkpoint.vocab_size],
            products=[product for part in parts.values() for product in products_of(part)],
            observe=quantizer.observe,
            advance=bar.update,
        )
    variants = []
    trained_in = str(checkpoint.config.dtype).removeprefix("torch.")
    for build in (replace(build, trained_in=trained_in) for build in job.builds):
        home = f"{job.role}/{build.name}"
        with job.bar(f"write {build.name}", len(parts)) as bar:
            cache = write_graph(folder / home, traced, parts, build, quantizer, bar.update)
        graph, kind = f"{home}/{GRAPH_FILE}", graph_kind(build, parts)
        variants.append(Variant(build.provider, build.precision, kind, graph, cache, Check("not run")))
    return variants, logits
