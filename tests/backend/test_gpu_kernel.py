"""Models on our CUDA kernel, in the real onnxruntime-gpu. The null driver emulates the kernels on the CPU."""

import random

import numpy as np
import pytest

import heads
import hybrids
import tiny
from backend.support import emulating, needs_gpu_wheel, null_jobs
from exported import expected
from specdec_export import export_bundle

pytestmark = needs_gpu_wheel

TEXT = random.Random(0).choices(range(3, 512), k=262)
PROMPTS = [TEXT[:50], TEXT[60:63]]
PLAIN = {"speculate": "off"}


def emulated(null_driver, *jobs, sm=90, **environment):
    return null_jobs(
        null_driver, *jobs, sm=sm, script="kernel_jobs.py", **emulating(null_driver) | environment
    )


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel-pair")
    target, draft = (
        tiny.checkpoint(folder / str(n), noise=n, max_position_embeddings=400) for n in (0, 0.05)
    )
    export_bundle(target, folder / "bundle", draft=draft, providers="cuda", precision="fp16")
    return folder / "bundle"


@pytest.fixture(scope="module")
def reports(pair, null_driver):
    """One process runs them all, on a card for which onnxruntime-gpu has no code."""
    drafting = {"prompts": PROMPTS, "requests": [PLAIN, {"speculate": "draft", "draft_tokens": 3}]}
    jobs = {
        "two GPUs": {"job": "on_two_gpus", "bundle": pair, **drafting},
        "turned off": {"job": "texts", "bundle": pair, "cuda_kernel": False, **drafting},
        "doctor": {"job": "doctor", "bundle": pair},
    }
    return dict(zip(jobs, emulated(null_driver, *jobs.values(), sm=100, NULL_GPU_COUNT=2), strict=True))


def test_a_token_has_transformers_scores_with_the_same_bits_in_any_pass(pair, null_driver):
    prefill = [[(0, start, TEXT[start : min(start + 48, 254)], 0, [])] for start in range(0, 254, 48)]
    alone = [[(0, position, TEXT[position : position + 1], 1, [])] for position in range(254, 258)]
    # The third token of the chain is wrong, and its sibling is right. A neighbour comes first.
    tree = [(1, 0, TEXT[:3], 3, []), (0, 254, [*TEXT[254:256], 1, TEXT[256]], 4, [-1, 0, 1, 1])]
    after_rollback = [(0, 256, TEXT[256:258], 2, [])]
    passes = [*prefill, *alone, tree, after_rollback]
    (report,) = emulated(null_driver, {"job": "logits", "bundle": pair, "passes": passes})
    *steps, of_tree, rest = report["logits"][len(prefill) :]
    steps = [step for (step,) in steps]
    right = expected(tiny.model(max_position_embeddings=400), TEXT[:258])
    np.testing.assert_allclose([*of_tree[:3], *steps], [*right[:3], *right[254:]], atol=0.1)
    assert [*of_tree[3:5], of_tree[6]] == steps[:3] and rest == steps[2:]
    counts = report["counts"]
    assert [counts[name] for name in ("replays", "captures", "allocated")] == [len(passes), 0, 0]


def test_two_engines_on_two_gpus_draft_in_chains_and_keep_the_text(reports):
    first, second = reports["two GPUs"]
    assert first == second and (first["kernel"], first["reproducible"]) == ("cuda", True)
    plain, drafted = first["tokens"]
    assert plain == drafted and first["accepted"][1] > 0


def test_a_card_without_built_in_kernels_is_refused_only_without_ours(reports):
    assert "onnxruntime-gpu has code only for" in reports["turned off"]["error"]
    findings = reports["doctor"]
    assert findings["provider cuda"][0] == "warning" and findings["gpu 0 kernel"][0] == "ok"
    assert findings["target kernel"] == ["ok", "runs on specdec's kernel (cuda)"]


@pytest.mark.long
def test_heads_and_hybrids_load_and_capture(null_driver, tmp_path, tmp_path_factory):
    """Their graphs also have built-in operators, for which the null driver computes nothing."""
    bundles = [hybrids.bundle(tmp_path_factory, "lfm2", "cuda", "fp16")]
    target = heads.target(tmp_path / "target")
    for kind, precision in (("eagle3", "int4"), ("dflash", "bf16")):
        bundles.append(tmp_path / f"{kind}-bundle")
        head = getattr(heads, kind)(tmp_path / kind)
        export_bundle(target, bundles[-1], draft=head, providers="cuda", precision=precision)
    jobs = [{"job": "texts", "bundle": bundle, "prompts": [], "requests": []} for bundle in bundles]
    found = [(report["kernel"], report["reproducible"]) for report in emulated(null_driver, *jobs)]
    assert found == [("cuda", False), ("cuda", True), ("cuda", True)]
