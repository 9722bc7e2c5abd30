"""Puts a checkpoint's tokenizer into the bundle."""

from pathlib import Path

from transformers import AutoTokenizer

from specdec.bundle.hf_config import copy_tokenizer
from specdec.errors import BundleError
from specdec.text import Tokenizer
from specdec_export.checkpoint import Checkpoint

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def write_tokenizer(checkpoint: Checkpoint, destination: Path, scratch: Path) -> Tokenizer:
    """An adapter's own tokenizer wins over its base model's."""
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
    Tokenizer.load(folder)  # so that a complaint names the user's folder
    copy_tokenizer(folder, destination)
    return Tokenizer.load(destination)
