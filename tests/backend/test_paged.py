"""The paged graph and its block tables, against a reference of PagedAttention and against transformers."""

import random

import numpy as np
import pytest

import tiny
from backend.host_cuda import HostStream, PagedSession, at, pretend_a_gpu
from backend.support import all_logits, exporting, load
from exported import expected
from specdec import Engine
from specdec.backend import load as loading
from specdec.backend.padding import Padding
from specdec.bundle import BLOCK_SIZE
from specdec.engine import sizing
from specdec.errors import InvalidRequest, ProviderError
from specdec.model import Row
from specdec_export import export_bundle

FIELDS = {"head_dim": 16, "max_position_embeddings": 900}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paged")
    target, draft = (
        tiny.checkpoint(folder / str(noise), "qwen3", noise=noise, **FIELDS) for noise in (0, 0.05)
    )
    with exporting("cuda", precisions=("fp32",)):
        export_bundle(target, folder / "bundle", draft=draft, providers="cuda")
    return folder / "bundle"


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    def open_session(bundle, *arguments, graph, real=loading.open_session, **more):
        return PagedSession(bundle.path(graph)) if graph else real(bundle, *arguments, **more)

    pretend_a_gpu(monkeypatch)
    monkeypatch.setattr(loading, "open_session", open_session)


@pytest.mark.parametrize("form", ["by token", "by row", "ladder"])
def test_any_sequence_of_passes_gives_transformers_scores(pair, form):
    model, source = (
        load(pair, "cuda", "cuda", slots=3, drafts_by_token=form == "by token"),
        tiny.model("qwen3", **FIELDS),
    )
    if form == "ladder":
        model.set_padding(Padding(ladder=(16, 256)))
        model.warm_up()
    rng, texts, captures, free = random.Random(3), [[], [], []], HostStream.captures, model.tables.free_blocks
    shared = longest = 0
    for _ in range(70):
        rows = []
        for slot in rng.sample(range(3), rng.choice([1, 1, 2, 3])):
            start = min(800, max(0, len(texts[slot]) - rng.choice([0, 0, 0, 1, 4, 30])))
            texts[slot][start:] = tokens = rng.choices(range(512), k=rng.choice([1, 1, 3, 7, 19, 80, 85]))
            rows.append(Row(slot, start, tokens, rng.randint(1, min(4, len(tokens)))))
        right = np.concatenate([expected(source, texts[row.slot])[-row.num_logits :] for row in rows])
        np.testing.assert_allclose(all_logits(model.forward(rows)), right, atol=1e-3)
        first, second = sorted(rng.sample(range(3), 2), key=lambda slot: -len(texts[slot]))
        if rng.random() < 0.15:
            length = rng.choice([len(texts[first]), len(texts[first]) // BLOCK_SIZE * BLOCK_SIZE])
            assert model.copy_prefix(first, second, length)
            texts[second], shared = texts[first][:length], shared + length
        longest = max(longest, len(texts[first]))
    assert shared > 2 * BLOCK_SIZE and longest > 2 * BLOCK_SIZE and HostStream.captures == captures
    for slot in range(3):
        model.release(slot)
    assert model.tables.free_blocks == free


def test_a_lone_requests_steps_follow_it_into_a_new_block(pair):
    model, text = load(pair, "cuda", "cuda", drafts_by_token=True), list(range(3, 263))
    model.forward([Row(0, 0, text[:252], 0)])
    found = [
        all_logits(model.forward([Row(0, start, text[start : start + 2], 2)]))
        for start in (252, 254, 256, 258)
    ]
    np.testing.assert_allclose(
        np.concatenate(found), expected(tiny.model("qwen3", **FIELDS), text)[252:], atol=1e-3
    )


def test_blocks_are_taken_as_tokens_arrive_and_a_prefix_is_held_once(pair):
    model = load(pair, "cuda", "cuda", slots=4, cache_tokens=256, drafts_by_token=True)
    tables, free = model.tables, model.tables.free_blocks
    for start, blocks in ((0, 1), (200, 2), (400, 3)):
        model.forward([Row(0, start, [1] * 200, 0)])
        assert tables.free_blocks == free - blocks
    for slot in (1, 2, 3):
        model.copy_prefix(0, slot, 590)
    assert tables.free_blocks == free - 3
    model.forward([Row(slot, 590, [slot], 1) for slot in (1, 2, 3)])
    assert tables.free_blocks == free - 6 == 3  # each has copied the last block alone
    model.forward([Row(slot, 591, [1] * 80, 0) for slot in (1, 2, 3)])
    model.forward([Row(slot, 1, [1], 0) for slot in (1, 2, 3)])  # a rollback gives blocks back
    assert tables.free_blocks == 3


def test_a_pool_that_runs_out_says_so_and_loses_nothing(pair):
    model = load(pair, "cuda", "cuda", cache_tokens=0, drafts_by_token=True)
    before = all_logits(model.forward([Row(0, 0, [1] * 256, 1)]))
    model.forward([Row(0, 256, [1] * 256, 0)])
    with pytest.raises(ProviderError, match="out of memory"):
        model.forward([Row(0, 512, [1], 1)])
    np.testing.assert_allclose(all_logits(model.forward([Row(0, 255, [1], 1)])), before, atol=1e-4)


def test_a_nan_does_not_outlive_its_request(pair):
    model = load(pair, "cuda", "cuda", drafts_by_token=True)
    clean = all_logits(model.forward([Row(0, 0, [1, 2, 3], 3)]))
    pool = model._pool
    (_, heads, head_size), address, _ = pool._buffers[1]  # the first layer's values
    at(address, (2, 256, heads, head_size), np.float32)[1, 100] = np.nan
    assert np.isnan(model.forward([Row(0, 3, [4], 1)]).denominator).all()
    model.release(0)
    np.testing.assert_array_equal(all_logits(model.forward([Row(0, 0, [1, 2, 3], 3)])), clean)


def test_more_requests_than_the_pool_holds_all_get_the_cpus_text(pair, monkeypatch, caplog):
    monkeypatch.setattr(sizing, "footprint", lambda *_: 0)
    system = random.Random(0).choices(range(3, 512), k=300)
    prompts = [[*system, *[token] * token] for token in range(3, 9)]
    options = {"max_tokens": 8, "temperature": 0, "speculate": "draft", "draft_tokens": 3}
    load = {"max_sequences": 4, "max_context": 600, "threads": 1, "paged_cache": True}
    with Engine.load(pair, provider="cuda", memory_limit=12 * BLOCK_SIZE * 1024, **load) as engine:
        assert not engine.reproducible and "--reproducible" in caplog.text
        engine.generate(system, max_tokens=1)
        results = engine.generate_batch(prompts, **options)
    assert min(result.stats.cached_tokens for result in results) >= 300
    with Engine.load(pair, provider="cpu", **load) as engine:
        assert [r.token_ids for r in results] == [
            r.token_ids for r in engine.generate_batch(prompts, **options)
        ]


@pytest.mark.parametrize(
    ("megabytes", "wishes", "size"),
    [
        (1000, (None, None, None), (32, 900, 32 * 900)),
        (20, (None, None, None), (32, 900, 1792)),  # 90% of it is 72 blocks, and 65 of those are slack
        (10, (None, None, None), (8, 900, 8 * 900)),
        (1000, (None, None, 5 << 20), (4, 900, 4 * 900)),
        (1000, (None, 8, 5 << 20), (8, 768, 768)),
        (1000, (900, 8, 5 << 20), None),
    ],
)
def test_the_cache_is_sized_from_free_memory_or_the_limit(pair, monkeypatch, megabytes, wishes, size):
    pretend_a_gpu(monkeypatch, free_memory=megabytes << 20)
    monkeypatch.setattr(sizing, "footprint", lambda *_: 0)
    bundle = loading.Bundle.open(pair)
    placed = [(entry, sizing.backend.PROVIDERS["cuda"]) for entry in bundle.manifest.models]
    arguments = bundle, placed, sizing.Wishes(*wishes), loading.LoadSettings()
    if size:
        assert sizing.size_caches(*arguments) == sizing.CacheSize(*size, paged=True)
    else:
        with pytest.raises(InvalidRequest, match=r"context of 768 tokens.*Raise memory_limit"):
            sizing.size_caches(*arguments)
