"""The project as a user gets it: built, installed into a fresh environment, and run outside the checkout."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
import zipfile
from pathlib import Path

import pytest
from uv import find_uv_bin

from specdec import Engine, __version__
from specdec.backend.kernels import find_kernel, library_path

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[2]
SCRIPTS = "Scripts" if os.name == "nt" else "bin"
ENVIRONMENT = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | {"UV_PYTHON_DOWNLOADS": "never"}


def run(*command, cwd=None, stdin="", **variables):
    env = ENVIRONMENT | variables
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=env, input=stdin, capture_output=True, encoding="utf-8"
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def uv(*arguments, **variables):
    return run(sys.executable, "-m", "uv", *arguments, **variables)


def path_without_compilers(folder):
    """A PATH of git and what its scripts need."""
    folder.mkdir()
    for program in ("git", "git-upload-pack", "sh", "uname", "sed", "basename"):
        (folder / program).symlink_to(shutil.which(program))
    return str(folder)


def uv_alone(folder):
    """A PATH with no other program."""
    folder.mkdir()
    shutil.copy(find_uv_bin(), folder)
    return str(folder)


def follow(message, path):
    """Give the shell the command that ends a message, as it was printed."""
    command = message.rpartition(" with: ")[2].strip()
    done = subprocess.run(
        command, shell=True, env=ENVIRONMENT | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, (message, done.stderr)


def find_python(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    for path in filter(
        None, [shutil.which(f"python{version}"), *pyenv.glob(f"versions/{version}.*/bin/python")]
    ):
        if subprocess.run([path, "--version"], capture_output=True).returncode == 0:  # pyenv's shims may not
            return path
    pytest.skip(f"Python {version} is not installed")


class Site:
    """A fresh environment."""

    def __init__(self, folder, python=sys.executable):
        self.folder = folder
        uv("venv", "--python", python, folder)

    def install(self, *arguments, **variables):
        uv("pip", "install", "--python", self.folder, *arguments, **variables)

    def kernel(self, bundle):
        program = "import specdec, sys; print(specdec.Engine.load(sys.argv[1]).kernel)"
        return self.run("python", "-c", program, bundle).strip()

    def run(self, program, *arguments, stdin=""):
        return run(self.folder / SCRIPTS / program, *arguments, cwd=self.folder, stdin=stdin)

    def generate(self, bundle, *flags):
        return json.loads(
            self.run("specdec", "generate", bundle, "Hello", "--max-tokens=16", "--json", *flags)
        )


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The wheel is built from the sdist with no compiler at hand, as pip would build it for a user."""
    folder = tmp_path_factory.mktemp("dist")
    path = path_without_compilers(tmp_path_factory.mktemp("path") / "bin")
    uv("build", ROOT, "--python", sys.executable, "--out-dir", folder, PATH=path)
    return {"wheel": next(folder.glob("*.whl")), "sdist": next(folder.glob("*.tar.gz"))}


@pytest.fixture(scope="module")
def expected(tiny_bundle):
    with Engine.load(tiny_bundle) as engine:
        return engine.generate([{"role": "user", "content": "Hello"}], max_tokens=16).token_ids


def test_the_wheel_has_every_file_of_both_packages(built):
    sources = {
        path.relative_to(ROOT / top).as_posix()
        for top in ("runtime", "export")
        for path in (ROOT / top).glob("specdec*/**/*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    with zipfile.ZipFile(built["wheel"]) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
    sources |= {
        f"specdec/backend/kernels/cuda/source/{path.name}" for path in ROOT.glob("kernels/cuda/*.cuh")
    }
    assert names == sources | {f"specdec/backend/kernels/{library_path().name}"}
    assert f"-{__version__}-py3-none-" in built["wheel"].name
    assert {"specdec/py.typed", "specdec_export/py.typed"} <= sources


@pytest.mark.parametrize(
    "form", ["wheel", *(pytest.param(form, marks=pytest.mark.long) for form in ("sdist", "git"))]
)
def test_each_form_installs_lean_and_generates(form, built, tiny_bundle, expected, tmp_path):
    if form == "git" and not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    site = Site(tmp_path / "site")
    url = f"git+{ROOT.as_uri()}" if form == "git" else built[form].as_uri()
    # pip compiles what it installs, and that takes room. Once is enough to weigh it.
    flags = ["--compile-bytecode"] * (form == "wheel")
    site.install(f"specdec-onnx[cpu] @ {url}", *flags, PATH=path_without_compilers(tmp_path / "bin"))
    assert site.kernel(tiny_bundle) == find_kernel().variant
    assert site.generate(tiny_bundle)["token_ids"] == expected

    packages = {
        entry["name"] for entry in json.loads(uv("pip", "list", "--python", site.folder, "--format=json"))
    }
    assert "onnxruntime" in packages
    assert not packages & {"torch", "transformers", "optimum", "optimum-onnx", "onnx", "onnx-ir"}
    files = [Path(folder, name) for folder, _, names in os.walk(site.folder) for name in names]
    assert sum(path.lstat().st_size for path in files) < 250e6


def test_a_failed_build_installs_without_the_kernel_and_says_so(built, tiny_bundle, expected, tmp_path):
    site = Site(tmp_path / "site")
    broken = f"--config-setting=cmake.define.CMAKE_C_COMPILER={shutil.which('false')}"
    site.install(f"specdec-onnx[cpu] @ {built['sdist'].as_uri()}", broken)
    assert site.kernel(tiny_bundle) == "None"
    assert "its library was not built" in site.run("specdec", "doctor")
    assert site.generate(tiny_bundle)["token_ids"] == expected


@pytest.mark.parametrize("installer", ["uv", pytest.param("pip", marks=pytest.mark.long)])
def test_the_hint_for_a_missing_extra_cures_its_error(installer, built, tiny_bundle, expected, tmp_path):
    site = Site(tmp_path / "a site")
    site.install(built["wheel"])
    # The environment has no pip. With no uv on the PATH either, the first hint must fetch pip from Python.
    path = uv_alone(tmp_path / "bin") if installer == "uv" else ""

    def complaint(program, *arguments):
        command = [site.folder / SCRIPTS / program, *arguments]
        variables = ENVIRONMENT | {"PATH": path}
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 1
        assert "Traceback" not in done.stderr and "specdec-onnx" not in done.stderr
        return done.stderr

    follow(complaint("specdec", "generate", tiny_bundle, "Hello"), path)
    assert site.generate(tiny_bundle)["token_ids"] == expected
    follow(complaint("specdec", "generate", tiny_bundle, "Hello", "--regex=a"), path)
    assert site.generate(tiny_bundle, "--regex=a")["text"] == "a"
    follow(complaint("specdec", "serve", tiny_bundle), path)
    assert served_answer(site, tiny_bundle)["usage"]["completion_tokens"] == len(expected)
    assert "torch" in complaint("specdec-export", tiny_bundle.parent / "target", "-o", "bundle")


def test_the_hint_for_a_lost_kernel_brings_it_back(built, tiny_bundle, tmp_path):
    site = Site(tmp_path / "site")
    site.install(f"{built['wheel']}[cpu]")
    next(site.folder.rglob(library_path().name)).unlink()
    path = uv_alone(tmp_path / "bin")
    report = json.loads(run(site.folder / SCRIPTS / "specdec", "doctor", "--json", PATH=path))
    follow(next(finding["summary"] for finding in report["findings"] if finding["check"] == "kernel"), path)
    assert site.kernel(tiny_bundle) == find_kernel().variant


@pytest.mark.parametrize(("python", "resolution"), [("3.11", "lowest-direct"), ("3.13", "highest")])
def test_the_declared_versions_work(python, resolution, built, tiny_bundle, expected, tmp_path):
    site = Site(tmp_path / "site", find_python(python))
    extras = ("--extra=cpu", "--extra=json", "--extra=serve")
    site.install(f"--resolution={resolution}", "-r", ROOT / "pyproject.toml", *extras)
    site.install("--no-deps", built["wheel"])

    assert site.generate(tiny_bundle, "--draft-tokens=3")["token_ids"] == expected
    assert site.generate(tiny_bundle, "--regex=yes|no", "--top-p=0.9", "--seed=1")["text"] in ("yes", "no")
    assert "overall" in site.run(
        "specdec", "bench", tiny_bundle, "--task=chat", "--mode=auto", "--max-tokens=4"
    )
    (tmp_path / "in.jsonl").write_text('{"prompt": "Hello", "max_tokens": 16}')
    line = site.run("specdec", "generate", tiny_bundle, "--input", tmp_path / "in.jsonl")
    assert json.loads(line)["token_ids"] == expected
    assert served_answer(site, tiny_bundle)["choices"][0]["message"]["content"] == json.loads(line)["text"]


def served_answer(site, bundle):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16}
    url, headers = f"http://127.0.0.1:{port}", {"Content-Type": "application/json"}
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    command = [site.folder / SCRIPTS / "specdec", "serve", bundle, f"--port={port}"]
    with subprocess.Popen(command, cwd=site.folder, env=ENVIRONMENT) as server:
        try:
            for _ in range(600):
                assert server.poll() is None
                try:
                    client.open(f"{url}/ready").close()
                    break
                except OSError:
                    time.sleep(0.1)
            with client.open(f"{url}/v1/models") as response:
                body["model"] = json.load(response)["data"][0]["id"]
            request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
            with client.open(request) as response:
                return json.load(response)
        finally:
            server.terminate()
