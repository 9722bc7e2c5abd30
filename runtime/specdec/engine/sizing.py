"""How many sequences and tokens the KV caches hold, given the memory that they may take."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from specdec import backend
from specdec.backend.devices.cuda_stream import free_memory
from specdec.backend.graph_choice import kernel_graph, outline_of, paged_graph
from specdec.backend.kernels.int8_cache import int8_cache_shape
from specdec.backend.load import check_card
from specdec.backend.providers import nvidia
from specdec.backend.scratch import scratch_bytes
from specdec.bundle import BLOCK_SIZE, MAX_STEP, Bundle, ModelEntry
from specdec.errors import InvalidRequest, ProviderError
from specdec.settings import EngineSettings

DEFAULT_SEQUENCES = 8
DEFAULT_PAGED_SEQUENCES = 32
"""On a GPU, where a sequence costs no memory beside its blocks. A hybrid's costs a state."""
FREE_MEMORY_SHARE = 0.9
"""With no limit given, what may be taken of a card's free memory, or of what the weights leave the host."""
DEVICE_CACHE_BYTES = 4 << 30
"""What the caches may take on a device that does not tell its free memory."""
DEVICE_CONTEXTS = 32
"""A GPU's cache is allocated at once, so it holds at most so many whole contexts, or one for each slot."""
HOST_TOKENS = 1 << 22
"""The same for the host, where only a tiny model's cache could hold more."""
SNAPSHOT_SHARE = 1 / 8
"""Of the memory for the caches, the most that a hybrid's snapshots take."""
MAX_SNAPSHOTS = 512

_SPARE_BLOCKS = 2  # of a paged cache: the scratch block, and one for a copy on write

Placed = Sequence[tuple[ModelEntry, backend.Provider]]
"""The models and where they run. The target comes first."""


@dataclass(frozen=True)
class CacheSize:
    slots: int
    context: int
    tokens: int
    """The memory for each model's keys and values, for all sequences and cached prefixes together."""
    snapshots: int = 0
    """The earlier states that each hybrid may keep."""
    retained_tokens: int | None = None
    """What idle prefixes may keep, where that is less."""
    bytes_per_token: int = 0


@dataclass(frozen=True)
class MemoryNeeds:
    """Of a bundle on its target's device, in bytes."""

    models: int
    """The weights, and on a GPU their scratch memory."""
    context: int
    """The caches for one whole context."""
    on_host: bool
    """There `memory_limit` is for the caches alone. On a device it covers the models too."""
    available: int
    """What the device has for them now."""


@dataclass(frozen=True)
class _Costs:
    """Of the models that share the target's device."""

    bytes_per_token: int
    state: int
    """A hybrid's recurrent state for one sequence, counted in tokens."""
    state_bytes: int


def needs_of(
    bundle: Bundle, placed: Placed, limits: EngineSettings, settings: backend.LoadSettings
) -> MemoryNeeds:
    target, provider = placed[0]
    placed = [(entry, where) for entry, where in placed if where.device == provider.device]
    costs = _costs(bundle, placed, settings)
    context = min(limits.max_context or target.context_length, target.context_length)
    sized = replace(settings, context_length=context)
    return MemoryNeeds(
        models=_with_encoders(bundle, placed, sized),
        context=(context + MAX_STEP + _SPARE_BLOCKS * BLOCK_SIZE + 4 * costs.state) * costs.bytes_per_token,
        on_host=provider.on_host,
        available=free_memory(settings.device_id)
        if provider.device == "cuda"
        else backend.available_memory(),
    )


def _costs(bundle: Bundle, placed: Placed, settings: backend.LoadSettings) -> _Costs:
    provider = placed[0][1]
    variants = [backend.pick_variant(*model) for model in placed]
    if settings.int8_cache:
        variants[0] = replace(variants[0], cache=int8_cache_shape(variants[0].cache))
    per_token = sum(v.cache.bytes_per_token * (2 if v.kind in ("standard", "stock") else 1) for v in variants)
    if (head := bundle.manifest.head) and len(placed) > 1:  # the hidden states that it reads
        per_token += head.size * (4 if provider.on_host else 2)
    state_bytes = sum(v.cache.state.bytes_per_slot for v in variants if v.cache.state)
    return _Costs(per_token, -(-state_bytes // per_token), state_bytes)


def size_caches(
    bundle: Bundle, placed: Placed, limits: EngineSettings, settings: backend.LoadSettings
) -> CacheSize:
    target, provider = placed[0]
    check_card(bundle, target, provider, settings)
    placed = [(entry, where) for entry, where in placed if where.device == provider.device]
    costs = _costs(bundle, placed, settings)
    per_token, state_bytes = costs.bytes_per_token, costs.state_bytes
    context = min(limits.max_context or target.context_length, target.context_length)
    if provider.on_host:
        size = _on_host(bundle, placed, limits, context, costs)
    else:
        size = _on_device(bundle, placed, limits, settings, context, costs)
    if size.context < (context if limits.max_context else 2):
        beside = f", beside a state of {state_bytes} bytes for each sequence" if state_bytes else ""
        raise InvalidRequest(
            f"The memory for the cache holds a context of {max(size.context, 0)} tokens, at {per_token} "
            f"bytes each{beside}. Raise memory_limit, or lower max_context or max_sequences."
        )
    return replace(size, bytes_per_token=per_token)


def footprint(
    bundle: Bundle, entry: ModelEntry, provider: backend.Provider, settings: backend.LoadSettings
) -> int:
    """The memory that a model takes beside its cache."""
    variant = backend.pick_variant(entry, provider)
    outline = outline_of(bundle, variant.graph)
    on_kernel = kernel_graph(bundle, variant, provider, settings)
    if on_kernel:  # only the built-in operators tell the sizes of attention
        outline = replace(outline_of(bundle, on_kernel), attention=outline.attention)
    weights = outline.weight_bytes or sum(file.size for file in bundle.files_of(variant).values())
    if provider.device != "cuda":
        return weights
    paged = paged_graph(bundle, variant, provider, settings) is not None
    return weights + scratch_bytes(
        outline,
        entry,
        variant,
        provider_name=provider.name,
        paged=paged,
        capability=nvidia.gpus()[settings.device_id].version,
        slots=settings.slots,
        capacity=settings.capacity_of(entry),
        num_logits=settings.max_logits(paged),
        on_kernel=on_kernel is not None,
    )


def _with_encoders(bundle: Bundle, placed: Placed, settings: backend.LoadSettings) -> int:
    """The models' footprints, and their vision encoders. On a GPU those get as much again as scratch."""
    total = 0
    for entry, where in placed:
        total += footprint(bundle, entry, where, settings)
        if encoder := entry.vision and entry.vision.encoder_for(backend.pick_variant(entry, where).provider):
            total += sum(file.size for file in bundle.files_of(encoder).values()) * (
                1 if where.on_host else 2
            )
    return total


def _beside_states(
    limits: EngineSettings, slots: int, tokens: int, most: int, costs: _Costs
) -> tuple[int, int]:
    """Of `tokens`, what a hybrid's states leave for keys and values, up to `most`; and its snapshots."""
    snapshots = 0
    if costs.state and limits.prefix_cache:
        snapshots = max(0, min(MAX_SNAPSHOTS, int(SNAPSHOT_SHARE * tokens) // costs.state))
    return min(most, tokens - (slots + snapshots) * costs.state), snapshots


def _on_host(
    bundle: Bundle, placed: Placed, limits: EngineSettings, context: int, costs: _Costs
) -> CacheSize:
    """Pages are touched only when used, so slots are cheap and the scheduler shares out the tokens."""
    memory = backend.available_memory()
    # The weights are this process's own memory, which the system cannot drop to make room for a cache.
    weights = _with_encoders(bundle, placed, backend.LoadSettings())
    if weights >= memory:
        raise ProviderError(
            f"The weights take {weights / 1e9:.1f} GB, and this machine or container has "
            f"{memory / 1e9:.1f} GB of memory.\nGive it more, or export the model in int4."
        )
    default_limit = min(memory // 2, int(FREE_MEMORY_SHARE * (memory - weights)))
    tokens = (limits.memory_limit or default_limit) // costs.bytes_per_token
    overcommit = 4 if os.name == "posix" else 1  # Windows charges for untouched pages too
    per_slot = max(context, 4 * overcommit * costs.state)  # a state is touched whole: all get a quarter
    slots = limits.max_sequences or max(1, min(DEFAULT_SEQUENCES, overcommit * tokens // per_slot))
    tokens, snapshots = _beside_states(limits, slots, tokens, max(HOST_TOKENS, slots * context), costs)
    retained = None
    if not limits.memory_limit:  # idle prefixes pile up, and must not crowd the weights out of a container
        retained = (memory - weights) // 2 // costs.bytes_per_token
    return CacheSize(slots, min(context, tokens), tokens, snapshots, retained)


def _on_device(
    bundle: Bundle,
    placed: Placed,
    limits: EngineSettings,
    settings: backend.LoadSettings,
    context: int,
    costs: _Costs,
) -> CacheSize:
    def room(slots: int, context: int) -> int:
        """The tokens that fit beside the models."""
        sized = replace(settings, slots=slots, context_length=context)
        models = _with_encoders(bundle, placed, sized)
        if placed[0][1].device == "cuda":
            free = free_memory(settings.device_id)
            budget = min(limits.memory_limit or int(FREE_MEMORY_SHARE * free), free)
            return (budget - models) // costs.bytes_per_token
        if limits.memory_limit:
            return (limits.memory_limit - models) // costs.bytes_per_token
        asked = (limits.max_sequences or 1) * (context + MAX_STEP) if limits.max_context else 0
        return max(DEVICE_CACHE_BYTES // costs.bytes_per_token, asked)

    def with_slots(slots: int, context: int) -> CacheSize:
        contexts = max(slots, DEVICE_CONTEXTS * limits.prefix_cache)
        most = contexts * (context + MAX_STEP) + _SPARE_BLOCKS * BLOCK_SIZE
        fitting = min(room(slots, context), int((most + slots * costs.state) / (1 - SNAPSHOT_SHARE)))
        tokens, snapshots = _beside_states(limits, slots, fitting, most, costs)
        if paged:
            tokens = (tokens // BLOCK_SIZE - _SPARE_BLOCKS) * BLOCK_SIZE
        return CacheSize(
            slots, min(context, tokens if paged else tokens // slots - MAX_STEP), tokens, snapshots
        )

    paged = all(paged_graph(bundle, backend.pick_variant(*model), model[1], settings) for model in placed)
    slots = limits.max_sequences or (
        DEFAULT_PAGED_SEQUENCES if paged and not costs.state else DEFAULT_SEQUENCES
    )
    # Each slot costs memory, so there are fewer where that would shorten the context.
    while not limits.max_sequences and slots > 1 and with_slots(slots, context).context < context:
        slots = slots // 2 if paged else slots - 1
    size = with_slots(slots, context)
    # Some scratch grows with the context, so a shorter one may leave more room than the whole one did.
    low, high = max(size.context, 1), context
    while size.context < context and low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if with_slots(slots, middle).context == middle else (low, middle - 1)
    return size if size.context == context else with_slots(slots, low)
