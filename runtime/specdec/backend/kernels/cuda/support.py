"""Whether our CUDA kernel can run here, and what a graph on it can promise."""

import hashlib
from pathlib import Path

from specdec.backend import kernels
from specdec.backend.devices.cuda_stream import Stream
from specdec.backend.kernels.cuda import compiler
from specdec.backend.kernels.cuda.custom_ops import CustomOps, Scratch
from specdec.backend.kernels.cuda.launcher import Launcher
from specdec.backend.kernels.cuda.operators import OPERATORS
from specdec.backend.providers.nvidia import Gpu
from specdec.backend.settings import LoadSettings
from specdec.bundle.onnx_proto import model_class
from specdec.bundle.outline import Outline
from specdec.errors import BundleError

NAME = "cuda"
"""What `Engine.kernel` calls it."""
OLDEST_CAPABILITY = (8, 0)

_INDICES = ("position_ids", "cells", "parents", "runs", "block_table")
_WITHOUT_KERNELS = frozenset({"Constant", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
"""Built-in operators that launch nothing. At most they copy."""
_EXACT_OPERATORS = (
    kernels.EXACT_OPERATORS
    | _WITHOUT_KERNELS
    | {"Clip", "Equal", "Expand", "Greater", "GreaterOrEqual", "Less", "Max", "Min", "Mod", "Neg", "Relu"}
    | {"Shape", "Slice", "Transpose", "Where"}
    # A CPU treats the end of a tensor apart from its whole vectors. On CUDA one function serves each number.
    | {"Sigmoid", "Tanh"}
)


def why_unavailable(gpu: Gpu) -> str | None:
    """The cause, and its cure if there is one."""
    if gpu.version < OLDEST_CAPABILITY:
        return f"it needs compute capability 8.0, and the {gpu.name} has {gpu.capability}."
    try:
        kernels.open_library(kernels.library_path())
    except kernels.KernelUnavailable as cause:
        return str(cause)
    return compiler.why_unavailable()


def custom_ops(dtype: str, settings: LoadSettings, stream: Stream) -> CustomOps:
    """For one session on this stream, which frees their scratch when it closes."""
    launcher = Launcher(settings.device_id, settings.cache_folder)
    return CustomOps(OPERATORS, dtype, launcher, Scratch(stream.allocate))


def check_indices(graph: Path, name: str) -> None:
    """Attention reads its indices before the kernel ahead of it has ended, so no node may compute them."""
    for node in model_class().FromString(graph.read_bytes()).graph.node:
        is_attention = (node.domain, node.op_type) == (kernels.DOMAIN, "Attention")
        if is_attention and tuple(node.input[3:8]) != _INDICES:
            raise BundleError(
                f"The graph of the {name} is damaged: its attention does not read {', '.join(_INDICES)}.\n"
                "Copy or export the bundle again."
            )


def is_width_invariant(graph: Outline) -> bool:
    """Whether a token's scores have the same bits in a pass of any shape."""
    return _built_in_operators(graph) <= _EXACT_OPERATORS


def needs_built_in_kernels(graph: Outline) -> bool:
    """If not, the graph also runs on a card for which onnxruntime-gpu has no code."""
    return not _built_in_operators(graph) <= _WITHOUT_KERNELS


def source_hash() -> str:
    """Of the kernels, and of the code that chooses among them."""
    files = [*compiler.source_folder().glob("*.cuh"), *Path(__file__).parent.glob("*.py")]
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()


def _built_in_operators(graph: Outline) -> set[str]:
    return {kind for domain, kind in graph.operators if domain != kernels.DOMAIN}
