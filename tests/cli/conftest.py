import os
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

from specdec import Engine
from specdec.cli.main import main


@pytest.fixture
def cli():
    """Run `specdec ARGUMENTS` in this process, and check its exit code."""

    def run(*arguments, stdin=None, code=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), input=stdin, catch_exceptions=False)
        assert result.exit_code == code, result.stderr
        return result

    return run


@pytest.fixture
def spawn():
    """Start `specdec ARGUMENTS` as a real process, for signals, pipes and terminals."""
    started = []
    # A shell's background job ignores SIGINT, and so would its children. They inherit no handler.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)

    def start(*arguments, env=None, **streams):
        command = [sys.executable, "-c", "from specdec.cli.main import main; main()", *map(str, arguments)]
        streams = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        } | streams
        started.append(subprocess.Popen(command, env=os.environ | {"NO_COLOR": ""} | (env or {}), **streams))
        return started[-1]

    yield start
    signal.signal(signal.SIGINT, inherited)
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def library(tiny_bundle):
    """The engine itself, whose answers the commands must pass on."""
    with Engine.load(tiny_bundle, prefix_cache=False) as engine:
        yield engine
