"""A hybrid's decoder under any order of passes, rollbacks, snapshots and copies, on each of its graphs."""

import contextlib
import dataclasses
import random

import numpy as np
import pytest

import exported
import hybrids
from backend import host_cuda
from backend.support import needs_gpu_wheel
from backend.test_gpu_wheel import on_null_driver
from specdec.backend import PROVIDERS, LoadSettings, load, load_decoder
from specdec.backend.padding import Padding
from specdec.bundle import Bundle
from specdec.errors import BundleError
from specdec.model import Row

SETTINGS = LoadSettings(threads=1, reproducible=False, slots=3, snapshots=2)


def opened(folder, provider="cpu"):
    bundle = Bundle.open(folder)
    model = load_decoder(bundle, bundle.manifest.target, PROVIDERS[provider], SETTINGS, "target")
    return contextlib.closing(model)


def wander(model, passes=25):
    """(text, the logits of its last tokens) for each row of some random passes."""
    chance, texts = random.Random(0), [[], [], []]
    for _ in range(passes):
        rows = []
        for slot in chance.sample(range(3), chance.randint(1, 3)):
            start = max(0, len(texts[slot]) - chance.choice([0, 0, 0, 1, 4, 15, 25]))
            tokens = [chance.randrange(512) for _ in range(chance.choice([1, 1, 3, 16, 23]))]
            rows.append(Row(slot, start, tokens, min(len(tokens), 17)))
            texts[slot] = texts[slot][:start] + tokens
            if chance.random() < 0.5:
                model.settle(slot, start + chance.choice([1, 5]))
        logits = np.split(exported.scores(model, *rows), np.cumsum([row.num_logits for row in rows]))
        yield from ((texts[row.slot], own) for row, own in zip(rows, logits, strict=False))
        source, destination = chance.sample(range(3), 2)
        if chance.random() < 0.4:
            model.snapshot(source)
        if chance.random() < 0.2:
            texts[destination] = texts[source][: chance.choice([-3, -20, None])]
            assert model.copy_prefix(source, destination, len(texts[destination]))


def worst_error(model, family):
    pairs = ((exported.expected(hybrids.model(family), text), logits) for text, logits in wander(model))
    return max(np.abs(right[-len(logits) :] - logits).max() for right, logits in pairs)


@hybrids.each_family
@pytest.mark.parametrize(("kernel", "padding"), [("", Padding()), ("off", Padding(multiple=4))])
def test_any_passes_give_transformers_logits(tmp_path_factory, monkeypatch, family, kernel, padding):
    monkeypatch.setenv("SPECDEC_KERNEL", kernel)
    with opened(hybrids.bundle(tmp_path_factory, family, draft=True)) as model:
        model.set_padding(padding)
        assert worst_error(model, family) < 1e-3


@hybrids.each_family
def test_quantised_logits_have_the_same_bits_on_any_path_and_variant(tmp_path_factory, monkeypatch, family):
    folder = hybrids.bundle(tmp_path_factory, family, precision="int8")
    with opened(folder) as model:
        assert model.width_invariant
        seen = list(wander(model, 10))
    monkeypatch.setenv("SPECDEC_KERNEL", "reference")
    with opened(folder) as model:
        for text, logits in seen:
            assert (exported.scores(model, Row(0, 0, text, len(logits))) == logits).all()


@hybrids.each_family
def test_the_cuda_graph_with_captured_shapes_over_a_stream_in_host_memory(
    tmp_path_factory, monkeypatch, family
):
    folder = hybrids.bundle(tmp_path_factory, family, "cuda", "fp16")
    host_cuda.pretend_a_gpu(monkeypatch)
    monkeypatch.setattr(load, "open_session", host_cuda.on_the_cpu)
    with opened(folder, "cuda") as model:
        assert model.captured_widths and worst_error(model, family) < 0.3


def test_a_state_that_does_not_fit_the_graph_is_refused(tmp_path_factory):
    bundle = Bundle.open(hybrids.bundle(tmp_path_factory, "qwen3_next", draft=True))
    (variant,) = bundle.manifest.target.variants
    changes = ({"layers": 1 << 30}, {"window": 8}, {"matrix": None}, {"matrix": (4, 16, 40)})
    for state in (None, *(dataclasses.replace(variant.cache.state, **change) for change in changes)):
        changed = dataclasses.replace(variant, cache=dataclasses.replace(variant.cache, state=state))
        entry = dataclasses.replace(bundle.manifest.target, variants=(changed,))
        with pytest.raises(BundleError, match="does not fit its manifest"):
            load_decoder(bundle, entry, PROVIDERS["cpu"], SETTINGS, "target")


@needs_gpu_wheel
def test_cuda_takes_every_node_and_no_state_crosses_the_bus(tmp_path_factory, null_driver):
    cases = [(family, "cuda", precision) for family in hybrids.FIELDS for precision in ("fp16", "bf16")]
    passes = [[(0, 0, [1] * 40, 1)], [(0, 40, [1, 2, 3], 3)], [(0, 41, [1], 1), (2, 0, [1] * 5, 2)]]
    jobs = [{"bundle": hybrids.bundle(tmp_path_factory, *c), "slots": 3, "passes": passes} for c in cases]
    for report in on_null_driver(null_driver, *jobs):
        assert report.get("error") is None and report["left_over"] == {}
        assert report["decoder"] == "RecurrentDecoder"
        verifying = report["passes"][1]
        assert [verifying[name] for name in ("replays", "launches", "captures", "allocated")] == [1, 0, 0, 0]
        assert all(counts["uploaded"] < 2500 and counts["downloaded"] < 2500 for counts in report["passes"])
