"""The strays of a bundle's folder: all that its manifest does not list, and that we therefore never wrote."""

import json
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from specdec.bundle.hashes import hash_file
from specdec.bundle.hf_config import TOKENIZER_FILES
from specdec.bundle.manifest import MANIFEST, MAX_MANIFEST_BYTES, Bundle, is_plain_path
from specdec.errors import BundleError

_MODEL_FOLDERS = ("target/", "draft/")


def listed_files(manifest: Path) -> set[str] | None:
    """The files that a manifest of any format lists, and itself. None if it is missing or too damaged."""
    hashes = _listed_hashes(manifest)
    return None if hashes is None else {MANIFEST, *hashes}


def edited_texts(folder: Path) -> list[str]:
    """The listed files that differ from their hashes, but for graphs and weights, which nobody types into."""
    return [
        name
        for name, sha256 in (_listed_hashes(folder / MANIFEST) or {}).items()
        if is_plain_path(name)
        and not name.startswith(_MODEL_FOLDERS)
        and (folder / name).is_file()
        and hash_file(folder / name) != sha256
    ]


def _listed_hashes(manifest: Path) -> dict[str, str] | None:
    try:
        with manifest.open("rb") as file:
            tree = json.loads(file.read(MAX_MANIFEST_BYTES))
        return {name: entry["sha256"] for name, entry in tree["files"].items() if entry["sha256"]}
    except (FileNotFoundError, ValueError, RecursionError, KeyError, TypeError, AttributeError):
        return None


def strays_to_move(folder: Path, listed: set[str], destination: Path) -> list[PurePosixPath]:
    """The strays of `folder`. A folder of strays counts as one, unless `destination` has that folder too."""
    our_folders = {parent for name in listed for parent in PurePosixPath(name).parents}

    def below(parent: PurePosixPath) -> Iterator[PurePosixPath]:
        for entry in sorted(os.listdir(folder / parent)):
            name = parent / entry
            if not is_real_folder(folder / name):
                if name.as_posix() not in listed:
                    yield name
            elif name in our_folders or is_real_folder(destination / name):
                yield from below(name)
            else:
                yield name

    return list(below(PurePosixPath()))


def is_taken(name: PurePosixPath, folder: Path) -> bool:
    """Whether `folder` has something of this name, or a file where the name needs a folder."""
    parents = (folder / parent for parent in name.parents)
    return os.path.lexists(folder / name) or any(os.path.lexists(p) and not p.is_dir() for p in parents)


def refuse_stray_tokenizer_files(bundle: Bundle) -> None:
    """A tokenizer reads its files by their names, so a stray with such a name would change the prompts."""
    listed = {(bundle.folder / name).resolve() for name in bundle.manifest.files}
    for model in bundle.manifest.models:
        for pattern in TOKENIZER_FILES:
            for path in bundle.path(model.tokenizer).glob(pattern):
                if path.is_file() and path.resolve() not in listed:
                    raise BundleError(
                        f"{str(path)!r} would change the prompts, and {MANIFEST} does not list it. Move it "
                        "out of the bundle. To use a template of your own, pass it as chat_template."
                    )


def is_real_folder(path: Path) -> bool:
    # `is_symlink` would miss a junction on Windows.
    return path.is_dir() and path.resolve() == path.parent.resolve() / path.name
