"""All that the checks need of the runtime beyond its public interface: single passes, and a script."""

import contextlib
import dataclasses
import logging
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from specdec import Engine
from specdec.backend import PROVIDERS, LoadSettings, ModelRunner, load_decoder
from specdec.backend.devices.tensorrt import build_engine
from specdec.backend.graph_choice import kernel_graph
from specdec.backend.layouts.paged_attention import PagedAttentionLayout
from specdec.backend.layouts.paged_cuda import PagedCudaLayout
from specdec.backend.providers.tensorrt import in_place_profile
from specdec.bundle import PAGED_GRAPH, Bundle
from specdec.bundle.outline import read_outline
from specdec.core.kv_cache_manager import KVCacheManager
from specdec.engine.loading import load_models
from specdec.engine.sizing import DEFAULT_PAGED_SEQUENCES, footprint
from specdec.kv_cache import ModelCache, Scorer, SequenceInput
from specdec.model import TARGET_BLOCKS, ForwardBatch, Model, PendingScores, Scores
from specdec.settings import EngineSettings
from specdec.tokenizer import Tokenizer

from .script import Script

_OPENING = 4
"""Random prompts are told apart by so many of their first tokens."""


class Input(NamedTuple):
    """One sequence's part of a pass. Whatever its slot holds from `start` on is rolled back."""

    slot: int
    start: int
    tokens: Sequence[int]
    num_logits: int


class _SharingScorer(Scorer[ModelRunner]):
    """A scorer whose slots can share a prefix, through the prefix cache as an engine's requests do."""

    def __init__(self, model: ModelRunner) -> None:
        super().__init__(model)
        self._cache = ModelCache(model)

    def share_prefix(self, source: int, destination: int, length: int) -> bool:
        table = self.table(source)
        text = list(table.tokens)
        if self.model.recurrent_states:  # Its state has moved on, so it goes back to take a snapshot.
            self.prefill(source, text[length - 1 : length], length - 1)
            table.snapshots_due = [length]
            self.prefill(source, text[length - 1 : length], length - 1)
            self.prefill(source, text[length:], length)
        self._cache.commit(table, length, partial=True)
        self.release(destination)
        self._cache.reuse(self.table(destination), [*text[:length], 0])  # A last token is never reused.
        return len(self.table(destination).tokens) == length

    def release(self, slot: int) -> None:
        self._cache.close(self.table(slot), 0)


class BareModel:
    """A bundle's target with no engine around it. `settings` are fields of `LoadSettings`."""

    def __init__(self, bundle: Bundle, provider: str, **settings: Any) -> None:
        chosen = LoadSettings(snapshots=2, **settings)
        self._model = load_decoder(bundle, bundle.manifest.target, PROVIDERS[provider], chosen, "target")
        self._scorer = _SharingScorer(self._model)
        self.vocab_size = self._model.vocab_size
        self.context_length = self._model.context_length
        self.max_batch_tokens = self._model.max_batch_tokens
        self.max_logits = self._model.max_logits
        self.width_invariant = self._model.width_invariant
        layout = self._model.layout
        self.drafts_by_token = layout.drafts_by_token if isinstance(layout, PagedAttentionLayout) else None

    def fits(self, inputs: Sequence[Input]) -> bool:
        """Whether one pass can hold these inputs."""
        num_tokens = sum(self._model.padded(len(each.tokens)) for each in inputs)
        return len(inputs) <= self._model.max_batch_sequences and num_tokens <= self.max_batch_tokens

    def forward(self, inputs: Sequence[Input]) -> Scores:
        """Run one pass, and wait for it."""
        return self._scorer.forward([SequenceInput(*each) for each in inputs])

    def share_prefix(self, source: int, destination: int, length: int) -> bool:
        """Give one slot the first `length` tokens of another. False where the cache cannot."""
        return self._scorer.share_prefix(source, destination, length)

    def release(self, slot: int) -> None:
        self._scorer.release(slot)

    def close(self) -> None:
        self._model.close()


class Usage(NamedTuple):
    """What an engine's passes have cost so far."""

    seconds: float
    """While a pass was in flight. Chained passes count once, from the first launch to the last one's end."""
    uploaded: int
    downloaded: int


class ScriptedEngine:
    """An engine as `Engine.load(bundle, **options)` makes it, whose models follow `script`."""

    def __init__(self, bundle: Bundle, **options: Any) -> None:
        logging.getLogger("specdec").setLevel(logging.ERROR)
        settings = EngineSettings(**options)
        models = load_models(bundle, settings)
        target = models.target
        self.models = [model for model in (target, models.draft) if model]
        self.script = Script()
        self.vocab_size = target.vocab_size
        self.cache_tokens = target.storage.num_blocks * target.storage.block_size
        self.side_by_side = models.side_by_side
        self.paged = isinstance(target.layout, PagedCudaLayout)
        tokenizer = Tokenizer.load(bundle.path(bundle.manifest.target.tokenizer))
        with _caches_made() as self._caches:
            self.engine = Engine(models, tokenizer, settings)

        _follow(target, self.script, "target", 1, lambda batch: batch.slots)
        if models.draft and models.head:
            # A stepwise head reads the next token beside each hidden state. A block's masks fill themselves.
            ahead = models.head.num_draft_tokens - models.head.block + 1
            _follow(models.draft, self.script, "drafter", ahead, self._target_slots_of_head)
        elif models.draft:
            _follow(models.draft, self.script, "drafter", 1, self._target_slots_of_draft)

    def usage(self) -> Usage:
        return Usage(*(sum(getattr(model.meter, name) for model in self.models) for name in Usage._fields))

    def _target_slots_of_head(self, batch: ForwardBatch) -> list[int]:
        slots = {id(table.ids): slot for slot, table in self._caches[0].tables.items()}
        return [slots[id(blocks)] for blocks in batch.extras[TARGET_BLOCKS]]

    def _target_slots_of_draft(self, batch: ForwardBatch) -> list[int]:
        target, draft = self._caches
        slots = {tuple(table.tokens[:_OPENING]): slot for slot, table in target.tables.items()}
        return [slots.get(tuple(draft.tables[slot].tokens[:_OPENING]), slot) for slot in batch.slots]


@contextlib.contextmanager
def _caches_made() -> Iterator[list[ModelCache]]:
    """The caches of an engine that is made in this block: the target's, and then the drafter's."""
    caches: list[ModelCache] = []
    add_model = KVCacheManager.add_model

    def noting(manager: KVCacheManager, model: Model) -> ModelCache:
        caches.append(add_model(manager, model))
        return caches[-1]

    with mock.patch.object(KVCacheManager, "add_model", noting):
        yield caches


def _follow(
    model: ModelRunner,
    script: Script,
    role: str,
    ahead: int,
    target_slots: Callable[[ForwardBatch], Sequence[int]],
) -> None:
    """Make the model's likeliest token at each position the script's, `ahead` positions further on.

    The script goes by a request's slot in the target, which need not be its slot in the drafter.

    Scores are replaced only when the engine reads them, so no wait is added. In a chain of draft steps, the
    device thus hands on the model's own tokens. Those cost what the script's would.
    """
    forward = model.forward

    def replace_choices(batch: ForwardBatch, scores: Scores) -> None:
        start = time.perf_counter()
        texts = getattr(script, role)
        own_texts = [texts[slot % len(texts)] for slot in target_slots(batch)]
        tokens = [
            own_texts[bisect_right(batch.offsets, index) - 1][batch.positions[index] + ahead]
            for index in batch.logit_indices
        ]
        scores.top_ids[:, 0] = tokens
        scores.top_logits[:, 0] += 1  # This breaks any tie.
        scores.denominator[:] = 1.5  # One confidence for all tells the planner nothing.
        script.seconds += time.perf_counter() - start

    def scripted(batch: ForwardBatch, background: bool = False) -> PendingScores:
        pending = forward(batch, background)
        return _Scripted(pending, batch, replace_choices) if getattr(script, role) else pending

    model.forward = scripted  # type: ignore[method-assign]


class _Scripted(NamedTuple):
    """A pass whose choices are replaced once it has ended."""

    pending: PendingScores
    batch: ForwardBatch
    replace_choices: Callable[[ForwardBatch, Scores], None]

    @property
    def in_flight(self) -> bool:
        return self.pending.in_flight

    def wait(self) -> Scores:
        scores = self.pending.wait()
        self.replace_choices(self.batch, scores)
        return scores


def has_paged_graph(bundle: Bundle, provider: str) -> bool:
    return PROVIDERS[provider].paged and any(file.endswith(PAGED_GRAPH) for file in bundle.manifest.files)


def runs_on_our_operators(bundle: Bundle, provider: str) -> bool:
    """Whether the target does so by default."""
    variant = bundle.manifest.target.variants[0]
    return kernel_graph(bundle, variant, PROVIDERS[provider], LoadSettings()) is not None


def weight_bytes(bundle: Bundle) -> int:
    return read_outline(bundle.path(bundle.manifest.target.variants[0].graph)).weight_bytes


def bytes_beside_the_cache(bundle: Bundle, provider: str, context: int) -> int:
    """The memory that the engine sets aside for the bundle's weights and scratch."""
    settings = LoadSettings(slots=DEFAULT_PAGED_SEQUENCES, context_length=context)
    return sum(footprint(bundle, entry, PROVIDERS[provider], settings) for entry in bundle.manifest.models)


def tune(provider: str, session_config: Mapping[str, str]) -> None:
    """Change the provider's tuning, for the rest of this process."""
    before = PROVIDERS[provider]
    PROVIDERS[provider] = dataclasses.replace(before, tuning={**before.tuning, **session_config})


def allow_tensorrt_without_its_libraries() -> None:
    """An engine needs only CUDA and the `tensorrt` module, where the provider also looks for TensorRT 10."""
    PROVIDERS["tensorrt"] = dataclasses.replace(
        PROVIDERS["tensorrt"], why_unavailable=PROVIDERS["cuda"].why_unavailable
    )


def build_tensorrt_engine(bundle: Bundle, engine: Path, capacity: int) -> None:
    """Build the engine for the bundle's in-place graph, as loading would on a GPU."""
    variant = bundle.manifest.target.variants[0]
    graph = bundle.path(variant.graph)
    profile = in_place_profile(read_outline(graph), variant, 3, capacity, "target")
    build_engine(graph, engine, profile, capacity, None)
