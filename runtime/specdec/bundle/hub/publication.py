"""What a push sends of a bundle: its listed files, less whatever tells of the machine that made them.

The cleaning is done here and not at export, so that it also covers the bundles of earlier releases.
"""

import hashlib
import json
import logging
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from google.protobuf.message import DecodeError

from specdec.bundle.hf_config import read_config
from specdec.bundle.license_texts import is_license_text
from specdec.bundle.licenses import RECORD
from specdec.bundle.manifest import MANIFEST, Bundle, parse_manifest
from specdec.bundle.onnx_proto import messages_in, model_class
from specdec.errors import BundleError

logger = logging.getLogger(__name__)

_ROOT = r"(?:~?/[^\s/]+/|[A-Za-z]:[\\/]|\\\\\w|file://)"
_PATH_IN_TEXT = re.compile(rf"(?<![\w:/.]){_ROOT}[^'\"\n]*")
"""A folder's name may hold spaces, so a path is taken to reach to the next quote or the end of the line."""
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.json")
_MODEL_TEXT = re.compile(
    r"(bos|eos|unk|sep|pad|cls|mask)_token|\w+_special_tokens|added_tokens_decoder|chat_template"
)
_CHOICE = re.compile(
    r"(tokenizer|processor)_class|(padding|truncation)_side|backend|errors|model_input_names"
)


@dataclass(frozen=True)
class Publication:
    bundle: Bundle
    """With the manifest that is published."""
    contents: dict[str, bytes | Path]
    """Every file to send, that manifest included."""


def publication_of(bundle: Bundle) -> Publication:
    """The bundle on disk stays as it is. If it has nothing to leave out, it is published byte for byte."""
    logger.info("Checking the hashes of %d files.", len(bundle.manifest.files))
    if altered := bundle.altered_files():
        raise BundleError(
            f"{altered[0]!r} differs from its hash in {MANIFEST}. Copy or export the bundle again."
        )
    stored = bundle.path(MANIFEST).read_bytes()
    tree = json.loads(stored)  # not `bundle.manifest`, which lacks any field of a later release
    contents: dict[str, bytes | Path] = {}
    for name in bundle.manifest.files:
        path = bundle.path(name)
        if name.startswith("licenses/") and path.name != RECORD and not is_license_text(path):
            logger.warning("%r is not a licence text, so it is not published.", name)
            del tree["files"][name]
        elif (cleaned := _cleaned(bundle, name)) is not None:
            logger.info("%r is published without its local paths and settings.", name)
            contents[name] = cleaned
            tree["files"][name] |= {"size": len(cleaned), "sha256": hashlib.sha256(cleaned).hexdigest()}
        else:
            contents[name] = path
    for role in bundle.manifest.by_role:  # only these tell of a source. A stop string may look like a path
        tree[role] = _without_folders(tree[role])
    manifest = stored if tree == json.loads(stored) else _as_json(tree)
    return Publication(Bundle(bundle.folder, parse_manifest(manifest)), {MANIFEST: manifest, **contents})


def _cleaned(bundle: Bundle, name: str) -> bytes | None:
    """The file without its local paths and settings. None if it has none."""
    path, file = bundle.path(name), PurePosixPath(name)
    if file.suffix == ".onnx":
        return _cleaned_graph(path)
    if file.name not in (RECORD, *_TOKENIZER_SETTINGS):
        return None
    tree = read_config(path)
    cleaned = _without_folders(tree) if file.name == RECORD else _public_settings(tree)
    return None if cleaned == tree else _as_json(cleaned)


def _without_folders(value: Any) -> Any:
    """A JSON value in which each path is cut down to its last part."""
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_folders(item) for item in value]
    if isinstance(value, str):  # PureWindowsPath knows both kinds of slash
        return _PATH_IN_TEXT.sub(lambda match: PureWindowsPath(match[0]).name, value)
    return value


def _public_settings(config: dict[str, Any]) -> dict[str, Any]:
    """transformers saves any argument that a tokenizer was loaded with, such as a path or an access token.

    So text stays only under a known name. Tokens and templates stay, whatever they look like.
    """
    return {
        key: value
        for key, value in config.items()
        if not value
        or isinstance(value, int | float)
        or _MODEL_TEXT.fullmatch(key)
        or (_CHOICE.fullmatch(key) and _without_folders(value) == value)
    }


def _cleaned_graph(path: Path) -> bytes | None:
    """PyTorch's exporters note each node's stack trace, and other tools the files that they read."""
    try:
        model = model_class(editable=True).FromString(path.read_bytes())
    except DecodeError:  # no graph, so it has no notes
        return None
    changed = False
    for message in messages_in(model):
        if _has_path(getattr(message, "doc_string", b"")):
            message.ClearField("doc_string")
            changed = True
        entries = getattr(message, "metadata_props", [])
        for index in reversed(range(len(entries))):
            if _has_path(entries[index].value):
                del entries[index]
                changed = True
    return bytes(model.SerializeToString()) if changed else None


def _has_path(note: bytes | str) -> bool:
    return bool(_PATH_IN_TEXT.search(note.decode(errors="replace") if isinstance(note, bytes) else note))


def _as_json(tree: Any) -> bytes:
    return (json.dumps(tree, indent=2) + "\n").encode()
