"""Heads on the CUDA provider, over the null driver, which counts launches and copies and computes nothing."""

import pytest

import heads
from backend.support import needs_gpu_wheel
from backend.test_gpu_wheel import on_null_driver
from specdec.model import TOP_CANDIDATES
from specdec_export import export_bundle


@needs_gpu_wheel
@pytest.mark.parametrize(
    ("kind", "precision", "rows", "replays"), [("eagle3", "int4", 2, 1), ("dflash", "fp16", 1, 0)]
)
def test_a_head_runs_whole_on_the_gpu_and_its_hidden_states_stay_there(
    tmp_path, null_driver, kind, precision, rows, replays
):
    target, head = heads.target(tmp_path / "target"), getattr(heads, kind)(tmp_path / "head")
    export_bundle(target, tmp_path / "bundle", draft=head, providers="cuda", precision=precision)
    passes = [[(0, 0, [1] * 19, 1)], [(0, 19, [1], 1)]]
    job = {"bundle": tmp_path / "bundle", "slots": 2, "passes": passes, "head": True, "paged_cache": False}
    (report,) = on_null_driver(null_driver, job)
    assert report.get("error") is None
    assert (report["left_over"], report["max_rows"]) == ({}, rows)
    catching_up, step = report["passes"]
    assert step["replays"] == replays
    assert catching_up["uploaded"] < 19 * heads.SIZE * 2  # what those tokens' hidden states would take
    assert catching_up["downloaded"] < 4 * (2 * TOP_CANDIDATES + 8)
