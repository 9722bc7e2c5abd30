"""One model of an export, with the graphs to write for it."""

import sys
from dataclasses import dataclass, replace
from typing import Any

from tqdm import tqdm

from specdec.bundle import MAX_STEP
from specdec.bundle.pack.packer import Role
from specdec_export.checkpoint.head import HeadCheckpoint
from specdec_export.checkpoint.model import Checkpoint
from specdec_export.checkpoint.source import Source
from specdec_export.checkpoint.vision import VisionCheckpoint
from specdec_export.plan.builds import Build
from specdec_export.trace.images import whole_image_layers
from specdec_export.trace.modules import why_not_fused

_SMALL_FILES_BYTES = 40 << 20  # the graph itself, the tokenizer and the reference


@dataclass(frozen=True)
class Job:
    """The target or the draft, and one build for each provider."""

    checkpoint: Checkpoint
    builds: tuple[Build, ...]
    progress: bool
    head: HeadCheckpoint | None = None
    """A target's drafting head, which shares its graphs' weights and precision."""
    has_draft: bool = False
    """A target's bundle gets a draft model, and so no head."""
    vision: VisionCheckpoint | None = None
    """Set if its images are exported."""

    @property
    def role(self) -> Role:
        return "draft" if self.builds[0].is_draft else "target"

    @property
    def sources(self) -> tuple[Source, ...]:
        """Its checkpoint, an adapter's base model, and its head."""
        head = (self.head.source,) if self.head else ()
        return tuple(dict.fromkeys((self.checkpoint.source, self.checkpoint.base, *head)))

    @property
    def why_not_fused(self) -> str | None:
        """Why this model takes an Optimum graph, or None if it gets our fused graphs."""
        return why_not_fused(self.checkpoint, [build.provider for build in self.builds])

    @property
    def typed_builds(self) -> tuple[Build, ...]:
        """The builds, each knowing the type that the model was trained in."""
        trained_in = str(self.checkpoint.config.dtype).removeprefix("torch.")
        return tuple(replace(build, trained_in=trained_in) for build in self.builds)

    @property
    def fallback(self) -> "Job":
        """This job with each tentative precision replaced by the provider's default."""
        return replace(self, builds=tuple(build.fallback for build in self.builds))

    @property
    def disk_bytes(self) -> int:
        """An estimate of the size of its graphs, which errs on the high side."""
        checkpoint = self.checkpoint
        count = checkpoint.parameter_count + (self.head.parameter_count if self.head else 0)
        embedding = checkpoint.vocab_size * getattr(checkpoint.config, "hidden_size", 0)
        if self.why_not_fused:  # Optimum writes each weight to a file of its own before it joins them
            return 2 * 4 * (count + embedding) + _SMALL_FILES_BYTES
        rotary_tables = 4 * 256 * (checkpoint.context_length + MAX_STEP)
        sizes = [  # scales add about one bit to each weight, and some embeddings stay in floats
            count * (build.bits + 1) / 8
            + embedding * 4 * (not checkpoint.tied or build.keeps_lm_head_in_floats)
            if build.quantized
            else count * build.bits / 8
            for build in self.fallback.builds
        ]
        return int(sum(size + rotary_tables + _SMALL_FILES_BYTES for size in sizes)) + 2 * sum(
            self.encoder_bytes
        )

    def takes_images(self, build: Build) -> bool:
        """Only the CPU kernel lets an image's tokens attend to its later ones, as Gemma's may."""
        if self.vision is None:
            return False
        return build.provider == "cpu" or (build.provider == "cuda" and not whole_image_layers(self.vision))

    @property
    def encoder_bytes(self) -> list[int]:
        """For each build, about what its vision encoder takes in its first precision."""
        count = self.vision.parameter_count if self.vision else 0
        bits = (9 if b.provider == "cpu" and b.quantized else max(b.bits, 16) for b in self.builds)
        return [count * each // 8 * self.takes_images(b) for b, each in zip(self.builds, bits, strict=True)]

    def bar(self, stage: str, total: int) -> "tqdm[Any]":
        """A progress bar, which is silent unless `progress` is set."""
        return tqdm(
            desc=f"{self.role}: {stage}",
            total=total,
            disable=not self.progress,
            bar_format="{desc:<32}{percentage:3.0f}%|{bar:30}| {elapsed}",
            mininterval=0.1 if sys.stderr.isatty() else 10,  # a log file keeps every update
        )
