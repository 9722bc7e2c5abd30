"""Blocks in a folder, where they survive a restart. They hold users' text, so only their owner may read them.

A file is a checksum and then one block's bytes. Its name is a hash of all that the bytes depend on, and the
checksum covers that name too. A thread of its own writes the files, each under another name first.
"""

import bisect
import contextlib
import hashlib
import json
import logging
import os
import queue
import re
import stat
import tempfile
import threading
import uuid
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

from filelock import FileLock

from specdec.errors import InvalidRequest
from specdec.kv_cache.block_pool import PUBLIC, Owner

log = logging.getLogger("specdec.cache")

SUBFOLDER = "specdec-prefixes"
_BLOCK_FILE = re.compile(r"[0-9a-f]{64}\.block")
_UNFINISHED_FILE = re.compile(r"block-\w+\.unfinished")
_CHECKSUM_BYTES = 4
_MAX_QUEUED_BYTES = 512 << 20
_BYTES_PER_TOUCH = 200  # about what a name and its time take in the queue
_LONGEST_WAIT = 30  # seconds, for another process's lock, and for the last files at closing


class DiskCache:
    """One folder within one size, for any number of models and processes.

    Each file has a time of last use, and the oldest go first. A caller makes that time a little earlier for
    each later block of a text, since a block is of no use without those before it.
    """

    def __init__(self, folder: str | os.PathLike[str], max_bytes: int) -> None:
        self._folder = Path(os.path.expanduser(folder)).absolute() / SUBFOLDER
        self._max_bytes = max_bytes
        self._files: dict[str, tuple[int, int]] = {}  # by name: the time of last use, and the size
        self._newest_first: list[tuple[int, str]] = []  # sorted: each file's time, negated, and its name
        self._total_bytes = 0
        self._identity = uuid.uuid4().hex
        self._warned = False
        try:
            _make_private_folder(self._folder)
            self._lock = FileLock(self._folder / "lock", timeout=_LONGEST_WAIT, mode=0o600)
            with self._lock:
                self._catch_up()
                self._evict()
        except (OSError, ValueError) as error:  # the second is for a path that no system takes
            reason = getattr(error, "strerror", None) or error
            raise InvalidRequest(
                f"prefix_cache_dir {str(folder)!r} cannot be used: {reason}. "
                "Give a folder that this user can write to."
            ) from error
        self._jobs: queue.SimpleQueue[tuple[Callable[[], None], int] | None] = queue.SimpleQueue()
        self._queued_bytes = 0
        self._queued_names: set[str] = set()
        self._counting = threading.Lock()
        self._thread = threading.Thread(target=self._work, name="specdec-disk", daemon=True)
        self._thread.start()

    @staticmethod
    def name(model_key: str, owner: Owner, hash: bytes, kind: str) -> str:
        facts = [model_key, owner is PUBLIC, None if owner is PUBLIC else owner, hash.hex(), kind]
        return f"{hashlib.sha256(json.dumps(facts).encode()).hexdigest()}.block"

    def has(self, name: str) -> bool:
        return os.path.isfile(self._folder / name)

    def wants(self, name: str) -> bool:
        """Whether to write this file now. A disk that has fallen far behind gets none, so nobody waits."""
        if self._queued_bytes >= _MAX_QUEUED_BYTES:
            return False
        return name not in self._queued_names and not self.has(name)

    def read(self, name: str) -> memoryview | None:
        """The bytes that were written under this name. None if the file is gone or damaged."""
        try:
            content = memoryview((self._folder / name).read_bytes())
        except OSError:
            return None
        data = content[_CHECKSUM_BYTES:]
        if data and content[:_CHECKSUM_BYTES] == _checksum(name, data):
            return data
        log.warning("A cached block in %r is damaged. Its tokens are read again.", str(self._folder))
        with contextlib.suppress(OSError):
            (self._folder / name).unlink()
        return None

    def write(self, name: str, data: memoryview, used: int) -> None:
        """Returns at once. `used` is in nanoseconds."""
        self._queued_names.add(name)
        self._enqueue(partial(self._write, name, data, used), len(data))
        self._enqueue(partial(self._queued_names.discard, name))

    def touch(self, times: dict[str, int]) -> None:
        if self._queued_bytes < 2 * _MAX_QUEUED_BYTES:  # writes alone never fill this much
            self._enqueue(partial(self._touch, times), _BYTES_PER_TOUCH * (1 + len(times)))

    def remove(self, name: str) -> None:
        self._enqueue(partial(self._remove, name))

    def flush(self) -> None:
        """Wait until all that was asked so far has been done."""
        done = threading.Event()
        self._enqueue(done.set)
        done.wait()

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join(_LONGEST_WAIT)

    def _enqueue(self, job: Callable[[], None], size: int = 0) -> None:
        with self._counting:
            self._queued_bytes += size
        self._jobs.put((job, size))

    def _work(self) -> None:
        for job, size in iter(self._jobs.get, None):
            try:
                job()
            except Exception as error:  # a full or missing disk costs only time
                if not self._warned:
                    log.warning("Prefixes cannot be saved in %r: %s.", str(self._folder), error)
                self._warned = True
            with self._counting:
                self._queued_bytes -= size

    def _write(self, name: str, data: memoryview, used: int) -> None:
        size = _CHECKSUM_BYTES + len(data)
        _make_private_folder(self._folder)  # someone may have cleared the cache by deleting it
        with self._lock:
            self._catch_up()
            self._list(name, used, size)
            self._evict()
            if name not in self._files:  # it is less use than all that the folder holds
                return
            descriptor, unfinished = tempfile.mkstemp(".unfinished", "block-", self._folder)
            try:
                with open(descriptor, "wb") as file:
                    file.write(_checksum(name, data))
                    file.write(data)
                os.utime(unfinished, ns=(used, used))
                os.replace(unfinished, self._folder / name)
            except OSError:
                self._unlist(name)
                os.unlink(unfinished)
                raise

    def _touch(self, times: dict[str, int]) -> None:
        for name, used in times.items():
            with contextlib.suppress(FileNotFoundError):
                os.utime(self._folder / name, ns=(used, used))
            if name in self._files:
                self._list(name, used, self._files[name][1])

    def _remove(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)
        self._unlist(name)

    def _list(self, name: str, used: int, size: int) -> None:
        self._unlist(name)
        self._files[name] = used, size
        bisect.insort(self._newest_first, (-used, name))
        self._total_bytes += size

    def _unlist(self, name: str) -> None:
        if name in self._files:
            used, size = self._files.pop(name)
            del self._newest_first[bisect.bisect_left(self._newest_first, (-used, name))]
            self._total_bytes -= size

    def _catch_up(self) -> None:
        """List the folder again if another process has written to it since this one. The lock is held."""
        descriptor = os.open(self._folder / "last-writer", os.O_RDWR | os.O_CREAT, 0o600)
        with open(descriptor, "r+b") as file:
            if file.read() == self._identity.encode():
                return
            file.truncate(0)  # so that all list it again, should this attempt fail
            self._scan()
            file.seek(0)
            file.write(self._identity.encode())

    def _scan(self) -> None:
        files = {}
        for entry in os.scandir(self._folder):
            if _UNFINISHED_FILE.fullmatch(entry.name):  # its writer held the lock, and so has died
                os.unlink(entry)
            elif _BLOCK_FILE.fullmatch(entry.name):
                with contextlib.suppress(FileNotFoundError):
                    files[entry.name] = entry.stat().st_mtime_ns, entry.stat().st_size
        self._files = files
        self._newest_first = sorted((-used, name) for name, (used, _) in self._files.items())
        self._total_bytes = sum(size for _, size in self._files.values())

    def _evict(self) -> None:
        while self._total_bytes > self._max_bytes:
            self._remove(self._newest_first[-1][1])


def _checksum(name: str, data: memoryview) -> bytes:
    return zlib.crc32(data, zlib.crc32(name.encode())).to_bytes(_CHECKSUM_BYTES)


def _make_private_folder(folder: Path) -> None:
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    folder.mkdir(0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or (hasattr(os, "geteuid") and status.st_uid != os.geteuid()):
        raise PermissionError(f"its {SUBFOLDER!r} is a link, or belongs to another user")
    folder.chmod(0o700)
