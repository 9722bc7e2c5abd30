"""ONNX Runtime itself. It is imported on first use, so that a missing or broken one is a ProviderError."""

import functools
import os
from importlib import metadata
from typing import Any

from specdec.errors import ProviderError

WHEELS = ("onnxruntime", "onnxruntime-gpu")


@functools.cache
def ort() -> Any:
    """The `onnxruntime` module."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError as error:
        raise ProviderError(
            f"ONNX Runtime cannot be imported ({error}).\n"
            "Install specdec with one of its extras: `cpu`, `gpu` or `tensorrt`."
        ) from error
    return onnxruntime


def installed(*packages: str) -> dict[str, str]:
    """The versions of those among `packages` that are installed."""
    versions = {}
    for package in packages:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return versions
