"""Compresses a kit's items, and cuts them into numbered parts for a link that takes only so much at once."""

import hashlib
import json
import shutil
import tarfile
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from . import unpack


def write_kit(
    items: Iterable[Path], output: Path, part_size: int, level: int, about: Mapping[str, Any]
) -> Any:
    """Write the parts, their index and the script that unpacks them. Returns the index.

    The items' archives lie end to end, so that every part but the last is full.
    """
    index: dict[str, Any] = {**about, "part_size": part_size, "items": [], "parts": {}}
    with tempfile.TemporaryFile() as archives:
        for folder in items:
            start = archives.tell()
            with tarfile.open(fileobj=archives, mode="w:xz", preset=level) as archive:  # type: ignore[call-overload]
                for path in sorted(path for path in folder.rglob("*") if path.is_file()):
                    archive.add(path, path.relative_to(folder).as_posix())
            index["items"].append({"name": folder.name, "start": start, "end": archives.tell()})
        archives.seek(0)
        output.mkdir(parents=True)
        while content := archives.read(part_size):
            name = f"part-{len(index['parts']) + 1:02}"
            (output / name).write_bytes(content)
            index["parts"][name] = hashlib.sha256(content).hexdigest()
    (output / unpack.INDEX).write_text(json.dumps(index, indent=1) + "\n", encoding="utf-8")
    shutil.copy(unpack.__file__, output / "unpack.py")
    return index
