"""What the caller decides when a model is loaded."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from specdec.bundle import MAX_STEP, ModelEntry
from specdec.bundle.cache_folder import default_cache_folder
from specdec.model import blocks_for

Role = Literal["target", "draft", "head"]

MAX_LOGITS = 64
"""Positions of one pass that can reach the output head."""


@dataclass(frozen=True)
class LoadSettings:
    threads: int | None = None
    """None: one for each fast core. No more start than this process can run at once."""
    device_id: int = 0
    memory_limit: int | None = None
    """Bytes that one model's weights and scratch may take on a GPU. Its cache is counted apart."""
    cache_dir: str | os.PathLike[str] | None = None
    """Where TensorRT engines and the results of checks are kept. None: the user's cache folder."""
    graph_capture: bool = True
    paged_cache: bool = True
    int8_cache: bool = False
    """Only a target's cache is rounded. That of a draft or a head is small beside it."""
    cuda_kernel: bool | None = None
    """None: wherever it can run, if graphs are captured. True: the target fails to load without it."""
    drafts_by_token: bool | None = None
    """How CUDA's paged graph verifies: see layouts/paged_attention.py. None: whichever is faster here."""
    reproducible: bool | None = None
    """None: on the CPU as True, and on a device only if that is nearly free."""
    slots: int = 1
    context_length: int | None = None
    """None, or more than the model has: the model's own."""
    cache_tokens: int | None = None
    """The memory for keys and values, in tokens. None: a whole context for each slot."""
    snapshots: int = 0
    """How many earlier states a hybrid can keep for cached prefixes, in all slots together."""

    @property
    def cache_folder(self) -> Path:
        return Path(self.cache_dir) if self.cache_dir is not None else default_cache_folder()

    def forces_same_text(self, on_host: bool) -> bool:
        return on_host if self.reproducible is None else self.reproducible

    def max_logits(self, paged: bool) -> int:
        """A paged graph serves many sequences at once, and leaves room for three draft tokens in each."""
        num_logits = MAX_LOGITS
        while paged and num_logits < min(4 * self.slots, MAX_STEP):
            num_logits *= 2
        return num_logits

    def context_of(self, entry: ModelEntry) -> int:
        return min(self.context_length or entry.context_length, entry.context_length)

    def pool_blocks(self, entry: ModelEntry, block_size: int) -> int:
        """The blocks of a paged cache, beside the scratch block. One is spare, for a copy on write."""
        if self.cache_tokens is None:
            return self.slots * blocks_for(self.context_of(entry), block_size) + 1
        return blocks_for(max(self.cache_tokens, self.context_of(entry)), block_size) + 1

    def capacity_of(self, entry: ModelEntry) -> int:
        """Positions in a slot of the cache: a padded pass must fit at the very end of the context."""
        return self.context_of(entry) + MAX_STEP
