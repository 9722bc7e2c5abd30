"""The output of `distill`: a checkpoint in transformers' layout, with its trained rounding."""

import copy
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import yaml
from safetensors.numpy import save_file as save_arrays
from safetensors.torch import save_file

from specdec.bundle.licenses import CARD, license_fields, license_files
from specdec.tokenizer import Tokenizer
from specdec_export.checkpoint import rounding
from specdec_export.checkpoint.model import Checkpoint
from specdec_export.checkpoint.tokenizer import write_tokenizers
from specdec_export.quantize.trained import rounding_tensors
from specdec_export.train.folder import replace
from specdec_export.train.rounded import RoundedLinear


def write_draft(
    folder: Path, checkpoint: Checkpoint, target_name: str, model: Any, layers: Iterable[RoundedLinear]
) -> None:
    """config.json comes last, so a folder that has one is whole."""
    weights = model.state_dict()
    for layer in layers:
        weights |= layer.module_weights(model)
    tensors = {
        name: x.to("cpu", torch.bfloat16 if x.is_floating_point() else x.dtype, copy=True).contiguous()
        for name, x in weights.items()
    }
    codes = rounding_tensors({layer.linear.name: layer.trained() for layer in layers})
    replace(folder / "model.safetensors", lambda path: save_file(tensors, path, {"format": "pt"}))
    replace(folder / rounding.FILE, lambda path: save_arrays(codes, path))
    if (folder / "config.json").is_file():
        return
    with _tokenizer_folder(checkpoint) as tokenizer:
        shutil.copytree(tokenizer, folder, copy_function=shutil.copyfile, dirs_exist_ok=True)
    _write_credits(checkpoint, target_name, folder)
    config = copy.deepcopy(checkpoint.config)
    # The embedding stays unrounded. A pass reads only its tokens' rows, so that costs no time.
    config.update({"tie_word_embeddings": False, "dtype": torch.bfloat16, rounding.CONFIG_KEY: True})
    replace(folder / "config.json", config.to_json_file)


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    with _tokenizer_folder(checkpoint) as folder:
        return Tokenizer.load(folder)


@contextmanager
def _tokenizer_folder(checkpoint: Checkpoint) -> Iterator[Path]:
    """The tokenizer as the export would write it: as tokenizer.json, and with an adapter's changes."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name, "scratch")
        scratch.mkdir()
        yield Path(name, *write_tokenizers([checkpoint], Path(name), scratch))


def _write_credits(checkpoint: Checkpoint, target_name: str, folder: Path) -> None:
    """The draft is derived from its base model, whose licence goes with it and on into a bundle."""
    source = checkpoint.source
    for path in license_files(source.folder, source.name):
        shutil.copyfile(path, folder / path.name)
    front = yaml.safe_dump(license_fields(source.folder, source.name) | {"base_model": source.name})
    text = f"A draft model for `{target_name}`, distilled by `specdec-export distill` from `{source.name}`."
    (folder / CARD).write_text(f"---\n{front}---\n\n{text}\n", encoding="utf-8")
