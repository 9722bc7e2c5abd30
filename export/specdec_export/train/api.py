"""The function behind `specdec-export train-head`."""

import contextlib
import hashlib
import json
import logging
import math
import os
import time
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from specdec.bundle.hf_config import end_tokens
from specdec.errors import BundleError
from specdec.tokenizer import Tokenizer
from specdec_export.checkpoint.source import Source

log = logging.getLogger("specdec.export")

_WORK = "training"
_STATE_FILES = ("answers-*.safetensors", "held-out.safetensors", "*.partial", "state.pt", "run.json")
_MAX_TOKENS = 2048
_ANSWER_TOKENS = 160


def train_head(
    target: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    kind: str = "eagle3",
    data: str | os.PathLike[str] | None = None,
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
    began, place = time.monotonic(), Path(output)
    if kind not in ("eagle3", "dspark"):
        raise BundleError(f"kind is {kind!r}. Give 'eagle3' or 'dspark'.")
    for name, value in (("minutes", minutes), ("cache_gb", cache_gb)):
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise BundleError(f"{name} is {value!r}. Give a number above 0.")
    if type(draft_vocab) is not int or draft_vocab < 16:
        raise BundleError(f"draft_vocab is {draft_vocab!r}. Give a whole number of tokens, 16 or more.")
    work = place / _WORK
    if place.exists() and not (work / "run.json").is_file() and (place.is_file() or any(place.iterdir())):
        raise BundleError(f"{str(place)!r} exists, and holds no run to resume. Name a new folder.")
    source = Source.find(target, revision, progress=progress)
    try:  # only now, since torch takes seconds to import
        from specdec_export.checkpoint.configuration import context_length, load_config
        from specdec_export.train import folder
        from specdec_export.train.kinds import find_kind
        from specdec_export.train.loop import Run
        from specdec_export.train.prompts import FilePrompts, InventedPrompts
        from specdec_export.train.target import Target
    except ImportError as error:
        raise BundleError(
            f"Training cannot import what it needs ({error}). Install it: pip install 'specdec-onnx[export]'."
        ) from error

    config, tokenizer = load_config(source), Tokenizer.load(source.folder)
    context, draft_vocab = context_length(config, None), min(draft_vocab, config.vocab_size)
    if kind == "dspark":  # `speculators` would put the target's LM head in place of one for every token
        draft_vocab = min(draft_vocab, config.vocab_size - 1)
    answer_tokens = min(_ANSWER_TOKENS, context // 2)
    limit = min(context, _MAX_TOKENS) - answer_tokens
    prompts = (
        InventedPrompts(tokenizer, limit)
        if data is None
        else FilePrompts(Path(data), tokenizer, limit, config.vocab_size)
    )
    # A head's folder gets published, so a hash stands for the path that tells two folders of one name apart.
    version = source.revision or hashlib.sha256(bytes(source.folder)).hexdigest()[:12]
    settings: dict[str, Any] = {"target": source.name, "revision": version, "draft_vocab": draft_vocab}
    settings["data"] = None if data is None else Path(data).name
    if kind != "eagle3":  # which a run of an earlier release does not name
        settings["kind"] = kind
    by_path = settings | {"target": str(source.folder), "revision": None}  # as earlier releases stored it
    before = json.loads((work / "run.json").read_text()) if (work / "run.json").is_file() else settings
    if before not in (settings, by_path):
        raise BundleError(f"{str(place)!r} holds a run with {before}. Give the same, or name a new folder.")
    model = Target(source, config, end_tokens(source.folder, tokenizer))
    log.info("Training on %s in %s.", model.device.type, str(model.dtype).removeprefix("torch."))

    work.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(work / "lock", timeout=0):
            folder.replace(work / "run.json", lambda path: path.write_text(json.dumps(settings)))
            method = find_kind(kind)
            run = Run(method, model, prompts, work, int(cache_gb * 1e9), draft_vocab, answer_tokens)
            described = method.describe(run.head, source.name, config, model.taps, context, draft_vocab)
            publish = partial(folder.write_head, place, run.head, described, model)
            curve = run.train(minutes * 60, began, publish)
            del run  # Windows cannot delete the files while they are mapped
            for pattern in () if keep_state else _STATE_FILES:  # the user's own files there stay
                for path in list(work.glob(pattern)):
                    path.unlink()
    except Timeout as error:
        raise BundleError(f"Another run is training {str(place)!r}. Wait, or name a new folder.") from error
    if not keep_state:
        (work / "lock").unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # it is not empty
            work.rmdir()
    return curve
