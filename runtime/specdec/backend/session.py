"""Opens a graph on a provider, or fails with the reason: nothing falls back to the CPU in silence."""

import contextlib
import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from specdec.backend import weights
from specdec.backend.devices.cuda_stream import Stream
from specdec.backend.devices.tensorrt import EngineSession, build_engine
from specdec.backend.kernels import Kernel
from specdec.backend.kernels.cuda.custom_ops import FAILURE, CustomOps
from specdec.backend.library import ort
from specdec.backend.machine import return_freed_memory, thread_count
from specdec.backend.providers import CPU, PROVIDERS, TENSORRT, Provider, cuda_operators, nvidia, webgpu
from specdec.backend.providers.engine_cache import built_once, engine_cache, engine_folder
from specdec.backend.providers.tensorrt import in_place_profile
from specdec.backend.settings import LoadSettings, Role
from specdec.backend.side_thread import SideThread
from specdec.bundle import Bundle, ModelEntry, Variant
from specdec.bundle.outline import Outline
from specdec.bundle.vision import Encoder
from specdec.errors import BundleError, ProviderError, SpecdecError

SESSION_CONFIG = {
    # The draft's threads and the target's would otherwise spin against each other between passes.
    "session.force_spinning_stop": "1",
    # On AVX2 without VNNI, the fast int8 product saturates. This takes the exact one there.
    "session.x64quantprecision": "1",
    "session.record_ep_graph_assignment_info": "1",
}
FATAL_ONLY = 4  # every error reaches us as an exception; ONNX Runtime need not print it too
ENGINE_FILE = "model.engine"

HEAVY_OPERATORS = frozenset(
    {
        "Attention",
        "GroupQueryAttention",
        "MultiHeadAttention",
        "PagedAttention",
        "GatedDeltaNet",
        "VarlenCausalConvWithState",
        "Linear",
        "Logits",
        "MatMul",
        "MatMulNBits",
        "FusedMatMul",
        "Gemm",
        "MoE",
        "QMoE",
    }
)
"""With one of these on the CPU, the model does not run on the device in any useful sense."""

_OUT_OF_MEMORY = re.compile(
    "out ?of ?memory|failed to allocate|bad.alloc|ALLOC_FAILED|smaller than requested bytes|cannot allocate",
    re.I,
)
_BAD_FILE = re.compile(
    "INVALID_PROTOBUF|INVALID_GRAPH|NO_SUCHFILE|Load model from|Invalid model|external.(data|init)", re.I
)
_KERNEL_REFUSAL = re.compile(r"\bspecdec\.[A-Z]\w+: ")


def model_name(entry: ModelEntry, variant: Variant, role: Role) -> str:
    source = entry.source if entry.source.isprintable() else repr(entry.source)
    return f"{role} model {source} ({variant.precision})"


def open_session(
    bundle: Bundle,
    entry: ModelEntry,
    variant: Variant,
    outline: Outline,
    provider: Provider,
    settings: LoadSettings,
    role: Role,
    *,
    graph: str | None = None,
    capture: bool = False,
    kernel: Kernel | None = None,
    cuda_ops: CustomOps | None = None,
    stream: Stream | None = None,
    content: bytes | None = None,
) -> Any:
    """An `InferenceSession` on `provider` for the variant's graph, or for another `graph` beside it.

    `content` is an edited form of that graph, which takes the place of its file.

    For an in-place graph on TensorRT, an `EngineSession` takes its place.
    """
    name, path = model_name(entry, variant, role), bundle.path(graph or variant.graph)
    _check_weight_files(bundle, variant, outline, name)
    gpu = nvidia.gpus()[settings.device_id] if provider.device == "cuda" else None
    cuda_operators.check_operators(outline, gpu, name)
    if gpu and outline.experts and settings.reproducible and role == "target":
        cuda_operators.stop_timing_experts()
    if stream and provider.name == TENSORRT.name and variant.kind == "in-place":
        return _open_engine(bundle, entry, variant, outline, settings, role, stream)
    options = provider.options_for(settings, capture, stream.handle if stream else None)
    try:
        with contextlib.ExitStack() as stack:
            if provider.name == TENSORRT.name:
                options |= stack.enter_context(engine_cache(bundle, entry, variant, settings, role))
            config = _session_options(provider, settings, kernel, role)
            if outline.has_nested_weights:
                content = weights.with_nested_weights_inside(content or path.read_bytes(), path.parent)
            lent = []
            if kernel and provider.on_host:
                lent = weights.lend(config, path.parent, outline.weight_files)
            elif provider.device != "cuda" or variant.kind == "stock":
                # Of our own graphs for CUDA, all weights go to the GPU, so they need no room on the host.
                stack.enter_context(weights.copied(config, path.parent, outline.weight_files))
            create = functools.partial(_create, path, content, config, provider, settings, options)
            session = _with_custom_ops(cuda_ops, config, create) if cuda_ops else create()
            session.lent_weights = lent
            _check_placement(session, provider, name)
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise translate(error, name, provider, "load") from error
    return_freed_memory()  # repacking the weights leaves up to a quarter of their size behind
    return session


def open_encoder_session(
    bundle: Bundle,
    encoder: Encoder,
    outline: Outline,
    provider: Provider,
    settings: LoadSettings,
    name: str,
    kernel: Kernel | None,
) -> Any:
    """The same for a vision encoder, which has no cache, and runs on ONNX Runtime's own stream."""
    path = bundle.path(encoder.graph)
    _check_weight_files(bundle, encoder, outline, name)
    try:
        with contextlib.ExitStack() as stack:
            config = _session_options(provider, settings, kernel, "target")
            lent = []
            if kernel and provider.on_host:
                lent = weights.lend(config, path.parent, outline.weight_files)
            elif provider.on_host:
                stack.enter_context(weights.copied(config, path.parent, outline.weight_files))
            # The limit that `settings` has for a GPU is the decoder's share.
            options = provider.options_for(dataclasses.replace(settings, memory_limit=None), capture=False)
            session = _create(path, None, config, provider, settings, options)
            session.lent_weights = lent
            _check_placement(session, provider, name)
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise translate(error, name, provider, "load") from error
    return session


def nodes_left_over(session: Any, provider: Provider) -> dict[str, Counter[str]]:
    """For each other provider that was given nodes, their operators."""
    left: dict[str, Counter[str]] = {}
    for part in session.get_provider_graph_assignment_info():
        if part.ep_name != provider.runtime_names[0]:
            left.setdefault(part.ep_name, Counter()).update(node.op_type for node in part.get_nodes())
    return left


def translate(error: Exception, name: str, provider: Provider, action: str = "run") -> SpecdecError:
    """What ONNX Runtime raised while it tried to load or run the model `name`, as one of our errors."""
    if isinstance(error, SpecdecError):
        return type(error)(*error.args)
    text = "".join(c if c.isprintable() else " " for c in str(error))
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(text):
        return ProviderError(
            f"The {name} ran out of memory on {provider.name}.\nLower max_context or max_sequences, "
            "export in int8 or int4, move the draft with draft_provider=cpu, or raise memory_limit."
        )
    if FAILURE in text:
        return ProviderError(
            f"The {name} cannot {action}: {' '.join(text[text.index(FAILURE) :].split())}\n"
            "cuda_kernel=False (--no-cuda-kernel) takes ONNX Runtime's operators instead."
        )
    # Source positions and C++ signatures come first, and the cause last.
    cause = " ".join(text.split())
    cause = cause if len(cause) <= 400 else f"...{cause[-400:]}"
    if (action == "load" and _BAD_FILE.search(text)) or _KERNEL_REFUSAL.search(text):
        return BundleError(f"The graph of the {name} is damaged: {cause}\nCopy or export the bundle again.")
    cure = "Turn graph_capture off." if "capture" in text.lower() else "Try another precision or provider."
    return ProviderError(f"The {provider.name} provider cannot {action} the {name}: {cause}\n{cure}")


def _open_engine(
    bundle: Bundle,
    entry: ModelEntry,
    variant: Variant,
    outline: Outline,
    settings: LoadSettings,
    role: Role,
    stream: Stream,
) -> EngineSession:
    """The engine for an in-place graph, which is built if the cache folder lacks it."""
    capacity = settings.capacity_of(entry)
    profile = in_place_profile(outline, variant, settings.slots, capacity, role)
    folder = engine_folder(bundle, variant, settings, {name: str(bounds) for name, bounds in profile.items()})
    with built_once(folder, role) as build:
        if build:
            build_engine(
                bundle.path(variant.graph), folder / ENGINE_FILE, profile, capacity, settings.memory_limit
            )
            # An engine of other weights must not be kept under these hashes.
            bundle.check_hashes(bundle.files_of(variant), settings.cache_folder)
    return EngineSession(folder / ENGINE_FILE, outline, stream)


def _session_options(provider: Provider, settings: LoadSettings, kernel: Kernel | None, role: Role) -> Any:
    config = ort().SessionOptions()
    config.log_severity_level = FATAL_ONLY
    config.intra_op_num_threads = thread_count(settings.threads) if provider.on_host else 1
    # A pattern is kept for every set of input shapes ever seen, and batches have thousands.
    config.enable_mem_pattern = False
    entries = {**SESSION_CONFIG, **provider.session_config}
    if provider.tuning and not (settings.reproducible and role == "target"):
        entries |= {
            **provider.tuning,
            "ep.cuda.gemm_tactic_cache_dir": str(settings.cache_folder / "tactics"),
        }
    for key, value in entries.items():
        config.add_session_config_entry(key, value)
    if kernel:
        kernel.register(config)
    return config


def _create(
    path: Path,
    content: bytes | None,
    config: Any,
    provider: Provider,
    settings: LoadSettings,
    options: dict[str, str],
) -> Any:
    if content:
        folder = str(path.absolute().parent)
        config.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    first, *others = provider.runtime_names
    providers = None
    if first == webgpu.RUNTIME_NAME:  # a plugin is chosen by its device, not by its name
        config.add_provider_for_devices([webgpu.adapters()[settings.device_id]], options)
    else:
        helpers = [p for p in PROVIDERS.values() if p.runtime_names[0] in others]
        stream = {key: value for key, value in options.items() if key == "user_compute_stream"}
        providers = [
            (first, options),
            *((p.runtime_names[0], p.options_for(settings, False) | stream) for p in helpers),
        ]
    # A graph's metadata could otherwise set session options, and a bundle is not trusted.
    return ort().InferenceSession(
        content or path, config, providers, enable_fallback=False, read_config_from_model=False
    )


def _with_custom_ops(operators: CustomOps, config: Any, create: Callable[[], Any]) -> Any:
    """The session that `create` opens with `config`. No signal's handler runs on the thread that opens it."""

    def register_and_create() -> Any:
        operators.register(config)
        return create()

    with contextlib.closing(SideThread()) as thread:
        session = thread.submit(register_and_create).result()
    session.custom_ops = operators  # which then live as long as it does
    return session


def _check_weight_files(bundle: Bundle, variant: Variant | Encoder, outline: Outline, name: str) -> None:
    """A graph names its weight files itself. Only those that the manifest lists beside it are read."""
    listed, folder = bundle.files_of(variant), PurePosixPath(variant.graph).parent
    if any(operator == "EPContext" for _, operator in outline.operators):
        raise BundleError(
            f"The graph of the {name} loads a compiled engine, which may be any file and holds native code.\n"
            "Pack the ONNX graph that it was compiled from."
        )
    for file in outline.weight_files:
        if (folder / file).as_posix() not in listed:
            raise BundleError(
                f"The graph of the {name} reads weights from {file!r:.200}, which is not one of its files.\n"
                "Export the bundle again."
            )


def check_device(provider: Provider, device_id: int, variant: Variant, own_kernels: bool = False) -> None:
    """`own_kernels`: the graph needs none of ONNX Runtime's."""
    listings = {"cuda": nvidia.gpus, "webgpu": webgpu.adapters}
    if provider.device in listings and not 0 <= device_id < (count := len(listings[provider.device]())):
        raise ProviderError(
            f"There is no {provider.name} device {device_id}: this machine has {count}. Ids start at 0."
        )
    if provider.device == "cuda":
        is_engine = provider.name == TENSORRT.name and variant.kind == "in-place"
        gpu = nvidia.gpus()[device_id]
        fault = nvidia.unfit(gpu, variant.cache.dtype, ort_kernels=not (is_engine or own_kernels))
        if fault:
            raise ProviderError(f"The {provider.name} provider cannot load: {fault}")


def _check_placement(session: Any, provider: Provider, name: str) -> None:
    if provider.runtime_names[0] not in session.get_providers():
        raise ProviderError(
            f"ONNX Runtime could not start the {provider.name} provider for the {name}.\n"
            "`specdec doctor` lists the drivers and libraries that it finds."
        )
    left = nodes_left_over(session, provider).get(CPU.runtime_names[0], ())
    if heavy := sorted(HEAVY_OPERATORS.intersection(left)):
        raise ProviderError(
            f"The {provider.name} provider would leave {', '.join(heavy)} of the {name} to the CPU.\n"
            f"Export the bundle again with --provider {provider.name} in fp16."
        )
