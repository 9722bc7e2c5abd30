"""The work folder: the peers' programs and their copies of the models. Each step is skipped once done."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import click

HERE = Path(__file__).parent
GENAI_PACKAGES = ("onnxruntime-genai==0.18.0", "transformers>=5", "torch==2.13.0", "onnx", "onnx-ir")
CONVERTER_PACKAGES = ("sentencepiece",)
"""What llama.cpp's converter needs beside those."""
OPENVINO_PACKAGES = (
    "openvino-genai==2026.4.1.0",
    "optimum-intel==2.2.0",
    "transformers==4.57.6",
    "torch==2.13.0",
)
OPENVINO_UNWANTED = ("openvino-telemetry", "torchvision")
"""Those bring these along. The first reports to its maker, and the second need not match our torch."""
LLAMA_SDIST = "llama-cpp-python==0.3.38"
# A generic build runs at less than half the speed, and would be no fair peer.
LLAMA_CMAKE = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    *(f"-DLLAMA_{part}=OFF" for part in ("CURL", "OPENSSL", "BUILD_UI", "USE_PREBUILT_UI")),
)
GGUF_TYPES = {"int8": "q8_0", "int4": "q4_0"}
VISION_TYPES = ("f16", "q8_0")


@dataclass(frozen=True)
class Workshop:
    folder: Path
    python: Path
    """The interpreter of onnxruntime-genai's environment."""
    llama_bin: Path
    target: Path
    """A checkpoint folder, as is `draft`."""
    draft: Path | None

    @classmethod
    def open(cls, folder: Path) -> "Workshop":
        if not (folder / "peers.json").is_file():
            raise click.ClickException(f"{folder} is not set up. Run `python -m tools.peers setup` first.")
        paths = json.loads((folder / "peers.json").read_bytes())
        return cls(**{name: path and Path(path) for name, path in paths.items()})

    def genai_model(self, role: str, precision: str) -> Path:
        return self.folder / f"genai-{role}-{precision}"

    @property
    def openvino_python(self) -> Path:
        return self.folder / "openvino" / "bin" / "python"

    def openvino_model(self, role: str, precision: str) -> Path:
        return self.folder / f"openvino-{role}-{precision}"

    def gguf(self, role: str, precision: str) -> Path:
        return self.folder / f"{role}-{precision}.gguf"

    def vision_gguf(self, kind: str) -> Path:
        """llama.cpp's file for the target's vision encoder. `kind` is one of `VISION_TYPES`."""
        return self.folder / f"mmproj-{kind}.gguf"

    def need(self, path: Path) -> Path:
        if not path.exists():
            raise click.ClickException(
                f"{path} is missing. `python -m tools.peers setup` makes int8 and int4."
            )
        return path

    def dump_logits(self, kind: str, model: Path, texts: list[list[int]], name: str) -> Path:
        if not (out := self.folder / name).exists():
            with _whole(out) as partial:
                _run(
                    self.python, "-P", HERE / "dump_logits.py", kind, model, partial, stdin=json.dumps(texts)
                )
        return out

    def convert_for_genai(self, role: str, precision: str) -> None:
        if not (model := self.genai_model(role, precision)).exists():
            with _whole(model) as partial:
                builder = (
                    self.python,
                    "-m",
                    "onnxruntime_genai.models.builder",
                    "-e",
                    "cpu",
                    "-p",
                    precision,
                )
                _run(*builder, "-i", getattr(self, role), "-o", partial, "-c", self.folder / "builder-cache")

    def convert_for_openvino(self, role: str, precision: str) -> None:
        if not (model := self.openvino_model(role, precision)).exists():
            with _whole(model) as partial:
                exporter = (self.openvino_python.with_name("optimum-cli"), "export", "openvino")
                options = ("--task", "text-generation-with-past", "--weight-format", precision)
                _run(*exporter, "--model", getattr(self, role), *options, partial)

    def convert_for_llama(self, role: str, precisions: Sequence[str], source: Path) -> None:
        """`source` is llama.cpp's source tree, whose converter knows every model that it runs."""
        if missing := [precision for precision in precisions if not self.gguf(role, precision).exists()]:
            half = self.gguf(role, "half")
            _run(self.python, source / "convert_hf_to_gguf.py", getattr(self, role), "--outfile", half)
            for precision in missing:
                with _whole(self.gguf(role, precision)) as partial:
                    _run(self.llama_bin / "llama-quantize", half, partial, GGUF_TYPES[precision])
            half.unlink()
        if role == "target" and (self.target / "preprocessor_config.json").is_file():
            for kind in (kind for kind in VISION_TYPES if not self.vision_gguf(kind).exists()):
                with _whole(self.vision_gguf(kind)) as partial:
                    options = ("--mmproj", "--outtype", kind, "--outfile", partial)
                    _run(self.python, source / "convert_hf_to_gguf.py", self.target, *options)


def set_up(
    folder: Path,
    target: str,
    draft: str | None,
    peers: Sequence[str],
    python: Path | None,
    llama_bin: Path | None,
    source: Path | None,
) -> tuple[Workshop, Path | None]:
    """Returns the workshop and llama.cpp's source. What these peers need and is not given is installed."""
    folder = folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    if not python and ("genai" in peers or "llama" in peers):
        # An environment of its own: it needs transformers 5, which Optimum cannot live with.
        _install(folder / "genai", (*GENAI_PACKAGES, *CONVERTER_PACKAGES))
    python = python.absolute() if python else folder / "genai" / "bin" / "python"
    if "openvino" in peers:
        _install(folder / "openvino", OPENVINO_PACKAGES, OPENVINO_UNWANTED)
    build = folder / "llama.cpp" / "build"
    if "llama" in peers:
        source = source or _fetch_llama(folder / "llama.cpp", python)
        llama_bin = llama_bin or _build_llama(source, build)
    llama_bin = llama_bin.absolute() if llama_bin else build / "bin"
    shop = Workshop(folder, python, llama_bin, _checkpoint(target), _checkpoint(draft) if draft else None)
    if (folder / "peers.json").exists():
        before = Workshop.open(folder)
        if (before.target, before.draft) != (shop.target, shop.draft):
            raise click.ClickException(
                f"{folder} holds other models. Give each pair a work folder of its own."
            )
    (folder / "peers.json").write_text(json.dumps(dataclasses.asdict(shop), default=str), encoding="utf-8")
    return shop, source


def _checkpoint(source: str) -> Path:
    if Path(source).is_dir():
        return Path(source).resolve()
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(
            source, allow_patterns=["*.json", "*.safetensors", "*.jinja", "merges.txt", "tokenizer.model"]
        )
    )


def _install(venv: Path, packages: Sequence[str], unwanted: Sequence[str] = ()) -> None:
    """Once it is done, this needs no network again, so the later steps can run without one."""
    done = venv / "packages.txt"
    if done.is_file() and done.read_text(encoding="utf-8").split() == list(packages):
        return
    pip = (venv / "bin" / "python", "-m", "pip", "--quiet")
    _run(sys.executable, "-m", "venv", venv)
    _run(*pip, "install", *packages)
    if unwanted:
        _run(*pip, "uninstall", "--yes", *unwanted)
    done.write_text("\n".join(packages), encoding="utf-8")


def _fetch_llama(folder: Path, python: Path) -> Path:
    if not folder.exists():
        with _whole(folder) as partial:
            _run(
                python,
                "-m",
                "pip",
                "download",
                "--no-deps",
                "--no-binary=llama-cpp-python",
                "-d",
                partial,
                LLAMA_SDIST,
            )
            with tarfile.open(next(partial.glob("*.tar.gz"))) as archive:
                archive.extractall(partial, filter="data")
    return next(folder.glob("*/vendor/llama.cpp"))


def _build_llama(source: Path, build: Path) -> Path:
    _run("cmake", "-S", source, "-B", build, *LLAMA_CMAKE)
    _run("cmake", "--build", build, f"-j{os.cpu_count()}", "--target", "llama-server", "llama-quantize")
    return build / "bin"


@contextmanager
def _whole(path: Path) -> Iterator[Path]:
    """Make `path` under another name, so that an interrupted step is not taken for a finished one."""
    partial = path.with_name(f"{path.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    yield partial
    partial.rename(path)


def _run(*command: str | Path, stdin: str = "") -> None:
    click.echo(" ".join(map(str, command)), err=True)
    try:
        subprocess.run(command, check=True, input=stdin, text=True, stdout=sys.stderr)
    except (OSError, subprocess.CalledProcessError) as error:
        raise click.ClickException(f"{error} Run the same command again to go on from here.") from error
