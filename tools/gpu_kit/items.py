"""What goes into a kit. Each item is a folder, laid out as it will lie in the machine's environment."""

import dataclasses
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from importlib.metadata import Distribution
from pathlib import Path

from packaging.requirements import Requirement

from specdec.bundle import Bundle, ModelEntry, write_manifest

from . import fatbin, packages
from .unpack import PATCH_MARK

_RTX = Requirement("tensorrt-rtx-cu13==1.7.*")
_CUDA_PROVIDER = "onnxruntime/capi/libonnxruntime_providers_cuda.so"
_UNUSED = re.compile(r"onnxruntime/(capi/libonnxruntime(\.so|_providers_tensorrt)|transformers/|datasets/)")
"""The C API, the TensorRT provider, and tools. The Python module has its own copy of the runtime."""


@dataclasses.dataclass(frozen=True)
class Machine:
    """The machine that the kit is for."""

    architecture: int
    python: str
    platform: str
    present: packages.Present

    @property
    def site(self) -> str:
        return f"lib/python{self.python}/site-packages"


def gather(work: Path, machine: Machine, bundle: Path | None, rtx: bool) -> Iterator[Path]:
    """The items' folders, most important first. The first is enough for every check of dense models."""
    if bundle:  # This comes first because it is the likeliest step to fail.
        add_bundle(bundle, work / "bundle")
    site, needed = work / "installed", packages.project_requirements()
    packages.install([*needed, _RTX] if rtx else needed, site, machine.python, machine.platform)

    runtime = work / "runtime" / machine.site
    _add_packages(packages.to_carry(needed, site, machine.present), site, runtime)
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(packages.PROJECT / "tools/gpu_check", runtime / "tools/gpu_check", ignore=ignored)
    # This keeps another package called `tools` from hiding ours.
    (runtime / "tools/__init__.py").touch()
    has_provider = (runtime / _CUDA_PROVIDER).exists()
    if has_provider:
        _cut_down(runtime / _CUDA_PROVIDER, machine, work / "experts" / machine.site / _CUDA_PROVIDER)
    yield work / "runtime"
    if bundle:
        yield work / "bundle"
    if has_provider:
        yield work / "experts"
    if rtx and (carried := packages.to_carry([_RTX], site, machine.present)):
        _add_packages(carried, site, work / "tensorrt-rtx" / machine.site)
        yield work / "tensorrt-rtx"


def add_bundle(source: Path, folder: Path) -> None:
    """The bundle with only its CUDA graphs, and the answers that the whole bundle gives on the CPU."""
    bundle = Bundle.open(source)
    manifest = bundle.manifest
    on_cuda = [[v for v in model.variants if v.provider == "cuda"] for model in manifest.models]
    if not all(on_cuda):
        raise ValueError(f"{source} has no graph for CUDA. Export it with --provider cpu --provider cuda.")
    for name in bundle.common_files().union(*(bundle.files_of(variants[0]) for variants in on_cuda)):
        _copy(bundle.path(name), folder / "bundle" / name)

    def narrowed(model: ModelEntry) -> ModelEntry:
        return dataclasses.replace(model, variants=tuple(v for v in model.variants if v.provider == "cuda"))

    head = manifest.head and dataclasses.replace(manifest.head, model=narrowed(manifest.head.model))
    draft = manifest.draft and narrowed(manifest.draft)
    narrow = dataclasses.replace(manifest, target=narrowed(manifest.target), draft=draft, head=head)
    write_manifest(folder / "bundle", narrow)
    record = [sys.executable, "-m", "tools.gpu_check.real", bundle.folder, folder.resolve() / "answers.json"]
    subprocess.run(list(map(str, record)), cwd=packages.PROJECT, check=True)


def _add_packages(carried: Iterable[Distribution], site: Path, destination: Path) -> None:
    for package in carried:
        for name in packages.files_of(package, site):
            if not _UNUSED.match(name):
                _copy(site / name, destination / name)


def _cut_down(provider: Path, machine: Machine, patches: Path) -> None:
    """The experts' kernels become files beside `patches`, each named for its offset in the provider."""
    library = bytearray(provider.read_bytes())
    experts = fatbin.cut_down(library, machine.architecture)
    provider.write_bytes(library)
    patches.parent.mkdir(parents=True)
    for offset, code in experts.items():
        patches.with_name(f"{patches.name}{PATCH_MARK}{offset}").write_bytes(code)


def _copy(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, destination)
