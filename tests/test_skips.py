"""The check on skips, tried on a small test suite in a process of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import skips

FILES = {
    "test_some.py": """
import pytest

@pytest.mark.parametrize("name", ["listed", "unlisted"])
def test_call(name):
    pytest.skip("no GPU here")

@pytest.mark.skip(reason="a new reason")
def test_marked():
    pass

@pytest.mark.xfail
def test_expected_failure():
    assert False
""",
    "test_listed_module.py": "import pytest\npytest.importorskip('absent_library')",
    "test_unlisted_module.py": "import pytest\npytest.importorskip('absent_library')",
    "allowed.toml": """
[[skip]]
tests = ["test_some.py::test_call[listed]", "test_some.py::test_marked"]
reason = "no GPU *"

[[skip]]
tests = ["test_listed_module.py"]
reason = "could not import 'absent_library'*"
""",
}


def run_suite(folder, allowed, *arguments):
    for name, text in FILES.items():
        (folder / name).write_text(text, encoding="utf-8")
    environment = os.environ | {
        skips.VARIABLE: allowed,
        "PYTHONPATH": str(Path(skips.__file__).parent),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, "-m", "pytest", "-p", "skips", "--continue-on-collection-errors", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("arguments", [[], ["-p", "xdist.plugin", "-n", "1"]], ids=["alone", "xdist"])
def test_only_the_listed_skips_pass(tmp_path, arguments):
    done = run_suite(tmp_path, "allowed.toml", *arguments)
    assert done.returncode == 1, done.stdout
    assert set(re.findall(r"^(?:FAILED|ERROR) (\S+)", done.stdout, re.MULTILINE)) == {
        "test_some.py::test_call[unlisted]",
        "test_some.py::test_marked",
        "test_unlisted_module.py",
    }
    assert "2 skipped, 1 xfailed" in done.stdout
    assert "Unlisted skip: a new reason" in done.stdout


def test_with_no_list_every_skip_passes(tmp_path):
    done = run_suite(tmp_path, "")
    assert done.returncode == 0, done.stdout


def test_the_list_of_ci_names_files_that_exist():
    root = Path(__file__).parents[1]
    for entry in skips.SkipCheck(root / ".ci" / "allowed-skips.toml").entries:
        assert entry.keys() == {"tests", "reason"}
        for test in entry["tests"]:
            assert (root / test.partition("::")[0]).is_file()
