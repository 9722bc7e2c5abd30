"""The sentences that tell a user how to install what is missing.

A command comes last in its sentence, with no full stop, so that it can be copied. It never asks an index for
specdec itself: the name there may be someone else's, and the answer may be another version than this one.
"""

import json
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Sequence
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

DISTRIBUTION = "specdec-onnx"
WHEELS = ("onnxruntime", "onnxruntime-gpu")
"""ONNX Runtime's builds. They share their files, so removing one breaks the other."""

_BEFORE_COMMAND = " with: "
_RIVALS = {
    "cpu": ("onnxruntime-gpu",),
    "webgpu": ("onnxruntime-gpu",),
    "gpu": ("onnxruntime",),
    "tensorrt": ("onnxruntime",),
    "export-latest": ("optimum", "optimum-onnx"),
}
"""By extra, the packages that cannot stay beside it."""


def installed(*packages: str) -> dict[str, str]:
    """The versions of those among `packages` that are installed."""
    versions = {}
    for package in packages:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return versions


def export_extra() -> str:
    """Of the exporter's two extras, the one that fits the transformers that is here, if any is."""
    major = installed("transformers").get("transformers", "0").partition(".")[0]
    return "export-latest" if int(major) >= 5 else "export"


def extra_hint(extra: str, *, broken: Iterable[str] = ()) -> str:
    """How to install an extra's packages, which leaves specdec as it is. `broken` ones are removed first."""
    what = f"the extra `{extra}`"
    if _is_frozen():
        return _frozen_hint(what)
    requirements = _requirements_of(extra)
    if not requirements:
        return f"Install the packages that specdec's pyproject.toml lists for {what}."
    unwanted = set(installed(*_RIVALS.get(extra, ()), *broken))
    if unwanted & set(WHEELS):
        unwanted |= set(installed(*WHEELS))
    return f"Install {what}{_BEFORE_COMMAND}{_command(requirements, sorted(unwanted))}"


def package_hint(package: str) -> str:
    """How to install a package that no extra has."""
    return (
        _frozen_hint(package) if _is_frozen() else f"Install {package}{_BEFORE_COMMAND}{_command([package])}"
    )


def reinstall_hint() -> str:
    """How to install specdec again from where this copy came, and see its build."""
    if _is_frozen():
        return _frozen_hint("specdec's kernel")
    origin = _origin()
    if not origin:
        return "Install specdec again from where you got it. The installer's -v shows why a build fails."
    flags = ["-v", "--force-reinstall", "--no-deps", "--no-cache-dir"]
    return f"Install specdec again, and see why a build fails,{_BEFORE_COMMAND}{_command(flags + origin)}"


def without_command(message: str) -> str:
    """For a server's client, who cannot run the command and should not learn this machine's paths."""
    sentence, _, command = message.rpartition(_BEFORE_COMMAND)
    is_hint = bool(sentence) and _quote(sys.executable) in command
    return f"{sentence} on the server." if is_hint else message


def _is_frozen() -> bool:
    return bool(getattr(sys, "frozen", False))


def _frozen_hint(what: str) -> str:
    return f"This program is frozen, so nothing can be installed in it. Build it again with {what}."


def _requirements_of(extra: str) -> list[str]:
    """Empty if specdec runs from its source and was never installed."""
    try:
        lines = metadata.requires(DISTRIBUTION) or []
    except metadata.PackageNotFoundError:
        return []
    # The extra is the marker's last condition. Any before it, such as a platform, stay.
    condition = re.compile(rf"""\s*(;|\band)\s*extra == ["']{re.escape(extra)}["']$""")
    return [condition.sub("", line) for line in lines if condition.search(line)]


def _origin() -> list[str]:
    """The installer's arguments for this copy's source. Empty if that was not recorded, or is gone."""
    from urllib.request import url2pathname  # which is slow to import

    try:
        record = json.loads(metadata.distribution(DISTRIBUTION).read_text("direct_url.json") or "")
        address = urlsplit(record["url"])
    except (metadata.PackageNotFoundError, ValueError, KeyError):
        return []
    if address.scheme == "file" and not address.netloc and not Path(url2pathname(address.path)).exists():
        return []
    # A user name or a query may be a token. Only git's fixed name for SSH is known to be none.
    user, _, host = address.netloc.rpartition("@")
    url = f"{address.scheme}://{'git@' if user == 'git' else ''}{host}{address.path}"
    if control := record.get("vcs_info"):
        url = f"{control['vcs']}+{url}@{control['commit_id']}"
    if folder := record.get("subdirectory"):
        url += f"#subdirectory={folder}"
    return ["-e", url] if record.get("dir_info", {}).get("editable") else [url]


def _command(arguments: Sequence[str], unwanted: Sequence[str] = ()) -> str:
    """A line for the shell that removes `unwanted`, then installs, both in this interpreter's environment."""
    python = sys.executable
    has_pip = find_spec("pip") is not None
    steps = []
    if not has_pip and (find_spec("uv") or shutil.which("uv")):  # uv makes environments without pip
        uv = [python, "-m", "uv"] if find_spec("uv") else ["uv"]
        install = [*uv, "pip", "install", "--python", python]
        uninstall = [*uv, "pip", "uninstall", "--python", python]
    else:
        install = [python, "-m", "pip", "install"]
        uninstall = [python, "-m", "pip", "uninstall", "-y"]
        if not has_pip:
            steps.append([python, "-m", "ensurepip"])
    if unwanted:
        steps.append([*uninstall, *unwanted])
    steps.append([*install, *arguments])
    return " && ".join(" ".join(map(_quote, step)) for step in steps)


def _quote(word: str) -> str:
    if sys.platform != "win32":
        return shlex.quote(word)
    if re.fullmatch(r"[\w.:/\\-]+", word):
        return word
    # cmd.exe knows only double quotes. A word holds those only in a marker, where single ones do as well.
    return '"' + word.replace('"', "'") + '"'
