"""Which of a variant's graphs is run. CUDA has up to three, over the same weights."""

import functools
from pathlib import Path, PurePosixPath

from specdec.backend import kernels
from specdec.backend.kernels.cuda import support
from specdec.backend.kernels.cuda.call import FLOAT_TYPES
from specdec.backend.providers import PROVIDERS, Provider, cuda_operators, nvidia
from specdec.backend.settings import LoadSettings
from specdec.bundle import (
    KERNEL_GRAPH,
    KERNEL_HEAD_GRAPH,
    PAGED_GRAPH,
    PAGED_HEAD_GRAPH,
    Bundle,
    ModelEntry,
    Variant,
)
from specdec.bundle.outline import Outline, read_outline


def paged_graph(bundle: Bundle, variant: Variant, provider: Provider, settings: LoadSettings) -> str | None:
    """The variant's graph for PagedAttention, if it has one that can be used here."""
    name = _beside(bundle, variant, PAGED_GRAPH, PAGED_HEAD_GRAPH)
    if not (provider.paged and settings.paged_cache and name):
        return None
    capability = nvidia.gpus()[settings.device_id].version
    head_size = max(layer.head_size for layer in variant.cache.each_layer)
    return name if cuda_operators.has_flash_attention(capability, head_size) else None


def kernel_graph(bundle: Bundle, variant: Variant, provider: Provider, settings: LoadSettings) -> str | None:
    """The variant's graph for our CUDA kernel, if it is to be used here. It then replaces the paged one."""
    if not provider.paged or why_no_kernel(bundle, variant, settings):
        return None
    return stored_kernel_graph(bundle, variant) if paged_graph(bundle, variant, provider, settings) else None


def stored_kernel_graph(bundle: Bundle, variant: Variant) -> str | None:
    has_kernels = variant.cache.dtype in FLOAT_TYPES
    return _beside(bundle, variant, KERNEL_GRAPH, KERNEL_HEAD_GRAPH) if has_kernels else None


def why_no_kernel(bundle: Bundle, variant: Variant, settings: LoadSettings) -> str | None:
    """Why the CUDA provider would run the variant without our kernel."""
    if cause := why_kernel_is_off(settings):
        return cause
    if not stored_kernel_graph(bundle, variant):
        return "the bundle has no graph for it. A new export has one, if the model's attention allows."
    return support.why_unavailable(nvidia.gpus()[settings.device_id])


def why_kernel_is_off(settings: LoadSettings) -> str | None:
    """The setting by which the user has turned our CUDA kernel off, if any."""
    if settings.cuda_kernel is False:
        return "cuda_kernel is off."
    if kernels.is_switched_off():
        return f"{kernels.SWITCH} is off."
    if not settings.paged_cache:
        return "it needs the paged cache, which is off."
    if not (settings.graph_capture or settings.cuda_kernel):  # its Python would run in every pass
        return "graph_capture is off."
    return None


def rests_on_own_kernels(bundle: Bundle, entry: ModelEntry, settings: LoadSettings) -> bool:
    """Whether onnxruntime-gpu has no code for the card, and the entry's graphs for CUDA need none."""
    gpus = nvidia.gpus()
    if not (0 <= settings.device_id < len(gpus) and nvidia.unfit(gpus[settings.device_id])):
        return False
    head = bundle.manifest.head
    entries = [entry, head.model] if head and entry == bundle.manifest.target else [entry]
    variants = [variant for each in entries for variant in each.variants if variant.provider == "cuda"]
    names = [kernel_graph(bundle, variant, PROVIDERS["cuda"], settings) for variant in variants]
    return bool(names) and all(
        name and not support.needs_built_in_kernels(outline_of(bundle, name)) for name in names
    )


def outline_of(bundle: Bundle, graph: str) -> Outline:
    """For a look at a graph before it is loaded. Sizing takes many at the same few."""
    return _outline(bundle.path(graph), bundle.manifest.files[graph].sha256)


@functools.lru_cache(maxsize=4)
def _outline(path: Path, sha256: str) -> Outline:
    return read_outline(path)


def _beside(bundle: Bundle, variant: Variant, file: str, file_of_head: str) -> str | None:
    head = bundle.manifest.head
    is_head = head and variant in head.model.variants
    name = PurePosixPath(variant.graph).with_name(file_of_head if is_head else file).as_posix()
    return name if name in bundle.manifest.files else None
