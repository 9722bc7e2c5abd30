"""The operators' tests again, with the kernels under the address and undefined-behaviour sanitisers.

The emulation's own checks miss an index beyond a thread's array, an overflow, or a shift that is too wide.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
OPERATORS = [HERE / f"test_{name}.py" for name in ("attention", "linear", "reduce_logits", "rows")]
SOME = "(wild and runs-0) or (test_each_option and head-float16-4) or (hard_rows and ties) or (is_no_row)"


@pytest.mark.parametrize("chosen", [SOME, pytest.param("", marks=pytest.mark.long)], ids=["some", "all"])
def test_the_sanitisers_find_nothing(emulated, chosen):
    library = subprocess.check_output(["g++", "-print-file-name=libasan.so"], text=True).strip()
    # With capture on, a sanitiser's report would be lost with the process that it ends.
    options = ["--confcutdir", HERE, "--capture=no", "-p", "no:cacheprovider", "-q", "-k", chosen]
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            *options,
            "-m",
            "not gpu" + " and not slow" * (not chosen),
            *OPERATORS,
        ],
        env=os.environ
        | {"LD_PRELOAD": library, "ASAN_OPTIONS": "detect_leaks=0", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[:3000] + done.stdout[-3000:]
