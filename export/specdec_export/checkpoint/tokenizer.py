"""Copies the checkpoints' tokenizers into the bundle."""

import json
import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from specdec.bundle.hf_config import copy_tokenizer, end_tokens, read_config
from specdec.chat.sources import find_templates
from specdec.errors import BundleError, InvalidRequest
from specdec.installing import package_hint
from specdec.tokenizer import Tokenizer
from specdec.tokenizer.tokenizer import read_settings
from specdec_export.checkpoint.model import Checkpoint

log = logging.getLogger("specdec.export")

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_SETTINGS = "tokenizer_config.json"
_OLDER_SETTINGS = "special_tokens_map.json"


def write_tokenizers(checkpoints: Sequence[Checkpoint], folder: Path, scratch: Path) -> list[str]:
    """Returns the name of each model's tokenizer folder. A draft shares the target's if the two agree."""
    names = ["tokenizer", "draft-tokenizer"][: len(checkpoints)]
    target, *draft = (
        _write_tokenizer(checkpoint, folder / name, scratch)
        for checkpoint, name in zip(checkpoints, names, strict=True)
    )
    if draft and target.agrees_with(draft[0]):
        shutil.rmtree(folder / names[1])
        return [names[0]] * 2
    if draft:
        log.warning(
            "The draft has another tokenizer. The text stays exact, but fewer draft tokens will be accepted."
        )
    return names


def checkpoint_end_tokens(checkpoint: Checkpoint, tokenizer: Tokenizer) -> tuple[int, ...]:
    """Those of an adapter's generation config, or else its base model's and that of its own settings."""
    own, base = checkpoint.source.folder, checkpoint.base.folder
    if own == base or read_config(own / "generation_config.json").get("eos_token_id") not in (None, []):
        return end_tokens(own, tokenizer)
    ends = end_tokens(base, tokenizer)
    own_end = tokenizer.end_token if _settings(own).get("eos_token") else None
    if own_end is not None and own_end not in ends:
        return (*ends, own_end)  # its training texts ended with this one
    return ends


def _write_tokenizer(checkpoint: Checkpoint, destination: Path, scratch: Path) -> Tokenizer:
    """An adapter's own tokenizer is preferred to its base model's, and so is any part of one."""
    name, own, base = checkpoint.source.name, checkpoint.source.folder, checkpoint.base.folder
    folder = next((f for f in (own, base) if any((f / file).is_file() for file in _VOCABULARIES)), None)
    if folder is None and "auto_map" in read_config(base / _SETTINGS):
        raise BundleError(
            f"The tokenizer of {name!r} is code of its own, which is never run. "
            "Convert it to a tokenizer.json, and put that into a copy of its folder."
        )
    if folder is None:
        raise BundleError(f"{name!r} has no tokenizer. Save one into its folder with save_pretrained.")
    is_whole = own == base or (folder == own and (own / _SETTINGS).is_file())
    converted = _with_tokenizer_json(name, folder, scratch / destination.name)
    Tokenizer.load(converted)  # so that an error names the user's folder
    copy_tokenizer(converted, destination)
    if is_whole:
        return Tokenizer.load(destination)
    _merge_settings(name, own, converted if folder == base else base, destination)
    tokenizer = Tokenizer.load(destination)
    _check_added_tokens(checkpoint, tokenizer)
    return tokenizer


def _with_tokenizer_json(name: str, folder: Path, converted: Path) -> Path:
    """`folder` if it has that file. Otherwise transformers saves its tokenizer in `converted`."""
    if (folder / "tokenizer.json").is_file():
        return folder
    try:
        AutoTokenizer.from_pretrained(folder, trust_remote_code=False).save_pretrained(converted)
    except Exception as error:  # a missing package, a damaged vocabulary, code of its own
        raise BundleError(
            f"The tokenizer of {name!r} cannot be turned into a tokenizer.json: "
            f"{str(error).strip()[:160]!r}. A tokenizer.model needs one more package. "
            + package_hint("sentencepiece")
        ) from error
    return converted


def _settings(folder: Path) -> dict[str, Any]:
    try:
        return read_settings(folder)
    except InvalidRequest as error:
        raise BundleError(str(error)) from error


def _merge_settings(name: str, own: Path, base: Path, destination: Path) -> None:
    """Give the vocabulary in `destination` the base model's settings, overruled by the adapter's.

    All templates come from one of the two, since a file of the base model's would win over a setting.
    """
    try:
        templates = own if find_templates(own, _settings(own)) else base
    except (ValueError, InvalidRequest) as error:
        raise BundleError(f"Cannot read the chat template of {name!r}: {error}. Save it again.") from error
    settings = _settings(base) | _settings(own)
    settings.pop("chat_template", None)
    if stored := _settings(templates).get("chat_template"):
        settings["chat_template"] = stored
    vocabulary = (destination / "tokenizer.json").read_bytes()
    shutil.rmtree(destination)
    destination.mkdir()
    copy_tokenizer(templates, destination)
    (destination / "tokenizer.json").write_bytes(vocabulary)
    (destination / _OLDER_SETTINGS).unlink(missing_ok=True)
    if settings:
        (destination / _SETTINGS).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def _check_added_tokens(checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
    """The tokens that an adapter's settings name must have the ids that it was trained with."""
    folder = checkpoint.source.folder
    listed = _settings(folder).get("added_tokens_decoder", {})
    ids = read_config(folder / "added_tokens.json") | {t["content"]: int(id_) for id_, t in listed.items()}
    misfits = [token for token, id_ in ids.items() if tokenizer.backend.token_to_id(token) != id_]
    if tokenizer.end_token is not None and tokenizer.end_token >= checkpoint.vocab_size:
        misfits.append(tokenizer.backend.id_to_token(tokenizer.end_token))
    if misfits:
        raise BundleError(
            f"The adapter {checkpoint.source.name!r} has the token {misfits[0]!r:.60}, which does not fit "
            "the vocabulary. Save its whole tokenizer into its folder with save_pretrained."
        )
