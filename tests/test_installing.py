"""The commands of install hints, for each kind of environment. tests/shipping/test_install.py runs some."""

import json
import re
import shlex
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

from specdec import InvalidRequest, installing
from specdec.server.errors import ApiError

ROOT = Path(__file__).parents[1]
PYTHON = "/my env/bin/python"
METADATA = """\
Name: specdec-onnx
Requires-Dist: numpy>=2.0
Requires-Dist: onnxruntime-gpu[cuda]<2,>=1; extra == "gpu"
Requires-Dist: torch; extra == "export"
Requires-Dist: peft; os_name != "nt" and extra == "export"
Requires-Dist: transformers>=5; extra == "export-latest"
"""


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Pretends that specdec is installed with only these packages, and came from `origin`."""

    def pretend(*packages, origin=None, programs=()):
        (tmp_path / "METADATA").write_text(METADATA)
        if origin:
            (tmp_path / "direct_url.json").write_text(json.dumps(origin))
        monkeypatch.setattr(metadata, "distribution", lambda _: metadata.Distribution.at(tmp_path))
        monkeypatch.setattr(installing, "installed", lambda *names: {n: "1" for n in names if n in packages})
        monkeypatch.setattr(installing, "find_spec", lambda name: name if name in packages else None)
        monkeypatch.setattr(installing.shutil, "which", lambda name: name in programs)
        monkeypatch.setattr(sys, "executable", PYTHON)
        monkeypatch.setattr(sys, "platform", "linux")

    return pretend


def steps(hint):
    return [shlex.split(step) for step in hint.partition(" with: ")[2].split(" && ")]


def test_each_kind_of_environment_gets_an_installer_that_it_has(site):
    wanted = ["torch", 'peft; os_name != "nt"']
    by_pip = [PYTHON, "-m", "pip", "install", *wanted]
    by_uv = ["uv", "pip", "install", "--python", PYTHON, *wanted]
    site("pip", programs=["uv"])
    assert steps(installing.extra_hint("export")) == [by_pip]
    site(programs=["uv"])
    assert steps(installing.extra_hint("export")) == [by_uv]
    site("uv")
    assert steps(installing.extra_hint("export")) == [[PYTHON, "-m", *by_uv]]
    site()
    assert steps(installing.extra_hint("export")) == [[PYTHON, "-m", "ensurepip"], by_pip]


@pytest.mark.parametrize(
    ("extra", "present", "removed"),
    [
        ("gpu", ["onnxruntime"], ["onnxruntime"]),
        ("gpu", ["onnxruntime", "onnxruntime-gpu"], ["onnxruntime", "onnxruntime-gpu"]),
        ("gpu", ["onnxruntime-gpu"], []),
        ("export-latest", ["optimum", "optimum-onnx", "onnxruntime"], ["optimum", "optimum-onnx"]),
    ],
)
def test_what_cannot_stay_beside_an_extra_is_removed_first(site, extra, present, removed):
    site("pip", *present)
    removal = [[PYTHON, "-m", "pip", "uninstall", "-y", *removed]] if removed else []
    assert steps(installing.extra_hint(extra))[:-1] == removal


def test_windows_gets_double_quotes(site, monkeypatch):
    site("pip")
    monkeypatch.setattr(sys, "executable", r"C:\env\python.exe")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        gpu, export = installing.extra_hint("gpu"), installing.extra_hint("export")
    assert gpu.endswith(r': C:\env\python.exe -m pip install "onnxruntime-gpu[cuda]<2,>=1"')
    assert export.endswith(''' torch "peft; os_name != 'nt'"''')


GIT = {"vcs_info": {"vcs": "git", "commit_id": "abc"}}


@pytest.mark.parametrize(
    ("origin", "arguments"),
    [
        ({"url": "https://me:secret@example.org/s.git"} | GIT, ["git+https://example.org/s.git@abc"]),
        ({"url": "https://secret@example.org/s.whl?key=secret"}, ["https://example.org/s.whl"]),
        (
            {"url": "ssh://git@example.org/s.git", "subdirectory": "lib"} | GIT,
            ["git+ssh://git@example.org/s.git@abc#subdirectory=lib"],
        ),
        ({"url": ROOT.as_uri(), "dir_info": {"editable": True}}, ["-e", ROOT.as_uri()]),
    ],
)
def test_specdec_comes_again_from_its_origin_with_no_credentials(site, origin, arguments):
    site("pip", origin=origin)
    (step,) = steps(installing.reinstall_hint())
    assert step[step.index("--no-cache-dir") + 1 :] == arguments


@pytest.mark.parametrize("origin", [None, {"url": (ROOT / "gone.whl").as_uri()}])
def test_there_is_no_command_without_an_origin(site, origin):
    site("pip", origin=origin)
    assert "from where you got it" in installing.reinstall_hint()


def test_a_frozen_program_is_told_to_be_built_again(monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    for hint in (installing.extra_hint("json"), installing.package_hint("x"), installing.reinstall_hint()):
        assert "Build it again" in hint and sys.executable not in hint


def test_a_client_of_the_server_sees_no_path(site):
    site("pip")
    error = InvalidRequest(f"It is missing. {installing.extra_hint('gpu')}")
    assert str(ApiError.of(error)) == "It is missing. Install the extra `gpu` on the server."
    assert str(ApiError.of(InvalidRequest("It begins with: a"))) == "It begins with: a"


def test_every_hint_names_an_extra_of_this_project_and_none_is_written_by_hand():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    paths = [*ROOT.glob("runtime/**/*.py"), *ROOT.glob("export/**/*.py")]
    source = "".join(path.read_text(encoding="utf-8") for path in paths)
    named = set(re.findall(r"""extra_hint\(["']([\w-]+)""", source))
    assert {"json", "serve"} <= named <= project["optional-dependencies"].keys()
    assert project["name"] == installing.DISTRIBUTION
    assert not re.findall(r"pip (?:un)?install.*", source)
