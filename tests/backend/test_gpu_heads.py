"""Heads and whole engines on the CUDA provider, over the null driver, which counts and computes nothing."""

from pathlib import Path

import pytest

import heads
import hybrids
from backend.support import needs_gpu_wheel, null_jobs
from backend.test_gpu_wheel import on_null_driver
from specdec.bundle import BLOCK_SIZE
from specdec.model import TOP_CANDIDATES
from specdec_export import export_bundle

pytestmark = needs_gpu_wheel

PAGED = "PagedAttentionLayout"
STEPS = 5


def null_engines(null_driver, *jobs, sm=90):
    root = Path(__file__).parents[2]
    return null_jobs(null_driver, *jobs, sm=sm, script="null_engines.py", PYTHONPATH=root)


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    made = {}
    for kind, precision in (("eagle3", "int4"), ("dflash", "fp16")):
        folder = tmp_path_factory.mktemp(kind)
        target, head = heads.target(folder / "target"), getattr(heads, kind)(folder / "head")
        made[kind] = folder / "bundle"
        export_bundle(target, made[kind], draft=head, providers="cuda", precision=precision)
    return made


@pytest.fixture(scope="module")
def reports(bundles, null_driver, tmp_path_factory):
    """One process runs them all, since it takes a while to start."""
    hybrid = hybrids.bundle(tmp_path_factory, "lfm2", "cuda", "fp16")
    drafting = {"job": "serve", "requests": 4, "speculate": "head", "draft_tokens": 3}
    jobs = {
        "eagle3": drafting | {"bundle": bundles["eagle3"]},
        "dflash": drafting | {"bundle": bundles["dflash"]},
        "hybrid": {"job": "serve", "requests": 4, "bundle": hybrid},
        "chains": {"job": "chains", "bundle": bundles["eagle3"], "draft_tokens": STEPS},
        "thread": {"job": "capturing_thread", "bundle": hybrid},
        "restart": {
            "job": "restart",
            "bundle": bundles["dflash"],
            "folder": tmp_path_factory.mktemp("disk") / "blocks",
        },
    }
    return dict(zip(jobs, null_engines(null_driver, *jobs.values()), strict=True))


@pytest.mark.parametrize(("kind", "sequences", "replays"), [("eagle3", 2, 1), ("dflash", 1, 0)])
def test_over_a_contiguous_cache_a_head_runs_whole_on_the_gpu(bundles, null_driver, kind, sequences, replays):
    passes = [[(0, 0, [1] * 19, 1)], [(0, 19, [1], 1)]]
    job = {"bundle": bundles[kind], "slots": 2, "passes": passes, "head": True, "paged_cache": False}
    (report,) = on_null_driver(null_driver, job)
    assert report.get("error") is None
    assert (report["left_over"], report["max_batch_sequences"]) == ({}, sequences)
    catching_up, step = report["passes"]
    assert step["replays"] == replays
    assert catching_up["uploaded"] < 19 * heads.SIZE * 2  # what those tokens' hidden states would take
    assert catching_up["downloaded"] < 4 * (2 * TOP_CANDIDATES + 8)


@pytest.mark.parametrize(
    ("kind", "models", "slots"), [("eagle3", 2, 32), ("dflash", 2, 32), ("hybrid", 1, 8)]
)
def test_by_default_every_pass_is_paged_batched_and_replayed(reports, kind, models, slots):
    report = reports[kind]
    assert (report["provider"], report["slots"], report["layouts"]) == ("cuda", slots, [PAGED] * models)
    assert min(report["largest batches"]) > 1
    counts = report["counts"]
    assert [counts[name] for name in ("captures", "allocated", "launches")] == [0, 0, 0]
    assert counts["replays"] == report["passes"]
    if kind != "hybrid":
        assert min(report["accepted"]) > 20


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "precision"), [("dspark", "int4"), ("dflash2", "fp16"), ("dflash2", "bf16"), ("peagle", "int8")]
)
def test_the_further_kinds_run_whole_on_the_gpu(tmp_path, null_driver, kind, precision):
    target, head = heads.target(tmp_path / "target"), getattr(heads, kind)(tmp_path / "head")
    export_bundle(target, tmp_path / "bundle", draft=head, providers="cuda", precision=precision)
    # The mask of DFlash 2's window starts from the length of the pass, which is a shape and so on the host.
    on_host = {"CPUExecutionProvider": {"Gather": 1, "Cast": 1, "Sub": 1}} if kind == "dflash2" else None
    assert_runs_whole_on_the_gpu(null_driver, tmp_path / "bundle", on_host)


def assert_runs_whole_on_the_gpu(null_driver, bundle, on_host=None):
    """Over a contiguous cache, no other node is left to the CPU. Over a paged one, every pass is a replay."""
    job = {
        "bundle": bundle,
        "slots": 2,
        "passes": [[(0, 0, [1] * 19, 1)]],
        "head": True,
        "paged_cache": False,
    }
    (report,) = on_null_driver(null_driver, job)
    assert report.get("error") is None, report["error"]
    assert report["left_over"] == (on_host or {})
    job = {"job": "serve", "requests": 4, "speculate": "head", "draft_tokens": 3, "bundle": bundle}
    (report,) = null_engines(null_driver, job)
    assert (report["provider"], report["layouts"]) == ("cuda", [PAGED] * 2)
    assert min(report["largest batches"]) > 1
    assert (report["counts"]["replays"], report["counts"]["launches"]) == (report["passes"], 0)


def test_chained_draft_steps_take_one_wait_and_their_hidden_states_stay_on_the_gpu(reports):
    chains = reports["chains"]
    assert len(chains) > 3
    assert {counts["steps"] for counts in chains[:-1]} == {STEPS}  # The answer's end cuts the last short.
    for counts in chains:
        assert [counts["replays"], counts["waits"]] == [counts["steps"], 1]
        assert [counts["uploaded"], counts["downloaded"]] == counts["inputs and candidates"]


def test_the_capturing_thread_outlives_the_loading_thread_and_ends_with_the_engine(reports):
    report = reports["thread"]
    assert report["loader ended"] and not report["capturer ended"]
    assert (report["counts"]["replays"], report["counts"]["launches"]) == (3, 0)
    assert report["capturer ended with the engine"]


def test_a_block_comes_back_from_the_disk_to_the_gpu(reports):
    first, second = reports["restart"]
    assert (first["reused"], second["reused"]) == (0, BLOCK_SIZE)
    (checksum,) = second["filled blocks"]
    assert checksum in first["filled blocks"]


def test_auto_takes_the_cpu_for_a_format_1_tensorrt_graph_on_a_10_0_card(null_driver, full_bundle):
    assert null_engines(null_driver, {"job": "auto", "bundle": full_bundle}, sm=100) == ["cpu"]
