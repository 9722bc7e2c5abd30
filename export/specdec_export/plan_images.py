"""Whether a model's images are exported. Where they cannot be, its text model still is, with a notice."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from specdec.bundle.hf_config import read_config
from specdec.tokenizer import Tokenizer
from specdec_export.checkpoint.image_processor import NoImages
from specdec_export.checkpoint.vision import VisionCheckpoint
from specdec_export.job import Job
from specdec_export.plan.families import TEXT_MODELS
from specdec_export.trace.vision_families import find_encoder

log = logging.getLogger("specdec.export")

_LEAST_CONTEXT = 512


def with_images(job: Job) -> Job:
    checkpoint = job.checkpoint
    name = checkpoint.source.name
    if str(read_config(checkpoint.base.folder / "config.json").get("model_type")) not in TEXT_MODELS:
        return job
    try:
        if job.why_not_fused:
            raise NoImages("its text model has no fused graph")
        if checkpoint.context_length < _LEAST_CONTEXT:
            raise NoImages(f"an image needs a context of {_LEAST_CONTEXT} tokens. Raise --max-context")
        seeing = replace(job, vision=VisionCheckpoint(checkpoint))
        assert seeing.vision
        find_encoder(seeing.vision)
        blind = " or ".join(build.provider for build in job.builds if not seeing.takes_images(build))
        if not any(map(seeing.takes_images, job.builds)):
            raise NoImages(f"it takes none on {blind}. To take images, add --provider cpu")
    except NoImages as cause:
        why = f"{cause}. {cause.cure}".rstrip()
        log.warning("%r is multimodal. Its text model is exported, and images are left out: %s", name, why)
        return job
    if blind:
        log.warning("%r takes no images on %s, so its graph there is for text alone.", name, blind)
    return seeing


def with_draft_that_can_see(jobs: Sequence[Job], tokenizers: Sequence[Path]) -> Sequence[Job]:
    """A draft keeps its encoder only if it writes an image as the same tokens as the target does."""
    target, draft = jobs[0].vision, jobs[-1].vision
    if len(jobs) == 1 or not (target and draft):
        return jobs
    if tokenizers[0] == tokenizers[1]:
        tokenizer = Tokenizer.load(tokenizers[0])
        ours, theirs = (vision.processor.for_manifest(tokenizer) for vision in (target, draft))
        if ours == replace(theirs, mean=ours.mean, std=ours.std, resample=ours.resample):
            return jobs
    log.warning(
        "The draft cuts images into other tokens than the target, so it reads only the text around them."
    )
    return [jobs[0], replace(jobs[1], vision=None)]
