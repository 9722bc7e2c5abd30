"""Which drafting head a target's bundle gets, and that head's entry in the manifest."""

import logging
from pathlib import Path, PurePosixPath

import numpy as np

from specdec.bundle import Acceptance, Check, HeadEntry, ModelEntry, Variant
from specdec.errors import BundleError
from specdec_export.check.acceptance import agreement, beats_chance
from specdec_export.check.reference import Reference
from specdec_export.checkpoint.head import HeadCheckpoint
from specdec_export.graph.builder import HEAD_FILE
from specdec_export.graph.lower import head_cache
from specdec_export.job import Job
from specdec_export.trace.parts import AnyHead
from specdec_export.trace.transitions import read_tables

log = logging.getLogger("specdec.export")


def check_weights_and_choose_head(job: Job) -> HeadCheckpoint | None:
    """The head that was asked for; or, with no other drafter, the one inside the checkpoint."""
    checkpoint = job.checkpoint
    inside, keys = HeadCheckpoint.inside(checkpoint), set[str]()
    try:
        keys = inside.used_keys if inside else keys
    except BundleError as error:  # nobody asked for it, so the export goes on
        log.warning("The multi-token-prediction layer is incomplete, and is left out. %s", error)
        inside = None
    checkpoint.check_weights(others=keys.union(job.vision.keys.values() if job.vision else ()))
    if job.head:
        job.head.check_weights()
    is_wanted = job.role == "target" and not (job.head or job.has_draft)
    if inside and is_wanted and any(build.abilities.heads for build in job.builds):
        log.info("%r has a multi-token-prediction layer, which becomes its head.", checkpoint.source.name)
        return inside
    if inside:
        log.info("The multi-token-prediction layer of %r is left out.", checkpoint.source.name)
    return job.head


def is_worth_keeping(job: Job, measured: Acceptance, target: Reference) -> bool:
    """A head that is no better than chance stops the export, or is left out if nobody asked for it."""
    figures = (
        f"its first draft token is accepted at {measured.rate:.0%} of {measured.positions} positions of the "
        f"self-check's text, and chance gives {measured.chance:.0%}"
    )
    if beats_chance(measured):
        log.info("The head drafts for its target: %s.", figures)
        return True
    # A head learns from text that its target can read. On any other, a sound head may fail too.
    if not beats_chance(agreement(target.logits[:-1].argmax(axis=1).tolist(), target.token_ids[1:])):
        log.info(
            "The head cannot be judged, since the target itself predicts no better than chance: %s.", figures
        )
        return True
    if job.head:
        raise BundleError(
            f"The head {job.head.source.name!r} drafts no better than chance for its target: {figures}. "
            "It was trained for another model, too briefly, or otherwise than its config.json says. "
            "Take another head, or make one with `specdec-export train-head`."
        )
    log.warning("The multi-token-prediction layer is no better than chance, and is left out: %s.", figures)
    return False


def head_entry(
    job: Job, target: ModelEntry, checkpoint: HeadCheckpoint, head: AnyHead, acceptance: Acceptance
) -> HeadEntry:
    """With its checks not yet run."""
    variants = []
    for build, beside in zip(job.typed_builds, target.variants, strict=True):
        if build.abilities.heads:
            graph, cache = (
                PurePosixPath(beside.graph).with_name(HEAD_FILE).as_posix(),
                head_cache(head, build),
            )
            variants.append(Variant(build.provider, build.precision, "fused", graph, cache, Check("not run")))
    source, options = checkpoint.source, checkpoint.options
    model = ModelEntry(
        source=source.name,
        revision=source.revision,
        architecture=checkpoint.config.model_type,
        vocab_size=options.vocab_size,
        context_length=target.context_length,
        tokenizer=target.tokenizer,
        variants=tuple(variants),
    )
    return HeadEntry(
        model,
        options.kind,
        head.size,
        options.block,
        options.guesses,
        options.mask_token,
        acceptance,
        options.transitions,
    )


def write_transitions(job: Job, checkpoint: HeadCheckpoint, folder: Path) -> None:
    """The tables that a head's graphs for all providers share, if it has any."""
    if not (entry := checkpoint.options.transitions):
        return
    dtype = np.float32 if any(build.precision == "fp32" for build in job.builds) else np.float16
    tables = read_tables(checkpoint, entry)
    np.savez(
        folder / entry.file,
        predecessors=tables.predecessors.astype(dtype),
        successors=tables.successors.astype(dtype),
        gates=tables.gates,
        token_ids=tables.token_ids,
    )
