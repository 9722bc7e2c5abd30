"""What is installed, and which providers can load."""

import platform
from collections.abc import Iterator

from specdec.backend import PROVIDERS, available_memory, default_threads, machine
from specdec.backend.kernels import KernelUnavailable, find_kernel
from specdec.backend.library import WHEELS, installed, ort
from specdec.backend.providers import nvidia
from specdec.doctor.finding import Finding, Status

_PACKAGES = ("specdec-onnx", *WHEELS, "onnxruntime-ep-webgpu", "tensorrt-cu13", "numpy", "tokenizers")


def check_machine(asked: set[str]) -> Iterator[Finding]:
    """`asked` are the providers that the user named: it is a failure if one of those cannot load."""
    versions = {"python": platform.python_version(), **installed(*_PACKAGES)}
    yield Finding("versions", "ok", ", ".join(f"{name} {v}" for name, v in versions.items()), versions)
    if set(WHEELS) <= versions.keys():
        advice = "onnxruntime and onnxruntime-gpu overwrite each other. Uninstall both, and install one."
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

    for name, provider in PROVIDERS.items():
        reason = provider.why_unavailable()
        status: Status = "note"
        if reason is None:
            status = "ok"
        elif name in asked:
            status = "failure"
        elif name == "cuda" and nvidia.gpus():
            status = "warning"
        yield Finding(f"provider {name}", status, reason or "can load", {"usable": reason is None})


def _check_kernel() -> Finding:
    try:
        variant = find_kernel().variant
    except KernelUnavailable as cause:
        summary = f"CPU graphs run more slowly, without specdec's kernel: {cause}"
        return Finding("kernel", "warning", summary, {"variant": None})
    return Finding("kernel", "ok", variant, {"variant": variant})
