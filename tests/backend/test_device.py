"""The device path on WebGPU, which has memory of its own."""

import dataclasses

import numpy as np
import pytest

import tiny
from backend.support import REHEARSAL, all_logits, expected_logits, load, provider
from specdec import Engine
from specdec.backend import PROVIDERS
from specdec.backend.devices.opaque import OpaqueDevice
from specdec.doctor import examine
from specdec.kv_cache import Scorer, SequenceInput

PROMPT = list(range(10, 50))
REDUCED = 64 * 4 + 64 * 4 + 4  # bytes for one position: ids, logits, denominator


@pytest.fixture(autouse=True)
def webgpu():
    return provider("webgpu")


@pytest.mark.parametrize(("graph", "capture"), [("webgpu", True), ("webgpu", False), ("tensorrt", False)])
def test_fp32_tokens_equal_the_cpus(full_bundle, monkeypatch, webgpu, graph, capture):
    def texts(**load):
        with Engine.load(full_bundle, threads=1, max_context=64, max_sequences=2, **load) as engine:
            requests = [
                {"temperature": 0},
                {"temperature": 0.8, "top_k": 20, "seed": 1},
                {"seed": 2, "temperature": 2},
            ]
            options = {"max_tokens": 10, "speculate": "draft", "draft_tokens": 3}
            return [engine.generate(PROMPT, **options, **request).token_ids for request in requests]

    monkeypatch.setitem(PROVIDERS, "webgpu", dataclasses.replace(webgpu, graphs=(graph,)))
    # A seeded draw from the whole vocabulary is made in another way on a device, so the CPU poses as one.
    monkeypatch.setitem(PROVIDERS, "cpu", REHEARSAL)
    assert texts(provider="webgpu", graph_capture=capture) == texts(provider="cpu")


def test_a_cpu_draft_beside_a_device_target(full_bundle):
    options = {"max_tokens": 10, "temperature": 0, "speculate": "draft", "draft_tokens": 3}
    with Engine.load(full_bundle, provider="webgpu", draft_provider="cpu", max_context=64) as engine:
        result = engine.generate(PROMPT, **options)
    assert result.stats.accepted
    assert result.token_ids == expected_logits(PROMPT + result.token_ids)[39:-1].argmax(1).tolist()


@pytest.mark.parametrize("graph", ["webgpu", "tensorrt"])
def test_fp16(half_bundle, graph):
    scorer = Scorer(load(half_bundle, "webgpu", graph))
    scorer.forward([SequenceInput(0, 0, [*PROMPT[:20], 1, 2, 3], 0)])
    logits = all_logits(scorer.forward([SequenceInput(0, 20, PROMPT[20:25], 5)]))
    assert 0 < np.abs(logits - expected_logits(PROMPT[:25])[20:]).max() < 0.25


def test_steps_are_captured_once_for_each_width_and_prefill_never(full_bundle, monkeypatch):
    model = load(full_bundle, "webgpu", "webgpu")
    scorer = Scorer(model)
    ids, run = [], model.session.run_with_iobinding

    def spy(binding, options):
        ids.append(int(options.get_run_config_entry("gpu_graph_id")))
        run(binding, options)

    monkeypatch.setattr(model.session, "run_with_iobinding", spy)
    start = 0
    for width in (20, 1, 6, 1, 8, 1):
        scores = scorer.forward([SequenceInput(0, start, PROMPT[start : start + width], 1)])
        start += width
        np.testing.assert_allclose(scores.logits(0), expected_logits(PROMPT[:start])[-1], atol=2e-4)
    assert ids == [-1, 1, 2, 1, 2, 1]
    assert [model.padded(width) for width in (1, 5, 6, 13, 17)] == [1, 5, 8, 16, 17]
    assert model.session._sess.is_webgpu_graph_capture_enabled()


def test_only_the_candidates_cross_the_bus_until_all_logits_are_asked_for(full_bundle):
    model = load(full_bundle, "webgpu", "webgpu")
    scorer = Scorer(model)
    device = model.meter
    scorer.forward([SequenceInput(0, 0, PROMPT[:20], 0)])
    assert device.downloaded == 0
    scorer.forward([SequenceInput(0, 20, PROMPT[20:25], 5)])
    device.uploaded = device.downloaded = 0
    scores = scorer.forward([SequenceInput(0, 22, PROMPT[22:27], 5)])
    assert (device.uploaded, device.downloaded) == (5 * 4 + 4 + 4, 5 * REDUCED)  # the ids, and two lengths
    scores.logits(0), scores.logits(4)
    assert device.downloaded == 5 * REDUCED + 5 * 4 * tiny.VOCAB_SIZE


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 0.7, "top_k": 20}])
def test_a_round_never_fetches_all_logits_of_a_position(full_bundle, monkeypatch, sampling):
    shapes, download = [], OpaqueDevice.download

    def spy(device, value):
        shapes.append(value.shape())
        return download(device, value)

    with Engine.load(full_bundle, provider="webgpu", max_context=64, max_sequences=1) as engine:
        monkeypatch.setattr(OpaqueDevice, "download", spy)
        stats = engine.generate(PROMPT, max_tokens=12, speculate="draft", draft_tokens=4, **sampling).stats
    assert {columns for _, columns in shapes} == {1, 64}
    # Five positions of the target and five of the draft, and the last chunk of each one's prefill.
    assert sum(4 * rows * columns for rows, columns in shapes) <= (10 * stats.rounds + 2 * 16) * REDUCED


@pytest.mark.parametrize(
    ("lifted", "failing"),
    [
        ({}, set()),
        ({"max_batch_tokens": 256}, {"target widths"}),
        ({"ragged": True, "graphs": ("cpu",)}, {"target slots"}),
    ],
    ids=["within its limits", "wide steps", "ragged batches"],
)
def test_doctor_catches_the_providers_silent_faults(full_bundle, monkeypatch, webgpu, lifted, failing):
    monkeypatch.setitem(PROVIDERS, "webgpu", dataclasses.replace(webgpu, **lifted))
    monkeypatch.setenv("SPECDEC_KERNEL", "off")  # so that the device gets the attention of the CPU's graph
    failed = set()
    load = {"max_context": 128, "max_sequences": 2, "graph_capture": False, "reproducible": False}
    for finding in examine(full_bundle, provider="webgpu", **load):
        if finding.status == "failure":
            failed.add(finding.check)
        if finding.check == "target cost":
            break
    assert failed >= failing if failing else not failed
