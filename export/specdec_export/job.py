"""One model's share of an export."""

import sys
from dataclasses import dataclass, replace
from typing import Any

from tqdm import tqdm

from specdec.backend import Role
from specdec.bundle import MAX_STEP
from specdec_export.builds import Build
from specdec_export.checkpoint import Checkpoint
from specdec_export.survey import obstacle_to_fusing

_SMALL_FILES_BYTES = 40 << 20  # the graph itself, the tokenizer and the reference


@dataclass(frozen=True)
class Job:
    checkpoint: Checkpoint
    builds: tuple[Build, ...]
    progress: bool

    @property
    def role(self) -> Role:
        return "draft" if self.builds[0].is_draft else "target"

    @property
    def obstacle(self) -> str | None:
        """Why this model takes Optimum's stock graph, if it does."""
        return obstacle_to_fusing(self.checkpoint.config)

    @property
    def cautious(self) -> "Job":
        return replace(self, builds=tuple(build.cautious for build in self.builds))

    @property
    def disk_bytes(self) -> int:
        """About how much its graphs take; rather too much than too little."""
        checkpoint = self.checkpoint
        count = checkpoint.parameter_count
        embedding = checkpoint.vocab_size * getattr(checkpoint.config, "hidden_size", 0)
        if self.obstacle:  # Optimum writes each weight to a file of its own before it joins them
            return 2 * 4 * (count + embedding) + _SMALL_FILES_BYTES
        tables = 4 * 256 * (checkpoint.context_length + MAX_STEP)
        sizes = [  # a bit a weight for scales, and floats for the embedding that is not quantised
            count * (build.bits + 1) / 8
            + embedding * 4 * (not checkpoint.tied or build.provider == "tensorrt")
            if build.quantized
            else count * build.bits / 8
            for build in self.cautious.builds
        ]
        return int(sum(size + tables + _SMALL_FILES_BYTES for size in sizes))

    def bar(self, stage: str, total: int) -> "tqdm[Any]":
        return tqdm(
            desc=f"{self.role}: {stage}",
            total=total,
            disable=not self.progress,
            bar_format="{desc:<32}{percentage:3.0f}%|{bar:30}| {elapsed}",
            mininterval=0.1 if sys.stderr.isatty() else 10,  # a log file keeps every update
        )
