"""The file of `--output`. Each answer is appended as it comes, so a run that was killed can go on."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from specdec.cli.records import to_json
from specdec.cli.requests_file import Line
from specdec.errors import InvalidRequest

_RECORD_START = b'{"line": '
_CURE = "Give another --output, or delete that file to start again."


class AnswersFile:
    """A line of JSON for each request, in their order. Each has a digest of what was asked."""

    def __init__(self, file: BinaryIO, name: str, settings: Any) -> None:
        """`settings` is all that an answer depends on beside its line."""
        self._file, self._name = file, name
        self._settings = json.dumps(settings, sort_keys=True, default=str).encode()
        self.answered = self.failed = 0
        """By earlier runs."""

    @classmethod
    @contextlib.contextmanager
    def open(cls, path: Path, settings: Any) -> Iterator["AnswersFile"]:
        name = repr(str(path))
        with contextlib.ExitStack() as stack:
            try:
                file = stack.enter_context(path.open("a+b"))
                stack.enter_context(FileLock(f"{path}.lock", timeout=0))
            except Timeout:
                raise InvalidRequest(f"Another run is writing {name}. Wait for it, or end it.") from None
            except OSError as error:
                raise InvalidRequest(f"Cannot write {name}: {error.strerror}. Check the path.") from error
            yield cls(file, name, settings)

    def skip_answered(self, lines: Iterator[Line]) -> None:
        """Take from `lines` those that the file answers. It is not changed unless all of it fits them."""
        self._file.seek(0)
        whole = 0
        for text in self._file:
            if not text.endswith(b"\n") and text[: len(_RECORD_START)] == _RECORD_START[: len(text)]:
                break  # the kill came in the middle of this one
            record = self._record(text)
            line = next(lines, None)
            if line is None or record.get("request") != self.digest(line):
                raise InvalidRequest(
                    f"Answer {self.answered + 1} in {self._name} is for another line or other flags. {_CURE}"
                )
            whole += len(text)
            self.answered += 1
            self.failed += "error" in record
        self._file.truncate(whole)

    def digest(self, line: Line) -> str:
        number, text = line
        return hashlib.sha256(
            b"%d %b %b" % (number, self._settings, text.encode(errors="replace"))
        ).hexdigest()[:16]

    def append(self, record: dict[str, Any]) -> None:
        self._file.write(to_json(record).encode() + b"\n")
        self._file.flush()

    def _record(self, text: bytes) -> dict[str, Any]:
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(record := json.loads(text), dict) and "request" in record and text.endswith(b"\n"):
                return record
        raise InvalidRequest(
            f"Line {self.answered + 1} of {self._name} is no answer of an earlier run. {_CURE}"
        )
