"""The export from end to end: what is cheap to refuse first, then each model's reference, graphs and checks."""

import dataclasses
import logging
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import numpy as np
from tqdm import tqdm

from specdec.bundle import MAX_STEP, Check, Manifest, ModelEntry, Variant, write_manifest
from specdec.errors import BundleError
from specdec.hf_config import end_tokens, sampling_defaults
from specdec.staging import staged
from specdec.text import Tokenizer
from specdec_export.builds import Build
from specdec_export.checkpoint import Checkpoint
from specdec_export.configuration import rotary_switch
from specdec_export.graph import GRAPH_FILE
from specdec_export.lower import write_graph
from specdec_export.parts import products_of
from specdec_export.quantize import Quantizer
from specdec_export.reference import reference_logits, save_reference
from specdec_export.survey import obstacle_to_fusing, survey
from specdec_export.tokenizer import write_tokenizer
from specdec_export.trace import trace

log = logging.getLogger("specdec.export")

CHECKED_POSITIONS = 600


@dataclass(frozen=True)
class Job:
    """One model, and the graphs to make of it."""

    checkpoint: Checkpoint
    builds: tuple[Build, ...]

    @property
    def role(self) -> str:
        return "draft" if self.builds[0].is_draft else "target"


def write_bundle(
    jobs: Sequence[Job], output: str | os.PathLike[str], *, force: bool, progress: bool
) -> Manifest:
    target = jobs[0].checkpoint
    with staged(output, force=force) as folder:
        scratch = folder / "scratch"
        scratch.mkdir()
        tokenizer = write_tokenizer(target, folder / "tokenizer", scratch)
        entries = []
        for job in jobs:
            c = job.checkpoint
            c.check_weights()
            parts = survey(c)
            text = resources.files("specdec_export").joinpath("sample.txt").read_text(encoding="utf-8")
            ids = tokenizer.encode(text)[: min(CHECKED_POSITIONS, c.context_length)]
            quantizer = Quantizer(job.builds, scratch)
            logits = reference_logits(c, ids)
            (folder / job.role).mkdir()
            save_reference(folder / job.role / "reference.npz", ids, logits)
            traced = trace(c, parts, scratch)
            variants = []
            for b in job.builds:
                cache = write_graph(folder / job.role / b.name, traced, parts, b, quantizer, lambda: None)
                variants.append(
                    Variant(
                        b.provider,
                        b.precision,
                        b.abilities.kind,
                        f"{job.role}/{b.name}/{GRAPH_FILE}",
                        cache,
                        Check("not run"),
                    )
                )
            entries.append(
                ModelEntry(
                    c.source.name,
                    c.source.revision,
                    c.config.model_type,
                    c.vocab_size,
                    c.context_length,
                    "tokenizer",
                    tuple(variants),
                    f"{job.role}/reference.npz",
                )
            )
        shutil.rmtree(scratch)
        manifest = Manifest(
            entries[0],
            entries[1] if len(entries) > 1 else None,
            end_tokens(target.base.folder, tokenizer),
            sampling_defaults(target.base.folder),
        )
        return write_manifest(folder, manifest)
