"""From a bundle's name to its two models, with caches sized to the memory that they may take."""

import logging
import os
from dataclasses import dataclass, replace

from specdec import backend
from specdec.bundle import Bundle, ModelEntry
from specdec.bundle.hub.download import HubId, download
from specdec.engine.sizing import Wishes, footprint, size_caches
from specdec.errors import BundleError, InvalidRequest
from specdec.model import Head
from specdec.settings import EngineSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Models:
    bundle: Bundle
    provider: str
    target: backend.LoadedModel
    draft: backend.LoadedModel | None
    """The draft model, or the head's."""
    token_budget: int
    """How many tokens all slots together may hold."""
    side_by_side: bool
    """The two have devices or threads of their own, so both can run at once."""
    head: Head | None = None

    def close(self) -> None:
        for model in (self.draft, self.target):  # a head reads the target's buffers
            if model is not None:
                model.close()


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
    if check_hashes:
        bundle.check_hashes(bundle.common_files(), cache_folder)
    return bundle


def load_models(bundle: Bundle, settings: EngineSettings) -> Models:
    target, draft = bundle.manifest.target, bundle.manifest.draft
    provider = backend.choose_provider(settings.provider, [variant.provider for variant in target.variants])
    placed, draft_provider = [(target, provider)], provider
    if draft is not None:
        if settings.draft_provider is not None:
            draft_provider = backend.choose_provider(
                settings.draft_provider, [v.provider for v in draft.variants]
            )
        placed.append((draft, draft_provider))
    elif settings.draft_provider is not None:
        raise InvalidRequest(
            "The bundle has no draft model. Leave draft_provider out, or export with --draft."
        )
    head_entry = bundle.manifest.head if backend.head_variant(bundle, provider) else None
    if head_entry:
        placed.append((head_entry.model, provider))
    elif bundle.manifest.head:
        log.warning("The bundle's head has no graph for %s, so it is left out.", provider.name)

    shared = backend.LoadSettings(
        threads=settings.threads,
        device_id=settings.device_id,
        cache_dir=settings.cache_dir,
        graph_capture=settings.graph_capture,
        paged_cache=settings.paged_cache,
        reproducible=settings.reproducible,
    )
    wishes = Wishes(
        settings.max_context, settings.max_sequences, settings.memory_limit, settings.prefix_cache
    )
    size = size_caches(bundle, placed, wishes, shared)
    shared = replace(
        shared,
        slots=size.slots,
        context_length=size.context,
        cache_tokens=size.tokens if size.paged else None,
        snapshots=size.snapshots,
    )
    for entry, where in placed:
        if settings.paged_cache and where.paged and backend.pick_variant(entry, where).cache.state:
            log.warning("%r has recurrent layers, so its cache is not paged.", entry.source)
    if settings.paged_cache and provider.paged and head_entry:
        log.warning("The bundle has a head, so its cache is not paged.")

    def own_settings(entry: ModelEntry, where: backend.Provider) -> backend.LoadSettings:
        """Under a limit, each model's arena gets what was set aside for it."""
        if where.on_host or settings.memory_limit is None:
            return shared
        if backend.pick_variant(entry, where).kind == "stock":  # its cache lies in the arena too
            return replace(shared, memory_limit=settings.memory_limit)
        positions = shared.max_logits(shared.paged_cache)
        return replace(shared, memory_limit=footprint(bundle, entry, where, positions, size.slots))

    target_model = backend.load_decoder(bundle, target, provider, own_settings(target, provider), "target")
    draft_model = head = None
    for entry, where in placed[1:]:
        own = replace(own_settings(entry, where), threads=settings.draft_threads or settings.threads)
        try:
            if head_entry:
                draft_model, head = backend.load_head(bundle, target_model, own)
            else:
                draft_model = backend.load_decoder(bundle, entry, where, own, "draft")
        except BaseException:
            target_model.close()
            raise
    split_threads = provider.on_host and settings.draft_threads is not None
    side_by_side = draft is not None and (provider.device != draft_provider.device or split_threads)
    return Models(bundle, provider.name, target_model, draft_model, size.tokens, side_by_side, head)
