"""What single operators of the CUDA provider need from a card, and when their results do not repeat."""

import os

from specdec.backend.providers.nvidia import Gpu
from specdec.bundle.outline import FP8_MATMUL, Outline
from specdec.errors import ProviderError

UNTIMED_EXPERTS = "ORT_FORCE_DETERMINISTIC_MOE"
"""With this variable set to 1, the experts take a fixed kernel. No session option does the same."""


def has_flash_attention(capability: tuple[int, int], head_size: int) -> bool:
    """Without it, attention copies the keys and values of a whole context in every pass."""
    return capability >= (8, 0) and head_size <= 256


def check_operators(outline: Outline, gpu: Gpu | None, name: str) -> None:
    """Refuse the model if an operator has no right kernel here. `gpu` is None off NVIDIA's providers."""
    has_fp8 = any(operator == FP8_MATMUL for _, operator in outline.operators)
    if gpu is None:
        if has_fp8:
            raise ProviderError(
                f"The {name} has FP8 weights that only the cuda provider runs.\n"
                "Take provider=cuda, or export the bundle again with --provider cpu."
            )
        return
    if gpu.version < (8, 0) and (outline.experts or has_fp8):
        if outline.experts:
            what, cure = "experts", "Choose another GPU with device_id, or take the cpu provider."
        else:
            what, cure = "FP8 weights", "Export the bundle again with --precision int8."
        raise ProviderError(
            f"The {what} of the {name} need compute capability 8.0, and the {gpu.name} has "
            f"{gpu.capability}.\n{cure}"
        )
    # Flash attention gets sinks wrong once it splits the keys, past 256 positions on an H200. The
    # operator's other kernels leave the sinks out, or refuse them.
    if any(layer.has_contiguous_sinks for layer in outline.attention):
        raise ProviderError(
            f"The {name} has attention sinks, which ONNX Runtime gets wrong with CUDA's contiguous cache.\n"
            "Leave paged_cache on. If this bundle has no paged graph, export it from its checkpoint for cuda."
        )


def stop_timing_experts() -> None:
    """From now on, no model of this process chooses its experts' kernels by timing them.

    ONNX Runtime reads the variable in every pass that is not a replay, so it has to stay set.
    """
    if os.environ.get(UNTIMED_EXPERTS) != "1":
        os.environ[UNTIMED_EXPERTS] = "1"


def why_not_reproducible(outline: Outline, gpu: Gpu) -> str | None:
    """Why this graph's logits may differ from run to run on this card: the cause, and then the cure.

    A trial at load cannot be relied on to show either cause.
    """
    # The kernel zeroes its output and adds each expert's share with atomic adds. Two shares commute.
    if gpu.version == (9, 0) and any(layer.bits is None and layer.top_k > 2 for layer in outline.experts):
        return (
            f"the {gpu.name} adds up more than two float experts in an order that varies.\n"
            "Export the bundle again with --precision int8."
        )
    if outline.experts and os.environ.get(UNTIMED_EXPERTS) != "1":
        return "its experts' kernels are chosen by timing them at each load.\nPass reproducible=True."
    return None
