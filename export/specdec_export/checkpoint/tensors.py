"""A checkpoint's weight files, whole or sharded, read one tensor at a time."""

import logging
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from specdec.bundle.hf_config import read_config
from specdec.errors import BundleError
from specdec_export.checkpoint.integers import Integers
from specdec_export.checkpoint.quantized.base import Format, Unreadable
from specdec_export.checkpoint.quantized.formats import refusal
from specdec_export.checkpoint.source import Source

log = logging.getLogger("specdec.export")

_ACTIVATION_SCALES = re.compile(
    r"[._](input|output|activation|[qkv]|kv|prob)_(global_)?(scale|scale_ub|zero_point)$"
)


class Tensors:
    """The tensors in a set of weight files. `files` maps each key to its file.

    With a `format`, a quantised checkpoint appears as a float one, with the keys and shapes of that.
    """

    def __init__(
        self,
        source: Source,
        safe_name: str,
        pickle_name: str,
        allow_pickle: bool,
        format: Format | None = None,
    ) -> None:
        """Fetch the weights: safetensors if there are any, and else a pickle, if that is allowed."""
        self._name = source.name
        paths = _fetch(source, safe_name) or (_fetch(source, pickle_name) if allow_pickle else [])
        if not paths:
            cure = f"If it has {pickle_name} and you trust it, pass --allow-pickle."
            lack = f"has no {safe_name}" + (", or the hub is out of reach" if source.revision else "")
            raise BundleError(
                f"{source.name!r} {lack}. {'Give a whole checkpoint.' if allow_pickle else cure}"
            )
        self._stored: dict[str, Path] = {key: path for path in paths for key in self._open(path, None)}
        self._format = format
        self._quantized: dict[str, dict[str, str]] = {}
        self.files = self._as_float_files(format) if format else self._stored

    def read(self, key: str, expert: int | None = None) -> Any:
        """A float32 tensor, or one expert's slice of it."""
        if self._format and key in self._quantized:
            return self._dequantize(self._format, key, expert)
        tensor = self._open(self.files[key], key)
        tensor = tensor if expert is None else tensor[expert]  # the file is mapped, so the rest is not read
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise BundleError(
                f"{self._name!r} is already quantised: {key!r} is {tensor.dtype}, and has no scales "
                "in a format that config.json names. Export the original."
            )
        return tensor.float()

    def raw(self, key: str) -> Any:
        """A tensor in the type that it is stored in."""
        return self._open(self.files[key], key)

    def integers(self, key: str, expert: int | None = None) -> Integers | None:
        """The same as the checkpoint stores it, with a row for each output, if that is in integers."""
        if self._format is None or key not in self._quantized:
            return None
        if expert is not None and not self._format.is_transposed(key):
            return None  # other stacks lie as their model has them, so the outputs could be either axis
        decoded = self._decode(self._format, key, expert)
        return decoded if isinstance(decoded, Integers) else None

    def _as_float_files(self, format: Format) -> dict[str, Path]:
        try:
            self._quantized = format.weights(self._stored.keys())
        except Unreadable as error:
            raise refusal(self._name, error) from None
        folded = {key for pieces in self._quantized.values() for key in pieces.values()}
        dropped = {key for key in self._stored if _ACTIVATION_SCALES.search(key)}
        if dropped:
            log.info(
                "%r has %d scales for activations or the KV cache, such as %r. The graphs need none of them.",
                self._name,
                len(dropped),
                min(dropped),
            )
        plain = {key: path for key, path in self._stored.items() if key not in folded and key not in dropped}
        return plain | {key: self._stored[next(iter(own.values()))] for key, own in self._quantized.items()}

    def _dequantize(self, format: Format, key: str, expert: int | None) -> Any:
        codes = self._open(self.files[key], next(iter(self._quantized[key].values())))
        if expert is None and codes.ndim > 2:
            return torch.stack([self._dequantize(format, key, index) for index in range(len(codes))])
        decoded = self._decode(format, key, expert)
        matrix = torch.from_numpy(decoded.floats()) if isinstance(decoded, Integers) else decoded
        return matrix.T if format.is_transposed(key) else matrix

    def _decode(self, format: Format, key: str, expert: int | None) -> Any:
        pieces = {end: self._open(self._stored[own], own) for end, own in self._quantized[key].items()}
        try:
            if expert is not None:
                pieces = {e: p if e == "_shape" or p.ndim == 0 else p[expert] for e, p in pieces.items()}
            return format.decode(pieces)
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise BundleError(
                f"{key!r} of {self._name!r} is not stored as its quantization_config says: {error!r:.120}. "
                "Fetch the checkpoint again, or export the original."
            ) from error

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
