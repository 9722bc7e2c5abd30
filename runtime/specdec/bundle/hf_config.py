"""What a bundle takes from the small files that lie beside a Hugging Face model's weights."""

import shutil
from pathlib import Path
from typing import Any

from specdec.bundle.generation_config import generation_fields, read_defaults
from specdec.errors import BundleError, InvalidRequest
from specdec.files import read_json
from specdec.options import SamplingDefaults
from specdec.tokenizer import Tokenizer

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/[!.]*.jinja",
)


def read_config(path: Path) -> dict[str, Any]:
    """A JSON configuration; empty if there is no such file."""
    try:
        return read_json(path) if path.is_file() else {}
    except InvalidRequest as error:
        raise BundleError(str(error)) from error


def end_tokens(folder: Path, tokenizer: Tokenizer) -> tuple[int, ...]:
    """The ids that end a text: those of the first file that names any, or else the tokenizer's."""
    config = read_config(folder / "config.json")
    sources = (
        read_config(folder / "generation_config.json"),
        read_config(folder / "genai_config.json").get("model"),
        config,
        config.get("text_config"),
        {"eos_token_id": tokenizer.end_token},
    )
    for source in sources:
        if isinstance(source, dict) and (named := source.get("eos_token_id")) not in (None, []):
            ids = named if isinstance(named, list) else [named]
            if not all(type(id_) is int for id_ in ids):
                raise BundleError(f"eos_token_id in {str(folder)!r} is {named!r:.40}. Make it a list of ids.")
            return tuple(dict.fromkeys(id_ for id_ in ids if id_ >= 0))
    return ()


def sampling_defaults(folder: Path) -> SamplingDefaults:
    """The model's generation settings, checked now so that they cannot fail every request later."""
    files = _generation_settings(folder)
    try:
        return read_defaults({name: value for fields in files.values() for name, value in fields.items()})
    except InvalidRequest as error:
        names = " or ".join(name for name, fields in files.items() if fields.keys() - {"eos_token_id"})
        raise BundleError(f"In {names} of {str(folder)!r}, {error}") from error


def _generation_settings(folder: Path) -> dict[str, dict[str, Any]]:
    """The settings that count, by the name of their file. A later file overrules an earlier one."""
    files = {}
    own = read_config(folder / "generation_config.json")
    # transformers falls back on config.json, and also where the generation config was only derived from it.
    if not own or own.get("_from_model_config"):
        config = read_config(folder / "config.json")
        text_config = config.get("text_config")
        inner = generation_fields(text_config) if isinstance(text_config, dict) else {}
        files["config.json"] = inner | generation_fields(config)
    search = read_config(folder / "genai_config.json").get("search")
    if not own and isinstance(search, dict):
        filters = {name: search.get(name) for name in ("temperature", "top_k", "top_p")}
        # Without do_sample, onnxruntime-genai's builder writes only filler for these.
        files["genai_config.json"] = generation_fields(search) | (
            filters if search.get("do_sample") else dict.fromkeys(filters)
        )
    return files | {"generation_config.json": own}


def copy_tokenizer(source: Path, destination: Path) -> None:
    """Copy the files that `Tokenizer.load` reads, as real files even from the hub's cache of links."""
    for pattern in TOKENIZER_FILES:
        for path in source.glob(pattern):
            copy = destination / path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
