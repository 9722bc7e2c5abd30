"""How many sequences and tokens the KV caches hold, given the memory that they may take."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from specdec import backend
from specdec.backend.blocks import pool_size
from specdec.backend.cuda.runtime import free_memory
from specdec.backend.load import paged_graph
from specdec.backend.session import check_device
from specdec.bundle import BLOCK_SIZE, MAX_STEP, Bundle, ModelEntry
from specdec.bundle.outline import read_outline
from specdec.errors import InvalidRequest

DEFAULT_SEQUENCES, DEFAULT_PAGED_SEQUENCES = 8, 32
FREE_MEMORY_SHARE = 0.9
"""Of a card's free memory, what the models may take when no limit is given."""
DEVICE_CACHE_BYTES = 4 << 30
"""What the caches may take on a device that does not tell its free memory."""
SNAPSHOT_SHARE = 1 / 8
"""Of the memory for the caches, the most that a hybrid's snapshots take."""

_FIXED_SCRATCH = 192 << 20  # cuBLAS's workspace, the kernels' code and the captured graphs
_LOGIT_COPIES = 5  # the logits, and the steps from them to the softmax denominator

Placed = Sequence[tuple[ModelEntry, backend.Provider]]
"""The models and where they run. The target comes first."""


@dataclass(frozen=True)
class CacheSize:
    slots: int
    context: int
    tokens: int
    """In all slots together."""
    paged: bool = False
    """The slots draw on one pool of that many tokens, where otherwise each has its whole context."""
    snapshots: int = 0
    """The earlier states that each hybrid may keep."""


@dataclass(frozen=True)
class Wishes:
    """The arguments of `Engine.load` that bear on the size. None leaves the choice to us."""

    max_context: int | None
    max_sequences: int | None
    memory_limit: int | None
    prefix_cache: bool = True


def size_caches(bundle: Bundle, placed: Placed, wishes: Wishes, settings: backend.LoadSettings) -> CacheSize:
    target, provider = placed[0]
    check_device(provider, settings.device_id, backend.pick_variant(target, provider))
    placed = [(entry, where) for entry, where in placed if where.device == provider.device]
    variants = [backend.pick_variant(*model) for model in placed]
    per_token = sum(v.cache.bytes_per_token * (2 if v.kind in ("standard", "stock") else 1) for v in variants)
    if (head := bundle.manifest.head) and len(placed) > 1:  # the hidden states that it reads
        per_token += head.size * (4 if provider.on_host else 2)
    context = min(wishes.max_context or target.context_length, target.context_length)
    state_bytes = sum(v.cache.state.bytes_per_slot for v in variants if v.cache.state)
    state = -(-state_bytes // per_token)  # like all memory from here on, in tokens
    if provider.on_host:
        size = _on_host(wishes, context, per_token, state)
    else:
        size = _on_device(bundle, placed, wishes, settings, context, per_token, state)
    if size.context < (context if wishes.max_context else 2):
        beside = f", beside a state of {state_bytes} bytes for each sequence" if state else ""
        raise InvalidRequest(
            f"The memory for the cache holds a context of {max(size.context, 0)} tokens, at {per_token} "
            f"bytes each{beside}. Raise memory_limit, or lower max_context or max_sequences."
        )
    return size


def footprint(
    bundle: Bundle, entry: ModelEntry, provider: backend.Provider, positions: int, slots: int = 1
) -> int:
    """The device memory that a model takes beside its cache, if `positions` may reach its output head."""
    variant = backend.pick_variant(entry, provider)
    outline = read_outline(bundle.path(variant.graph))
    weights = outline.weight_bytes or sum(file.size for file in bundle.files_of(variant).values())
    if provider.device != "cuda":
        return weights
    scratch = _FIXED_SCRATCH + weights // 100 + _LOGIT_COPIES * 4 * positions * entry.vocab_size
    if state := variant.cache.state:  # each layer's rows, in 16 bits, may be held until the pass ends
        scratch += 2 * state.layers * (MAX_STEP + slots * state.history) * state.channels
    # A quantised weight is repacked at load, or expanded to 16 bits in a wide pass.
    return weights + scratch + 2 * outline.largest_quantised


def _beside_states(wishes: Wishes, slots: int, tokens: int, state: int) -> tuple[int, int]:
    """The tokens left by the states, and how many are snapshots: two for each slot, and two more."""
    snapshots = 2 * slots + 2 if wishes.prefix_cache else 0
    if state:
        snapshots = max(0, min(snapshots, int(SNAPSHOT_SHARE * tokens) // state))
    return tokens - (slots + snapshots) * state, snapshots


def _on_host(wishes: Wishes, context: int, per_token: int, state: int) -> CacheSize:
    """Pages are touched only when used, so slots are cheap and the scheduler shares out the tokens."""
    tokens = (wishes.memory_limit or backend.available_memory() // 2) // per_token
    overcommit = 4 if os.name == "posix" else 1  # Windows charges for untouched pages too
    most = max(context, 4 * overcommit * state)  # a state is touched whole: all get a quarter of the memory
    slots = wishes.max_sequences or max(1, min(DEFAULT_SEQUENCES, overcommit * tokens // most))
    tokens, snapshots = _beside_states(wishes, slots, tokens, state)
    return CacheSize(slots, min(context, tokens), tokens, snapshots=snapshots)


def _on_device(
    bundle: Bundle,
    placed: Placed,
    wishes: Wishes,
    settings: backend.LoadSettings,
    context: int,
    per_token: int,
    state: int,
) -> CacheSize:
    # A draft with another tokenizer has no share in the target's count of tokens, so it needs whole slots.
    paged = len({entry.tokenizer for entry, _ in placed}) == 1 and all(
        paged_graph(bundle, backend.pick_variant(entry, where), where, settings) for entry, where in placed
    )

    def room(slots: int) -> int:
        """The tokens that fit beside the models."""
        positions = replace(settings, slots=slots).max_logits(settings.paged_cache)
        models = sum(footprint(bundle, entry, where, positions, slots) for entry, where in placed)
        if placed[0][1].device == "cuda":
            free = free_memory(settings.device_id)
            return (min(wishes.memory_limit or int(FREE_MEMORY_SHARE * free), free) - models) // per_token
        if wishes.memory_limit:
            return (wishes.memory_limit - models) // per_token
        asked = (wishes.max_sequences or 1) * (context + MAX_STEP) if wishes.max_context else 0
        return max(DEVICE_CACHE_BYTES // per_token, asked)

    if not paged:
        tokens = room(wishes.max_sequences or DEFAULT_SEQUENCES)
        for_slots = int((1 - SNAPSHOT_SHARE) * tokens) if state else tokens
        whole = for_slots // (context + MAX_STEP + state)
        slots = wishes.max_sequences or max(1, min(DEFAULT_SEQUENCES, whole))
        tokens, snapshots = _beside_states(wishes, slots, tokens, state)
        return CacheSize(slots, min(context, tokens // slots - MAX_STEP), tokens, snapshots=snapshots)

    def with_slots(slots: int) -> CacheSize:
        blocks = room(slots) // BLOCK_SIZE
        fits_whole = pool_size(slots, context, None) <= blocks
        tokens = slots * context if fits_whole else (blocks - pool_size(slots, 1 << 30, 0)) * BLOCK_SIZE
        return CacheSize(slots, min(context, tokens), tokens, paged=True)

    # Each slot costs some blocks and scratch, so there are fewer where that would shorten the context.
    size = with_slots(wishes.max_sequences or DEFAULT_PAGED_SEQUENCES)
    while not wishes.max_sequences and size.slots > 1 and size.context < context:
        size = with_slots(size.slots // 2)
    return size
