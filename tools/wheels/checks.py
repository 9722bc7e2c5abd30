"""Checks that a file is fit to publish, and that a wheel's kernel is what its tag promises."""

import json
import re
import tempfile
import zipfile
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from .building import ROOT, ReleaseError, run_module
from .platforms import LINUX, MACOS, PLATFORMS

KERNEL_FOLDER = "specdec/backend/kernels"


def check_metadata(path: Path) -> None:
    run_module("twine", "check", "--strict", path)


def check_wheel(wheel: Path, tag: str) -> None:
    faults = list(kernel_faults(wheel, tag))
    if not faults and PLATFORMS[tag].system is LINUX:
        faults = list(_manylinux_faults(wheel, tag))
    if faults:
        raise ReleaseError(f"{wheel.name}: {' '.join(faults)}")
    check_metadata(wheel)
    # W004 is a module that cannot be imported, and PyInstaller requires the name hook-specdec.py.
    options = ["--no-config", "--ignore=W004", "--toplevel=specdec,specdec_export"]
    run_module("check_wheel_contents", *options, wheel)


def kernel_faults(wheel: Path, tag: str) -> Iterator[str]:
    platform = PLATFORMS[tag]
    system = platform.system
    name = f"{KERNEL_FOLDER}/{system.kernel_file}"
    with zipfile.ZipFile(wheel) as archive, tempfile.TemporaryDirectory() as folder:
        if name not in archive.namelist():
            yield f"It lacks the kernel, {name}."
            return
        library = system.read(Path(archive.extract(name, folder)))

    if library.processor != platform.processor:
        yield f"The kernel is for {library.processor}, not {platform.processor}."
    for imported in sorted(library.imports):
        if not any(fnmatchcase(imported, pattern) for pattern in system.libraries):
            yield f"The kernel needs {imported}, which the system may lack."
    for function in sorted(_entry_points() - library.exports):
        yield f"The kernel does not export {function}."
    if system is MACOS:
        if library.minimum_macos != _version_in(tag):
            yield f"The kernel's oldest macOS is {library.minimum_macos}, unlike the tag's."
        if not library.is_signed:
            yield "The kernel has no valid ad-hoc signature."


def _manylinux_faults(wheel: Path, tag: str) -> Iterator[str]:
    oldest = json.loads(run_module("auditwheel", "show", "--json", wheel))["overall_tag"]
    if not oldest.startswith("manylinux_") or _version_in(oldest) > _version_in(tag):
        yield f"auditwheel finds that it needs {oldest}."


def _entry_points() -> set[str]:
    source = (ROOT / "kernels/cpu/operators/library.c").read_text(encoding="utf-8")
    return set(re.findall(r"^EXPORT .*?(\w+)\(", source, re.MULTILINE))


def _version_in(tag: str) -> tuple[int, int]:
    _, major, minor, *_ = tag.split("_")
    return int(major), int(minor)
