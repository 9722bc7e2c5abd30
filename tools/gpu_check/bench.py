"""What every check is given, and how it loads its models."""

import dataclasses
import logging
from pathlib import Path
from typing import Any, cast

from specdec import Engine
from specdec.backend import PROVIDERS, LoadedModel, LoadSettings, load_decoder
from specdec.bundle import Bundle, Precision, ProviderName
from specdec.engine.loading import Models, load_models
from specdec.settings import EngineSettings
from specdec.tokenizer import Tokenizer
from specdec_export.plan.builds import Build

from .bundles import Model, bundle

Figures = dict[str, Any]


class Failure(Exception):
    """A check ran, and its result is wrong. It carries the figures."""

    def __init__(self, reason: str, figures: Figures) -> None:
        super().__init__(reason)
        self.figures = figures


@dataclasses.dataclass(frozen=True)
class Bench:
    work: Path
    provider: str
    """Where the graphs for CUDA run: there, or on the CPU."""
    small: bool

    def target(self, precision: Precision = "fp16") -> Model:
        return "small target" if self.small else "8B", Build("cuda", precision)

    def draft(self, precision: Precision = "fp16", provider: ProviderName = "cuda") -> Model:
        return "small draft" if self.small else "1B", Build(provider, precision, is_draft=True)

    def scaled(self, count: int) -> int:
        """A number of tokens or of repeats, cut down in a small run."""
        return max(count // 10, 2) if self.small else count

    def bundle(self, target: Model, draft: Model | None = None) -> Bundle:
        return bundle(self.work, target, draft)

    def decoder(
        self, model: Model, provider: str | None = None, reproducible: bool = False, **settings: Any
    ) -> LoadedModel:
        opened = self.bundle(model)
        chosen = LoadSettings(reproducible=reproducible, cache_dir=self.work / "cache", **settings)
        return load_decoder(
            opened, opened.manifest.target, PROVIDERS[provider or self.provider], chosen, "target"
        )

    def models(self, target: Model, draft: Model | None, **load: Any) -> tuple[Models, EngineSettings]:
        """`load` holds arguments of `Engine.load`."""
        logging.getLogger("specdec").setLevel(logging.ERROR)
        own = {"provider": self.provider, "cache_dir": self.work / "cache", "paged_cache": True}
        settings = EngineSettings(**{**(Engine.load.__kwdefaults__ or {}), **own, **load})
        return load_models(self.bundle(target, draft), settings), settings

    def engine(self, models: Models, settings: EngineSettings, **stand_ins: object) -> Engine:
        """`stand_ins` take the place of the `target` or the `draft`."""
        models = dataclasses.replace(models, **cast(Any, stand_ins))
        return Engine(models, Tokenizer.load(self.work / "tokenizer"), settings)
