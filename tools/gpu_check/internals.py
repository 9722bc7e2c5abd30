"""All that the checks need of the runtime beyond its public interface: single passes, and a script."""

import dataclasses
import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from specdec.backend.cuda.engine import build_engine
from specdec.text import Tokenizer

from specdec import Engine
from specdec.backend import PROVIDERS, LoadedModel, LoadSettings, load_decoder
from specdec.backend.providers.tensorrt import in_place_profile
from specdec.bundle import PAGED_GRAPH, Bundle
from specdec.bundle.outline import read_outline
from specdec.engine.loading import EngineSettings, load_models
from specdec.engine.sizing import footprint
from specdec.model import Row, Scores

from .script import Script


class Input(NamedTuple):
    """One sequence's part of a pass. Whatever its slot holds from `start` on is rolled back."""

    slot: int
    start: int
    tokens: Sequence[int]
    num_logits: int


class BareModel:
    """A bundle's target with no engine around it. `settings` are fields of `LoadSettings`."""

    def __init__(self, bundle: Bundle, provider: str, **settings: Any) -> None:
        chosen = LoadSettings(**settings)
        self._model = load_decoder(bundle, bundle.manifest.target, PROVIDERS[provider], chosen, "target")
        self.vocab_size = self._model.vocab_size
        self.context_length = self._model.context_length
        self.max_batch_tokens = self._model.max_batch_tokens
        self.max_logits = self._model.max_logits
        self.drafts_by_token: bool | None = getattr(self._model, "drafts_by_token", None)

    def fits(self, inputs: Sequence[Input]) -> bool:
        """Whether one pass can hold these inputs."""
        num_tokens = sum(self._model.padded(len(each.tokens)) for each in inputs)
        return len(inputs) <= self._model.max_rows and num_tokens <= self.max_batch_tokens

    def forward(self, inputs: Sequence[Input]) -> Scores:
        """Run one pass, and wait for it."""
        return self._model.forward([Row(*each) for each in inputs])

    def share_prefix(self, source: int, destination: int, length: int) -> bool:
        """Give one slot the first `length` tokens of another. False where the cache cannot."""
        return self._model.copy_prefix(source, destination, length)

    def release(self, slot: int) -> None:
        self._model.release(slot)

    def close(self) -> None:
        self._model.close()


class Usage(NamedTuple):
    """What an engine's passes have cost so far."""

    seconds: float
    """From the launch of each pass to its end."""
    uploaded: int
    downloaded: int


class ScriptedEngine:
    """An engine as `Engine.load(bundle, **options)` makes it, whose models follow `script`."""

    def __init__(self, bundle: Bundle, **options: Any) -> None:
        logging.getLogger("specdec").setLevel(logging.ERROR)
        settings = EngineSettings(**(Engine.load.__kwdefaults__ or {}) | options)
        models = load_models(bundle, settings)
        self.script = Script()
        self.vocab_size = models.target.vocab_size
        self.cache_tokens = models.token_budget
        self.side_by_side = models.side_by_side
        self._meters = [model.meter for model in (models.target, models.draft) if model]
        self.paged = type(models.target).__name__.startswith("Paged")

        _follow(models.target, self.script, "target", 1)
        if models.draft:
            head = models.head
            # A stepwise head reads the next token beside each hidden state. A block's masks fill themselves.
            ahead = 1 if head is None else head.guesses - head.block + 1
            _follow(models.draft, self.script, "drafter", ahead)
        tokenizer = Tokenizer.load(bundle.path(bundle.manifest.target.tokenizer))
        self.engine = Engine(models, tokenizer, settings)

    def usage(self) -> Usage:
        return Usage(*(sum(getattr(meter, name) for meter in self._meters) for name in Usage._fields))


def _follow(model: LoadedModel, script: Script, role: str, ahead: int) -> None:
    """Make the model's likeliest token at each position the script's, `ahead` positions further on."""
    forward = model.forward

    def scripted(rows: Sequence[Row]) -> Scores:
        scores, texts = forward(rows), getattr(script, role)
        if texts:
            start = time.perf_counter()
            tokens: list[int] = []
            for row in rows:
                end = row.start + len(row.tokens) + ahead
                tokens += texts[row.slot % len(texts)][end - row.num_logits : end]
            scores.top_ids[: len(tokens), 0] = tokens
            scores.top_logits[: len(tokens), 0] += 1  # This breaks any tie.
            scores.denominator[: len(tokens)] = 1.5  # One confidence for all tells the planner nothing.
            script.seconds += time.perf_counter() - start
        return scores

    model.forward = scripted  # type: ignore[method-assign]


def has_paged_graph(bundle: Bundle, provider: str) -> bool:
    return PROVIDERS[provider].paged and any(file.endswith(PAGED_GRAPH) for file in bundle.manifest.files)


def weight_bytes(bundle: Bundle) -> int:
    return read_outline(bundle.path(bundle.manifest.target.variants[0].graph)).weight_bytes


def bytes_beside_the_cache(bundle: Bundle, provider: str) -> int:
    """The memory that the engine sets aside for the bundle's weights and scratch."""
    return sum(footprint(bundle, entry, PROVIDERS[provider], 64) for entry in bundle.manifest.models)


def tune(provider: str, session_config: Mapping[str, str]) -> None:
    """Change the provider's tuning, for the rest of this process."""
    before = PROVIDERS[provider]
    PROVIDERS[provider] = dataclasses.replace(before, tuning={**before.tuning, **session_config})


def allow_tensorrt_without_its_libraries() -> None:
    """An engine needs only CUDA and the `tensorrt` module, where the provider also looks for TensorRT 10."""
    PROVIDERS["tensorrt"] = dataclasses.replace(
        PROVIDERS["tensorrt"], why_unavailable=PROVIDERS["cuda"].reason
    )


def build_tensorrt_engine(bundle: Bundle, engine: Path, capacity: int) -> None:
    """Build the engine for the bundle's in-place graph, as loading would on a GPU."""
    variant = bundle.manifest.target.variants[0]
    graph = bundle.path(variant.graph)
    profile = in_place_profile(read_outline(graph), variant, 3, capacity, "target")
    build_engine(graph, engine, profile, capacity, None)
