"""Builds the sdist, and the wheels from it. kernels/zig.cmake turns a platform into Zig's target."""

import os
import subprocess
import sys
import tarfile
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).parents[2]


class ReleaseError(Exception):
    """A file could not be built, or is not fit to publish."""


def run_module(module: str, *arguments: str | Path, **variables: str) -> str:
    """Run a Python tool. Its output is returned, or becomes the error's message."""
    done = subprocess.run(
        [sys.executable, "-m", module, *arguments],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode:
        raise ReleaseError(f"{module} failed:\n{done.stdout}")
    return done.stdout


def build_sdist(folder: Path) -> Path:
    return _build(ROOT, folder, ["--sdist"])


def unpack(sdist: Path, folder: Path) -> Path:
    """The source tree of an sdist. A wheel that is built from it shows that the sdist is complete."""
    with tarfile.open(sdist) as archive:
        archive.extractall(folder, filter="data")
    (source,) = folder.iterdir()
    return source


def build_wheel(source: Path, platform: str, folder: Path) -> Path:
    settings = [f"-Ccmake.define.KERNEL_PLATFORM={platform}", f"-Cwheel.tags=py3-none-{platform}"]
    return _build(source, folder, ["--wheel", *settings])


def _build(source: Path, folder: Path, options: Sequence[str]) -> Path:
    """The one file that a build leaves in a new folder."""
    run_module("build", source, "--outdir", folder, *options, SPECDEC_REQUIRE_KERNEL="1")
    (built,) = folder.iterdir()
    return built
