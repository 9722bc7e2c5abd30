"""The checks, in the order in which they run: the ones that matter most come first."""

import importlib.util
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from specdec.backend.kernels.cuda import compiler
from specdec.bundle import Precision
from specdec_export.plan.builds import ABILITIES, Build
from specdec_export.trace.providers import why_not_on

from . import guarantees, logits, passes, race, real, repeats, rounds, rtx
from .bench import OURS, Bench, Figures
from .blueprints import blueprint, families, has_experts
from .bundles import Model

_LLAMA: Model = ("llama", Build("cuda", "fp16"))
_NO_CUDNN = {"ORT_ENABLE_CUDNN_FLASH_ATTENTION": "0"}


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
    seconds: float = 150
    """It is stopped after this long."""
    missing: str | None = None
    """What it needs and this machine lacks."""
    variations: tuple["Check", ...] = ()
    """These run only if it fails, to narrow the cause down."""


def checks(bench: Bench) -> Iterator[Check]:
    no_bundle = "a real checkpoint's bundle: give one with --bundle"
    if "bundle" in bench.not_arrived:
        no_bundle = "the kit's item 'bundle'"
    yield Check("real checkpoint", real.answers, [], missing=None if bench.real_bundle else no_bundle)
    if bench.on_gpu and (cause := compiler.why_unavailable()):  # The other checks then pass without them.
        yield Check(OURS, passes.of_both_operators, [], missing=cause)
    yield from _on_tiny_models(bench)
    yield from _at_full_size(bench)
    if bench.on_gpu:
        yield from _with_one_default_off(bench)


def _on_tiny_models(bench: Bench) -> Iterator[Check]:
    no_experts = "the kit's item 'experts'" if bench.on_gpu and "experts" in bench.not_arrived else None
    # On this provider, TensorRT's graph shows that the graph is right, and nothing of TensorRT.
    builds = [b for b in (*logits.BUILDS, logits.TENSORRT_BUILD) if bench.on_gpu or b.dtype != "bfloat16"]
    for family in families():
        parts = blueprint(family).parts.values()
        models = [(family, build) for build in builds if not why_not_on(build.provider, parts)]
        yield replace(_logits(family, models), missing=no_experts if has_experts(family) else None)
    if "fp8" in _quantized(bench):
        yield _logits("fp8", [("llama", Build("cuda", "fp8"))])

    # cuDNN's attention varies from run to run even with no capture, which would hide a wrong replay.
    replays = Check("replays", repeats.replays, [_LLAMA], alone=False, environment=_NO_CUDNN)
    fixed_workspace = _NO_CUDNN | {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    variations = (
        replace(replays, name="replays: a fixed cuBLAS workspace", environment=fixed_workspace),
        replace(replays, name="replays: no host program", run=partial(repeats.replays, host_program=False)),
    )
    yield replace(replays, variations=variations)
    yield Check("experiment: loading thread ends", repeats.after_the_loading_thread, [_LLAMA], alone=False)
    experts: list[Model] = [("8 experts a token", Build("cuda", each)) for each in ("fp16", "int8", "int4")]
    name = "experiment: 8 experts a token"
    yield Check(name, repeats.one_pass_many_times, experts, alone=False, missing=no_experts)


def _at_full_size(bench: Bench) -> Iterator[Check]:
    target, draft = bench.target(), bench.draft()
    for head in ("EAGLE-3", "DFlash"):
        yield Check(f"head: {head}", rounds.with_a_head, [bench.target(head=head)])
    yield Check("head: EAGLE-3, int8", rounds.with_a_head, [bench.target("int8", "EAGLE-3")])
    yield Check("passes: target fp16", passes.of_both_operators, [target])
    yield Check("rounds: draft fp16", partial(rounds.with_a_draft_model, thorough=True), [target, draft])
    yield Check("same text", guarantees.same_text, [target, draft])
    yield Check("memory limit", guarantees.memory_limit, [bench.target("int4"), draft])
    if "fp8" in _quantized(bench):
        yield Check("head: EAGLE-3, fp8", rounds.with_a_head, [bench.target("fp8", "EAGLE-3")])
    yield Check("experiment: contiguous cache, long context", passes.by_context, [target])

    in_place: Model = ("llama", logits.TENSORRT_BUILD)
    references, no_rtx = [logits.reference_of(in_place)], _not_installed("tensorrt_rtx")
    yield Check("TensorRT-RTX", rtx.as_an_engine, [in_place], references, missing=no_rtx)
    no_peer = _not_installed("torch", "transformers")
    yield Check("race", race.against_transformers, [target, draft], seconds=480, missing=no_peer)

    precision: Precision
    for precision in ("fp16", "int4"):
        yield Check(f"passes: draft {precision}", passes.of_both_operators, [bench.draft(precision)])
    for precision in _quantized(bench):
        yield Check(f"passes: target {precision}", passes.of_both_operators, [bench.target(precision)])
    yield Check("rounds: draft int4", rounds.with_a_draft_model, [target, bench.draft("int4")])


def _with_one_default_off(bench: Bench) -> Iterator[Check]:
    target = bench.target()
    beside = partial(rounds.with_a_draft_model, draft_provider="cpu")
    yield Check("setting: draft on the CPU", beside, [target, bench.draft("int8", "cpu")])
    with_a_head = partial(rounds.with_a_head, cuda_kernel=False)
    yield Check("setting: built-in operators, head", with_a_head, [bench.target(head="EAGLE-3")])
    same_text = partial(guarantees.same_text, cuda_kernel=False)
    yield Check("setting: built-in operators, same text", same_text, [target, bench.draft()])
    built_in = partial(passes.by_size, cuda_kernel=False)
    yield Check("setting: no capture", partial(built_in, graph_capture=False), [target])
    yield Check("setting: no cuDNN attention", built_in, [target], environment=_NO_CUDNN)
    precision: Precision
    for precision in ("int8", "int4"):
        name, off = f"setting: no fpa_intb_gemm, {precision}", {"ep.cuda.fpa_intb_gemm": "0"}
        yield Check(name, built_in, [bench.target(precision)], tuning=off)


def _logits(name: str, models: list[Model]) -> Check:
    references = [logits.reference_of(model) for model in models]
    return Check(f"logits: {name}", logits.against_the_cpu, models, references, alone=False)


def _quantized(bench: Bench) -> list[Precision]:
    """The quantised precisions that the exporter has for CUDA. The CPU provider has no FP8 product."""
    precisions = [each for each in ABILITIES["cuda"].precisions if Build("cuda", each).quantized]
    return [each for each in precisions if bench.on_gpu or each != "fp8"]


def _not_installed(*modules: str) -> str | None:
    absent = [module for module in modules if importlib.util.find_spec(module) is None]
    return f"the Python package {' and '.join(absent)}" if absent else None
