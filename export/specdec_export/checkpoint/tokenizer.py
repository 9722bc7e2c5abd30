"""Copies the checkpoints' tokenizers into the bundle."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

from transformers import AutoTokenizer

from specdec.bundle.hf_config import copy_tokenizer
from specdec.errors import BundleError
from specdec.tokenizer import Tokenizer
from specdec_export.checkpoint.model import Checkpoint

log = logging.getLogger("specdec.export")

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")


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


def _write_tokenizer(checkpoint: Checkpoint, destination: Path, scratch: Path) -> Tokenizer:
    """An adapter's own tokenizer is preferred to its base model's."""
    folders = (checkpoint.source.folder, checkpoint.base.folder)
    folder = next((f for f in folders if any((f / name).is_file() for name in _VOCABULARIES)), None)
    if folder is None:
        raise BundleError(
            f"{checkpoint.source.name!r} has no tokenizer. Save one into its folder with save_pretrained."
        )
    if not (folder / "tokenizer.json").is_file():
        converted = scratch / destination.name
        try:
            AutoTokenizer.from_pretrained(folder, trust_remote_code=False).save_pretrained(converted)
        except Exception as error:  # a missing package, a damaged vocabulary, code of its own
            raise BundleError(
                f"The tokenizer of {checkpoint.source.name!r} cannot be turned into a tokenizer.json: "
                f"{str(error).strip()[:160]!r}. For tokenizer.model, pip install sentencepiece."
            ) from error
        folder = converted
    Tokenizer.load(folder)  # so that an error names the user's folder
    copy_tokenizer(folder, destination)
    return Tokenizer.load(destination)
