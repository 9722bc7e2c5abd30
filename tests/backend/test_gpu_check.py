"""tools/gpu_check at small sizes: on the CPU provider, where its checks pass, and on the null driver."""

import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from backend.support import needs_gpu_wheel, python_with_gpu_wheel
from families import CASES, MORE_CASES
from specdec.backend import PROVIDERS
from specdec_export.plan.builds import Build
from tools.gpu_check import (
    blueprints,
    bundles,
    logits,
    plan,
    real,
    record,
    repeats,
    rounds,
    runner,
    script,
    shapes,
)
from tools.gpu_check.bench import Bench, Failure
from tools.gpu_check.internals import BareModel

ROOT = Path(__file__).parents[2]
WITHOUT_EXPORT_EXTRA = ("torch", "transformers", "optimum", "accelerate", "safetensors")
LLAMA = ("llama", Build("cuda", "fp16"))


def gpu_check(*arguments, **environment):
    command = [sys.executable, "-m", "tools.gpu_check", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)


def checks_in(report):
    return json.loads(report.read_text())["checks"]


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    """For running checks in this process, on the CPU."""
    bench = Bench(tmp_path_factory.mktemp("gpu-check"), "cpu", small=True)
    bundles.write_tokenizer(bench.work, 1024)
    heads = [bench.target(head=head) for head in ("EAGLE-3", "DFlash")]
    for model in (LLAMA, logits.reference_of(LLAMA), bench.target(), bench.draft(), *heads):
        bundles.write_model(bench.work, model)
    return bench


def check_called(bench, name):
    return next(check for check in plan.checks(bench) if check.name == name)


def change_a_bit(monkeypatch, when):
    """From now on the smallest logit of a pass is off in its last bit, if `when(inputs)`."""
    checked_logits = logits.checked_logits

    def changed(model, inputs):
        found = checked_logits(model, inputs)
        if when(inputs):
            found[0].view(np.int32)[found[0].argmin()] ^= 1
        return found

    for module in (logits, repeats):
        monkeypatch.setattr(module, "checked_logits", changed)


def test_the_blueprints_are_todays_and_cover_every_family():
    assert blueprints.recorded() == record.record_all()
    tested = {kind for case, (kind, _) in CASES.items() if case not in MORE_CASES}
    assert set(blueprints.families()) == {shapes.LIKE.get(name, name) for name in tested} - shapes.LEFT_OUT


@pytest.mark.skipif(not PROVIDERS["cuda"].why_unavailable(), reason="about a machine with no GPU")
def test_with_no_gpu_it_says_so_in_a_line(tmp_path):
    done = gpu_check("-o", tmp_path / "report.json")
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1) and "No GPU" in done.stderr


@pytest.mark.long
def test_on_the_cpu_every_kind_of_check_passes_without_the_export_extra(half_bundle, tmp_path):
    for name in WITHOUT_EXPORT_EXTRA:
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    names = [
        "real checkpoint",
        "logits: gpt2",
        "logits: qwen3_next",
        "experiment: 8 experts a token",
        "rounds: draft fp16",
        "passes: target int8",
        "same text",
        "memory limit",
    ]
    arguments = ["--provider=cpu", "--bundle", half_bundle, *(f"--only={name}" for name in names)]
    done = gpu_check("-o", tmp_path / "report.json", *arguments, PYTHONPATH=str(tmp_path))
    assert done.returncode == 0, done.stdout + done.stderr
    checks = checks_in(tmp_path / "report.json")
    assert {name: row["status"] for name, row in checks.items()} == dict.fromkeys(names, "ok")
    assert checks["same text"]["figures"]["greedy"]["accepted draft tokens"] > 5


@pytest.mark.long
@needs_gpu_wheel
def test_on_the_null_driver_all_runs_and_the_logits_are_found_wrong(null_driver, half_bundle, tmp_path):
    statuses = {
        "real checkpoint": "failed",
        "logits: qwen2": "failed",
        "replays": "failed",
        "experiment: 8 experts a token": "failed",
        "head: EAGLE-3": "ok",
        "head: DFlash": "ok",
        "memory limit": "ok",
        "experiment: contiguous cache, long context": "ok",
        "setting: draft on the CPU": "ok",
        "race": "missing",
    }
    arguments = ["--small", "--bundle", half_bundle, *(f"--only={name}" for name in statuses)]
    report = tmp_path / "report.json"
    done = python_with_gpu_wheel(
        "-m",
        "tools.gpu_check",
        "-o",
        report,
        *arguments,
        LD_LIBRARY_PATH=null_driver,
        PYTHONPATH=ROOT,
        NULL_GPU_SM=90,
    )
    checks = checks_in(report)
    variations = ["a fixed cuBLAS workspace", "no host program"]
    statuses |= {f"replays: {variation}": "failed" for variation in variations}
    assert done.returncode == 1 and {name: row["status"] for name, row in checks.items()} == statuses, checks
    experts = checks.pop("experiment: 8 experts a token")
    assert experts["reason"].startswith("99 of 99 repeats differ (fast")  # as invalid logits always do
    assert "cannot run with reproducible=True" in experts["figures"]["fp16"]["reproducible"]
    # Each fails for want of logits, and not because a call of CUDA was refused.
    assert all("logits" in row["reason"] for row in checks.values() if row["status"] == "failed"), checks
    calls = {
        name: row["figures"]["calls of the host program"] for name, row in checks.items() if "replays" in name
    }
    assert done.stdout.count("not judged at this size") == 10
    assert calls["replays"] > 0 == calls["replays: no host program"]


def test_a_prefix_that_is_not_shared_is_caught(bench, monkeypatch):
    share_prefix = BareModel.share_prefix

    def of_other_tokens(self, source, destination, length):
        share_prefix(self, source, destination, length)
        self.forward([logits.Input(destination, 100, [7] * (length - 100), 1)])
        return True

    monkeypatch.setattr(BareModel, "share_prefix", of_other_tokens)
    with pytest.raises(Failure, match=r"^wrong logits in prefix"):
        logits.against_the_cpu(bench, [LLAMA])


def test_a_replay_that_differs_in_one_bit_is_named(bench, monkeypatch):
    runs = itertools.count()
    change_a_bit(monkeypatch, lambda inputs: inputs[0].start == 317 and next(runs) < 2)
    with pytest.raises(
        Failure, match=r"^fast, replay against plain: pass 12 \(rollback, 2 tokens"
    ) as failure:
        repeats.replays(bench, [LLAMA])
    assert sum(map(len, failure.value.figures["differing"].values())) == 1


def test_one_repeat_in_a_hundred_that_differs_is_caught(bench, monkeypatch):
    runs = itertools.count()
    change_a_bit(monkeypatch, lambda _: next(runs) == 150)
    with pytest.raises(Failure, match=r"^1 of 99 repeats differ \(fast, 8 tokens, fp16\)"):
        repeats.one_pass_many_times(bench, [bench.draft()])


def test_a_model_outlives_the_thread_that_loaded_it(bench):
    assert repeats.after_the_loading_thread(bench, [LLAMA]) == {"largest error": 0}


@pytest.mark.parametrize("head", ["EAGLE-3", "DFlash", None])
def test_every_drafter_has_the_scripted_acceptance_length(bench, head):
    loaded = bench.engine([bench.target(head=head)] if head else [bench.target(), bench.draft()])
    acceptance = script.acceptance_for(rounds.TOKENS_A_ROUND, rounds.CHAIN)
    options = {"speculate": "head" if head else "draft", "draft_tokens": rounds.CHAIN}
    with loaded.engine:
        figures = rounds.Requests(bench, loaded).measure(2, 2400, acceptance, **options)
    assert figures["tokens a round"] == pytest.approx(3.5, abs=0.25)


def test_prompt_lookup_cannot_draft_the_script_from_other_requests(bench):
    loaded = bench.engine([bench.target()], max_sequences=4)
    with loaded.engine:
        figures = rounds.Requests(bench, loaded).measure(32, 300, 0.7, speculate="lookup", draft_tokens=4)
    assert figures["tokens a round"] < 1.1 and figures["requests at once"] == 4


def test_requests_meet_their_errors_in_different_rounds():
    written = script.Script()
    written.write(1000, 0.74, slots=32, length=600)
    wrong = np.array(written.target) != np.array(written.drafter)
    assert wrong.mean() == pytest.approx(0.26, abs=0.01)
    assert wrong.mean(axis=0).max() < 0.6


def test_each_goal_is_judged_by_its_own_figure():
    def figures(alone, speed, eight, many, host, at_once=32):
        return {
            "1 request": {"speed-up": alone, "speculative": {"tokens/s": speed, "host, ms": host}},
            "8 requests": {"speed-up": eight, "plain": {"requests at once": 8}},
            "32 requests": {"speed-up": many, "plain": {"requests at once": at_once}},
        }

    def met(*values):
        return [goal["met"] for goal in rounds.goals(figures(*values))]

    assert met(2.3, 449, 1.3, 1.29, 0.29) == [True, False, True, False, True]
    assert met(2.29, 450, 1.29, 1.3, 0.3) == [False, True, False, True, False]
    assert met(3, 500, 2, 2, 0.1, 16) == [True, True, True, False, True]


@pytest.mark.parametrize(("gap", "passes"), [(0.1, True), (2.0, False)])
def test_a_real_answer_may_differ_from_the_cpus_only_at_a_near_tie(half_bundle, tmp_path, gap, passes):
    recorded = real.record(half_bundle, tmp_path)
    _, token_ids, candidates = recorded[0]
    ours, token_ids[-1] = token_ids[-1], token_ids[-1] ^ 1
    candidates[-1] = [(token_ids[-1], -1.0), (ours, -1.0 - gap)]
    (tmp_path / "answers.json").write_text(json.dumps(recorded))
    bench = Bench(tmp_path, "cpu", True, half_bundle, tmp_path / "answers.json")
    if passes:
        assert real.answers(bench, [])["tokens that differ from the CPU's"] == 2  # alone, and in the batch
    else:
        with pytest.raises(Failure, match=r"^2 of \d+ tokens differ from the CPU's, with a gap of up to 2"):
            real.answers(bench, [])


def test_what_has_not_arrived_is_reported_and_not_run(tmp_path):
    bench = Bench(tmp_path, "cuda", True, not_arrived=("bundle", "experts"))
    missing = {check.name: check.missing for check in plan.checks(bench)}
    assert "'bundle'" in missing["real checkpoint"] and missing["logits: llama"] is None
    assert "'experts'" in missing["logits: mixtral"] == missing["experiment: 8 experts a token"]


def test_tensorrt_rtx_builds_our_graph(tmp_path):
    if "SPECDEC_TEST_GPU_WHEEL" not in os.environ:  # .ci/gpu-wheel.sh installs TensorRT-RTX too.
        pytest.importorskip("tensorrt_rtx")
    gpu_check("-o", tmp_path / "report.json", "--provider=cpu", "--only=TensorRT-RTX")
    row = checks_in(tmp_path / "report.json")["TensorRT-RTX"]
    assert row["status"] == "missing" and row["figures"]["engine for SM89"].endswith("bytes"), row


@pytest.mark.long
def test_transformers_races_compiled_and_at_the_scripted_acceptance(bench):
    race = check_called(bench, "race")
    figures = race.run(bench, race.models)
    racers = {name: row for name, row in figures.items() if isinstance(row, dict)}
    assert [len(row["each turn"]) for row in racers.values()] == [3] * 5
    assert 1.5 < racers["transformers, assisted with 2 draft tokens"]["tokens a round"] < 2.9


def test_a_crash_or_a_hang_loses_one_row():
    assert runner.in_a_process(60, os._exit, 3)["status"] == "crashed"
    assert runner.in_a_process(0.2, time.sleep, 60)["reason"].startswith("no end")
