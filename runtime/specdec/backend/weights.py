"""Hands a graph's weights to ONNX Runtime in memory, so that a session never depends on the bundle's files.

Left to itself, ONNX Runtime maps those files. A write to one would then change the text, and a cut would end
the process with SIGBUS.
"""

import contextlib
import mmap
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from specdec.backend.machine import available_memory
from specdec.bundle.hashes import identity
from specdec.bundle.onnx_proto import EXTERNAL, messages_in, model_class
from specdec.errors import BundleError

USE_IN_PLACE = "session.use_external_initializer_file_buffers_directly"
_SPARE_COPY_SHARE = 1 / 4
"""Of the memory, the most that a copy takes which is needed only during the load."""

_in_memory: weakref.WeakValueDictionary[tuple[Path, tuple[int, ...]], mmap.mmap]
_in_memory = weakref.WeakValueDictionary()
"""A head shares its target's weights, and two engines of one process share a bundle's."""


def lend(options: Any, folder: Path, names: Iterable[str]) -> list[mmap.mmap]:
    """Let a session read these files' contents where we hold them. The result must outlive the session.

    This suits our kernel, which reads its weights as they are stored.
    """
    contents = {name: _read(folder / name) for name in names}
    _register(options, contents)
    options.add_session_config_entry(USE_IN_PLACE, "1")
    return list(contents.values())


@contextlib.contextmanager
def copied(options: Any, folder: Path, names: Iterable[str]) -> Iterator[None]:
    """A session that is made in this block copies these files' contents.

    This suits built-in operators, which repack their weights: ONNX Runtime can free only a copy of its own.
    Weights too large to be in memory twice are copied from a mapping, whose pages the system can drop.
    """
    paths = {name: folder / name for name in names}
    fit_twice = sum(path.stat().st_size for path in paths.values()) <= _SPARE_COPY_SHARE * available_memory()
    contents = {name: _read(path) if fit_twice else _map(path) for name, path in paths.items()}
    _register(options, contents)
    yield


def with_nested_weights_inside(graph: bytes, folder: Path) -> bytes:
    """ONNX Runtime takes only the main graph's weights from memory, so a branch's go into the graph."""
    model = model_class(editable=True).FromString(graph)
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    branches = [branch for attribute in attributes for branch in (attribute.g, *attribute.graphs)]
    for part in (*branches, *model.functions):
        for tensor in messages_in(part):
            if getattr(tensor, "data_location", None) == EXTERNAL:
                entries = {entry.key: entry.value for entry in tensor.external_data}
                with (folder / entries["location"]).open("rb") as file:
                    file.seek(int(entries.get("offset", 0)))
                    tensor.raw_data = file.read(int(entries.get("length", -1)))
                tensor.ClearField("data_location")
                tensor.ClearField("external_data")
    return bytes(model.SerializeToString())


def _register(options: Any, contents: dict[str, mmap.mmap]) -> None:
    if contents:
        buffers = list(contents.values())
        options.add_external_initializers_from_files_in_memory(list(contents), buffers, [*map(len, buffers)])


def _read(path: Path) -> mmap.mmap:
    """The file's bytes, in memory that belongs to this process alone."""
    key = path, identity(path)
    if (pages := _in_memory.get(key)) is not None:
        return pages
    size = path.stat().st_size
    pages = mmap.mmap(-1, max(size, 1), access=mmap.ACCESS_COPY)
    if hasattr(mmap, "MADV_HUGEPAGE"):  # fewer page faults now, and fewer misses of the TLB in every pass
        with contextlib.suppress(OSError):  # the system may have no huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
    with path.open("rb") as file:
        if file.readinto(pages) != size:
            raise BundleError(f"{str(path)!r} was cut while it was being read. Load the bundle again.")
    _in_memory[key] = pages
    return pages


def _map(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
