"""tools/gpu_kit: what it carries, how it cuts that into parts, and the environment that they make."""

import json
import os
import struct
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

from backend.support import needs_gpu_wheel
from specdec.bundle import Bundle
from tools.gpu_kit import fatbin, items, packages, parts, unpack

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
SITE = f"lib/python{PYTHON}/site-packages"
PART_SIZE = 4096


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def noise(size):
    """Bytes that do not compress."""
    return np.random.default_rng(size).bytes(size)


def distribution(name, version, *needs):
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {need}" for need in needs)]
    return {f"{name.replace('-', '_')}-{version}.dist-info/METADATA": "\n".join(lines)}


@pytest.fixture
def kit(tmp_path):
    """The runtime lies in parts 1 and 2, the bundle in 2 to 4, and the experts in 4."""
    carried = {"onnxruntime/__init__.py": "BUILD = 'gpu'", "cuda/bindings.py": "", "provider.so": bytes(8)}
    carried |= distribution("onnxruntime-gpu", "2") | distribution("msgspec", "2") | {"filler": noise(5000)}
    write(tmp_path / "runtime" / SITE, carried)
    write(tmp_path / "bundle", {"bundle/weights": noise(7000)})
    write(tmp_path / "experts" / SITE, {f"provider.so{unpack.PATCH_MARK}2": b"moe"})
    folders = [tmp_path / name for name in ("runtime", "bundle", "experts")]
    parts.write_kit(folders, tmp_path / "kit", PART_SIZE, 0, {"python": PYTHON, "architecture": 90})
    return tmp_path / "kit"


def send(kit, environment, *numbers, machine=()):
    """Unpack with only these parts at hand. Returns the items that are unpacked, and those missing."""
    arrived = kit.with_name("arrived")
    for old in arrived.glob("part-*"):
        old.unlink()
    names = [unpack.INDEX, *(f"part-{number:02}" for number in numbers)]
    unpack.unpack(write(arrived, {name: (kit / name).read_bytes() for name in names}), environment, machine)
    state = json.loads((environment / unpack.STATE).read_text())
    return state["unpacked"], state["missing"]


def test_items_appear_as_their_parts_arrive_in_any_order(kit, tmp_path, capsys):
    environment = tmp_path / "environment"
    assert [path.stat().st_size for path in sorted(kit.glob("part-*"))][:-1] == [PART_SIZE] * 3
    assert send(kit, environment, 4) == ([], ["runtime", "bundle", "experts"])
    assert send(kit, environment, 1, 2) == (["runtime", "experts"], ["bundle"])
    assert "bundle: waits for part-03\n" in capsys.readouterr().out
    assert send(kit, environment, 3) == (["runtime", "experts", "bundle"], [])
    assert (environment / "bundle/weights").read_bytes() == noise(7000)
    assert (environment / SITE / "provider.so").read_bytes() == b"\0\0moe\0\0\0"


def test_a_damaged_part_is_refused_and_can_be_sent_again(kit, tmp_path):
    good = (kit / "part-03").read_bytes()
    (kit / "part-03").write_bytes(good[:-1] + bytes([good[-1] ^ 1]))
    command = [sys.executable, "-I", kit / "unpack.py", tmp_path / "environment"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "part-03 is damaged" in done.stdout, done.stdout + done.stderr
    assert not (tmp_path / "environment/bundle").exists()
    (kit / "part-03").write_bytes(good)
    assert send(kit, tmp_path / "environment", 3)[1] == []


def test_a_folder_with_other_content_is_left_alone(kit, tmp_path):
    with pytest.raises(SystemExit, match="holds something other than this kit"):
        unpack.unpack(kit, tmp_path / "runtime", [])


def test_the_environment_has_the_machines_packages_but_not_its_onnx_runtime(kit, tmp_path):
    own = {"torch/__init__.py": "", "cuda/core.py": "", "onnxruntime/__init__.py": "BUILD = 'cpu'"}
    own |= distribution("torch", "1") | distribution("onnxruntime", "1") | distribution("msgspec", "1")
    machine, environment = write(tmp_path / "machine", own), tmp_path / "environment"
    for number in (4, 1, 2):  # The first calls link the machine's packages before ours have arrived.
        send(kit, environment, number, machine=[machine])
    code = "import cuda.bindings, cuda.core, onnxruntime, torch; print(onnxruntime.BUILD)"
    quiet = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    assert subprocess.check_output([environment / "bin/python", "-c", code], env=quiet) == b"gpu\n"
    versions = sorted((d.name, d.version) for d in metadata.distributions(path=[str(environment / SITE)]))
    assert versions == [("msgspec", "2"), ("onnxruntime-gpu", "2"), ("torch", "1")]
    assert {path.relative_to(machine).as_posix() for path in machine.rglob("*") if path.is_file()} == set(own)


def test_the_packages_follow_the_projects_dependencies(tmp_path, monkeypatch):
    extra = '["new-bindings>=1", "onnxruntime-gpu[cuda]>=1"]'
    write(tmp_path, {"pyproject.toml": f'[project]\nname = "ours"\noptional-dependencies.gpu = {extra}'})
    monkeypatch.setattr(packages, "PROJECT", tmp_path)
    wanted = packages.project_requirements()
    assert [str(each) for each in wanted[1:]] == ["new-bindings>=1", "onnxruntime-gpu>=1", "onnx"]

    files = distribution("ours", "1", "too-old>=2", "recent>=2", "named", "server; extra == 'serve'")
    files |= distribution("new-bindings", "1", "finder", "windows-only; os_name == 'nt'")
    files |= distribution("recent", "3", "below-recent")
    for name in ("finder", "too-old", "named", "server", "below-recent", "onnxruntime-gpu", "onnx"):
        files |= distribution(name, "3")
    write(tmp_path, {"present.txt": "Too_Old==1.9\nrecent==2.1\nnamed\nonnx==1\nours==1\n"})
    present = packages.read_present(tmp_path / "present.txt")
    carried = packages.to_carry(wanted, write(tmp_path / "site", files), present)
    assert {each.name for each in carried} == {"ours", "new-bindings", "finder", "onnxruntime-gpu", "too-old"}


def test_this_projects_requirements_leave_nvidias_libraries_out():
    wanted = {each.name: each for each in packages.project_requirements()}
    assert wanted["onnxruntime-gpu"].extras == set() and wanted["specdec-onnx"].url


def fat_binary(kernel, *architectures):
    modules = b""
    for architecture in architectures:
        code = f".text._Z{kernel}_sm{architecture} ".encode().ljust(20_000, b"\1")
        modules += struct.pack("<4xIQI8xI", 32, len(code), 0, architecture) + code
    return b"\x50\xed\x55\xba\x01\x00\x10\x00" + struct.pack("<Q", len(modules)) + modules


def test_a_library_keeps_only_the_code_that_its_card_runs():
    whole = b"host code".join(
        [fat_binary("norm", 80, 86, 89, 90), fat_binary("flash", 75, 80, 90), fat_binary("MoeGemm", 86, 90)]
    )

    def kernels():
        return [name.decode() for name in fatbin._KERNEL_NAME.findall(library)]

    experts = fatbin.cut_down(library := bytearray(whole), 86)
    assert kernels() == ["_Znorm_sm86", "_Zflash_sm80"]
    assert len(library) == len(whole) and library.count(b"host code") == 2
    for offset, code in experts.items():
        library[offset : offset + len(code)] = code
    assert kernels() == ["_Znorm_sm86", "_Zflash_sm80", "_ZMoeGemm_sm86"]
    with pytest.raises(ValueError, match=r"no code for compute capability 10\.0"):
        fatbin.cut_down(bytearray(whole), 100)


def test_a_bundle_travels_with_its_cuda_graphs_and_the_cpus_answers(full_bundle, in_place_bundle, tmp_path):
    items.add_bundle(full_bundle, tmp_path)
    carried = Bundle.open(tmp_path / "bundle")
    assert [[v.provider for v in model.variants] for model in carried.manifest.models] == [["cuda"]] * 2
    assert not carried.altered_files() and not any("cpu" in name for name in carried.manifest.files)
    assert all(token_ids for _, token_ids, _ in json.loads((tmp_path / "answers.json").read_text()))
    with pytest.raises(ValueError, match="no graph for CUDA"):
        items.add_bundle(in_place_bundle, tmp_path / "refused")


@pytest.mark.long
@pytest.mark.install
@needs_gpu_wheel
def test_a_whole_kit_runs_on_the_null_driver(full_bundle, null_driver, tmp_path):
    kit, environment, report = (tmp_path / name for name in ("kit", "environment", "report.json"))
    pack = [
        "-m",
        "tools.gpu_kit",
        "-o",
        kit,
        "--bundle",
        full_bundle,
        "--python",
        PYTHON,
        "--sm=80",
        "--level=0",
    ]
    subprocess.check_call([sys.executable, *pack, "--no-rtx"], cwd=packages.PROJECT)
    subprocess.check_call([Path(sys.base_prefix, "bin/python3"), kit / "unpack.py", environment])
    check = ["-m", "tools.gpu_check", "--small", "-o", report, "--only=real*", "--only=head*", "--only=*RTX"]
    variables = os.environ | {"LD_LIBRARY_PATH": str(null_driver), "PYTHONPATH": ""}
    subprocess.run([environment / "bin/python", *check], cwd=tmp_path, env=variables)
    checks = json.loads(report.read_text())["checks"]
    assert "gave logits that are NaN" in checks["real checkpoint"]["reason"]
    assert [checks[name]["status"] for name in ("head: EAGLE-3", "TensorRT-RTX")] == ["ok", "missing"]
