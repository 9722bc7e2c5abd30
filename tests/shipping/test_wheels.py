"""`python -m tools.wheels`, in an environment that has only the group `release`."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.long, pytest.mark.install]

ROOT = Path(__file__).parents[2]
TAGS = ["manylinux_2_28_x86_64", "manylinux_2_28_aarch64", "win_amd64", "win_arm64", "macosx_14_0_arm64"]
KERNEL = "specdec/backend/kernels/libspecdec_kernel"


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    site = tmp_path_factory.mktemp("release")
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--python", sys.executable, site], check=True)
    subprocess.run([*uv, "pip", "install", "--python", site, "--group", "release"], cwd=ROOT, check=True)

    def run(*arguments):
        return subprocess.run([site / "bin/python", *arguments], cwd=ROOT, capture_output=True, text=True)

    return run


@pytest.fixture(scope="module")
def dist(python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    done = python("-m", "tools.wheels", "-o", folder)
    assert done.returncode == 0, done.stderr
    return folder


def wheel_for(tag, dist):
    (wheel,) = dist.glob(f"*-py3-none-{tag}.whl")
    return wheel


def test_each_platform_has_a_wheel_with_one_kernel(dist):
    assert len(list(dist.glob("*.tar.gz"))) == 1
    assert len(list(dist.glob("*.whl"))) == len(TAGS)
    for tag in TAGS:
        with zipfile.ZipFile(wheel_for(tag, dist)) as wheel:
            kernels = [name for name in wheel.namelist() if name.startswith(KERNEL)]
        assert kernels == [KERNEL + (".dll" if tag.startswith("win") else ".so")]


def replacing(old, new):
    return lambda library: library.replace(old, new)


@pytest.mark.parametrize(
    ("built_for", "checked_as", "damage", "complaint"),
    [
        ("win_amd64", "manylinux_2_28_x86_64", bytes, "lacks the kernel"),
        ("win_amd64", "win_arm64", bytes, "is for IMAGE_FILE_MACHINE_AMD64"),
        ("manylinux_2_28_aarch64", "manylinux_2_28_x86_64", bytes, "is for EM_AARCH64"),
        ("win_arm64", "win_arm64", replacing(b"KERNEL32.dll", b"MSVCR120.dll"), "needs MSVCR120.dll"),
        ("win_arm64", "win_arm64", replacing(b"CustomOps", b"CustomOpz"), "not export RegisterCustomOps"),
        ("macosx_14_0_arm64", "macosx_14_0_arm64", replacing(b"dotprod", b"DOTPROD"), "signature"),
    ],
)
def test_a_wrong_kernel_is_refused(built_for, checked_as, damage, complaint, python, dist, tmp_path):
    altered = tmp_path / "altered.whl"
    with zipfile.ZipFile(wheel_for(built_for, dist)) as wheel, zipfile.ZipFile(altered, "w") as copy:
        (name,) = (name for name in wheel.namelist() if name.startswith(KERNEL))
        copy.writestr(name, damage(wheel.read(name)))
    program = (
        "import json, sys, tools.wheels.checks as c; print(json.dumps([*c.kernel_faults(*sys.argv[1:])]))"
    )
    (fault,) = json.loads(python("-c", program, altered, checked_as).stdout)
    assert complaint in fault


def test_a_kernel_that_does_not_compile_leaves_no_file(python, tmp_path, monkeypatch):
    monkeypatch.setenv("CFLAGS", "-include absent.h")
    done = python("-m", "tools.wheels", "manylinux_2_28_x86_64", "-o", tmp_path)
    assert done.returncode == 1
    assert "'absent.h' file not found" in done.stderr
    assert not list(tmp_path.iterdir())


def test_an_unknown_platform_is_told_the_known_ones(python):
    done = python("-m", "tools.wheels", "win32")
    assert done.returncode == 2
    assert ", ".join(TAGS) in done.stderr
