"""Reads chat templates from a tokenizer's folder, or from a file that the user names."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from specdec.errors import BundleError
from specdec.files import read_json, read_text

_FILES = "Give a Jinja file, a chat_template.json, or a tokenizer_config.json that has a chat_template."


def find_templates(folder: Path, config: Mapping[str, Any]) -> dict[str, str]:
    """A tokenizer's templates by name. Files of their own win over tokenizer_config.json."""
    named = folder.glob("additional_chat_templates/[!.]*.jinja")  # macOS leaves a "._" file beside each
    paths = {path.stem: path for path in named if path.is_file()}
    if (folder / "chat_template.jinja").is_file():
        paths["default"] = folder / "chat_template.jinja"
    if paths:
        return {name: read_text(path) for name, path in paths.items()}
    stored = config.get("chat_template")
    if stored is None and (folder / "chat_template.json").is_file():  # where multimodal checkpoints keep it
        stored = read_json(folder / "chat_template.json").get("chat_template")
    return _by_name(stored)


def read_templates(path: str | os.PathLike[str]) -> dict[str, str]:
    """The templates in a Jinja file, or in a JSON file of transformers', by name."""
    text = read_text(path)
    # Jinja would print a JSON file's quotes and escapes into every prompt.
    if Path(path).suffix.lower() != ".json" and not _is_json(text):
        return {"default": text}
    try:
        stored = json.loads(text)
        if found := _by_name(stored.get("chat_template") if isinstance(stored, dict) else stored):
            return found
        raise ValueError("it has no chat_template")
    except (ValueError, RecursionError) as error:
        raise BundleError(
            f"Cannot read a chat template from {os.fspath(path)!r}: {error}. {_FILES}"
        ) from error


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return text.lstrip().removeprefix("{").lstrip().startswith('"chat_template"')  # a damaged one
    return True


def _by_name(stored: Any) -> dict[str, str]:
    """transformers stores one template as text, and several as a list or a dict."""
    if isinstance(stored, list) and all(isinstance(entry, dict) for entry in stored):
        stored = {entry.get("name"): entry.get("template") for entry in stored}
    found = stored if isinstance(stored, dict) else {} if stored is None else {"default": stored}
    if not all(isinstance(text, str) for text in (*found, *found.values())):
        raise ValueError("chat_template is not text")
    return found
