"""tools/gpu_check at small sizes: on the CPU provider, where its checks pass, and on the null driver."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from backend.support import needs_gpu_wheel, python_with_gpu_wheel
from gpu_check import blueprints, bundles, correctness, record, runner
from gpu_check.bench import Bench, Failure
from specdec.backend import PROVIDERS, Decoder
from specdec_export.plan.builds import Build
from specdec_export.plan.families import FAMILIES

ROOT = Path(__file__).parents[2]
WITHOUT_EXPORT_EXTRA = ("torch", "transformers", "optimum", "accelerate", "safetensors")


def gpu_check(*arguments, **environment):
    command = [sys.executable, "-m", "tools.gpu_check", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)


def test_the_blueprints_are_todays_and_cover_every_family():
    assert blueprints.recorded() == {name: record.record(name) for name in record.MODELS}
    assert set(blueprints.families()) == {record.LIKE.get(name, name) for name in FAMILIES} - record.LEFT_OUT


@pytest.mark.skipif(not PROVIDERS["cuda"].obstacle(), reason="about a machine with no GPU")
def test_with_no_gpu_it_says_so_in_a_line(tmp_path):
    done = gpu_check("-o", tmp_path / "report.json")
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1) and "No GPU" in done.stderr


def test_on_the_cpu_every_kind_of_check_passes_without_the_export_extra(tmp_path):
    for name in WITHOUT_EXPORT_EXTRA:
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    names = [
        "logits: gpt2",
        "logits: qwen3_next",
        "capture",
        "passes: target int8",
        "rounds: fp16, draft fp16",
        "same text",
        "memory limit",
    ]
    only = [f"--only={name}" for name in names]
    done = gpu_check("-o", tmp_path / "report.json", "--provider=cpu", *only, PYTHONPATH=str(tmp_path))
    assert done.returncode == 0, done.stdout + done.stderr
    checks = json.loads((tmp_path / "report.json").read_text())["checks"]
    assert {name: row["status"] for name, row in checks.items()} == dict.fromkeys(names, "ok")
    assert checks["same text"]["figures"]["greedy"]["accepted guesses"] > 5


@needs_gpu_wheel
def test_on_the_null_driver_all_runs_and_the_logits_are_found_wrong(null_driver, tmp_path):
    only = [
        f"--only={name}"
        for name in ("logits: qwen2", "capture", "memory limit", "rounds: *CPU", "*no capture")
    ]
    arguments = ["-m", "tools.gpu_check", "--small", "-o", tmp_path / "report.json", *only]
    done = python_with_gpu_wheel(*arguments, LD_LIBRARY_PATH=null_driver, PYTHONPATH=ROOT)
    checks = json.loads((tmp_path / "report.json").read_text())["checks"]
    assert done.returncode == 1 and checks.pop("logits: qwen2")["reason"].startswith("wrong logits")
    assert checks.pop("capture")["reason"].startswith("wrong logits")  # and not the host program's CUDA
    assert [row["status"] for row in checks.values()] == ["ok"] * 3, checks


def test_a_prefix_that_is_not_copied_is_caught(tmp_path, monkeypatch):
    def pretend(self, source, destination, length):
        self._lengths[destination] = length
        return True

    model = ("llama", Build("cuda", "fp16"))
    for each in (model, correctness.reference_of(model)):
        bundles.write_model(tmp_path, each)
    monkeypatch.setattr(Decoder, "copy_prefix", pretend)
    with pytest.raises(Failure, match=r"^wrong logits in prefix"):
        correctness.logits(Bench(tmp_path, "cpu", small=True), [model])


def test_a_crash_or_a_hang_loses_one_row():
    assert runner.in_a_process(60, os._exit, 3)["status"] == "crashed"
    assert runner.in_a_process(0.2, time.sleep, 60)["reason"].startswith("no end")
