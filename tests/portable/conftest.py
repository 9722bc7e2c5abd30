"""What must hold on every system. These tests need no PyTorch, given what tools.checks.portable prepares."""

import shutil
import subprocess
import sys

import pytest

from specdec import Engine


@pytest.fixture(scope="session")
def bundle(tiny_int8_bundle, tmp_path_factory):
    """Under a name that no code page holds."""
    return shutil.copytree(tiny_int8_bundle, tmp_path_factory.mktemp("portable") / "bündel 模型")


@pytest.fixture(scope="session")
def engine(bundle):
    with Engine.load(bundle, threads=1) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def specdec():
    command = [sys.executable, "-c", "from specdec.cli.main import main; main()"]

    def run(*arguments, stdin=b""):
        done = subprocess.run([*command, *map(str, arguments)], input=stdin, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    return run
