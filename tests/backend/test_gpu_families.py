"""The families that `gpu_bundles` lacks: for CUDA, also on the null driver, and in int8 for the CPU."""

import copy
from functools import cache

import numpy as np
import pytest

import families
import tiny
from backend.support import needs_gpu_wheel
from backend.test_gpu_wheel import on_null_driver
from exported import decoder, drive, expected, text_ids
from specdec_export import export_bundle

EITHER_EXTRA = {
    "glm4": "fp16",
    "mixtral": "fp16",
    "qwen3_moe unnormalised, with a dense layer": "int8",
    "granitemoe": "bf16",
    "glm4_moe": "fp16",
    "gpt_oss": "fp16",
    "llama4": "fp16",
    "qwen3_next": "int8",
}
EXPORT_LATEST = {
    "ministral3": "bf16",
    "gemma4": "fp16",
    "gemma4 with keys for values": "int8",
    "gemma4 with experts": "int4",
    "qwen3_5_moe": "fp16",
}
CASES = EITHER_EXTRA | EXPORT_LATEST
"""Each with its precision on CUDA."""


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @cache
    def export(case):
        model, folder = families.model(case), tmp_path_factory.mktemp("family")
        precisions = ["cpu=int8", f"cuda={CASES[case]}"]
        options = {"providers": ["cpu", "cuda"], "precision": precisions, "max_context": 64}
        manifest = export_bundle(tiny.save(folder / "source", model), folder / "bundle", **options)
        return model, folder / "bundle", manifest.target

    return export


def in_int8(model):
    """transformers' model with plain rounding to int8. What that costs differs fourfold between families."""

    def rounded(rows):
        scales = rows.abs().amax(-1, keepdim=True).clamp(min=1e-9) / 127
        return (rows / scales).round() * scales

    model = copy.deepcopy(model)
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and "conv" not in name:
            weight.data = rounded(weight.data)
    for layer in model.modules():
        if hasattr(layer, "in_features"):
            layer.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))
    return model


@pytest.mark.parametrize("case", CASES)
def test_rounded_graphs_stay_near_transformers(case, exported):
    """By the median: where two experts nearly tie, rounding picks the other, and that position is far off."""
    model, bundle, target = exported(case)
    has_experts = any("experts" in name or "_moe." in name for name in model.state_dict())
    assert 0 < target.expert_share < 1 if has_experts else target.expert_share is None
    cpu, cuda = target.variants
    if case == "gemma4 with experts":
        assert "only CUDA runs experts with GELU" in cuda.check.note
    wanted = expected(model, text_ids(48))

    def errors(logits):
        return np.std(logits - wanted, axis=1) / np.std(wanted, axis=1)

    limits = {"fp16": 0.005, "int8": 1.5 * np.median(errors(expected(in_int8(model), text_ids(48))))}
    for variant in (cpu, cuda) if cuda.precision in limits else (cpu,):
        with decoder(bundle, variant.provider) as ours:
            found = errors(drive(ours, text_ids(48)))
            # Gemma 4 caps its logits with a built-in Tanh, so its widths are probed at load.
            assert ours.model.width_invariant == (variant is cpu and "gemma4" not in case)
        assert np.median(found) < limits[variant.precision]
        assert np.mean(found > 5 * limits[variant.precision]) < 0.15


@pytest.mark.long
@pytest.mark.parametrize(
    "case", ["apertus", "nemotron", "cohere with norms by head", "hunyuan", "phimoe", "glm4_moe with groups"]
)
def test_further_families_in_rounded_graphs(case, tmp_path):
    model, bundle = families.model(case), tmp_path / "bundle"
    options = {"providers": ["cpu", "cuda"], "precision": ["cpu=int8", "cuda=fp16"], "max_context": 96}
    export_bundle(tiny.save(tmp_path / "model", model), bundle, **options)
    wanted = expected(model, text_ids(48))
    with decoder(bundle, "cuda") as ours:
        errors = np.std(drive(ours, text_ids(48)) - wanted, axis=1) / np.std(wanted, axis=1)
    assert np.median(errors) < 0.005
    with decoder(bundle) as ours:
        assert ours.model.width_invariant


@needs_gpu_wheel
@pytest.mark.parametrize("cases", [EITHER_EXTRA, EXPORT_LATEST], ids=["either", "newer"])
def test_cuda_takes_every_node_and_replays_a_step(cases, exported, null_driver):
    passes, jobs = [[(0, 0, [1] * 40, 1)], [(0, 40, [1, 2, 3], 3)]], {}
    for case in cases:
        _, bundle, target = exported(case)
        has_paged = (bundle / target.variants[1].graph).with_name("paged.onnx").exists()
        assert has_paged != (case == "llama4")
        for paged in (False, True)[: 1 + has_paged]:
            jobs[case, paged] = {"bundle": bundle, "slots": 2, "passes": passes, "paged_cache": paged}
    reports = dict(zip(jobs, on_null_driver(null_driver, *jobs.values()), strict=True))
    seen = {
        key: report.get("error") or (report["left_over"], report["passes"][1]["replays"])
        for key, report in reports.items()
    }
    if "gpt_oss" in cases:  # ONNX Runtime's logits would be wrong
        assert "has attention sinks" in seen.pop(("gpt_oss", False))
        del jobs["gpt_oss", False]
    width = {"CPUExecutionProvider": {"Gather": 1, "Cast": 1}}  # Llama 4's mask reads it from a shape
    assert seen == {(case, paged): (width if case == "llama4" else {}, 1) for case, paged in jobs}
