"""What is installed, and which providers can load."""

import platform
from collections.abc import Iterator

from specdec.backend import PROVIDERS, available_memory, default_threads, machine
from specdec.backend.kernels import SWITCH, KernelUnavailable, find_kernel, is_switched_off
from specdec.backend.kernels.cuda import support
from specdec.backend.library import ort, repair_hint
from specdec.backend.providers import nvidia
from specdec.doctor.finding import Finding, Status
from specdec.installing import DISTRIBUTION, WHEELS, installed
from specdec.version import __version__

_PACKAGES = (*WHEELS, "onnxruntime-ep-webgpu", "tensorrt-cu13", "numpy", "tokenizers")


def check_machine(asked: set[str]) -> Iterator[Finding]:
    """`asked` are the providers that the user named: it is a failure if one of those cannot load."""
    versions = {"python": platform.python_version(), DISTRIBUTION: __version__, **installed(*_PACKAGES)}
    yield Finding("versions", "ok", ", ".join(f"{name} {v}" for name, v in versions.items()), versions)
    if set(WHEELS) <= versions.keys():
        advice = f"onnxruntime and onnxruntime-gpu overwrite each other. {repair_hint()}"
        yield Finding("wheels", "failure", advice)
    ort()  # raises if there is none

    name, threads, memory = machine.processor()["name"], default_threads(), available_memory()
    summary = f"{name}, {threads} threads, {memory / 1e9:.1f} GB"
    yield Finding("processor", "ok", summary, {"name": name, "threads": threads, "memory": memory})
    yield _check_kernel()
    if driver := nvidia.driver():
        cuda = ".".join(map(str, driver.cuda))
        for index, gpu in enumerate(driver.gpus):
            summary = f"{gpu.name}, capability {gpu.capability}, {gpu.memory / 1e9:.1f} GB, CUDA {cuda}"
            yield Finding(f"gpu {index}", "ok", summary, {**vars(gpu), "cuda": cuda})
            yield _check_cuda_kernel(gpu, f"gpu {index} kernel")

    for name, provider in PROVIDERS.items():
        reason = provider.why_unavailable()
        if reason and name == "cuda" and _runs_only_our_kernel():
            summary = f"can load only graphs that run wholly on specdec's kernel: {reason}"
            yield Finding("provider cuda", "warning", summary, {"usable": True})
            continue
        status: Status = "note"
        if reason is None:
            status = "ok"
        elif name in asked:
            status = "failure"
        elif name == "cuda" and nvidia.gpus():
            status = "warning"
        yield Finding(f"provider {name}", status, reason or "can load", {"usable": reason is None})


def _runs_only_our_kernel() -> bool:
    """For a CUDA provider that cannot load: whether all that it lacks is its own code for the card."""
    has_kernel = not is_switched_off() and any(not support.why_unavailable(gpu) for gpu in nvidia.gpus())
    return has_kernel and not nvidia.why_cuda_is_unavailable(ort_kernels=False)


def _check_cuda_kernel(gpu: nvidia.Gpu, check: str) -> Finding:
    cause = f"{SWITCH} is off. Unset it." if is_switched_off() else support.why_unavailable(gpu)
    if cause:
        summary = f"CUDA graphs run more slowly, without specdec's kernel: {cause}"
        return Finding(check, "warning", summary, {"usable": False})
    return Finding(check, "ok", "specdec's CUDA kernel can run", {"usable": True})


def _check_kernel() -> Finding:
    try:
        variant = find_kernel().variant
    except KernelUnavailable as cause:
        summary = f"CPU graphs run more slowly, without specdec's kernel: {cause}"
        return Finding("kernel", "warning", summary, {"variant": None})
    return Finding("kernel", "ok", variant, {"variant": variant})
