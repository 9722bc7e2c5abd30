"""A checkpoint's weight files, whole or sharded, read one tensor at a time."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from specdec.bundle.hf_config import read_config
from specdec.errors import BundleError
from specdec_export.checkpoint.source import Source


class Tensors:
    """The tensors in a set of weight files. `files` maps each key to its file."""

    def __init__(self, source: Source, safe_name: str, pickle_name: str, allow_pickle: bool) -> None:
        """Fetch the weights: safetensors if there are any, and else a pickle, if that is allowed."""
        self._name = source.name
        paths = _fetch(source, safe_name) or (_fetch(source, pickle_name) if allow_pickle else [])
        if not paths:
            cure = f"If it has {pickle_name} and you trust it, pass --allow-pickle."
            lack = f"has no {safe_name}" + (", or the hub is out of reach" if source.revision else "")
            raise BundleError(
                f"{source.name!r} {lack}. {'Give a whole checkpoint.' if allow_pickle else cure}"
            )
        self.files: dict[str, Path] = {key: path for path in paths for key in self._open(path, None)}

    def read(self, key: str) -> Any:
        tensor = self._open(self.files[key], key)
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise BundleError(
                f"{self._name!r} is already quantised: {key!r} is {tensor.dtype}. Export the original."
            )
        return tensor.float()

    def _open(self, path: Path, key: str | None) -> Any:
        """One tensor, or all keys if `key` is None. The file is closed each time, to keep memory low."""
        try:
            if path.suffix != ".safetensors":
                tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=_is_zip(path))
                return tensors[key] if key else list(tensors)
            with safe_open(path, "pt") as file:  # type: ignore[no-untyped-call]
                return file.get_tensor(key) if key else file.keys()
        except Exception as error:  # safetensors and pickle have no common base
            raise BundleError(
                f"Cannot read {path.name!r} of {self._name!r}: {str(error)[:120]!r}. "
                "It may be cut short, or a Git LFS pointer: fetch it again."
            ) from error


def _fetch(source: Source, name: str) -> list[Path]:
    """The file `name`, or the shards that its index lists. Empty if there is neither."""
    shards = read_config(source.folder / f"{name}.index.json").get("weight_map")
    if not isinstance(shards, dict) or (source.folder / name).is_file():
        return [source.folder / name] if source.fetch([name]) else []
    names = sorted({str(shard) for shard in shards.values()})
    if stray := [shard for shard in names if Path(shard).name != shard]:
        raise BundleError(
            f"The index of {source.name!r} names {stray[0]!r}, outside its folder. Mend the index."
        )
    if not source.fetch(names):
        missing = next(shard for shard in names if not (source.folder / shard).is_file())
        raise BundleError(f"The shard {missing!r} of {source.name!r} is missing. Fetch the checkpoint again.")
    return [source.folder / shard for shard in names]


def _is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"PK"
