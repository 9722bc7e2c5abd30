"""What every check is given, and how it loads its models."""

import dataclasses
from pathlib import Path
from typing import Any

from specdec.bundle import Bundle, Precision, ProviderName
from specdec_export.plan.builds import Build

from .bundles import Model, bundle
from .internals import BareModel, ScriptedEngine, runs_on_our_operators

Figures = dict[str, Any]

OURS, BUILT_IN = "specdec's operators", "built-in operators"


class Failure(Exception):
    """A check ran, and its result is wrong. It carries the figures."""

    def __init__(self, reason: str, figures: Figures) -> None:
        super().__init__(reason)
        self.figures = figures


class Missing(Failure):
    """A check cannot finish, because this machine lacks something. It carries the figures so far."""


@dataclasses.dataclass(frozen=True)
class Bench:
    work: Path
    provider: str
    """Where the graphs for CUDA run: there, or on the CPU."""
    small: bool
    real_bundle: Path | None = None
    recorded_answers: Path | None = None
    """The CPU's answers for that bundle. None: they are recorded on this machine."""
    not_arrived: tuple[str, ...] = ()
    """The items of a kit from `tools.gpu_kit` that have not been unpacked."""

    @property
    def on_gpu(self) -> bool:
        return self.provider == "cuda"

    def target(self, precision: Precision = "fp16", head: str | None = None) -> Model:
        name = "small target" if self.small else "8B"
        return f"{name} + {head}" if head else name, Build("cuda", precision)

    def draft(self, precision: Precision = "fp16", provider: ProviderName = "cuda") -> Model:
        return "small draft" if self.small else "1B", Build(provider, precision, is_draft=True)

    def scaled(self, count: int) -> int:
        """A number of tokens or of repeats, cut down in a small run."""
        return max(count // 10, 2) if self.small else count

    def judged(self, goals: list[Figures]) -> list[Figures]:
        """The goals are for the 8B on an H100, so small models neither meet nor miss them."""
        return [goal | {"met": None} if self.small else goal for goal in goals]

    def bundle(self, *models: Model) -> Bundle:
        return bundle(self.work, *models)

    def operators(self, model: Model, provider: str | None = None) -> dict[str, dict[str, Any]]:
        """The sets of operators that can run the model here, each with its settings. The default is first."""
        has_ours = runs_on_our_operators(self.bundle(model), provider or self.provider)
        return ({OURS: {"cuda_kernel": True}} if has_ours else {}) | {BUILT_IN: {"cuda_kernel": False}}

    def bare_model(self, model: Model, provider: str | None = None, **settings: Any) -> BareModel:
        own = {"reproducible": False, "cache_dir": self.work / "cache"}
        return BareModel(self.bundle(model), provider or self.provider, **own | settings)

    def engine(self, models: list[Model], **options: Any) -> ScriptedEngine:
        """`options` are arguments of `Engine.load`. All others keep their defaults."""
        own = {"provider": self.provider, "cache_dir": self.work / "cache"}
        return ScriptedEngine(self.bundle(*models), **own | options)


def rounded(value: float) -> float:
    return float(f"{value:.4g}")


def at_least(measure: str, measured: float, goal: float) -> Figures:
    return {
        "measure": measure,
        "measured": rounded(measured),
        "goal": f"{goal} or more",
        "met": measured >= goal,
    }


def at_most(measure: str, measured: float, goal: float) -> Figures:
    return {
        "measure": measure,
        "measured": rounded(measured),
        "goal": f"{goal} or less",
        "met": measured <= goal,
    }
