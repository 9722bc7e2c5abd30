"""The SHA-256 of a bundle's files. A large file is read once for each copy, so that loading stays quick.

That a copy has a hash is recorded as an empty file in the cache folder, named after both.
"""

import contextlib
import ctypes
import hashlib
import logging
import os
import sys
from pathlib import Path

logger = logging.getLogger(__name__)

SMALL_FILE_BYTES = 8 << 20
"""A file up to this size is read at every check."""


def hash_file(path: Path, cache_folder: Path | None = None) -> str:
    """Read the whole file. With a `cache_folder`, record the result there for `has_hash`."""
    before = identity(path)  # taken first, so that a write during the reading voids the record
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    if cache_folder is not None and path.stat().st_size > SMALL_FILE_BYTES:
        record = _record(cache_folder, before, sha256)
        with contextlib.suppress(OSError, ValueError):  # the file is then read at every load
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()
    return sha256


def has_hash(path: Path, sha256: str, cache_folder: Path) -> bool:
    with contextlib.suppress(OSError):  # a cache folder that may not be entered holds no record
        if _record(cache_folder, identity(path), sha256).exists():
            return True
    if path.stat().st_size > SMALL_FILE_BYTES:
        logger.info("Checking the hash of %r. The cache folder keeps the result.", str(path))
    return hash_file(path, cache_folder) == sha256


def identity(path: Path) -> tuple[int, ...]:
    """What a write or a copy changes, and a move of the folder does not.

    `cp -p` and `touch` can set the modification time back, but not the change time.
    The device is left out, because its number can differ from one mount to the next.
    """
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, change_time(path, status)


def change_time(path: Path, status: os.stat_result) -> int:
    if sys.platform == "win32":  # where Python's st_ctime is the time of creation
        import msvcrt

        basic_info = (ctypes.c_int64 * 5)()  # FILE_BASIC_INFO: creation, access, write, change, attributes
        with path.open("rb") as file:
            handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
            ctypes.windll.kernel32.GetFileInformationByHandleEx(
                handle, 0, basic_info, ctypes.sizeof(basic_info)
            )
        return int(basic_info[3])
    return status.st_ctime_ns


def _record(cache_folder: Path, copy: tuple[int, ...], sha256: str) -> Path:
    return cache_folder / "hashes" / hashlib.sha256(repr((copy, sha256)).encode()).hexdigest()[:32]
