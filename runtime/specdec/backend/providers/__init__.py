"""The execution providers, one file each, and the choice among them.

Beside them, nvidia.py finds the driver and the libraries, cuda_operators.py knows the limits of single CUDA
operators, and engine_cache.py keeps TensorRT's engines.
"""

import logging
from collections.abc import Iterable

from specdec.backend.providers import nvidia
from specdec.backend.providers.base import CAPTURED_WIDTHS, Provider
from specdec.backend.providers.cpu import CPU
from specdec.backend.providers.cuda import CUDA
from specdec.backend.providers.tensorrt import TENSORRT
from specdec.backend.providers.webgpu import WEBGPU
from specdec.bundle import ModelEntry, Variant
from specdec.errors import BundleError, ProviderError

__all__ = ["CAPTURED_WIDTHS", "CPU", "PROVIDERS", "TENSORRT", "Provider", "choose_provider", "pick_variant"]

logger = logging.getLogger(__name__)

PROVIDERS: dict[str, Provider] = {provider.name: provider for provider in (CPU, CUDA, TENSORRT, WEBGPU)}


def choose_provider(
    name: str, available: Iterable[str] = tuple(PROVIDERS), engine: bool = True, own_kernels: bool = False
) -> Provider:
    """The provider of that name, if it can load. "auto" takes the best that has a graph in `available`.

    Without `engine`, TensorRT's graph is one that ONNX Runtime has to run, so it needs code for the card.
    With `own_kernels`, CUDA's graph needs no such code.
    """
    if name == "auto":
        return _best(set(available), engine, own_kernels)
    if not isinstance(name, str) or name not in PROVIDERS:
        raise ProviderError(f"There is no provider {name!r}. Choose auto, {', '.join(PROVIDERS)}.")
    if reason := why_unavailable(PROVIDERS[name], own_kernels):
        raise ProviderError(f"The {name} provider cannot load: {reason}")
    return PROVIDERS[name]


def why_unavailable(provider: Provider, own_kernels: bool) -> str | None:
    reason = provider.why_unavailable()
    if reason and own_kernels and provider.name == CUDA.name:
        return nvidia.why_cuda_is_unavailable(ort_kernels=False)
    return reason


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


def _best(available: set[str], engine: bool, own_kernels: bool) -> Provider:
    # CUDA comes first, since it batches and builds no engines. WebGPU may be software, slower than the CPU.
    candidates = [CUDA, TENSORRT] if "cpu" in available else [CUDA, TENSORRT, WEBGPU]
    reasons = []
    for provider in (candidate for candidate in candidates if candidate.name in available):
        reason = why_unavailable(provider, own_kernels)
        if provider is TENSORRT and not engine:
            reason = reason or nvidia.why_cuda_is_unavailable()
        if reason is None:
            logger.info("Provider auto: took %s.", provider.name)
            return provider
        reasons.append(f"{provider.name} cannot load: {' '.join(reason.splitlines())}")
    if not reasons and (gpus := nvidia.gpus()):
        reasons.append(f"the bundle has no graph for the {gpus[0].name}. Export it with --provider cuda.")
    if reasons:
        logger.warning("Provider auto: took cpu, because %s", reasons[0])
    else:
        logger.info("Provider auto: took cpu.")
    return CPU
