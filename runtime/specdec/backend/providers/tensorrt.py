"""The TensorRT provider, and the shapes that its engines are built for."""

from collections.abc import Mapping

from specdec.backend.graph import Shape, cache_tensors
from specdec.backend.providers import nvidia
from specdec.backend.providers.base import Provider
from specdec.backend.settings import MAX_LOGITS, Role
from specdec.bundle import MAX_STEP, Variant
from specdec.bundle.outline import Outline, Port
from specdec.errors import BundleError

# An in-place graph runs as an engine of our own making: see devices/tensorrt.py. Each captured shape
# takes an execution context, so there are few. ONNX Runtime's provider runs the other graphs.
TENSORRT = Provider(
    "tensorrt",
    ("TensorrtExecutionProvider", "CUDAExecutionProvider"),
    device="cuda",
    graphs=("tensorrt",),
    ragged=True,
    own_stream=True,
    captured_widths=(1, 2, 4, 8),
    captured_kind="in-place",
    device_option="device_id",
    memory_option="trt_max_workspace_size",
    why_unavailable=nvidia.why_tensorrt_is_unavailable,
)

TUNED_WIDTH: dict[Role, int] = {"target": 8, "draft": 1}
"""The width that an engine's kernels are chosen for: a verification, and a draft step."""
TUNED_KEYS = 1024


def in_place_profile(
    outline: Outline, variant: Variant, slots: int, capacity: int, role: Role
) -> dict[str, tuple[tuple[int, ...], ...]]:
    """One profile that spans every pass, so that no request can cause a rebuild.

    For each input it gives the smallest shape, the one to tune for, and the largest.
    """
    width, cache = TUNED_WIDTH[role], variant.cache
    shapes = (
        Shape(range(1), 0, 1, 1, 1, 1),
        Shape(range(1), 0, width, width, width, min(capacity, TUNED_KEYS)),
        Shape(range(slots), 0, MAX_STEP, MAX_STEP, MAX_LOGITS, capacity),
    )
    profile = {name: tuple(s.inputs()[name][0] for s in shapes) for name in shapes[0].inputs()}
    for names, heads, head_size in cache_tensors(cache):
        for past, _ in names:
            profile[past] = tuple((len(s.span), heads, capacity, head_size) for s in shapes)
    return {name: bounds for name, bounds in profile.items() if name in outline.inputs}


def profile_options(
    inputs: Mapping[str, Port], variant: Variant, capacity: int, role: Role
) -> dict[str, str]:
    """For a standard graph: one profile that spans every pass, from a single step to a chunk of a prefill.

    Given all three bounds, the provider builds while it loads, and never because of a later shape.
    It must name exactly the inputs with a free dimension, or a cached engine is taken for a stale one.
    """
    free = [name for name, port in inputs.items() if None in port.shape]
    bounds = {"min": (1, 1), "opt": (TUNED_WIDTH[role],) * 2, "max": (MAX_STEP, MAX_LOGITS)}
    options = {}
    for bound, (width, num_logits) in bounds.items():
        shapes: dict[str, tuple[int, ...]] = {
            "input_ids": (1, width),
            "position_ids": (1, width),
            "logit_index": (num_logits,),
            "inverse_temperature": (num_logits, 1),
        }
        for names, heads, head_size in cache_tensors(variant.cache):
            shapes |= {past: (1, heads, capacity, head_size) for past, _ in names}
        if variant.kind != "standard" or set(free) - shapes.keys():
            raise BundleError("TensorRT needs a graph made by `specdec-export --provider tensorrt`.")
        options[f"trt_profile_{bound}_shapes"] = ",".join(
            f"{name}:{'x'.join(map(str, shapes[name]))}" for name in free
        )
    return options
