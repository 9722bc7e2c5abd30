"""A bundle appears whole or not at all: it is written beside its place, and then swapped in.

Two folders take part. `partial` holds only what we wrote, and may be deleted at any time. `old` holds a whole
bundle with whatever its user put there, and is deleted only once all of that is back in the bundle's place.
"""

import contextlib
import ctypes
import errno
import itertools
import logging
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import filelock

from specdec.bundle.manifest import MANIFEST, Bundle
from specdec.bundle.strays import edited_texts, is_real_folder, is_taken, listed_files, strays_to_move
from specdec.errors import BundleError

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def staged(output: str | os.PathLike[str], *, force: bool = False, needs_bytes: int = 0) -> Iterator[Path]:
    """An empty folder in which to write a bundle. If the block ends well, that bundle becomes `output`.

    `force` lets it replace the files that a manifest there lists. All other files keep their places.
    An edited text, such as a template, is kept under another name.
    What a killed writer left is cleared first.
    """
    name = repr(os.fspath(output))
    try:
        place = Path(os.path.realpath(output))
        if os.path.ismount(place):
            raise BundleError(f"{name} is a mount point, which cannot be swapped. Name a folder inside it.")
        lock, partial, old = _working_paths(place)
        place.parent.mkdir(parents=True, exist_ok=True)
        with _locked(lock, name):
            try:
                _tidy(place, partial, old)
                _check_place(place, name, force)
                _check_rights(place, partial)
                _check_space(place.parent, needs_bytes)
                partial.mkdir()
                yield partial
                Bundle.open(partial)
                _flush(partial)
                _check_place(place, name, force)  # the writing may have taken minutes
                _check_strays(place, partial, name)
                copies = _copy_edits(place, partial)
                _swap(partial, place, old)
                for copy in copies:
                    logger.warning("A file of the old bundle was edited. It is kept as %r.", str(copy))
            finally:
                _tidy(place, partial, old)
    except OSError as error:
        cure = (
            "Free some space"
            if error.errno in (errno.ENOSPC, errno.EDQUOT)
            else "Check the path and its rights"
        )
        raise BundleError(f"Cannot write {name}: {error}. {cure}.") from error


def recover(place: Path) -> None:
    """Put back a bundle whose writer was killed in the middle of the swap."""
    place = Path(os.path.realpath(place))
    lock, partial, old = _working_paths(place)
    if old.is_dir():
        with _locked(lock, repr(str(place))):
            _tidy(place, partial, old)


def _working_paths(place: Path) -> list[Path]:
    """Named so that no backup of the user's own can be taken for one of them."""
    return [place.with_name(f".{place.name}.specdec.{end}") for end in ("lock", "partial", "old")]


def _check_place(place: Path, name: str, force: bool) -> None:
    if (place / MANIFEST).is_file():
        if listed_files(place / MANIFEST) is None:
            raise BundleError(
                f"The {MANIFEST} in {name} is damaged, so it does not tell which files are the bundle's. "
                "Name a new folder, or delete this one yourself."
            )
        if not force:
            raise BundleError(f"{name} already holds a bundle. Pass --force to replace it.")
    elif place.exists() and (not place.is_dir() or any(place.iterdir())):
        raise BundleError(
            f"{name} exists and is not a bundle, so it is left alone. Name a new or empty folder."
        )


def _check_rights(place: Path, partial: Path) -> None:
    """A read-only folder can be swapped out, but then it can be neither emptied nor moved back in."""
    listed = listed_files(place / MANIFEST) or set()
    ours = {parent for name in listed for parent in PurePosixPath(name).parents}
    for folder in (place / name for name in sorted({*ours, *_strays(place, partial)})):
        if is_real_folder(folder) and not os.access(folder, os.W_OK):
            raise BundleError(
                f"{str(folder)!r} is read-only, so the bundle cannot be replaced. "
                "Make it writable, or name another folder."
            )


def _check_strays(place: Path, partial: Path, name: str) -> None:
    for stray in _strays(place, partial):
        if is_taken(stray, partial):
            raise BundleError(
                f"{str(stray)!r} in {name} is no part of the bundle there, and the new one needs its name. "
                "Move it away, or name another folder."
            )


def _copy_edits(place: Path, partial: Path) -> list[Path]:
    """Copy the old bundle's edited texts into the new one, unlisted. Returns where the swap puts them.

    An edit cannot be told from damage, and replacing a bundle must cure damage. So neither is refused.
    """
    copies = []
    for name in edited_texts(place):
        names = (f"{name}.edited{number if number > 1 else ''}" for number in itertools.count(1))
        free = next(n for n in names if not os.path.lexists(place / n) and not os.path.lexists(partial / n))
        (partial / free).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(place / name, partial / free)
        _flush((partial / free).parent)
        copies.append(place / free)
    return copies


def _strays(folder: Path, destination: Path) -> list[PurePosixPath]:
    listed = listed_files(folder / MANIFEST) or set()
    return strays_to_move(folder, listed, destination) if folder.is_dir() else []


def _check_space(folder: Path, needs_bytes: int) -> None:
    if (free := shutil.disk_usage(folder).free) < needs_bytes:
        raise BundleError(
            f"The bundle needs {needs_bytes / 1e9:.2f} GB of disk space, and {str(folder)!r} has "
            f"{free / 1e9:.2f} GB free. Free some space, or write it elsewhere."
        )


def _tidy(place: Path, partial: Path, old: Path) -> None:
    if old.is_dir() and not place.exists():  # stopped in the middle of `_swap`
        old.rename(place)
    if old.is_dir():
        for stray in _strays(old, place):
            if is_taken(stray, place):
                raise BundleError(
                    f"{str(old / stray)!r} belongs in {str(place)!r}, where its name is now taken. "
                    "Move it elsewhere."
                )
            (place / stray).parent.mkdir(parents=True, exist_ok=True)
            (old / stray).rename(place / stray)
        shutil.rmtree(partial, ignore_errors=True)
        old.rename(partial)  # under this name, a half-deleted bundle can never be put back
    shutil.rmtree(partial, ignore_errors=True)


def _flush(folder: Path) -> None:
    """Without this, a power cut could keep the rename and lose the contents."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())


def _swap(partial: Path, place: Path, old: Path) -> None:
    if place.exists():
        shutil.copymode(place, partial)  # a private folder stays private
        partial.rename(old)  # first, so that the user's files never lie under the name `partial`
        if _exchange(old, place):
            return
        old.rename(partial)
        place.rename(old)
    partial.rename(place)


def _exchange(first: Path, second: Path) -> bool:
    """Let two folders trade names in one step. False where the system or the file system cannot."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    here, exchange = -100, 2  # AT_FDCWD, RENAME_EXCHANGE
    return rename is not None and rename(here, bytes(first), here, bytes(second), exchange) == 0


@contextlib.contextmanager
def _locked(path: Path, name: str) -> Iterator[None]:
    """The system drops the lock when its process dies, so none is ever stale."""
    try:
        lock = filelock.FileLock(path).acquire(blocking=False)
    except filelock.Timeout:
        raise BundleError(
            f"Another process is writing {name}. Wait for it, or name another folder."
        ) from None
    with lock:
        try:
            yield
        finally:
            # Deleted while it is held: filelock tells a writer who opened it meanwhile that it is stale.
            with contextlib.suppress(OSError):  # Windows does not delete an open file
                path.unlink()
