"""Fetching a published bundle into specdec's cache."""

import contextlib
import errno
import logging
import os
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import filelock

from specdec.bundle.hashes import has_hash
from specdec.bundle.manifest import MANIFEST, MAX_MANIFEST_BYTES, Bundle, File, parse_manifest
from specdec.bundle.staging import recover, staged
from specdec.bundle.strays import listed_files
from specdec.errors import BundleError

logger = logging.getLogger(__name__)

_HUB_ID = re.compile(r"(?!models/)((\w[\w.-]*)/\w[\w.-]*)(?:@(\S+))?")


@dataclass(frozen=True)
class HubId:
    """owner/name, or owner/name@revision with a branch, a tag or a commit."""

    repository: str
    revision: str | None = None

    @classmethod
    def parse(cls, name: object) -> "HubId | None":
        """None for a path, which is any name whose first part is `models` or a folder here."""
        match = _HUB_ID.fullmatch(name) if isinstance(name, str) else None
        return cls(match[1], match[3]) if match and not os.path.exists(match[2]) else None

    def __str__(self) -> str:
        return f"{self.repository}@{self.revision}" if self.revision else self.repository

    def look_up(self) -> tuple[str, set[str]]:
        """The commit that this names on the hub now, and its files."""
        from huggingface_hub import constants, model_info

        try:
            info = model_info(self.repository, revision=self.revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except Exception as error:  # the versions of huggingface_hub use different HTTP libraries
            raise BundleError(f"The hub cannot be asked about {self} ({type(error).__name__}).") from error
        return str(info.sha), {file.rfilename for file in info.siblings or ()}

    def fetched_commit(self) -> str | None:
        """The commit of this checkpoint in the hub's own cache, if any program has put it there."""
        from huggingface_hub import errors, try_to_load_from_cache

        try:
            config = try_to_load_from_cache(self.repository, "config.json", revision=self.revision)
        except errors.HFValidationError:
            return None
        return Path(config).parent.name if isinstance(config, str) else None


def download(name: str, cache_folder: Path) -> Bundle:
    """Bring the cached copy up to date. If the hub is out of reach, the copy serves as it is.

    An update is swapped in only when it is whole, so one that fails leaves the copy as it was.
    """
    from huggingface_hub import constants

    repository, _, revision = name.partition("@")
    # Not the hub's own cache, whose links ONNX Runtime refuses to follow.
    place = (
        cache_folder / "bundles" / (f"{repository}@{quote(revision, safe='')}" if revision else repository)
    )
    try:
        try:
            commit, manifest = _newest(HubId(repository, revision or None))
        except _OutOfReach as error:
            if (copy := _open(place)) is None:
                raise BundleError(
                    f"{name!r} is not a folder here, nor a bundle on the hub ({error}). Check the name "
                    "and the network; for a private model, run `hf auth login` or set HF_TOKEN."
                ) from error
            if not constants.HF_HUB_OFFLINE:
                logger.warning("The hub cannot be asked about %s (%s). The cached copy serves.", name, error)
            return copy
        if not _is_current(place, manifest):  # a current copy may lie in a read-only cache
            place.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(place.with_name(f".{place.name}.download.lock")):
                if not _is_current(place, manifest):  # another process may have fetched it meanwhile
                    _update(place, HubId(repository, commit), manifest, cache_folder)
    except OSError as error:
        raise BundleError(
            f"Cannot keep {name!r} in the cache: {error}. Free some space, or name another cache folder."
        ) from error
    return Bundle.open(place)


class _OutOfReach(Exception):
    """The message is the type of the error that the hub's client raised."""


def _newest(model: HubId) -> tuple[str, bytes]:
    """The commit that `model` names now, and its manifest."""
    try:
        commit, files = model.look_up()
    except BundleError as error:
        raise _OutOfReach(type(error.__cause__).__name__) from error
    if MANIFEST not in files:
        raise BundleError(
            f"{str(model)!r} is on the hub, but is not a bundle. Make one with specdec-export from a "
            "checkpoint as transformers saves it, or with `specdec pack` from an ONNX decoder."
        )
    with tempfile.TemporaryDirectory() as folder:
        manifest = _fetch(HubId(model.repository, commit), MANIFEST, Path(folder))
        with manifest.open("rb") as file:
            return commit, file.read(MAX_MANIFEST_BYTES + 1)


def _fetch(version: HubId, name: str, folder: Path) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(version.repository, name, revision=version.revision, local_dir=folder))
    except Exception as error:  # the versions of huggingface_hub use different HTTP libraries
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
            raise
        raise _OutOfReach(type(error).__name__) from error


def _open(place: Path) -> Bundle | None:
    """None if the copy is missing or damaged."""
    with contextlib.suppress(BundleError):
        recover(place)
    try:
        return Bundle.open(place)
    except BundleError:
        return None


def _is_current(place: Path, manifest: bytes) -> bool:
    return _open(place) is not None and (place / MANIFEST).read_bytes() == manifest


def _update(place: Path, version: HubId, manifest: bytes, cache_folder: Path) -> None:
    files = parse_manifest(manifest).files
    unchanged = {name for name, file in files.items() if _holds(place / name, file, cache_folder)}
    missing = sorted(files.keys() - unchanged)
    # This folder outlasts a failure, so that the next attempt need not fetch its files again.
    fetched = place.with_name(f".{place.name}.download")
    try:
        for name in missing:
            _fetch(version, name, fetched)
    except _OutOfReach as error:
        cure = ", or set HF_HUB_OFFLINE=1 to run the earlier version" if _open(place) else ""
        raise BundleError(
            f"The download of {version.repository!r} broke off ({error}). Try again{cure}."
        ) from error
    if place.is_dir() and listed_files(place / MANIFEST) is None:
        (place / MANIFEST).write_bytes(manifest)  # the copy has lost its own, which tells what to replace
    with staged(place, force=True) as folder:
        (folder / MANIFEST).write_bytes(manifest)
        for name in files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if name in unchanged:
                _link_or_copy(place / name, folder / name)
            else:
                shutil.move(fetched / name, folder / name)
        for name in missing:
            if not _holds(folder / name, files[name], cache_folder):
                raise BundleError(
                    f"{name!r} from {version.repository!r} differs from its hash in {MANIFEST}. "
                    "Try again. If it stays so, the bundle has to be pushed again."
                )
    shutil.rmtree(fetched, ignore_errors=True)


def _holds(path: Path, file: File, cache_folder: Path) -> bool:
    return path.is_file() and path.stat().st_size == file.size and has_hash(path, file.sha256, cache_folder)


def _link_or_copy(source: Path, destination: Path) -> None:
    try:
        destination.hardlink_to(source)
    except OSError:  # FAT and many network file systems have no links
        shutil.copyfile(source, destination)
