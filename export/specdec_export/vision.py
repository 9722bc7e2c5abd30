"""The export of a model's images: which graphs take them, and their encoders through the stages."""

import dataclasses
import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import onnx

from specdec.bundle import ModelEntry
from specdec.bundle.vision import Encoder, VisionEntry
from specdec.errors import BundleError, ProviderError
from specdec.tokenizer import Tokenizer
from specdec_export.check.compare import BrokenGraph
from specdec_export.check.vision import VisionReference
from specdec_export.graph.builder import GRAPH_FILE
from specdec_export.graph.vision import write_encoder
from specdec_export.job import Job
from specdec_export.plan.builds import Build
from specdec_export.quantize.quantizer import Quantizer
from specdec_export.trace.images import parts_for_images, trace_for_images, trace_layers, whole_image_layers
from specdec_export.trace.parts import Part
from specdec_export.trace.vision_families import find_encoder

log = logging.getLogger("specdec.export")

_SAFE_IN_FP16 = 30_000
"""Half of fp16's range, since other images have larger activations than the self-check's."""


class VisionExport:
    """For a job that has a `vision`. The constructor reads no weight."""

    def __init__(self, job: Job, tokenizer: Tokenizer, sample: Sequence[int]) -> None:
        assert job.vision
        self._job, self._checkpoint = job, job.vision
        self._encoder = find_encoder(job.vision)
        processor = job.vision.processor.for_manifest(tokenizer)
        self._entry = VisionEntry(processor, (), bool(whole_image_layers(job.vision)))
        self._reference = VisionReference(job.vision, self._entry, tokenizer, sample)
        if (needed := len(self._reference.ids)) > job.checkpoint.context_length:
            raise BundleError(
                f"The self-check's image needs a context of {needed} tokens, and the {job.role} has "
                f"{job.checkpoint.context_length}. Raise --max-context, or export with --text-only."
            )

    def decoder(
        self, build: Build, traced: onnx.GraphProto, parts: dict[str, Part]
    ) -> tuple[onnx.GraphProto, dict[str, Part]]:
        """The decoder's trace and parts for this build: with images, if it takes them."""
        if not self._job.takes_images(build):
            return traced, parts
        base = self._job.checkpoint.base_model_prefix
        return trace_for_images(traced, parts, base, len(self._encoder.taps)), parts_for_images(
            self._checkpoint, parts
        )

    def add_encoders(self, folder: Path, scratch: Path, entry: ModelEntry) -> ModelEntry:
        """Write and check an encoder beside each of the entry's graphs that takes images."""
        job = self._job
        entry = dataclasses.replace(entry, vision=self._entry)
        pairs = [
            pair for pair in zip(job.typed_builds, entry.variants, strict=True) if job.takes_images(pair[0])
        ]
        quantized = [
            Build("cpu", "int8") for build, _ in pairs if build.provider == "cpu" and build.quantized
        ]
        quantizer = Quantizer(quantized)
        with job.bar("images", 1 + len(pairs)) as bar:
            traced = trace_layers(self._checkpoint, self._encoder, scratch) if self._encoder.layers else None
            self._reference.run(self._encoder, quantizer if quantized else None)
            bar.update()
            encoders = []
            for build, variant in pairs:
                *coarser, finest = self._precisions(build)
                for precision in (*coarser, finest):
                    home = f"{job.role}/vision-{build.provider}-{precision}"
                    own = Build(build.provider, precision)
                    write_encoder(folder / home, self._encoder, traced, self._entry.processor, own, quantizer)
                    unchecked = Encoder(cast(Any, build.provider), precision, f"{home}/{GRAPH_FILE}")
                    try:
                        encoders.append(self._reference.check(folder, entry, variant, unchecked, job.role))
                        break
                    except (BrokenGraph, ProviderError):
                        if precision == finest:
                            raise
                    log.info(
                        "The %s's vision encoder loses too much in %s, and gets more bits.",
                        job.role,
                        precision,
                    )
                    shutil.rmtree(folder / home)
                bar.update()
        for encoder in encoders:
            _report(job, encoder)
        return dataclasses.replace(entry, vision=dataclasses.replace(self._entry, encoders=tuple(encoders)))

    def _precisions(self, build: Build) -> list[Any]:
        """Those to try, the coarsest first. No encoder has 4 bits: it is small, and loses much by them."""
        if build.precision == "fp32" or (build.provider == "cuda" and self._reference.peak > _SAFE_IN_FP16):
            return ["fp32"]
        return ["int8"] * (build.provider == "cpu" and build.quantized) + ["fp16", "fp32"]


def _report(job: Job, encoder: Encoder) -> None:
    after = "" if encoder.kl is None else f", KL {encoder.kl:.2g} on the text after an image"
    log.info(
        "The %s's vision encoder on %s in %s matches transformers: its vectors differ by %.2g%%%s.",
        job.role,
        encoder.provider,
        encoder.precision,
        100 * (encoder.error or 0),
        after,
    )
