"""From a bundle's name to its two models, with caches sized to the memory that they may take."""

import contextlib
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from specdec import backend
from specdec.backend.fingerprint import fingerprint
from specdec.backend.graph_choice import rests_on_own_kernels
from specdec.bundle import Bundle, ModelEntry
from specdec.bundle.hub.download import HubId, download
from specdec.bundle.strays import refuse_stray_tokenizer_files
from specdec.bundle.watch import unchanged
from specdec.core.kv_cache_manager import CachePolicy
from specdec.engine.sight import Sight, load_sight
from specdec.engine.sizing import MemoryNeeds, Placed, footprint, needs_of, size_caches
from specdec.errors import BundleError, InvalidRequest
from specdec.kv_cache import DiskCache
from specdec.kv_cache.matching import DiskTier
from specdec.model import Head, Model
from specdec.settings import EngineSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Models:
    bundle: Bundle
    provider: str
    target: backend.ModelRunner
    draft: backend.ModelRunner | None
    """The draft model, or the head's."""
    head: Head | None
    cache_policy: CachePolicy
    side_by_side: bool
    """The two have devices or threads of their own, so both can run at once."""
    close: Callable[[], None]
    """Frees both, and waits until the disk has all blocks that are to be saved."""
    bytes_per_token: int = 0
    """In the caches of the models that share the target's device."""
    sight: Sight = field(default_factory=Sight)


def open_bundle(name: str | os.PathLike[str], settings: EngineSettings, check_hashes: bool = True) -> Bundle:
    """A folder; or, for a name like owner/model whose first part is no folder here, a hub repository.

    The hashes of a graph and its weights are checked later, if that graph is loaded.
    """
    if not isinstance(name, str | os.PathLike):
        raise BundleError(f"A bundle is given as a path or a hub id, not as {type(name).__name__}.")
    cache_folder = backend.LoadSettings(cache_dir=settings.cache_dir).cache_folder
    if isinstance(name, str) and HubId.parse(name):
        bundle = download(name, cache_folder)
    else:
        bundle = Bundle.open(name)
    refuse_stray_tokenizer_files(bundle)
    if check_hashes:
        bundle.check_hashes(bundle.common_files(), cache_folder)
    return bundle


def _provider_for(
    bundle: Bundle, entry: ModelEntry, name: str, settings: backend.LoadSettings
) -> backend.Provider:
    has_engine = any(variant.kind == "in-place" for variant in entry.variants)
    own_kernels = name in ("auto", "cuda") and rests_on_own_kernels(bundle, entry, settings)
    available = [variant.provider for variant in entry.variants]
    return backend.choose_provider(name, available, has_engine, own_kernels)


def load_models(bundle: Bundle, settings: EngineSettings) -> Models:
    """The models hold their weights themselves, so from here on the bundle's files may change or go."""
    with contextlib.ExitStack() as on_failure:
        with unchanged(bundle, bundle.manifest.files):  # a head reads the target's weights a second time
            models = _load_models(bundle, settings)
            on_failure.callback(models.close)
            # The caller has read the tokenizer since `open_bundle` checked it.
            cache_folder = backend.LoadSettings(cache_dir=settings.cache_dir).cache_folder
            bundle.check_hashes(bundle.common_files(), cache_folder)
        on_failure.pop_all()
    return models


def memory_needs(bundle: Bundle, settings: EngineSettings) -> MemoryNeeds:
    """What `load_models` would take, found without loading anything."""
    shared = _shared_settings(settings)
    return needs_of(bundle, _place(bundle, settings, shared), settings, shared)


def _shared_settings(settings: EngineSettings) -> backend.LoadSettings:
    return backend.LoadSettings(
        threads=settings.threads,
        device_id=settings.device_id,
        cache_dir=settings.cache_dir,
        graph_capture=settings.graph_capture,
        paged_cache=settings.paged_cache,
        int8_cache=settings.kv_cache_dtype == "int8",
        cuda_kernel=settings.cuda_kernel,
        reproducible=settings.reproducible,
    )


def _place(bundle: Bundle, settings: EngineSettings, shared: backend.LoadSettings) -> Placed:
    target, draft, head = bundle.manifest.target, bundle.manifest.draft, bundle.manifest.head
    provider = _provider_for(bundle, target, settings.provider, shared)
    placed = [(target, provider)]
    if draft is not None:
        own = settings.draft_provider and _provider_for(bundle, draft, settings.draft_provider, shared)
        placed.append((draft, own or provider))
    elif settings.draft_provider is not None:
        raise InvalidRequest(
            "The bundle has no draft model. Leave draft_provider out, or export with --draft."
        )
    if head and backend.head_variant(bundle, provider):
        placed.append((head.model, provider))
    return placed


def _load_models(bundle: Bundle, settings: EngineSettings) -> Models:
    shared = _shared_settings(settings)
    placed = _place(bundle, settings, shared)
    (target, provider), draft = placed[0], bundle.manifest.draft
    draft_provider = placed[1][1] if draft else provider
    head_entry = bundle.manifest.head if len(placed) > 1 else None
    if bundle.manifest.head and not head_entry:
        log.warning("The bundle's head has no graph for %s, so it is left out.", provider.name)

    size = size_caches(bundle, placed, settings, shared)
    shared = replace(shared, slots=size.slots, context_length=size.context, snapshots=size.snapshots)

    def own_settings(entry: ModelEntry, where: backend.Provider) -> backend.LoadSettings:
        own = shared
        if entry is not target:
            own = replace(own, threads=settings.draft_threads or settings.threads)
        if where.device == provider.device:  # a draft on another device has no share in the target's memory
            own = replace(own, cache_tokens=size.tokens)
        if where.on_host or settings.memory_limit is None:
            return own
        # Under a limit, each model's arena gets what was set aside for it.
        if backend.pick_variant(entry, where).kind == "stock":  # its cache lies in the arena too
            return replace(own, memory_limit=settings.memory_limit)
        return replace(own, memory_limit=footprint(bundle, entry, where, own))

    with contextlib.ExitStack() as opened:
        disk = None
        if settings.prefix_cache_dir and settings.prefix_cache_size:  # first, since its errors come quickly
            disk = DiskCache(settings.prefix_cache_dir, settings.prefix_cache_size)
            opened.callback(disk.close)
        runners: list[backend.ModelRunner] = []
        tiers: dict[Model, DiskTier] = {}
        head = None
        for entry, where in placed:
            own = own_settings(entry, where)
            if runners and head_entry:
                runner, head = backend.load_head(bundle, runners[0], own)
            else:
                runner = backend.load_decoder(bundle, entry, where, own, "draft" if runners else "target")
            opened.callback(runner.close)  # so a head closes before the target, whose buffers it reads
            if disk and runner.storage.movable:
                variant = backend.pick_variant(entry, where)
                files = bundle.files_of(variant)
                if encoder := entry.vision and entry.vision.encoder_for(variant.provider):
                    files |= bundle.files_of(encoder)  # an image's keys and values depend on it
                key = f"{len(runners)} {runner.padding} {fingerprint(runner, files, own)}"
                if head_entry:  # the target's blocks then hold hidden states, of which the head's are made
                    key += f" {tiers[runners[0]].model_key}" if runners else " with hidden states"
                tiers[runner] = DiskTier(disk, key)
            elif disk and not runners:
                raise InvalidRequest(
                    f"The cache of the {runner.name} cannot be copied from {where.name}, so it cannot be "
                    "saved. Leave prefix_cache_dir out, or use another provider."
                )
            runners.append(runner)
        loaded = [
            (entry, runner, own_settings(entry, where))
            for (entry, where), runner in zip(placed, runners, strict=True)
        ]
        sight = load_sight(bundle, loaded, settings.max_image_size, opened)
        split_threads = provider.on_host and settings.draft_threads is not None
        return Models(
            bundle,
            provider.name,
            target=runners[0],
            draft=runners[1] if len(runners) > 1 else None,
            head=head,
            cache_policy=CachePolicy(settings.prefix_cache, size.retained_tokens, tiers),
            side_by_side=draft is not None and (provider.device != draft_provider.device or split_threads),
            close=opened.pop_all().close,
            bytes_per_token=size.bytes_per_token,
            sight=sight,
        )
