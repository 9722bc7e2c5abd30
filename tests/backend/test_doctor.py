"""`specdec doctor` passes a healthy bundle, and fails each kind of fault."""

import json
import shutil
from array import array

import numpy as np
import pytest
from click.testing import CliRunner

from backend.support import altered, provider
from specdec import __version__
from specdec.backend import ModelRunner, probe
from specdec.backend.providers import nvidia
from specdec.cli.main import main
from specdec.model import Finished


def doctor(*arguments):
    """The exit code, and the findings by check."""
    result = CliRunner().invoke(main, ["doctor", "--json", *map(str, arguments)], catch_exceptions=False)
    report = json.loads(result.stdout)
    assert report["ok"] == (result.exit_code == 0)
    return result.exit_code, {finding["check"]: finding for finding in report["findings"]}


def failures(*arguments):
    code, findings = doctor(*arguments, "--provider=cpu", "--threads=1")
    assert code == 1
    return {check: f["summary"] for check, f in findings.items() if f["status"] == "failure"}


@pytest.mark.parametrize("name", ["tiny_bundle", "tiny_int8_bundle"])
def test_a_healthy_bundle(request, name):
    code, findings = doctor(request.getfixturevalue(name), "--threads=1")
    assert code == 0
    checks = ["nodes", "slots", "reference", "widths", "batch", "cost"]
    for check in ["files", "same tokens", *(f"{role} {c}" for role in ("target", "draft") for c in checks)]:
        assert findings[check]["status"] == "ok", findings[check]
    assert list(findings["target cost"]["data"]["milliseconds"]) == ["1", "2", "3", "5", "8", "16"]
    assert findings["manifest"]["summary"] == f"format 1, made by specdec {__version__}"
    assert findings["speed-up"]["data"]["speed_up"] > 0


def test_with_no_bundle_it_describes_the_machine():
    result = CliRunner().invoke(main, ["doctor"])
    assert result.exit_code == 0
    assert "onnxruntime" in result.stdout
    assert "ok      provider cpu" in result.stdout


@pytest.mark.skipif(bool(nvidia.gpus()), reason="needs a machine with no GPU")
def test_a_provider_that_was_asked_for_must_load(full_bundle):
    code, findings = doctor(full_bundle, "--provider=cuda")
    assert (code, findings["provider cuda"]["status"]) == (1, "failure")


def test_a_wrong_path(tmp_path):
    assert "is not a folder" in failures(tmp_path / "nothing")["error"]


def test_an_altered_file_of_the_right_size_is_named(tiny_bundle, tmp_path):
    weights = shutil.copytree(tiny_bundle, tmp_path / "copy") / "target/cpu-fp32/model.onnx.data"
    weights.write_bytes(weights.read_bytes()[::-1])
    assert "target/cpu-fp32/model.onnx.data" in failures(tmp_path / "copy")["files"]


def test_logits_that_are_not_transformers(tiny_bundle, tmp_path):
    def swap(copy, _):
        shutil.copy(copy / "draft/cpu-fp32/model.onnx.data", copy / "target/cpu-fp32")

    assert failures(altered(tiny_bundle, tmp_path / "copy", swap)).keys() == {"target reference"}


@pytest.mark.parametrize(
    "arrays", [None, {"token_ids": [1]}, {"token_ids": [9999], "top_ids": [[1]], "top_logprobs": [[0.0]]}]
)
def test_a_damaged_reference(tiny_bundle, tmp_path, arrays):
    def damage(copy, entry):
        (copy / entry.reference).write_bytes(b"junk")
        if arrays:
            np.savez(copy / entry.reference, **arrays)

    assert "reference.npz' is damaged" in failures(altered(tiny_bundle, tmp_path / "copy", damage))["error"]


def test_candidates_that_do_not_fit_the_logits(tiny_bundle, monkeypatch):
    forward = ModelRunner.forward

    def shifted(model, batch, background=False):
        scores = forward(model, batch).wait()
        return Finished(scores._replace(top_ids=np.roll(scores.top_ids, 1, axis=1)))

    monkeypatch.setattr(ModelRunner, "forward", shifted)
    assert "top candidates" in failures(tiny_bundle)["error"]


def test_text_that_speculation_changes(tiny_bundle, monkeypatch):
    forward = ModelRunner.forward

    def wrong_when_verifying(model, batch, background=False):
        if len(batch.slots) == 1 and list(batch.inverse_temperatures) == [1] * 5 and batch.positions[0] < 48:
            batch = batch._replace(tokens=array("i", [7] * len(batch.tokens)))
        return forward(model, batch, background)

    monkeypatch.setattr(ModelRunner, "forward", wrong_when_verifying)
    assert "same tokens" in failures(tiny_bundle)


def test_rounding_that_differs_is_only_a_warning(tiny_bundle, tmp_path, monkeypatch):
    forward = ModelRunner.forward

    def rounds_by_width(model, batch, background=False):
        scores = forward(model, batch).wait()
        error = np.float32(1e-6 * len(batch.tokens))
        return Finished(
            scores._replace(top_logits=scores.top_logits + error, logits=lambda i: scores.logits(i) + error)
        )

    monkeypatch.setenv("SPECDEC_KERNEL", "off")  # the kernel is trusted without a probe
    monkeypatch.setattr(ModelRunner, "forward", rounds_by_width)
    code, findings = doctor(tiny_bundle, "--threads=1", "--cache-dir", tmp_path)
    assert (code, findings["target widths"]["status"]) == (0, "warning")
    assert findings["same tokens"]["data"]["reproducible"] is False


def test_warmup_leaves_nothing_for_the_next_load_to_do(tiny_bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("SPECDEC_KERNEL", "off")  # the kernel needs no probe
    arguments = [str(tiny_bundle), "--cache-dir", str(tmp_path), "--max-context=64"]
    result = CliRunner().invoke(main, ["warmup", *arguments])
    assert (result.exit_code, result.stdout) == (0, "")
    assert "Ready on cpu, for a context of 64 tokens" in result.stderr
    monkeypatch.delattr(probe, "find_padding")
    assert CliRunner().invoke(main, ["generate", *arguments, "Hi", "--max-tokens=2"]).exit_code == 0


@pytest.mark.skipif(bool(nvidia.gpus()), reason="needs a machine with no GPU")
def test_warmup_does_not_pass_over_tensorrt_in_silence(full_bundle):
    result = CliRunner().invoke(main, ["warmup", str(full_bundle)])
    assert result.exit_code == 1
    assert "tensorrt provider cannot load" in result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "flag"),
    [("cuda", "--graph-capture"), ("cuda", "--no-graph-capture"), ("tensorrt", "--reproducible")],
)
def test_on_a_gpu(request, name, flag):
    provider(name)
    code, findings = doctor(request.getfixturevalue("full_bundle"), "--provider", name, flag)
    assert code == 0, findings
    for check in ("target nodes", "target slots", "target reference", "target widths", "same tokens"):
        assert findings[check]["status"] == "ok", findings[check]
