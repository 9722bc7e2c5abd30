"""The folder `training/` inside a run's output. It holds what the run resumes from, and a lock."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from specdec.errors import BundleError

_STATE_FILES = ("answers-*.safetensors", "held-out.safetensors", "*.partial", "state.pt", "run.json")


class Workspace:
    def __init__(self, output: str | os.PathLike[str]) -> None:
        self.output = Path(output)
        self.folder = self.output / "training"
        self._record = self.folder / "run.json"
        is_used = self.output.exists() and (self.output.is_file() or any(self.output.iterdir()))
        if is_used and not self._record.is_file():
            raise BundleError(f"{str(self.output)!r} exists, and holds no run to resume. Name a new folder.")

    def check_settings(self, accepted: Sequence[dict[str, Any]]) -> None:
        """Refuse to resume a run that was started with other settings."""
        if self._record.is_file() and (before := json.loads(self._record.read_text())) not in accepted:
            raise BundleError(
                f"{str(self.output)!r} holds a run with {before}. Give the same, or name a new folder."
            )

    @contextlib.contextmanager
    def held(self, settings: dict[str, Any], keep_state: bool) -> Iterator[None]:
        """Lock the folder for one run. If that ends well, its state is deleted, unless it is to be kept."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(self.folder / "lock", timeout=0):
                partial = self._record.with_suffix(".partial")
                partial.write_text(json.dumps(settings))
                partial.replace(self._record)
                yield
                for pattern in () if keep_state else _STATE_FILES:  # the user's own files there stay
                    for path in list(self.folder.glob(pattern)):
                        path.unlink()
        except Timeout as error:
            raise BundleError(
                f"Another run is training {str(self.output)!r}. Wait, or name a new folder."
            ) from error
        if not keep_state:
            (self.folder / "lock").unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # it is not empty
                self.folder.rmdir()
