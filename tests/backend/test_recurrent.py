"""A hybrid under any order of passes, rollbacks, snapshots and reused prefixes, on each of its graphs."""

import contextlib
import dataclasses
import random

import numpy as np
import pytest

import exported
import hybrids
import tiny
from backend import host_cuda
from backend.support import all_logits, needs_gpu_wheel
from backend.test_gpu_wheel import on_null_driver
from specdec.backend import PROVIDERS, LoadSettings, load, load_decoder
from specdec.backend.padding import Padding
from specdec.bundle import Bundle
from specdec.errors import BundleError
from specdec.kv_cache import ModelCache, Scorer, SequenceInput
from specdec_export import export_bundle

SETTINGS = LoadSettings(threads=1, reproducible=False, slots=3, snapshots=2)


def opened(folder, provider="cpu", **changes):
    bundle = Bundle.open(folder)
    settings = dataclasses.replace(SETTINGS, **changes)
    model = load_decoder(bundle, bundle.manifest.target, PROVIDERS[provider], settings, "target")
    return contextlib.closing(model)


def wander(model, passes=25):
    """(text, the logits of its last tokens) for each sequence of some random passes."""
    rng = random.Random(0)
    cache = ModelCache(model)
    texts = {cache.open(None, []).slot: [] for _ in range(3)}

    def catch_up(slot, length):
        """A state that cannot go back so far reads its text again."""
        table = cache.tables[slot]
        start = cache.resume_point(table, min(length, len(table.tokens)))
        for first in range(start, length, 100):
            cache.forward(
                [SequenceInput(slot, first, texts[slot][first : min(first + 100, length)], 0)]
            ).wait()

    for _ in range(passes):
        inputs = []
        for slot in rng.sample(range(3), rng.randint(1, 3)):
            start = max(0, len(texts[slot]) - rng.choice([0, 0, 0, 1, 4, 15, 25]))
            tokens = [rng.randrange(512) for _ in range(rng.choice([1, 1, 3, 16, 23]))]
            catch_up(slot, start)
            settled = rng.choice([0, 0, start + 1, start + 5])
            inputs.append(SequenceInput(slot, start, tokens, min(len(tokens), 17), settled=settled))
            texts[slot] = texts[slot][:start] + tokens
            if rng.random() < 0.4:
                cache.expect_resume(cache.tables[slot], len(texts[slot]))
        logits = all_logits(cache.forward(inputs).wait())
        parts = np.split(logits, np.cumsum([item.num_logits for item in inputs]))
        yield from ((texts[item.slot], own) for item, own in zip(inputs, parts, strict=False))
        source, destination = rng.sample(range(3), 2)
        if rng.random() < 0.2:
            cache.commit(cache.tables[source], len(cache.tables[source].tokens), partial=True)
            cache.close(cache.tables[destination], 0)
            texts[destination] = texts[source][: rng.choice([-3, -20, None])]
            cache.open(None, [*texts[destination], 0])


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
        scorer = Scorer(model)
        for text, logits in seen:
            assert (exported.scores(scorer, SequenceInput(0, 0, text, len(logits))) == logits).all()


@hybrids.each_family
def test_the_cuda_graph_with_captured_shapes_over_a_stream_in_host_memory(
    tmp_path_factory, monkeypatch, family
):
    folder = hybrids.bundle(tmp_path_factory, family, "cuda", "fp16")
    host_cuda.pretend_a_gpu(monkeypatch)
    monkeypatch.setattr(load, "open_session", host_cuda.on_the_cpu)
    with opened(folder, "cuda", paged_cache=False) as model:
        assert model.layout.captured_widths and worst_error(model, family) < 0.3


@pytest.mark.long
def test_padding_changes_no_state_though_mambas_time_step_has_a_lower_limit(tmp_path, monkeypatch):
    from transformers.models.bamba.modeling_bamba import BambaMixer

    source = tiny.save(tmp_path / "model", hybrids.model("bamba"))  # the cached model is built unpatched
    # transformers 4 does not read the limits from a configuration.
    monkeypatch.setattr(BambaMixer, "time_step_limit", property(lambda _: (0.4, 1.5), lambda *_: None), False)
    export_bundle(source, tmp_path / "bundle", providers="cpu", precision="fp32")
    monkeypatch.setenv("SPECDEC_KERNEL", "off")
    with opened(tmp_path / "bundle") as model:
        model.set_padding(Padding(multiple=4))
        assert worst_error(model, "bamba") < 1e-3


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
    job = {"slots": 3, "passes": passes, "drafts_by_token": True}
    jobs = [job | {"bundle": hybrids.bundle(tmp_path_factory, *case)} for case in cases]
    for report in on_null_driver(null_driver, *jobs):
        assert report.get("error") is None and report["left_over"] == {}
        assert report["recurrent"] and report["layout"] == "PagedAttentionLayout"
        verifying = report["passes"][1]
        assert [verifying[name] for name in ("replays", "launches", "captures", "allocated")] == [1, 0, 0, 0]
        assert all(counts["uploaded"] < 2500 for counts in report["passes"])
        # Only the top candidates come down: 516 bytes for each position, padding included.
        assert [counts["downloaded"] / 516 for counts in report["passes"]] == [1, 4, 8]
