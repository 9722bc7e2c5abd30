"""What a cached export was made from. The exporter writes this record, and each later run checks it."""

import contextlib
import dataclasses
import hashlib
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import filelock
import msgspec

from specdec.bundle import MANIFEST
from specdec.bundle.hashes import change_time
from specdec.bundle.hub.download import HubId
from specdec.errors import BundleError

log = logging.getLogger(__name__)

# A change to any other file of a checkpoint's folder, such as a training log, needs no new export.
_MODEL_FILES = (
    "*config.json",
    "*.safetensors*",
    "*token*",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*",
)


@dataclass(frozen=True)
class FolderSource:
    """A checkpoint on this machine."""

    path: bytes
    """As it was named, with no link resolved. In bytes, since a name need not be UTF-8."""
    state: str

    @classmethod
    def of(cls, name: Path, folder: Path | None = None) -> "FolderSource":
        """`folder` is where `name` led when it was read. By default that is where it leads now."""
        folder = folder or Path(os.path.realpath(name))
        paths = sorted({path for pattern in _MODEL_FILES for path in folder.glob(pattern) if path.is_file()})
        # Two fine-tunes have the same sizes, and a copy can keep its date. No program can set the ctime.
        state = [(p.name, (stat := p.stat()).st_size, stat.st_mtime_ns, change_time(p, stat)) for p in paths]
        return cls(bytes(name), _digest(ascii((bytes(folder), state)).encode()))

    @property
    def folder(self) -> Path:
        return Path(os.fsdecode(self.path))


@dataclass(frozen=True)
class HubSource:
    """A checkpoint on the hub, and the commit that its id stood for."""

    id: HubId
    commit: str

    def has_changed(self, online: bool) -> bool:
        """Off the network, the hub's own cache answers. If nobody answers, it counts as unchanged."""
        if os.path.isdir(self.id.repository):  # an export would now take that folder
            return True
        if self.id.revision == self.commit:  # a commit never changes
            return False
        if not online:
            return self.id.fetched_commit() not in (None, self.commit)
        try:
            return self.id.look_up()[0] != self.commit
        except BundleError as error:
            log.warning("%s The earlier export, of commit %.8s, serves as it is.", error, self.commit)
            return False


@dataclass(frozen=True)
class ExportRecord:
    """The target, an adapter's base model, the draft and the recipe, as they were when the export began."""

    folders: tuple[FolderSource, ...]
    hub: tuple[HubSource, ...]
    recipe: tuple[str, str] | None
    """The name and the digest of a shipped recipe."""
    manifest: str = ""
    """The digest of the bundle's manifest, so that a record never vouches for another bundle."""

    @classmethod
    def read(cls, path: Path, bundle: Path) -> "ExportRecord | None":
        """None unless `path` holds the record of the bundle in the folder `bundle`."""
        try:
            record = msgspec.json.decode(path.read_bytes(), type=cls)
            return record if record.manifest == _digest((bundle / MANIFEST).read_bytes()) else None
        except (OSError, msgspec.DecodeError):
            return None

    def write(self, path: Path, bundle: Path) -> None:
        sealed = dataclasses.replace(self, manifest=_digest((bundle / MANIFEST).read_bytes()))
        path.write_bytes(msgspec.json.encode(sealed))

    def changed_source(self, online: bool) -> str | None:
        """The name of a source that is no longer as it was."""
        for source in self.folders:
            if FolderSource.of(source.folder) != source:
                return f"the folder {str(source.folder)!r}"
        if self.recipe and self.recipe != shipped_recipe(self.recipe[0]):
            return f"the recipe {self.recipe[0]}"
        return next((f"{source.id} on the hub" for source in self.hub if source.has_changed(online)), None)


def shipped_recipe(name: str) -> tuple[str, str] | None:
    """The name and the digest of a recipe. The exporter is not imported, since it may lack its extra."""
    package = find_spec("specdec_export")
    path = Path(package.origin).parent / "recipes" / f"{name}.toml" if package and package.origin else None
    return (name, _digest(path.read_bytes())) if path and path.is_file() else None


@contextlib.contextmanager
def waiting_for(path: Path) -> Iterator[None]:
    """Hold the lock `path`, once any other process has let go of it or died."""
    lock = filelock.FileLock(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        log.warning("Another process is exporting this model. Waiting for it.")
        lock.acquire()
    except OSError as error:
        raise BundleError(f"Cannot write to the cache: {error}. Name another --cache-dir.") from error
    try:
        yield
    finally:
        lock.release()


def exporter_lock(record: Path) -> Path:
    """The exporter holds this lock itself, since it goes on if the command that started it is killed."""
    return record.with_suffix(".exporting")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
