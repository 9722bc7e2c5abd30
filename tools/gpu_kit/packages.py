"""The Python packages that a kit carries: the project, and what it depends on that the machine lacks."""

import subprocess
import sys
import tomllib
from collections.abc import Iterable, Mapping
from importlib.metadata import Distribution, distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PROJECT = Path(__file__).parents[2]

Present = Mapping[str, str | None]
"""The packages that the machine has, each with its version if that is known."""


def project_requirements() -> list[Requirement]:
    """The project, its `gpu` extra, and `onnx`, with which gpu_check writes graphs.

    The extra's own extras are NVIDIA's libraries, which take gigabytes. The machine has to have those.
    """
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text("utf-8"))["project"]
    wanted = [Requirement(line) for line in (*project["optional-dependencies"]["gpu"], "onnx")]
    for requirement in wanted:
        requirement.extras = set()
    return [Requirement(f"{project['name']} @ {PROJECT.as_uri()}"), *wanted]


def read_present(path: Path) -> Present:
    """Reads the output of `pip list --format=freeze`. A name with no version is taken to be new enough."""
    lines = (line.strip().partition("==") for line in path.read_text("utf-8").splitlines())
    return {canonicalize_name(name): version or None for name, _, version in lines if name}


def install(requirements: Iterable[Requirement], site: Path, python: str, platform: str) -> None:
    """Install into a folder the wheels for another machine's Python version and platform."""
    command = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--target", str(site)]
    command += ["--python-version", python, "--python-platform", platform]
    # uv would otherwise reuse its last build of the project, though the Python files have changed.
    command += ["--reinstall-package", "specdec-onnx"]
    subprocess.run([*command, *map(str, requirements)], check=True)


def to_carry(requirements: Iterable[Requirement], site: Path, present: Present) -> list[Distribution]:
    """The packages in `site` that the requirements lead to, short of any that the machine can supply."""
    installed = {canonicalize_name(each.name): each for each in distributions(path=[str(site)])}
    carried: dict[str, Distribution] = {}
    pending = list(requirements)
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        # A package that uv did not install is for another platform.
        if name in carried or name not in installed or _is_present(requirement, present):
            continue
        carried[name] = installed[name]
        needs = map(Requirement, installed[name].requires or ())
        pending += [need for need in needs if _applies(need, requirement.extras)]
    return list(carried.values())


def files_of(package: Distribution, site: Path) -> list[str]:
    """Its files, relative to `site`. Its commands are left out, since they name this machine's Python."""
    names = (file.as_posix() for file in package.files or ())
    return [name for name in names if not name.startswith(("bin/", "../")) and (site / name).is_file()]


def _is_present(requirement: Requirement, present: Present) -> bool:
    name = canonicalize_name(requirement.name)
    if requirement.url or name not in present:
        return False
    version = present[name]
    return version is None or requirement.specifier.contains(version, prereleases=True)


def _applies(need: Requirement, extras: set[str]) -> bool:
    """False for what only another extra needs. uv has judged every other marker, for the right platform."""
    if need.marker is None or "extra" not in str(need.marker):
        return True
    return any(need.marker.evaluate({"extra": extra}) for extra in extras)
