"""Loading one chosen graph on one chosen provider, and transformers' answer to compare it with."""

import dataclasses
import functools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import tiny
from cuda import emulation
from specdec.backend import PROVIDERS, LoadSettings, Provider, load_decoder
from specdec.backend.providers import nvidia
from specdec.bundle import Bundle, write_manifest
from specdec_export.plan.builds import ABILITIES

REHEARSAL = dataclasses.replace(PROVIDERS["cpu"], on_host=False)
"""The CPU treated as a device is: whole buffers, a ragged batch, the capacity as the total length."""


def provider(name: str) -> Provider:
    """Skips the test where the provider cannot load, unless CI has promised that it can."""
    if name == "rehearsal":
        return REHEARSAL
    if reason := PROVIDERS[name].why_unavailable():
        assert name not in os.environ.get("SPECDEC_TEST_PROVIDERS", ""), reason
        pytest.skip(f"{name}: {reason}")
    return PROVIDERS[name]


def load(folder: Path, on: str = "cpu", graph: str = "cpu", **settings):
    bundle = Bundle.open(folder)
    target = bundle.manifest.target
    entry = dataclasses.replace(target, variants=tuple(v for v in target.variants if v.provider == graph))
    chosen = LoadSettings(**{"threads": 1, "reproducible": False} | settings)
    # Tests that compare thread counts must get those counts, however few processors there are.
    with mock.patch("specdec.backend.machine.max_threads", return_value=chosen.threads):
        return load_decoder(bundle, entry, provider(on), chosen, "target")


def exporting(name: str, **abilities):
    """Inside this block, the exporter takes a provider to have these abilities."""
    return mock.patch.dict(ABILITIES, {name: dataclasses.replace(ABILITIES[name], **abilities)})


def altered(folder: Path, destination: Path, change) -> Path:
    """A copy of a bundle, sealed again after `change(copy, target entry)`, which may return a new entry."""
    manifest = Bundle.open(shutil.copytree(folder, destination)).manifest
    target = change(destination, manifest.target) or manifest.target
    write_manifest(destination, dataclasses.replace(manifest, target=target))
    return destination


def expected_logits(tokens: list[int]) -> np.ndarray:
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy machine, its threads wait for each other far longer than they work
    with torch.no_grad():
        logits = _target()(torch.tensor([tokens])).logits[0].numpy()
    torch.set_num_threads(threads)
    return logits


def all_logits(scores) -> np.ndarray:
    return np.array([scores.logits(index) for index in range(len(scores.denominator))])


@functools.cache
def _target():
    return tiny.model()


WHEEL = Path(os.environ.get("SPECDEC_TEST_GPU_WHEEL", ""))
LIBRARIES = (nvidia.DRIVER, *nvidia.CUDA_LIBRARIES, nvidia.CUDNN)

needs_gpu_wheel = pytest.mark.skipif(
    not WHEEL.name or sys.platform != "linux" or nvidia.driver() is not None,
    reason="needs `. .ci/gpu-wheel.sh`, on Linux with no NVIDIA driver",
)


def build_null_driver(folder: Path, work: Path) -> Path:
    """Fill `folder` with libraries that stand in for NVIDIA's."""
    providers = WHEEL.glob("lib/*/site-packages/onnxruntime/capi/libonnxruntime_providers_*.so")
    needed = subprocess.check_output(["nm", "-D", "-u", *providers], text=True)
    rest = sorted(set(re.findall(r"\b(?:__)?cu\w+|\bcreate\w+_INTERNAL", needed)))
    (work / "rest.c").write_text(
        "".join(f"__attribute__((weak)) int {n}(void) {{ return 0; }}\n" for n in rest)
    )
    # One library holds all the code and the state. Each of NVIDIA's names is an empty one that links to it.
    shared, here = folder / "libnull_cuda.so", Path(__file__).parent
    build = ["cc", "-O1", "-shared", "-fPIC", "-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror"]
    sources = [here / "null_cuda.c", here / "null_launches.c", "rest.c"]
    subprocess.check_call([*build, "-o", shared, *sources, "-ldl"], cwd=work)
    # Without NVRTC, a model runs on ONNX Runtime's operators. So this one is found only when it is asked for.
    (folder / "nvrtc").mkdir()
    subprocess.check_call([*build, "-o", folder / "nvrtc/libnvrtc.so.13", here / "null_nvrtc.c"])
    for name in (*LIBRARIES, *nvidia.TENSORRT_LIBRARIES):
        link = f"-Wl,-soname,{name},--default-symver,--no-as-needed"
        subprocess.check_call(["cc", "-shared", "-o", folder / name, link, shared])
    return folder


def emulating(null_driver: Path) -> dict[str, str]:
    """The environment in which the null driver also runs our own kernels, and so computes real logits."""
    return {
        "LD_LIBRARY_PATH": f"{null_driver}:{null_driver / 'nvrtc'}",
        "NULL_GPU_MULTIPROCESSORS": "3",  # idle blocks take time too
        "NULL_GPU_COMPILER": shlex.join([sys.executable, "-S", emulation.__file__]),
    }


def python_with_gpu_wheel(*arguments, timeout=120, **environment):
    command = [WHEEL / "bin/python", *map(str, arguments)]
    environment = {"LD_LIBRARY_PATH": "", "PYTHONPATH": ""} | {k: str(v) for k, v in environment.items()}
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=timeout
    )


def null_jobs(
    null_driver: Path, *jobs: dict, sm: int = 80, script: str = "null_jobs.py", **environment
) -> list[dict]:
    """The script's reports, on a null GPU whose compute capability is `sm` / 10."""
    arguments = (Path(__file__).parent / script, json.dumps(jobs, default=str))
    done = python_with_gpu_wheel(
        *arguments, **{"LD_LIBRARY_PATH": null_driver, "NULL_GPU_SM": sm} | environment
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)
