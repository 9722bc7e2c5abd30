"""The CPU kernel's KV cache in 8 bits."""

import numpy as np
import pytest

import hybrids
import tiny
from backend.support import load
from backend.test_probe import assert_cuts_agree
from exported import drive, text_ids
from specdec import Engine, InvalidRequest, ProviderError
from specdec.kv_cache import Scorer
from specdec_export import export_bundle

PROMPT = text_ids(150)


@pytest.mark.parametrize("head_size", [24, 64, 136])
def test_the_logits_stay_near_and_have_the_same_bits_at_every_width(tmp_path, head_size):
    source = tiny.checkpoint(tmp_path / "model", head_dim=head_size)
    export_bundle(source, tmp_path / "bundle", providers="cpu", precision="fp32")
    exact, rounded = (
        drive(Scorer(load(tmp_path / "bundle", int8_cache=flag)), PROMPT[:70]) for flag in (False, True)
    )
    assert 0 < np.std(rounded - exact) < 0.04 * np.std(exact)
    assert_cuts_agree(load(tmp_path / "bundle", slots=3, reproducible=True, int8_cache=True), 512)


def test_speculation_and_a_cached_prefix_change_no_token(tiny_int8_bundle):
    with Engine.load(tiny_int8_bundle, threads=1, kv_cache_dtype="int8") as engine:
        options = {"max_tokens": 80, "ignore_eos": True, "cache_key": "a"}
        plain = engine.generate(PROMPT, speculate="off", **options)
        drafted = engine.generate(PROMPT, draft_tokens=4, **options)
    assert drafted.token_ids == plain.token_ids
    assert drafted.stats.accepted and drafted.stats.cached_tokens


def test_a_hybrid_takes_it_too(tmp_path_factory):
    bundle = hybrids.bundle(tmp_path_factory, "lfm2")
    exact, rounded = (drive(Scorer(load(bundle, int8_cache=flag)), PROMPT[:70]) for flag in (False, True))
    assert 0 < np.std(rounded - exact) < 0.04 * np.std(exact)


def test_blocks_on_disk_serve_only_a_cache_of_their_own_type(tiny_int8_bundle, tmp_path):
    def cached_tokens(dtype):
        disk = {"prefix_cache_dir": tmp_path, "prefix_cache_size": 1 << 24}
        with Engine.load(tiny_int8_bundle, threads=1, kv_cache_dtype=dtype, **disk) as engine:
            return engine.generate(PROMPT, max_tokens=1, cache_key="a").stats.cached_tokens

    assert [cached_tokens(dtype) for dtype in ("auto", "int8", "int8")] == [0, 0, 128]


def test_the_same_memory_holds_a_longer_context(tmp_path):
    source = tiny.checkpoint(tmp_path / "model", head_dim=64)
    export_bundle(source, tmp_path / "bundle", providers="cpu", precision="fp32")
    limit = {
        "memory_limit": 200 * 2 * 2 * 2 * 68,
        "max_context": 200,
    }  # layers, keys and values, heads, bytes
    Engine.load(tmp_path / "bundle", threads=1, kv_cache_dtype="int8", **limit).close()
    with pytest.raises(InvalidRequest, match="a context of 53 tokens"):
        Engine.load(tmp_path / "bundle", threads=1, **limit)


def test_it_is_refused_where_the_kernel_does_not_page_the_cache(tiny_int8_bundle, monkeypatch):
    with pytest.raises(ProviderError, match="kv_cache_dtype='int8', which needs"):
        Engine.load(tiny_int8_bundle, kv_cache_dtype="int8", paged_cache=False)
    with pytest.raises(InvalidRequest, match="kv_cache_dtype"):
        Engine.load(tiny_int8_bundle, kv_cache_dtype="fp8")
    monkeypatch.setenv("SPECDEC_KERNEL", "off")
    with pytest.raises(ProviderError, match="kv_cache_dtype='int8', which needs"):
        Engine.load(tiny_int8_bundle, kv_cache_dtype="int8")
