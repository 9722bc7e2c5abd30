"""The execution providers. What differs between them is the data in this file."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from specdec.backend import nvidia, webgpu
from specdec.backend.settings import LoadSettings
from specdec.bundle import MAX_STEP, GraphKind, ModelEntry, ProviderName, Variant
from specdec.errors import BundleError, ProviderError

logger = logging.getLogger(__name__)

CAPTURED_WIDTHS = (1, 2, 3, 4, 5, 8, 12, 16)
"""Dense up to 5, where CUDA's int8 kernel ends; its int4 kernel ends at 16."""


@dataclass(frozen=True)
class Provider:
    name: ProviderName
    runtime_names: tuple[str, ...]
    """ONNX Runtime's name for it, then for those that take the nodes that it leaves."""
    device: str
    """The device type of its buffers."""
    graphs: tuple[ProviderName, ...]
    """Whose graphs it runs, the best first."""
    on_host: bool = False
    """NumPy can reach its buffers, so nothing is copied in or out."""
    max_width: int = MAX_STEP
    ragged: bool = False
    """It honours `query_seqlens`, so several sequences can share a pass."""
    fixed_width: int = 16
    """The width of every pass, where no two widths round alike."""
    paged: bool = False
    """It has PagedAttention."""
    own_stream: bool = False
    """It runs on a CUDA stream of ours, where we capture and copy ourselves."""
    captured_widths: tuple[int, ...] = ()
    """The passes of one sequence that it captures, over a cache of slots."""
    captured_kind: GraphKind = "fused"
    """Graphs of other kinds work out shapes on the host here, which a captured graph cannot do."""
    capture_option: str | None = None
    """The option that turns ONNX Runtime's own graph capture on."""
    options: Mapping[str, str] = field(default_factory=dict)
    session_config: Mapping[str, str] = field(default_factory=dict)
    tuning: Mapping[str, str] = field(default_factory=dict)
    """Session settings that pick kernels by timing them, so that two loads may round differently."""
    device_option: str | None = None
    memory_option: str | None = None
    obstacle: Callable[[], str | None] = lambda: None
    """Why it cannot load here: a line with the cause, and a line with the cure."""

    def options_for(self, settings: LoadSettings, capture: bool, stream: int | None = None) -> dict[str, str]:
        chosen = [
            ("user_compute_stream", stream),
            (self.device_option, settings.device_id or None),  # naming it makes ONNX Runtime print a warning
            (self.memory_option, settings.memory_limit),
            (self.capture_option, 1 if capture else None),
        ]
        return {**self.options, **{name: str(value) for name, value in chosen if name and value is not None}}


CPU = Provider(
    "cpu",
    ("CPUExecutionProvider",),
    device="cpu",
    graphs=("cpu", "webgpu", "cuda", "tensorrt"),
    on_host=True,
    ragged=True,
    fixed_width=8,
)
CUDA = Provider(
    "cuda",
    ("CUDAExecutionProvider",),
    device="cuda",
    graphs=("cuda", "tensorrt"),
    ragged=True,
    paged=True,
    own_stream=True,
    captured_widths=CAPTURED_WIDTHS,
    # By default fp32 products are rounded to 10 bits, and the arena doubles whenever it grows.
    options={"use_tf32": "0", "arena_extend_strategy": "kSameAsRequested"},
    session_config={
        # The block tables are ours and are checked on the host. Checking them again takes 3 kernels a layer.
        "session.paged_attention.skip_input_sanitizer": "1",
        # Otherwise the arena keeps the memory of every weight that has been repacked.
        "session.use_device_allocator_for_initializers": "1",
    },
    # Without these kernels, quantised weights are expanded in every pass of more than a few tokens.
    tuning={"ep.cuda.fpa_intb_gemm": "1", "ep.cuda.fpa_intb_profile_m": "1,2,4,8,16,32,64,128,256"},
    device_option="device_id",
    memory_option="gpu_mem_limit",
    obstacle=nvidia.cuda_obstacle,
)
# An in-place graph runs as an engine of our own making: see cuda/engine.py. Each captured shape there takes
# an execution context, so there are few. ONNX Runtime's provider runs the other graphs.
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
    obstacle=nvidia.tensorrt_obstacle,
)
# Version 0.4 is silently wrong on steps of 32 tokens or more, and on `query_seqlens`.
WEBGPU = Provider(
    "webgpu",
    (webgpu.RUNTIME_NAME,),
    device="webgpu",
    graphs=("webgpu", "tensorrt"),
    max_width=28,
    captured_widths=CAPTURED_WIDTHS,
    capture_option="enableGraphCapture",
    obstacle=webgpu.webgpu_obstacle,
)
PROVIDERS: dict[str, Provider] = {provider.name: provider for provider in (CPU, CUDA, TENSORRT, WEBGPU)}


def choose_provider(name: str, available: Iterable[str] = tuple(PROVIDERS)) -> Provider:
    """The provider of that name, if it can load. "auto" takes the best that has a graph in `available`."""
    if name == "auto":
        return _best(set(available))
    if not isinstance(name, str) or name not in PROVIDERS:
        raise ProviderError(f"There is no provider {name!r}. Choose auto, {', '.join(PROVIDERS)}.")
    if obstacle := PROVIDERS[name].obstacle():
        raise ProviderError(f"The {name} provider cannot load: {obstacle}")
    return PROVIDERS[name]


def pick_variant(entry: ModelEntry, provider: Provider) -> Variant:
    for made_for in provider.graphs:
        for variant in entry.variants:
            if variant.provider == made_for:
                return variant
    has = ", ".join(variant.provider for variant in entry.variants)
    raise BundleError(
        f"The bundle has {entry.source!r} for {has}, not for {provider.name}. "
        f"Export it again with --provider {provider.name}."
    )


def _best(available: set[str]) -> Provider:
    # CUDA comes first, since it batches and builds no engines. WebGPU may be software, slower than the CPU.
    candidates = [CUDA, TENSORRT] if "cpu" in available else [CUDA, TENSORRT, WEBGPU]
    reasons = []
    for provider in (candidate for candidate in candidates if candidate.name in available):
        obstacle = provider.obstacle()
        if obstacle is None:
            logger.info("Provider auto: took %s.", provider.name)
            return provider
        reasons.append(f"{provider.name} cannot load: {' '.join(obstacle.splitlines())}")
    if not reasons and (gpus := nvidia.gpus()):
        reasons.append(f"the bundle has no graph for the {gpus[0].name}. Export it with --provider cuda.")
    if reasons:
        logger.warning("Provider auto: took cpu, because %s", reasons[0])
    else:
        logger.info("Provider auto: took cpu.")
    return CPU
