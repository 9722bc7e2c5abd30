"""Every kind of graph and cache, on every provider at hand, against transformers."""

import mmap
import random
import sys
from pathlib import Path

import numpy as np
import pytest

import tiny
from backend.support import all_logits, expected_logits, load
from specdec.backend import decoder as decoder_module
from specdec.backend.cache import HostCache
from specdec.backend.padding import Padding
from specdec.bundle import CacheShape
from specdec.errors import ProviderError
from specdec.model import Row

ON_HOST = [("cpu", "cpu"), ("cpu", "webgpu"), ("cpu", "tensorrt")]
ON_DEVICE = [("rehearsal", "cpu"), ("rehearsal", "tensorrt"), ("webgpu", "webgpu"), ("webgpu", "tensorrt")]
TEXT = random.Random(0).choices(range(tiny.VOCAB_SIZE), k=tiny.CONTEXT)


def assert_scores(scores, expected, temperatures, tolerance=2e-4):
    np.testing.assert_allclose(all_logits(scores), expected, atol=tolerance)
    np.testing.assert_allclose(scores.top_logits, -np.sort(-expected)[:, :64], atol=tolerance)
    np.testing.assert_allclose(
        np.take_along_axis(expected, scores.top_ids, 1), scores.top_logits, atol=tolerance
    )
    mass = np.exp((expected - expected.max(1, keepdims=True)) / np.array(temperatures)[:, None]).sum(1)
    np.testing.assert_allclose(scores.denominator, mass, rtol=10 * tolerance)


def wander(model, passes):
    """Random batches, rollbacks, releases and copies. Every wanted position must be transformers'."""
    rng, texts = random.Random(1), [[] for _ in range(model.slots)]
    for _ in range(passes):
        rows = []
        for slot in rng.sample(range(model.slots), rng.randint(1, model.max_rows)):
            start = max(0, len(texts[slot]) - rng.choice([0, 0, 1, 4]))
            tokens = rng.choices(range(model.vocab_size), k=rng.choice([1, 1, 2, 3, 6, 7, 19]))
            texts[slot][start:] = tokens
            rows.append(Row(slot, start, tokens, rng.randint(0, len(tokens)), rng.choice([0.5, 1.0])))
        scores = model.forward(rows)
        expected = np.concatenate(
            [expected_logits(texts[r.slot])[len(texts[r.slot]) - r.num_logits :] for r in rows]
        )
        assert len(scores.denominator) == len(expected)
        if len(expected):
            assert_scores(scores, expected, [row.temperature for row in rows for _ in range(row.num_logits)])
        source, other = rng.sample(range(model.slots), 2)
        if rng.random() < 0.1:
            model.release(other)
            texts[other] = []
        elif rng.random() < 0.2 and model.copy_prefix(source, other, len(texts[source]) // 2):
            texts[other] = texts[source][: len(texts[source]) // 2]


@pytest.mark.parametrize("padding", [Padding(), Padding(multiple=4)], ids=str)
@pytest.mark.parametrize(("on", "graph"), ON_HOST + ON_DEVICE)
def test_any_sequence_of_passes_gives_transformers_scores(full_bundle, on, graph, padding):
    model = load(full_bundle, on, graph, slots=3)
    model.set_padding(padding)
    assert model.max_rows == (3 if graph == "cpu" else 1)
    wander(model, 16 if on == "webgpu" else 40)


def test_bindings_are_bounded(full_bundle, monkeypatch):
    monkeypatch.setattr(decoder_module, "MAX_STEPS", 3)
    model = load(full_bundle, slots=3)
    wander(model, 40)
    assert len(model._steps) == 3


@pytest.mark.parametrize("graph", ["cpu", "tensorrt"])
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_padding_fits_at_the_end_of_the_context(tmp_path, model_type, graph):
    from specdec_export import export_bundle

    source = tiny.checkpoint(tmp_path / "source", model_type, max_position_embeddings=32)
    export_bundle(source, tmp_path / "bundle", providers=graph, precision="fp32")
    model = load(tmp_path / "bundle", graph=graph)
    expected = all_logits(model.forward([Row(0, 0, TEXT[:32], 1)]))
    model.set_padding(Padding(least=16, fixed=True))
    assert_scores(model.forward([Row(0, 31, TEXT[31:32], 1)]), expected, [1.0])


def test_the_widest_pass_beside_a_full_idle_slot(full_bundle):
    model = load(full_bundle, slots=3)
    model.forward([Row(1, 0, TEXT[:256], 0)])
    model.forward([Row(1, 256, TEXT[256:], 0)])
    model.forward([Row(0, 0, TEXT[:255], 0), Row(2, 0, TEXT[:1], 0)])
    assert_scores(model.forward([Row(1, 511, TEXT[511:], 1)]), expected_logits(TEXT)[-1:], [1.0], 1e-3)


def test_a_temperature_near_zero_leaves_the_mass_a_number(full_bundle):
    assert load(full_bundle).forward([Row(0, 0, TEXT[:2], 1, 1e-300)]).denominator[0] == 1


@pytest.mark.parametrize(
    "rows",
    [
        [],
        [Row(0, 5, [1], 1)],
        [Row(2, 0, [1], 1)],
        [Row(-1, 0, [1], 1)],
        [Row(0, 0, [], 0)],
        [Row(0, 0, [1], 2)],
        [Row(0, 0, [tiny.VOCAB_SIZE], 1)],
        [Row(0, 0, [-1], 1)],
        [Row(0, 0, [1] * 257, 1)],
        [Row(0, 0, [1] * 65, 65)],
        [Row(0, 0, [1], 1), Row(0, 0, [1], 1)],
        [Row(0, 0, [1] * 200, 1), Row(1, 0, [1] * 200, 1)],
    ],
)
def test_a_wrong_pass_is_refused_and_loses_nothing(full_bundle, rows):
    model = load(full_bundle, slots=2)
    model.forward([Row(0, 0, TEXT[:4], 0)])
    with pytest.raises(ValueError, match="target model"):
        model.forward(rows)
    assert_scores(model.forward([Row(0, 4, TEXT[4:5], 1)]), expected_logits(TEXT[:5])[-1:], [1.0])


def test_nothing_is_written_past_the_context(full_bundle):
    model = load(full_bundle, context_length=8)
    with pytest.raises(ValueError, match="do not fit"):
        model.forward([Row(0, 0, TEXT[:9], 1)])


def test_a_closed_model_says_so(full_bundle):
    model = load(full_bundle)
    model.forward([Row(0, 0, [1], 1)])
    model.close()
    model.close()
    with pytest.raises(ProviderError, match="closed"):
        model.forward([Row(0, 0, [1], 1)])


def test_a_nan_does_not_outlive_its_request_in_the_two_buffer_cache(full_bundle):
    model = load(full_bundle, graph="tensorrt")
    model._cache._arrays[1][..., 100, :] = np.nan  # what an overflow leaves among the values
    assert np.isnan(model.forward([Row(0, 0, TEXT[:3], 1)]).denominator).all()
    model.release(0)
    assert_scores(model.forward([Row(0, 0, TEXT[:3], 3)]), expected_logits(TEXT[:3]), [1.0] * 3)


def resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_resident_memory_follows_the_tokens_in_use():
    shape = CacheShape(layers=8, heads=16, head_size=64, dtype="float32")
    before, used = resident(), 500 * shape.bytes_per_token  # 33 MB of 2 GB
    cache = HostCache(shape, slots=4, capacity=8191, sides=1)
    for array in cache._arrays:
        array[0, 1, :, :500] = 1
        array[0, 0, -1, -1] = array[0, 2, 0, 0] = 2
    assert 0.9 * used < resident() - before < 1.2 * used
    cache.release(1)
    assert resident() - before < 0.1 * used
    assert all((array[0, 0, -1, -1] == 2).all() and (array[0, 2, 0, 0] == 2).all() for array in cache._arrays)
