"""How worker.py is started: by the interpreter, or in a frozen program by that program itself."""

import os
import sys
from pathlib import Path

from specdec.errors import InvalidRequest

_HANDLE_VARIABLE = "SPECDEC_GRAMMAR_HANDLE"
"""Makes a frozen program a worker. It holds the descriptor or handle of its connection."""

_program_can_be_a_worker = False


def freeze_support() -> None:
    """Lets a frozen program use grammars. Call it first, as you would `multiprocessing.freeze_support`.

    Such a program has no interpreter to start, so it starts itself, and this call then never returns.
    PyInstaller makes the call for you.
    """
    global _program_can_be_a_worker
    if _HANDLE_VARIABLE in os.environ:
        from specdec.grammar import worker

        worker.main(int(os.environ[_HANDLE_VARIABLE]))
    _program_can_be_a_worker = True


def command_and_environment(handle: int) -> tuple[list[str], dict[str, str]]:
    if not getattr(sys, "frozen", False):
        command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py")), str(handle)]
        return command, os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    if not _program_can_be_a_worker:  # it would run from its start, and load its model again
        raise InvalidRequest(
            "Structured output needs a process of its own, which this frozen program cannot start. "
            "Call specdec.freeze_support() first in the program."
        )
    return [sys.executable], os.environ | {_HANDLE_VARIABLE: str(handle)}
