"""What a bundle takes from the small files that lie beside a Hugging Face model's weights."""

import dataclasses
import shutil
from pathlib import Path
from typing import Any

from specdec.errors import BundleError, InvalidRequest
from specdec.files import read_json
from specdec.options import Options, SamplingDefaults
from specdec.tokenizer import Tokenizer

_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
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
    """What generation_config.json says, checked now so that it cannot fail every request later."""
    config = read_config(folder / "generation_config.json")
    search = read_config(folder / "genai_config.json").get("search")
    if not config and isinstance(search, dict) and search.get("do_sample"):  # else it holds only filler
        config = search
    values = {field.name: config.get(field.name) for field in dataclasses.fields(SamplingDefaults)}
    if values["top_k"] == -1:  # another way to say "off"
        values["top_k"] = None
    defaults = SamplingDefaults(bool(values.pop("do_sample")), **values)
    try:
        Options.resolve({}, dataclasses.replace(defaults, do_sample=True))
    except InvalidRequest as error:
        raise BundleError(f"In the generation settings of {str(folder)!r}, {error}") from error
    return defaults


def copy_tokenizer(source: Path, destination: Path) -> None:
    """Copy the files that `Tokenizer.load` reads, as real files even from the hub's cache of links."""
    for pattern in _TOKENIZER_FILES:
        for path in source.glob(pattern):
            copy = destination / path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
