"""From a bundle's entry to a model that is ready to run."""

import contextlib
import dataclasses
import logging
from pathlib import PurePosixPath
from typing import Any

from specdec.backend.blocks import pool_size
from specdec.backend.cache import Cache, DeviceCache, HostCache
from specdec.backend.cuda.cache import CudaBlockPool, CudaCache
from specdec.backend.cuda.engine import EngineRunner, EngineSession
from specdec.backend.cuda.runner import CudaRunner
from specdec.backend.cuda.runtime import Stream
from specdec.backend.decoder import Decoder
from specdec.backend.device import Device
from specdec.backend.features import Features, HeadFeatures, TargetFeatures
from specdec.backend.graph import RAGGED_INPUTS, check_graph
from specdec.backend.kernels import Kernel, KernelUnavailable, find_kernel, is_width_invariant, uses_kernel
from specdec.backend.loaded import LoadedModel
from specdec.backend.paged import PagedDecoder
from specdec.backend.probe import settle_padding
from specdec.backend.providers import Provider, nvidia, pick_variant
from specdec.backend.recurrent import RecurrentDecoder
from specdec.backend.runner import DeviceOutputs, HostOutputs, Runner, SessionRunner
from specdec.backend.session import check_device, model_name, open_session, translate
from specdec.backend.settings import MAX_LOGITS, LoadSettings, Role
from specdec.backend.state import CudaStates, HostStates
from specdec.backend.stock import StockDecoder
from specdec.bundle import PAGED_GRAPH, Bundle, ModelEntry, Variant
from specdec.bundle.outline import read_outline
from specdec.model import Head

logger = logging.getLogger(__name__)

_FLASH_CAPABILITY, _FLASH_HEAD_SIZE = 8, 256  # without flash attention, a paged cache is copied in every pass


def load_decoder(
    bundle: Bundle, entry: ModelEntry, provider: Provider, settings: LoadSettings, role: Role
) -> LoadedModel:
    """Open the entry's graph for this provider, give it a cache, and run its first passes."""
    variant = pick_variant(entry, provider)
    check_device(provider, settings.device_id, variant)
    bundle.check_hashes(bundle.files_of(variant), settings.cache_folder)
    model = _open_decoder(bundle, entry, variant, provider, settings, role)
    try:
        if isinstance(model, StockDecoder):
            model.check_logits()
        # A draft's rounding changes only how many guesses are accepted, never the text.
        if settings.reproducible is not False and role == "target":
            settle_padding(model, bundle.files_of(variant), settings)
            _report_padding(model, settings)
        model.warm_up()
    except BaseException:
        model.close()
        raise
    return model


def head_variant(bundle: Bundle, provider: Provider) -> Variant | None:
    """The head's graph that lies beside the target's for this provider, if there is one."""
    head, target = bundle.manifest.head, pick_variant(bundle.manifest.target, provider)
    return next((v for v in head.model.variants if v.provider == target.provider), None) if head else None


def load_head(bundle: Bundle, target: LoadedModel, settings: LoadSettings) -> tuple[LoadedModel, Head]:
    """The head of a target that has a `head_variant`. Its files are among the target's."""
    entry, variant = bundle.manifest.head, head_variant(bundle, target.provider)
    assert entry and variant and isinstance(target, Decoder) and isinstance(target.features, TargetFeatures)
    # A captured pass is padded, and the tokens of a block would attend to the padding after them.
    settings = dataclasses.replace(settings, graph_capture=settings.graph_capture and not entry.block)
    model = _open_decoder(bundle, entry.model, variant, target.provider, settings, "head", target.features)
    if entry.block and not model.kernel:
        model.max_rows = 1  # ONNX Runtime's attention takes a ragged batch only if it is causal
    model.vocab_size = target.vocab_size * (2 if entry.block else 1)  # what it reads, not what it scores
    try:
        model.warm_up()
    except BaseException:
        model.close()
        raise
    form = (entry.block, entry.guesses, entry.mask_token, target.vocab_size)
    return model, Head(model, target.features.keep, *form)


def paged_graph(bundle: Bundle, variant: Variant, provider: Provider, settings: LoadSettings) -> str | None:
    """The variant's paged graph, if it has one that is to be used here."""
    name = PurePosixPath(variant.graph).with_name(PAGED_GRAPH).as_posix()
    if variant.cache.state or not (provider.paged and settings.paged_cache and name in bundle.manifest.files):
        return None
    capability = nvidia.gpus()[settings.device_id].version
    head_size = max((layer.head_size for layer in variant.cache.uneven), default=variant.cache.head_size)
    return name if capability[0] >= _FLASH_CAPABILITY and head_size <= _FLASH_HEAD_SIZE else None


def _open_decoder(
    bundle: Bundle,
    entry: ModelEntry,
    variant: Variant,
    provider: Provider,
    settings: LoadSettings,
    role: Role,
    target_features: TargetFeatures | None = None,
) -> LoadedModel:
    name, paged = model_name(entry, variant, role), paged_graph(bundle, variant, provider, settings)
    capture = (
        settings.graph_capture and bool(provider.captured_widths) and variant.kind == provider.captured_kind
    )
    outline = read_outline(bundle.path(paged or variant.graph))
    kernel = _kernel_for(name) if uses_kernel(outline) else None
    with contextlib.ExitStack() as on_failure:
        try:
            # A stock graph runs on ONNX Runtime's own stream and buffers.
            stream = Stream(settings.device_id) if provider.own_stream and variant.kind != "stock" else None
            if stream:
                on_failure.callback(stream.close)
            arguments = (bundle, entry, variant, outline, provider, settings, role)
            session = open_session(*arguments, graph=paged, capture=capture, kernel=kernel, stream=stream)
            decoder: Decoder | PagedDecoder | StockDecoder
            if variant.kind == "stock":
                decoder = StockDecoder(session, outline, name, entry, variant, provider, settings)
            elif stream and paged:
                check_graph(session, entry, variant, name, paged=True)
                runner = CudaRunner(session, stream, entry.vocab_size, settings.max_logits(paged=True))
                blocks = pool_size(settings.slots, settings.context_of(entry), settings.cache_tokens)
                pool = CudaBlockPool(variant.cache, blocks, stream)
                decoder = PagedDecoder(session, runner, pool, name, entry, variant, provider, settings)
            else:
                inputs = check_graph(session, entry, variant, name, is_head=role == "head")
                rows = settings.slots if provider.ragged and inputs >= RAGGED_INPUTS else 1
                buffers = _slot_buffers(session, stream, entry, variant, provider, settings, rows)
                common = (session, *buffers, name, entry, variant, provider, settings, rows, capture)
                if state := variant.cache.state:
                    places = settings.slots + settings.snapshots
                    states = CudaStates(state, places, stream) if stream else HostStates(state, places)
                    decoder = RecurrentDecoder(state, states, settings.snapshots, *common)
                else:
                    decoder = Decoder(*common)
                if role != "draft":
                    decoder.features = _features(bundle, provider, settings, stream, target_features)
        except Exception as error:  # no room for the cache, most likely
            raise translate(error, name, provider, "load") from error
        on_failure.pop_all()
    if kernel:
        decoder.kernel, decoder.width_invariant = kernel.variant, is_width_invariant(outline)
    return decoder


def _features(
    bundle: Bundle,
    provider: Provider,
    settings: LoadSettings,
    stream: Stream | None,
    target: TargetFeatures | None,
) -> Features | None:
    """For a head, whose `target` is given, or for a target that has one."""
    head, variant = bundle.manifest.head, head_variant(bundle, provider)
    if head is None or variant is None:
        return None
    if target:
        return HeadFeatures(target, not head.block, stream)
    # A head's cache has the type of the activations, except that our kernel's are float32 in any case.
    dtype = "float32" if variant.provider == "cpu" else variant.cache.dtype
    return TargetFeatures(
        head.size, dtype, settings.slots, settings.capacity_of(bundle.manifest.target), stream
    )


def _slot_buffers(
    session: Any,
    stream: Stream | None,
    entry: ModelEntry,
    variant: Variant,
    provider: Provider,
    settings: LoadSettings,
    rows: int,
) -> tuple[Runner, Cache]:
    """The buffers of a model whose cache has a whole context for each slot."""
    sizes = (
        variant.cache,
        settings.slots,
        settings.capacity_of(entry),
        2 if variant.kind == "standard" else 1,
    )
    if stream:
        kind = EngineRunner if isinstance(session, EngineSession) else CudaRunner
        return kind(session, stream, entry.vocab_size, MAX_LOGITS), CudaCache(*sizes, stream)
    device = Device(provider.device, settings.device_id if provider.device_option else 0, session)
    if provider.on_host:
        return SessionRunner(session, device, HostOutputs(entry.vocab_size, MAX_LOGITS)), HostCache(*sizes)
    runner = SessionRunner(session, device, DeviceOutputs(entry.vocab_size, device))
    return runner, DeviceCache(*sizes, device, rows)


def _report_padding(model: LoadedModel, settings: LoadSettings) -> None:
    if model.reproducible:
        logger.debug("The %s gives the same scores with %s.", model.name, model.padding)
    elif settings.insists_on_same_text(model.provider.on_host):
        logger.warning("The %s rounds differently from pass to pass: a text may not repeat.", model.name)
    else:
        logger.warning(
            "The %s runs at full speed, so a greedy or seeded text may differ between runs where two tokens "
            "nearly tie. reproducible=True (--reproducible) prevents that, at some cost.",
            model.name,
        )


def _kernel_for(name: str) -> Kernel | None:
    try:
        return find_kernel()
    except KernelUnavailable as cause:
        logger.warning("The %s runs more slowly, without specdec's CPU kernel: %s", name, cause)
        return None
