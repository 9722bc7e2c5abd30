"""Hybrids through the engine, against transformers' greedy tokens."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hybrids
from exported import generated
from specdec import Engine, InvalidRequest
from specdec.bundle import Bundle
from specdec.doctor.examination import examine
from specdec.kv_cache import ModelCache


def text(length, seed):
    return np.random.default_rng(seed).integers(3, 512, size=length).tolist()


def expected(family, prompt, count):
    return generated(hybrids.model(family), prompt, count)


@pytest.fixture(params=hybrids.FIELDS)
def family(request):
    return request.param


@pytest.fixture
def folder(family, tmp_path_factory):
    return hybrids.bundle(tmp_path_factory, family, draft=True)


@pytest.fixture
def load(folder, monkeypatch):
    """No input may start where no state is kept. The failure of a draft model's pass would not show."""
    forward = ModelCache.forward
    unreachable = []

    def watched(self, inputs, *arguments, **options):
        unreachable.extend(i for i in inputs if self.resume_point(self.tables[i.slot], i.start) != i.start)
        return forward(self, inputs, *arguments, **options)

    monkeypatch.setattr(ModelCache, "forward", watched)
    yield lambda **settings: Engine.load(folder, threads=1, **settings)
    assert not unreachable


def test_greedy_tokens_after_rejections(family, load):
    prompt = text(30, 0)
    tokens = expected(family, prompt, 40)
    with load() as engine:
        assert engine.reproducible and engine.manifest.format == (3 if family == "bamba" else 2)
        for length in (0, None, 3, 15):
            result = engine.generate(prompt, max_tokens=40, temperature=0, draft_tokens=length)
            assert result.token_ids == tokens
            assert not length or 0 < result.stats.accepted_by["draft"] < result.stats.drafted_by["draft"]
        with pytest.raises(InvalidRequest, match="only 15 draft tokens"):
            engine.generate(prompt, draft_tokens=16)


def test_a_batch_with_preemptions(family, folder, load):
    caches = [model.variants[0].cache for model in Bundle.open(folder).manifest.models]
    limit = sum(3 * cache.state.bytes_per_slot + 200 * cache.bytes_per_token for cache in caches)
    prompts = [text(length, length) for length in (5, 21, 26)]
    with (
        load(max_sequences=3, memory_limit=limit, prefix_cache=False) as engine,
        ThreadPoolExecutor() as pool,
    ):
        results = list(
            pool.map(lambda p: engine.generate(p, max_tokens=60, temperature=0, draft_tokens=3), prompts)
        )
    assert [result.token_ids for result in results] == [expected(family, prompt, 60) for prompt in prompts]
    assert sum(result.stats.preemptions for result in results)


def test_prefixes_are_reused_where_a_state_was_kept(family, load):
    def cached(prompt):
        result = engine.generate(prompt, max_tokens=20, temperature=0, draft_tokens=2)
        assert result.token_ids == expected(family, prompt, 20)
        return result.stats.cached_tokens

    system, prompt = text(40, 1), text(40, 1) + text(30, 2)
    with load(max_sequences=2) as engine:
        assert [cached(prompt), cached(prompt)] == [0, 69]
        assert cached(prompt + expected(family, prompt, 20) + text(9, 3)) == 89  # the next turn
        assert cached(prompt[:-4] + text(50, 4)) == 66  # and one whose template rewrites the answer
        assert [cached(system + text(60, seed)) for seed in (5, 6)] == [0, 40]


def test_a_state_comes_back_from_the_disk(family, load, tmp_path):
    prompt, results = text(70, 7), []
    for _ in range(2):
        with load(prefix_cache_dir=tmp_path, prefix_cache_size=1 << 24) as engine:
            results.append(engine.generate(prompt, max_tokens=4, temperature=0))
    assert results[0].token_ids == results[1].token_ids == expected(family, prompt, 4)
    assert results[0].stats.cached_tokens == 0 and results[1].stats.cached_tokens >= 64


def test_too_little_memory_for_a_state_is_named(folder):
    with pytest.raises(InvalidRequest, match=r"state of \d+ bytes.*memory_limit"):
        Engine.load(folder, max_sequences=8, memory_limit=20_000)


def test_doctor_finds_nothing_wrong(folder):
    findings = {finding.check: finding for finding in examine(folder, provider="cpu", threads=1)}
    assert not [finding for finding in findings.values() if finding.status == "failure"]
    assert all(findings[f"target {check}"].data["max_difference"] == 0 for check in ("widths", "batch"))
