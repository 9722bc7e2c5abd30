"""The checks, in the order in which they run: the ones that matter most come first."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

from specdec.bundle import Precision
from specdec_export.plan.builds import Build
from specdec_export.plan.families import FAMILIES

from . import correctness, speed
from .bench import Bench, Figures
from .blueprints import families
from .bundles import Model


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[Bench, list[Model]], Figures]
    models: list[Model]
    references: list[Model] = field(default_factory=list)
    """Further models that it needs written."""
    alone: bool = True
    """It measures time or memory, so nothing may run beside it."""
    tuning: Mapping[str, str] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)


def checks(bench: Bench) -> Iterator[Check]:
    on_gpu = bench.provider == "cuda"
    precision: Precision
    builds = [
        build
        for build in correctness.BUILDS + correctness.TENSORRT_BUILDS
        if on_gpu or build.dtype != "bfloat16"
    ]
    for family in families():
        models = [(family, build) for build in builds if build.provider in FAMILIES[family].providers]
        references = [correctness.reference_of(model) for model in models]
        yield Check(f"logits: {family}", correctness.logits, models, references, alone=False)
    yield Check("capture", correctness.capture, [("llama", Build("cuda", "fp16"))], alone=False)

    target, draft = bench.target(), bench.draft()
    yield Check("passes: target fp16", speed.passes, [target])
    yield Check(
        "rounds: fp16, draft fp16", partial(speed.rounds, acceptances=(0.5, 0.9, 0.7)), [target, draft]
    )
    yield Check("same text", correctness.same_text, [target, draft])
    yield Check("memory limit", correctness.memory_limit, [bench.target("int4"), draft])
    for precision in ("fp16", "int4"):
        yield Check(f"passes: draft {precision}", speed.passes, [bench.draft(precision)])
    for precision in ("int8", "int4"):
        yield Check(f"passes: target {precision}", speed.passes, [bench.target(precision)])
    at_07 = partial(speed.rounds, acceptances=(0.7,))
    yield Check("rounds: fp16, draft int4", at_07, [target, bench.draft("int4")])
    if not on_gpu:
        return
    beside = partial(at_07, draft_provider="cpu")
    yield Check("rounds: fp16, draft on the CPU", beside, [target, bench.draft("int8", "cpu")])

    # Each of these turns one default off.
    yield Check("setting: contiguous cache", partial(speed.passes, paged_cache=False), [target])
    yield Check("setting: no capture", partial(speed.passes, graph_capture=False), [target])
    no_cudnn = {"ORT_ENABLE_CUDNN_FLASH_ATTENTION": "0"}
    yield Check("setting: no cuDNN attention", speed.passes, [target], environment=no_cudnn)
    for precision in ("int8", "int4"):
        name, off = f"setting: no fpa_intb_gemm, {precision}", {"ep.cuda.fpa_intb_gemm": "0"}
        yield Check(name, speed.passes, [bench.target(precision)], tuning=off)
