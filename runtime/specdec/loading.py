"""From a bundle's name to its two models, with caches sized to the memory that they may take."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from specdec import backend
from specdec.bundle import MAX_STEP, Bundle, ModelEntry
from specdec.errors import BundleError, InvalidRequest
from specdec.options import check_number

DEFAULT_SEQUENCES = 8
DEVICE_CACHE_BYTES = 4 << 30
"""What the caches may take on a GPU when neither a limit nor their size is given."""

_HUB_ID = re.compile(r"(?!models/)\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class EngineSettings:
    """The arguments of `Engine.load`, checked."""

    provider: str
    draft_provider: str | None
    threads: int | None
    draft_threads: int | None
    reproducible: bool
    prefix_cache: bool
    graph_capture: bool
    device_id: int
    max_context: int | None
    max_sequences: int | None
    max_queue: int
    memory_limit: int | None
    cache_dir: str | os.PathLike[str] | None

    def __post_init__(self) -> None:
        check_number("threads", self.threads, 1, 1024, whole=True)
        check_number("draft_threads", self.draft_threads, 1, 1024, whole=True)
        check_number("device_id", self.device_id, 0, whole=True, required=True)
        check_number("max_context", self.max_context, 2, whole=True)
        check_number("max_sequences", self.max_sequences, 1, 64, whole=True)
        check_number("max_queue", self.max_queue, 0, whole=True, required=True)
        check_number("memory_limit", self.memory_limit, 1, whole=True)
        if not isinstance(self.cache_dir, str | os.PathLike | None):
            raise InvalidRequest(f"cache_dir must be a path, not {type(self.cache_dir).__name__}.")


@dataclass(frozen=True)
class Models:
    bundle: Bundle
    provider: str
    target: backend.LoadedModel
    draft: backend.LoadedModel | None
    token_budget: int
    """How many tokens all slots together may hold."""
    side_by_side: bool
    """The two have devices or threads of their own, so both can run at once."""

    def close(self) -> None:
        for model in (self.target, self.draft):
            if model is not None:
                model.close()


def open_bundle(name: str | os.PathLike[str], settings: EngineSettings) -> Bundle:
    """A folder; or, for a name like owner/model whose first part is no folder here, a hub repository."""
    if not isinstance(name, str | os.PathLike):
        raise BundleError(f"A bundle is given as a path or a hub id, not as {type(name).__name__}.")
    if isinstance(name, str) and _HUB_ID.fullmatch(name) and not os.path.exists(os.path.dirname(name)):
        return Bundle.open(_download(name, backend.LoadSettings(cache_dir=settings.cache_dir).cache_folder))
    return Bundle.open(name)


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

    slots, context, token_budget = _size_caches(bundle, placed, settings)
    shared = backend.LoadSettings(
        threads=settings.threads,
        device_id=settings.device_id,
        memory_limit=None if provider.on_host else settings.memory_limit,
        cache_dir=settings.cache_dir,
        graph_capture=settings.graph_capture,
        reproducible=settings.reproducible,
        slots=slots,
        context_length=context,
    )
    target_model, draft_model = backend.load_decoder(bundle, target, provider, shared, "target"), None
    if draft is not None:
        own = replace(shared, threads=settings.draft_threads or settings.threads)
        try:
            draft_model = backend.load_decoder(bundle, draft, draft_provider, own, "draft")
        except BaseException:
            target_model.close()
            raise
    split_threads = provider.on_host and settings.draft_threads is not None
    side_by_side = draft is not None and (provider.device != draft_provider.device or split_threads)
    return Models(bundle, provider.name, target_model, draft_model, token_budget, side_by_side)


def _size_caches(
    bundle: Bundle, placed: list[tuple[ModelEntry, backend.Provider]], settings: EngineSettings
) -> tuple[int, int, int]:
    """The slots, the context of each, and the tokens that all may hold together."""
    target, provider = placed[0]
    variants = [
        backend.pick_variant(entry, where) for entry, where in placed if where.device == provider.device
    ]
    per_token = sum(v.cache.bytes_per_token * (1 if v.kind == "fused" else 2) for v in variants)
    context = min(settings.max_context or target.context_length, target.context_length)

    if provider.on_host:
        # Pages are touched only when used, so slots are cheap and the scheduler shares out the budget.
        budget = (settings.memory_limit or backend.available_memory() // 2) // per_token
        fits = budget
        overcommit = 4 if os.name == "posix" else 1  # Windows charges for untouched pages too
        slots = settings.max_sequences or max(1, min(DEFAULT_SEQUENCES, overcommit * budget // context))
    else:
        weights = sum(file.size for variant in variants for file in bundle.files_of(variant).values())
        if settings.memory_limit is not None:
            budget = max(0, settings.memory_limit - weights) // per_token
        elif settings.max_context is not None:
            budget = max(
                DEVICE_CACHE_BYTES // per_token, (settings.max_sequences or 1) * (context + MAX_STEP)
            )
        else:
            budget = DEVICE_CACHE_BYTES // per_token
        slots = settings.max_sequences or max(1, min(DEFAULT_SEQUENCES, budget // (context + MAX_STEP)))
        fits = budget // slots - MAX_STEP

    if fits < (context if settings.max_context else 2):
        raise InvalidRequest(
            f"The memory for the cache holds a context of {max(fits, 0)} tokens, at {per_token} bytes each. "
            "Raise memory_limit, or lower max_context or max_sequences."
        )
    return slots, min(context, fits), budget


def _download(repository: str, cache_folder: Path) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download  # comes with tokenizers

    # Not the hub's own cache, whose links ONNX Runtime refuses to follow.
    folder = cache_folder / "bundles" / repository
    try:
        hf_hub_download(repository, "specdec.json", local_dir=folder)  # before gigabytes of something else
        snapshot_download(repository, local_dir=folder)
    except Exception as error:
        raise BundleError(
            f"{repository!r} is not a folder here, nor a bundle on the hub ({type(error).__name__}). "
            "Check the path, or make a bundle with specdec-export."
        ) from error
    return folder
