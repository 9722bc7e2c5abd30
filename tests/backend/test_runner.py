"""Every kind of graph and cache, on every provider at hand, against transformers."""

import ctypes
import mmap
import random
import sys
from array import array
from pathlib import Path

import numpy as np
import pytest

import tiny
from backend.support import all_logits, expected_logits, load
from specdec.backend import runner
from specdec.backend.devices.blocks import write_blocks
from specdec.backend.devices.host import HostMemory
from specdec.backend.layouts.adapter import SlotAdapter
from specdec.backend.layouts.slots import BLOCK_SIZE, AddressedSlots
from specdec.backend.padding import Padding
from specdec.bundle import CacheShape
from specdec.errors import ProviderError
from specdec.kv_cache import ModelCache, Scorer, SequenceInput
from specdec.kv_cache.batch import make_batch

ON_HOST = [("cpu", "cpu"), ("cpu", "webgpu"), ("cpu", "tensorrt")]
ON_DEVICE = [("rehearsal", "cpu"), ("rehearsal", "tensorrt"), ("webgpu", "webgpu"), ("webgpu", "tensorrt")]
TEXT = random.Random(0).choices(range(tiny.VOCAB_SIZE), k=tiny.CONTEXT)


def assert_scores(scores, expected, temperatures, tolerance=2e-4):
    np.testing.assert_allclose(all_logits(scores), expected, atol=tolerance)
    np.testing.assert_allclose(scores.top_logits, -np.sort(-expected)[:, :64], atol=tolerance)
    np.testing.assert_allclose(
        np.take_along_axis(expected, scores.top_ids, 1), scores.top_logits, atol=tolerance
    )
    denominator = np.exp((expected - expected.max(1, keepdims=True)) / np.array(temperatures)[:, None]).sum(1)
    np.testing.assert_allclose(scores.denominator, denominator, rtol=10 * tolerance)


def wander(model, passes):
    """Random batches, rollbacks, new texts and reused prefixes. All scores must be transformers'."""
    rng = random.Random(1)
    cache = ModelCache(model)
    texts = {cache.open(None, []).slot: [] for _ in range(model.slots)}
    for _ in range(passes):
        inputs = []
        for slot in rng.sample(range(model.slots), rng.randint(1, model.max_batch_sequences)):
            start = max(0, len(texts[slot]) - rng.choice([0, 0, 1, 4]))
            tokens = rng.choices(range(model.vocab_size), k=rng.choice([1, 1, 2, 3, 6, 7, 19]))
            texts[slot][start:] = tokens
            inputs.append(
                SequenceInput(slot, start, tokens, rng.randint(0, len(tokens)), rng.choice([0.5, 1.0]))
            )
        scores = cache.forward(inputs).wait()
        expected = np.concatenate(
            [expected_logits(texts[item.slot])[len(texts[item.slot]) - item.num_logits :] for item in inputs]
        )
        assert len(scores.denominator) == len(expected)
        if len(expected):
            assert_scores(
                scores, expected, [item.temperature for item in inputs for _ in range(item.num_logits)]
            )
        source, other = rng.sample(range(model.slots), 2)
        if rng.random() < 0.3:
            prefix = texts[source][: rng.choice([0, 1, 1]) * len(texts[source]) // 2]
            cache.commit(cache.tables[source], len(prefix), partial=True)
            cache.close(cache.tables[other], 0)
            texts[other] = prefix[: len(cache.open(None, [*prefix, 0]).tokens)]


@pytest.mark.parametrize("padding", [Padding(), Padding(multiple=4)], ids=str)
@pytest.mark.parametrize(
    ("on", "graph", "paged"), [("cpu", "cpu", True), *((*place, False) for place in ON_HOST + ON_DEVICE)]
)
def test_any_sequence_of_passes_gives_transformers_scores(full_bundle, on, graph, paged, padding):
    model = load(full_bundle, on, graph, slots=3, paged_cache=paged)
    model.set_padding(padding)
    assert model.max_batch_sequences == (3 if graph == "cpu" else 1)
    assert model.layout.name.startswith("paged") == paged
    wander(model, 16 if on == "webgpu" else 40)


def test_bindings_are_bounded(full_bundle, monkeypatch):
    monkeypatch.setattr(runner, "MAX_STEPS", 3)
    model = load(full_bundle, slots=3)
    wander(model, 40)
    assert len(model._steps) == 3


@pytest.mark.parametrize(("graph", "paged"), [("cpu", True), ("cpu", False), ("tensorrt", False)])
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_padding_fits_at_the_end_of_the_context(tmp_path, model_type, graph, paged):
    from specdec_export import export_bundle

    source = tiny.checkpoint(tmp_path / "source", model_type, max_position_embeddings=32)
    export_bundle(source, tmp_path / "bundle", providers=graph, precision="fp32")
    scorer = Scorer(load(tmp_path / "bundle", graph=graph, paged_cache=paged))
    expected = all_logits(scorer.forward([SequenceInput(0, 0, TEXT[:32], 1)]))
    scorer.model.set_padding(Padding(least=16, fixed=True))
    assert_scores(scorer.forward([SequenceInput(0, 31, TEXT[31:32], 1)]), expected, [1.0])


@pytest.mark.parametrize(("kernel", "paged"), [("", True), ("", False), ("off", False)])
def test_the_widest_pass_beside_a_full_idle_slot(full_bundle, monkeypatch, kernel, paged):
    monkeypatch.setenv("SPECDEC_KERNEL", kernel)
    scorer = Scorer(load(full_bundle, slots=3, paged_cache=paged))
    scorer.forward([SequenceInput(1, 0, TEXT[:256], 0)])
    scorer.forward([SequenceInput(1, 256, TEXT[256:], 0)])
    scorer.forward([SequenceInput(0, 0, TEXT[:255], 0), SequenceInput(2, 0, TEXT[:1], 0)])
    assert_scores(
        scorer.forward([SequenceInput(1, 511, TEXT[511:], 1)]), expected_logits(TEXT)[-1:], [1.0], 1e-3
    )


def test_a_temperature_near_zero_leaves_the_denominator_a_number(full_bundle):
    assert Scorer(load(full_bundle)).forward([SequenceInput(0, 0, TEXT[:2], 1, 1e-300)]).denominator[0] == 1


@pytest.mark.parametrize(
    "inputs",
    [
        [],
        [SequenceInput(0, 256, [1], 1)],  # past its block table
        [SequenceInput(2, 0, [1], 1)],
        [SequenceInput(-1, 0, [1], 1)],
        [SequenceInput(0, 0, [], 0)],
        [SequenceInput(0, 0, [1], 2)],
        [SequenceInput(0, 0, [tiny.VOCAB_SIZE], 1)],
        [SequenceInput(0, 0, [-1], 1)],
        [SequenceInput(0, 0, [1] * 257, 1)],
        [SequenceInput(0, 0, [1] * 65, 65)],
        [SequenceInput(0, 0, [1], 1), SequenceInput(0, 0, [1], 1)],
        [SequenceInput(0, 0, [1] * 200, 1), SequenceInput(1, 0, [1] * 200, 1)],
    ],
)
@pytest.mark.parametrize("paged", [True, False])
def test_a_wrong_pass_is_refused_and_loses_nothing(full_bundle, inputs, paged):
    scorer = Scorer(load(full_bundle, slots=2, paged_cache=paged))
    scorer.forward([SequenceInput(0, 0, TEXT[:4], 0)])
    table = array("i", [*scorer.table(0).ids, 2, 3, 4])
    with pytest.raises(ValueError, match="target model"):
        scorer.model.forward(make_batch(inputs, [table] * len(inputs), {}))
    assert_scores(scorer.forward([SequenceInput(0, 4, TEXT[4:5], 1)]), expected_logits(TEXT[:5])[-1:], [1.0])


def test_a_pass_that_leaves_a_gap_is_refused_and_loses_nothing(full_bundle):
    scorer = Scorer(load(full_bundle))
    scorer.forward([SequenceInput(0, 0, TEXT[:4], 0)])
    with pytest.raises(ValueError, match="past the end of a cache of the target model"):
        scorer.forward([SequenceInput(0, 5, [1], 1)])
    assert_scores(scorer.forward([SequenceInput(0, 4, TEXT[4:5], 1)]), expected_logits(TEXT[:5])[-1:], [1.0])


def test_nothing_is_written_past_the_context(full_bundle):
    scorer = Scorer(load(full_bundle, context_length=8))
    with pytest.raises(ValueError, match="do not fit"):
        scorer.forward([SequenceInput(0, 0, TEXT[:9], 1)])


def test_a_closed_model_says_so(full_bundle):
    scorer = Scorer(load(full_bundle))
    scorer.forward([SequenceInput(0, 0, [1], 1)])
    scorer.model.close()
    scorer.model.close()
    with pytest.raises(ProviderError, match="closed"):
        scorer.forward([SequenceInput(0, 0, [1], 1)])


def test_a_nan_does_not_outlive_its_request_in_the_two_buffer_cache(full_bundle):
    scorer = Scorer(load(full_bundle, graph="tensorrt"))
    blocks = scorer.model.layout.slots.blocks(0)
    write_blocks([(blocks, 1)], np.full(blocks.block_bytes, 255, np.uint8).data)  # NaNs, as from an overflow
    assert np.isnan(scorer.forward([SequenceInput(0, 0, TEXT[:3], 1)]).denominator).all()
    scorer.clear()
    assert_scores(scorer.forward([SequenceInput(0, 0, TEXT[:3], 3)]), expected_logits(TEXT[:3]), [1.0] * 3)


def resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_resident_memory_follows_the_tokens_in_use():
    shape = CacheShape(layers=8, heads=16, head_size=64, dtype="float32")
    data = np.full(BLOCK_SIZE * shape.bytes_per_token, 2, np.uint8).data
    used = 16 * len(data)  # 67 MB of 2 GB
    before = resident()
    slots = AddressedSlots(HostMemory(), shape, count=4, capacity=8191, num_sides=1)
    adapter = SlotAdapter(slots, slot_blocks=4 * 128, store_blocks=0, keeps_nan=False)
    for index in range(16):
        adapter.write(1, index, 1 + index, data)
    assert 0.9 * used < resident() - before < 1.2 * used

    # The last position of slot 0 and the first of slot 2 share their pages with slot 1.
    size = shape.head_size * 4
    edges = [b.address + offset for b in slots.blocks(1).buffers for offset in (-size, b.rows * b.pitch)]
    for address in edges:
        ctypes.memset(address, 2, size)
    adapter.before_write(1, [17], 0, 1)  # a new text takes the slot
    assert resident() - before < 0.1 * used + 2 * len(data)  # it keeps its first block, and one for padding
    assert {ctypes.string_at(address, size) for address in edges} == {bytes([2]) * size}
