"""The WebGPU provider, which is a plugin that must be registered before use."""

import functools
from typing import Any

from specdec.backend.library import ort
from specdec.backend.providers.base import CAPTURED_WIDTHS, Provider
from specdec.installing import extra_hint

RUNTIME_NAME = "WebGpuExecutionProvider"


def adapters() -> list[Any]:
    return [device for device in ort().get_ep_devices() if device.ep_name == RUNTIME_NAME]


@functools.cache
def why_webgpu_is_unavailable() -> str | None:
    try:
        import onnxruntime_ep_webgpu
    except ImportError:
        return f"onnxruntime-ep-webgpu is not installed.\n{extra_hint('webgpu')}"
    if not adapters():  # else the application has registered it already
        try:
            ort().register_execution_provider_library("webgpu", onnxruntime_ep_webgpu.get_library_path())
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            cure = extra_hint("webgpu", broken=["onnxruntime-ep-webgpu"])
            return f"its plugin does not load ({' '.join(str(error).split())}).\n{cure}"
    if not adapters():
        return (
            "it finds no graphics adapter.\n"
            "Install a Vulkan driver; for a software one, also set ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1."
        )
    return None


# Version 0.4 is silently wrong on steps of 32 tokens or more, and on `query_seqlens`.
WEBGPU = Provider(
    "webgpu",
    (RUNTIME_NAME,),
    device="webgpu",
    graphs=("webgpu", "tensorrt"),
    max_batch_tokens=28,
    captured_widths=CAPTURED_WIDTHS,
    capture_option="enableGraphCapture",
    why_unavailable=why_webgpu_is_unavailable,
)
