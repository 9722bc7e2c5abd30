"""Runs `specdec-export` as a child process, so that torch and its memory never enter this one."""

import contextlib
import os
import signal
import subprocess
import sys
from importlib.util import find_spec

from specdec.errors import BundleError

_PACKAGES = ("torch", "transformers", "accelerate", "onnx_ir")
_SECONDS_TO_END = 3


def can_export() -> bool:
    """Whether one of the export extras is installed."""
    return all(map(find_spec, _PACKAGES))


def run_export(name: str, arguments: list[str], *, offline: bool) -> None:
    """The child writes its progress and its errors to our stderr, and leaves stdin and stdout alone."""
    # -P keeps a checkpoint's own Python files from being imported, should its folder be the current one.
    command = [sys.executable, "-P", "-m", "specdec_export", *arguments]
    env = os.environ | ({"HF_HUB_OFFLINE": "1"} if offline else {})
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, env=env)
    try:
        code = child.wait()
    except KeyboardInterrupt:  # Ctrl-C reaches the child too, which needs time to remove what it wrote
        _wait_briefly(child)
        raise
    finally:
        _stop(child)
        signal.signal(signal.SIGTERM, before)
    if code == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    if code < 0:
        raise BundleError(
            f"The export of {name!r} was ended by signal {-code}, perhaps for lack of memory. "
            "`specdec-export --dry-run` tells how much it needs."
        )
    if code:
        raise BundleError(f"The export of {name!r} failed. To give it options, run specdec-export yourself.")


def _stop(child: "subprocess.Popen[bytes]") -> None:
    """Does nothing to a child that has ended. One that waits for its download threads has to be killed."""
    child.terminate()
    _wait_briefly(child)
    child.kill()
    child.wait()


def _wait_briefly(child: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
        child.wait(_SECONDS_TO_END)
