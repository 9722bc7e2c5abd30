"""The checks, in order. Each relies on those before it."""

import os
from collections.abc import Iterator
from typing import Any

from specdec.backend import ModelRunner, pick_variant
from specdec.backend.graph_choice import stored_kernel_graph
from specdec.backend.kernels import uses_kernel
from specdec.backend.session import nodes_left_over
from specdec.bundle import Bundle, ModelEntry, Variant
from specdec.bundle.outline import read_outline
from specdec.doctor.finding import Finding
from specdec.doctor.machine import check_machine
from specdec.doctor.scores import check_idle_slots, check_passes, check_reference, read_reference
from specdec.doctor.speed import PROMPTS, check_costs, check_speculation
from specdec.engine import Engine
from specdec.engine.loading import load_models, open_bundle
from specdec.errors import SpecdecError
from specdec.kv_cache import Scorer
from specdec.settings import EngineSettings
from specdec.tokenizer import Tokenizer


def examine(bundle: str | os.PathLike[str] | None = None, **load: Any) -> Iterator[Finding]:
    """Findings as they come. `load` holds arguments of `Engine.load`. An error is the last finding."""
    try:
        settings = EngineSettings(**load)
        failed = False
        for finding in check_machine({settings.provider, settings.draft_provider or ""}):
            failed |= finding.status == "failure"
            yield finding
        if bundle is not None and not failed:
            # A load stops at the first altered file. The check that follows lists them all.
            yield from _check_bundle(open_bundle(bundle, settings, check_hashes=False), settings)
    except SpecdecError as error:
        yield Finding("error", "failure", str(error), {"type": type(error).__name__})


def _check_bundle(bundle: Bundle, settings: EngineSettings) -> Iterator[Finding]:
    manifest = bundle.manifest
    summary = f"format {manifest.format}, made by specdec {manifest.exporter_version or 'before 0.2.0'}"
    data = {"format": manifest.format, "exporter_version": manifest.exporter_version}
    yield Finding("manifest", "ok", summary, data)
    if altered := bundle.altered_files():
        summary = f"altered since the export: {', '.join(altered)}. Copy or export the bundle again."
        yield Finding("files", "failure", summary, {"altered": altered})
        return
    yield Finding("files", "ok", f"all {len(manifest.files)} have their hashes", {"altered": []})

    tokenizer = Tokenizer.load(bundle.path(manifest.target.tokenizer))
    models = load_models(bundle, settings)
    try:
        yield from _check_model(bundle, manifest.target, models.target, "target")
        if manifest.draft and models.draft:
            yield from _check_model(bundle, manifest.draft, models.draft, "draft")
        engine = Engine(models, tokenizer, settings)  # which closes the models from here on
    except BaseException:
        models.close()
        raise
    with engine:
        yield from check_speculation(engine)


def _check_model(bundle: Bundle, entry: ModelEntry, model: ModelRunner, role: str) -> Iterator[Finding]:
    variant = pick_variant(entry, model.provider)
    reference = read_reference(bundle, entry)
    summary = f"{entry.source}, {variant.precision}, {variant.kind} graph on {model.provider.name}"
    summary += f"; its cache is {model.layout.name}"
    if model.layout.captured_widths:
        summary += f", captured at widths {', '.join(map(str, model.layout.captured_widths))}"
    data = {
        "provider": model.provider.name,
        "graph": variant.graph,
        "captured_widths": model.layout.captured_widths,
    }
    yield Finding(role, "ok", summary, data)
    yield _check_nodes(model, f"{role} nodes")
    if model.provider.name == "cpu" and variant.kind == "fused":
        yield _check_kernel(bundle, variant, model, f"{role} kernel")
    elif model.provider.paged:
        yield _check_cuda_kernel(bundle, variant, model, f"{role} kernel")
    text = reference.tokens if reference else _sample(bundle, entry)
    scorer = Scorer(model)
    if model.slots > 1 and model.context_length > 2:
        yield check_idle_slots(scorer, variant, text, f"{role} slots")
    yield check_reference(scorer, variant, reference, f"{role} reference")
    yield from check_passes(scorer, variant, text, role)
    yield from check_costs(scorer, text, role)
    scorer.clear()


def _check_nodes(model: ModelRunner, check: str) -> Finding:
    left = nodes_left_over(model.session, model.provider)
    parts = [
        f"on {where}: {', '.join(f'{count} {operator}' for operator, count in sorted(nodes.items()))}"
        for where, nodes in left.items()
    ]
    summary = "; ".join(parts) or f"all on {model.provider.name}"
    return Finding(check, "warning" if left else "ok", summary, {name: dict(n) for name, n in left.items()})


def _check_kernel(bundle: Bundle, variant: Variant, model: ModelRunner, check: str) -> Finding:
    data = {"variant": model.kernel}
    if model.kernel:
        return Finding(check, "ok", f"runs on specdec's kernel ({model.kernel})", data)
    if uses_kernel(read_outline(bundle.path(variant.graph))):
        return Finding(check, "warning", "runs on built-in operators, which is slower", data)
    advice = "its graph is not written for specdec's kernel. A new export with --provider cpu runs faster."
    return Finding(check, "note", advice, data)


def _check_cuda_kernel(bundle: Bundle, variant: Variant, model: ModelRunner, check: str) -> Finding:
    data = {"variant": model.kernel}
    if model.kernel:
        return Finding(check, "ok", f"runs on specdec's kernel ({model.kernel})", data)
    if stored_kernel_graph(bundle, variant):
        return Finding(check, "warning", "runs on built-in operators, which is slower", data)
    return Finding(check, "note", "the bundle has no graph for specdec's CUDA kernel", data)


def _sample(bundle: Bundle, entry: ModelEntry) -> list[int]:
    tokens = Tokenizer.load(bundle.path(entry.tokenizer)).encode(" ".join(PROMPTS))
    return [token for token in tokens if token < entry.vocab_size] or [0]
