"""ONNX Runtime itself. It is imported on first use, so that a missing or broken one is a ProviderError."""

import functools
import os
from typing import Any

from specdec.errors import ProviderError
from specdec.installing import WHEELS, extra_hint, installed


@functools.cache
def ort() -> Any:
    """The `onnxruntime` module."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError as error:
        raise ProviderError(f"ONNX Runtime cannot be imported ({error}).\n{repair_hint()}") from error
    return onnxruntime


def repair_hint() -> str:
    """How to get one sound build of ONNX Runtime: that for GPUs if it is here already."""
    return extra_hint("gpu" if installed("onnxruntime-gpu") else "cpu", broken=WHEELS)
