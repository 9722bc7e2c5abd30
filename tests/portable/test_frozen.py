"""A program that is frozen into an executable, where sys.executable is no Python."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import vocabularies
from specdec.errors import InvalidRequest
from specdec.grammar.compiler import Grammars

EXAMPLE = Path(__file__).parents[2] / "examples" / "app" / "main.py"


def test_a_program_that_cannot_be_a_worker_is_told_the_cure(monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    with pytest.raises(InvalidRequest, match=r"Call specdec\.freeze_support\(\)"):
        Grammars(vocabularies.tokenizer(), 380, [vocabularies.EOS]).compile(regex="a")


@pytest.mark.long
@pytest.mark.skipif(
    not os.environ.get("SPECDEC_TEST_PORTABLE"), reason="needs an environment with only the runtime"
)
def test_pyinstaller_freezes_the_example_with_its_kernel_and_grammars(bundle, tmp_path):
    pytest.importorskip("PyInstaller")
    subprocess.run(
        [sys.executable, "-m", "PyInstaller", "--log-level=WARN", EXAMPLE], cwd=tmp_path, check=True
    )
    folder = tmp_path / "dist" / "main"
    shutil.copytree(bundle, folder / "bundle")
    done = subprocess.run(
        [folder / "main", "Is ice cold?", "--regex", "yes|no"], capture_output=True, timeout=300
    )
    assert done.returncode == 0 and done.stdout.strip() in (b"yes", b"no"), done.stderr
    assert b"without specdec's CPU kernel" not in done.stderr
