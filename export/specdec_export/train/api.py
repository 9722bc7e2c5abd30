"""The functions behind `specdec-export train-head` and `specdec-export distill`.

Each imports torch only once its arguments have been checked, since that takes seconds.
"""

import contextlib
import hashlib
import logging
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specdec.bundle import MANIFEST, Bundle
from specdec.bundle.hf_config import end_tokens
from specdec.errors import BundleError
from specdec.installing import export_extra, extra_hint
from specdec.settings import FilePath
from specdec.tokenizer import Tokenizer
from specdec_export.checkpoint.source import Source
from specdec_export.train.workspace import Workspace

if TYPE_CHECKING:
    from specdec_export.train.loop import Teacher
    from specdec_export.train.prompts import FilePrompts, InventedPrompts

log = logging.getLogger("specdec.export")

_MAX_TOKENS = 2048
_ANSWER_TOKENS = 160


def train_head(
    target: FilePath,
    output: FilePath,
    *,
    kind: str = "eagle3",
    data: FilePath | None = None,
    minutes: float = 60,
    revision: str | None = None,
    draft_vocab: int = 16384,
    cache_gb: float = 8,
    keep_state: bool = False,
    progress: bool = False,
) -> list[dict[str, Any]]:
    """Train an EAGLE-3 or DSpark head for `target`, a hub id or a folder, and return its learning curve.

    The options are those of `specdec-export train-head`. An unfinished run at `output` is resumed.
    Notices go to the logger "specdec.export". A failure is a `SpecdecError`.
    """
    began = time.monotonic()
    if kind not in ("eagle3", "dspark"):
        raise BundleError(f"kind is {kind!r}. Give 'eagle3' or 'dspark'.")
    _check_budgets(minutes=minutes, cache_gb=cache_gb)
    if type(draft_vocab) is not int or draft_vocab < 16:
        raise BundleError(f"draft_vocab is {draft_vocab!r}. Give a whole number of tokens, 16 or more.")
    workspace = Workspace(output)
    source = Source.find(target, revision, progress=progress)
    with _needing_the_extra():
        from specdec_export.checkpoint.configuration import context_length, load_config
        from specdec_export.train.head_learner import HeadLearner
        from specdec_export.train.kinds import find_kind
        from specdec_export.train.loop import Run
        from specdec_export.train.target import Target

    config, tokenizer = load_config(source), Tokenizer.load(source.folder)
    context, draft_vocab = context_length(config, None), min(draft_vocab, config.vocab_size)
    if kind == "dspark":  # `speculators` would put the target's LM head in place of one for every token
        draft_vocab = min(draft_vocab, config.vocab_size - 1)
    prompts, answer_tokens = _prompts(data, tokenizer, context, config.vocab_size)
    settings: dict[str, Any] = {"target": source.name, "revision": _version(source)}
    settings |= {"draft_vocab": draft_vocab, "data": None if data is None else Path(data).name}
    if kind != "eagle3":  # which a run of an earlier release does not name
        settings["kind"] = kind
    by_path = settings | {"target": str(source.folder), "revision": None}  # as earlier releases stored it
    workspace.check_settings([settings, by_path])
    model = Target(source, config, end_tokens(source.folder, tokenizer))
    log.info("Training on %s in %s.", model.device.type, str(model.dtype).removeprefix("torch."))

    method = find_kind(kind)
    with workspace.held(settings, keep_state):
        learner = HeadLearner(
            method,
            model,
            draft_vocab,
            workspace.output,
            lambda head: method.describe(head, source.name, config, model.taps, context, draft_vocab),
        )
        # No name keeps the run, since Windows cannot delete its files while they are mapped.
        return Run(model, learner, prompts, workspace.folder, int(cache_gb * 1e9), answer_tokens).train(
            minutes * 60, began
        )


def distill(
    target: FilePath,
    output: FilePath,
    *,
    draft: FilePath | None = None,
    data: FilePath | None = None,
    minutes: float = 60,
    revision: str | None = None,
    draft_revision: str | None = None,
    cache_gb: float = 8,
    keep_state: bool = False,
    progress: bool = False,
) -> list[dict[str, Any]]:
    """Tune the model `draft` on the distributions of `target`, and return its learning curve.

    `target` is a bundle, a hub id or a checkpoint's folder. A bundle's own draft is the default for `draft`.
    The options are those of `specdec-export distill`. An unfinished run at `output` is resumed.
    Notices go to the logger "specdec.export". A failure is a `SpecdecError`.
    """
    began = time.monotonic()
    _check_budgets(minutes=minutes, cache_gb=cache_gb)
    workspace = Workspace(output)
    bundle = Bundle.open(target) if os.path.isfile(os.path.join(target, MANIFEST)) else None
    if bundle and revision:
        raise BundleError(
            f"{os.fspath(target)!r} is a bundle, which has no revisions. Leave the revision out."
        )
    draft_source = _find_draft(draft, draft_revision, bundle, progress)
    if bundle:
        entry = bundle.manifest.target
        source = Source(entry.source, bundle.folder, entry.revision)
    else:
        source = Source.find(target, revision, progress=progress)
    with _needing_the_extra():
        from specdec_export.checkpoint.configuration import context_length, load_config
        from specdec_export.train.draft_learner import DraftLearner, load_draft
        from specdec_export.train.loop import Run
        from specdec_export.train.target import training_device

    tokenizer = Tokenizer.load(bundle.path(entry.tokenizer) if bundle else source.folder)
    checkpoint = load_draft(draft_source, tokenizer)
    context = entry.context_length if bundle else context_length(load_config(source), None)
    context = min(context, checkpoint.context_length, _MAX_TOKENS)
    prompts, answer_tokens = _prompts(data, tokenizer, context, checkpoint.vocab_size)
    settings: dict[str, Any] = {"target": source.name, "revision": _version(source)}
    settings |= {"draft": draft_source.name, "draft_revision": _version(draft_source)}
    settings |= {"from_bundle": bundle is not None, "data": None if data is None else Path(data).name}
    workspace.check_settings([settings])
    learner = DraftLearner(checkpoint, workspace.output, source.name, training_device())
    log.info("Training on %s.", training_device().type)

    with _teacher(source, bundle, tokenizer, context) as teacher, workspace.held(settings, keep_state):
        return Run(teacher, learner, prompts, workspace.folder, int(cache_gb * 1e9), answer_tokens).train(
            minutes * 60, began
        )


def _find_draft(
    draft: FilePath | None, revision: str | None, bundle: Bundle | None, progress: bool
) -> Source:
    if draft is not None:
        return Source.find(draft, revision, progress=progress)
    own = bundle.manifest.draft if bundle else None
    if own is None or own.revision is None:  # a bundle records no path of a folder
        raise BundleError(
            "Name the model to tune with --draft. Only a bundle whose draft came from the hub can do without."
        )
    return Source.find(own.source, revision or own.revision, progress=progress)


@contextlib.contextmanager
def _teacher(
    source: Source, bundle: Bundle | None, tokenizer: Tokenizer, context: int
) -> "Iterator[Teacher]":
    from specdec_export.checkpoint.configuration import load_config
    from specdec_export.train.bundle_target import open_bundle
    from specdec_export.train.target import Target

    if bundle:
        with open_bundle(bundle.folder, context) as teacher:
            yield teacher
    else:
        yield Target(source, load_config(source), end_tokens(source.folder, tokenizer), hidden_states=False)


def _check_budgets(**budgets: float) -> None:
    for name, value in budgets.items():
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise BundleError(f"{name} is {value!r}. Give a number above 0.")


@contextlib.contextmanager
def _needing_the_extra() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise BundleError(
            f"Training cannot import what it needs ({error}). {extra_hint(export_extra())}"
        ) from error


def _prompts(
    data: FilePath | None, tokenizer: Tokenizer, context: int, vocab_size: int
) -> "tuple[FilePrompts | InventedPrompts, int]":
    """Also returns how long an answer may be."""
    from specdec_export.train.prompts import FilePrompts, InventedPrompts

    answer_tokens = min(_ANSWER_TOKENS, context // 2)
    limit = min(context, _MAX_TOKENS) - answer_tokens
    if data is None:
        return InventedPrompts(tokenizer, limit), answer_tokens
    return FilePrompts(Path(data), tokenizer, limit, vocab_size), answer_tokens


def _version(source: Source) -> str:
    """The output gets published, so a hash stands for the path that tells two folders of one name apart."""
    return source.revision or hashlib.sha256(bytes(source.folder)).hexdigest()[:12]
