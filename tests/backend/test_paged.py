"""CUDA's default path with real logits: the paged graphs, a NumPy PagedAttention and a stream that lags."""

import random

import numpy as np
import pytest

import heads
import hybrids
import tiny
from backend.host_cuda import HostStream, LateStream, PagedSession, at, pretend_a_gpu
from backend.support import all_logits, exporting, load
from exported import expected
from specdec import Engine
from specdec.backend import load as loading
from specdec.backend.layouts.paged_attention import PagedAttentionLayout
from specdec.backend.padding import Padding
from specdec.bundle import BLOCK_SIZE
from specdec.engine import sizing
from specdec.errors import InvalidRequest
from specdec.kv_cache import Scorer, SequenceInput
from specdec.settings import EngineSettings
from specdec_export import export_bundle

FIELDS = {"head_dim": 16, "max_position_embeddings": 900}
SYSTEM = random.Random(0).choices(range(3, 512), k=300)
SMALL = {"max_sequences": 3, "max_context": 400, "threads": 1}


def for_cuda(target, folder, draft=None):
    with exporting("cuda", precisions=("fp32",)):
        export_bundle(target, folder / "bundle", draft=draft, providers="cuda")
    return folder / "bundle"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paged")
    target, draft = (tiny.checkpoint(folder / str(n), "qwen3", noise=n, **FIELDS) for n in (0, 0.05))
    return for_cuda(target, folder, draft)


@pytest.fixture(autouse=True)
def streams(monkeypatch):
    """Those of the paged graphs that have been opened, in order."""
    opened = []

    def open_session(bundle, *arguments, graph, stream, real=loading.open_session, **more):
        if not stream:
            return real(bundle, *arguments, **more)
        session = PagedSession(bundle.path(graph))
        run = session.run_with_iobinding
        session.run_with_iobinding = lambda *given: (stream.catch_up(), run(*given))
        opened.append(stream)
        return session

    pretend_a_gpu(monkeypatch)
    monkeypatch.setattr(loading, "Stream", LateStream)
    monkeypatch.setattr(loading, "open_session", open_session)
    # Timing NumPy says nothing, and takes long.
    monkeypatch.setattr(PagedAttentionLayout, "_choose_shapes", lambda *_: None)
    return opened


def chunks(engine, prompts, **options):
    """For requests that start together: every token that was drafted or chosen, and the cached tokens."""
    options |= {"temperature": 0, "ignore_eos": True}
    running = [engine.stream(prompt, **options) for prompt in prompts]
    rounds = [[(chunk.token_ids, chunk.rejected) for chunk in stream] for stream in running]
    return rounds, [stream.result.stats.cached_tokens for stream in running]


@pytest.mark.parametrize("form", ["by token", "by sequence", "ladder"])
def test_any_sequence_of_passes_gives_transformers_scores(pair, form):
    model = load(pair, "cuda", "cuda", slots=3, drafts_by_token=form == "by token")
    if form == "ladder":
        model.set_padding(Padding(ladder=(16, 256)))
        model.warm_up()
    scorer, source = Scorer(model), tiny.model("qwen3", **FIELDS)
    rng, texts, captures = random.Random(3), [[], [], []], HostStream.captures
    for _ in range(60):
        inputs = []
        for slot in rng.sample(range(3), rng.choice([1, 1, 2, 3])):
            start = min(800, max(0, len(texts[slot]) - rng.choice([0, 0, 0, 1, 4, 30])))
            texts[slot][start:] = tokens = rng.choices(range(512), k=rng.choice([1, 1, 3, 7, 19, 80, 85]))
            inputs.append(SequenceInput(slot, start, tokens, rng.randint(1, min(4, len(tokens)))))
        right = np.concatenate([expected(source, texts[item.slot])[-item.num_logits :] for item in inputs])
        np.testing.assert_allclose(all_logits(scorer.forward(inputs)), right, atol=1e-3)
    assert max(map(len, texts)) > 2 * BLOCK_SIZE and HostStream.captures == captures


def test_a_nan_does_not_outlive_its_request(pair):
    model = load(pair, "cuda", "cuda")
    scorer = Scorer(model)
    clean = all_logits(scorer.forward([SequenceInput(0, 0, [1, 2, 3], 3)]))
    values = model.storage.tensors[0].buffers[1]  # of the first layer
    at(values.address, (2, BLOCK_SIZE, values.size // BLOCK_SIZE // 4), np.float32)[1, 100] = np.nan
    assert np.isnan(scorer.forward([SequenceInput(0, 3, [4], 1)]).denominator).all()
    scorer.clear()
    np.testing.assert_array_equal(all_logits(scorer.forward([SequenceInput(0, 0, [1, 2, 3], 3)])), clean)


def test_more_requests_than_the_pool_holds_all_get_the_cpus_text(pair, monkeypatch, caplog):
    monkeypatch.setattr(sizing, "footprint", lambda *_: 0)
    prompts = [[*SYSTEM, *[token] * token] for token in range(3, 9)]
    options = {"max_tokens": 8, "temperature": 0, "speculate": "draft", "draft_tokens": 3}
    limits = {"max_sequences": 4, "max_context": 600, "threads": 1}
    with Engine.load(pair, provider="cuda", memory_limit=5 * BLOCK_SIZE * 1024, **limits) as engine:
        assert not engine.reproducible and "--reproducible" in caplog.text
        results = engine.generate_batch(prompts, **options)
    assert [result.stats.cached_tokens for result in results] == [0] + [300] * 5
    with Engine.load(pair, provider="cpu", **limits) as engine:
        assert [r.token_ids for r in results] == [
            r.token_ids for r in engine.generate_batch(prompts, **options)
        ]


def test_a_draft_models_steps_take_one_wait_a_round_and_draft_what_the_cpu_drafts(pair, streams):
    prompts, options = (
        [SYSTEM[:250], SYSTEM[5:20]],
        {"max_tokens": 14, "speculate": "draft", "draft_tokens": 4},
    )
    with Engine.load(pair, provider="cuda", **SMALL) as engine:
        streams[1].waits = 0
        (alone,), _ = chunks(engine, prompts[:1], **options)
        assert streams[1].waits <= len(alone) - 1 and any(rejected for _, rejected in alone)
        together, _ = chunks(engine, prompts, **options)
    with Engine.load(pair, provider="cpu", **SMALL) as engine:
        assert together == [chunks(engine, [prompt], **options)[0][0] for prompt in prompts]
    assert together[0] == alone


@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_a_head_drafts_what_it_drafts_on_the_cpu_in_a_batch_and_after_a_restart(tmp_path, streams, kind):
    bundle = for_cuda(heads.target(tmp_path / "target"), tmp_path, getattr(heads, kind)(tmp_path / "head"))
    prompts = [SYSTEM[:253], [*SYSTEM, 7], SYSTEM[9:30]]  # the first runs into a new block
    greedy = {"max_tokens": 7, "speculate": "head", "draft_tokens": 3}
    disk = {"prefix_cache_dir": tmp_path / "prefixes", "prefix_cache_size": 1 << 30}
    with Engine.load(bundle, provider="cpu", **SMALL) as engine:
        chunks(engine, prompts, **greedy)
        right = [
            [chunks(engine, [p], **greedy | more)[0][0] for p in prompts] for more in ({}, heads.FEW_TOKENS)
        ]
    assert all(rounds[2][1] for rounds in right[0])  # a random head's tokens show as rejected
    assert kind == "dflash" or any(len(tokens) > 1 for rounds in right[1] for tokens, _ in rounds)
    with Engine.load(bundle, provider="cuda", **SMALL, **disk) as engine:
        chunks(engine, prompts, **greedy)  # in a batch, a head takes some rounds to read the prompts
        captures, streams[1].waits = HostStream.captures, 0
        assert chunks(engine, prompts, **greedy)[0] == right[0]
        assert streams[1].waits < 2 * len(right[0][0]) and HostStream.captures == captures
        assert chunks(engine, prompts, **greedy, **heads.FEW_TOKENS) == (right[1], [252, 300, 20])
    with Engine.load(bundle, provider="cuda", **SMALL, **disk) as engine:
        assert chunks(engine, prompts[1:2], **greedy) == (right[0][1:2], [BLOCK_SIZE])


@pytest.mark.parametrize("family", ["qwen3_next", "lfm2"])
def test_a_hybrid_is_paged_and_resumes_from_a_snapshot(tmp_path, family):
    bundle = for_cuda(tiny.save(tmp_path / "target", hybrids.model(family)), tmp_path)
    prompts = [[*SYSTEM[:260], *[token] * 20] for token in (3, 4, 5)]
    options = {
        "max_tokens": 10,
        "temperature": 0,
        "ignore_eos": True,
        "speculate": "lookup",
        "draft_tokens": 3,
    }
    with Engine.load(bundle, provider="cuda", **SMALL) as engine:
        captures = HostStream.captures
        results = [*engine.generate_batch(prompts, **options), engine.generate(prompts[0], **options)]
    assert [result.stats.cached_tokens for result in results] == [0, 260, 260, 279]
    assert HostStream.captures == captures and any(r.stats.drafted > r.stats.accepted for r in results)
    for prompt, result in zip([*prompts, prompts[0]], results, strict=True):
        logits = expected(hybrids.model(family), prompt + result.token_ids)
        assert result.token_ids == logits[len(prompt) - 1 : -1].argmax(1).tolist()


@pytest.mark.parametrize(
    ("megabytes", "limits", "size"),
    [
        (1000, {}, (32, 900, 36864)),  # 32 contexts with their padding, in whole blocks
        (1000, {"max_sequences": 1}, (1, 900, 36864)),
        (1000, {"max_sequences": 1, "prefix_cache": False}, (1, 900, 1024)),
        (20, {}, (32, 900, 70 * BLOCK_SIZE)),  # 90% of it is 72 blocks, and two of those are spare
        (1000, {"memory_limit": 5 << 20}, (32, 900, 18 * BLOCK_SIZE)),
        (1000, {"memory_limit": 5 << 18, "max_sequences": 8}, (8, 768, 768)),
        (1000, {"memory_limit": 5 << 18, "max_context": 900}, None),
    ],
)
def test_the_cache_is_sized_from_free_memory_or_the_limit(pair, monkeypatch, megabytes, limits, size):
    pretend_a_gpu(monkeypatch, free_memory=megabytes << 20)
    monkeypatch.setattr(sizing, "footprint", lambda *_: 0)
    bundle = loading.Bundle.open(pair)
    placed = [(entry, sizing.backend.PROVIDERS["cuda"]) for entry in bundle.manifest.models]
    arguments = bundle, placed, EngineSettings(**limits), loading.LoadSettings()
    if size:
        assert sizing.size_caches(*arguments) == sizing.CacheSize(*size, bytes_per_token=1024)
    else:
        with pytest.raises(InvalidRequest, match=r"context of 768 tokens.*Raise memory_limit"):
            sizing.size_caches(*arguments)


def test_scratch_that_grows_with_the_context_shortens_it_only_as_far_as_it_must(pair, monkeypatch):
    monkeypatch.setattr(sizing, "footprint", lambda *given: 2048 * given[-1].context_length)
    bundle = loading.Bundle.open(pair)
    placed = [(entry, sizing.backend.PROVIDERS["cuda"]) for entry in bundle.manifest.models]
    limits = EngineSettings(
        memory_limit=3 << 20
    )  # 3,072 tokens, less two spare blocks and four for each position
    assert sizing.size_caches(bundle, placed, limits, loading.LoadSettings()).context == 512
