"""Requests on a bundle with a head. tests/export/test_heads_against_speculators.py checks its drafts."""

import itertools
import json

import numpy as np
import pytest

import heads
from backend.support import altered
from exported import text_ids
from specdec import BundleError, Engine
from specdec.bundle import MANIFEST
from specdec.bundle.manifest import parse_manifest
from specdec.core.kv_cache_manager import KVCacheManager
from specdec.kv_cache import SequenceInput
from specdec.speculation.drafters.head import HeadDrafter
from specdec_export import export_bundle

DEARER = [pytest.param(kind, marks=pytest.mark.long) for kind in ("dspark", "dflash2", "peagle")]


@pytest.fixture(scope="module", params=["eagle3", "dflash", *DEARER])
def bundle(request, tmp_path_factory):
    return heads.bundle(tmp_path_factory, request.param)


def tokens(stream):
    return [token for chunk in stream for token in chunk.token_ids]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0} | heads.FEW_TOKENS,
        {"temperature": 1.5, "seed": 3} | heads.FEW_TOKENS,
        {"temperature": 0, "regex": "[ -~]{60}"},
    ],
    ids=["greedy", "seeded", "grammar"],
)
def test_the_text_is_that_of_plain_decoding(bundle, monkeypatch, caplog, options):
    heads.listen(monkeypatch)
    with Engine.load(bundle, threads=1) as engine:
        assert "head" in engine.drafters and "draft" not in engine.drafters
        for prompt in (text_ids(1), text_ids(30), text_ids(60) * 5):  # the last takes two passes to read
            plain, alone, mixed = (
                engine.generate(prompt, max_tokens=24, speculate=mode, **options)
                for mode in ("off", "head", "auto")
            )
            assert plain.token_ids == alone.token_ids == mixed.token_ids
            assert alone.stats.drafted_by["head"]
    assert "failed" not in caplog.text


def test_neighbours_prefixes_and_preemption_change_none_of_the_heads_logits(bundle, monkeypatch):
    heard, prompts = heads.listen(monkeypatch), [text_ids(50), text_ids(40), text_ids(45)[::-1]]
    options = {"max_tokens": 110, "temperature": 0, "speculate": "head"} | heads.FEW_TOKENS
    with Engine.load(bundle, threads=1, prefix_cache=False) as engine:
        texts = [engine.generate(prompt, **options).token_ids for prompt in prompts]
    alone = {(*row.text, -1, *row.drafted): row.logits for row in heard}
    heard.clear()
    freed, free = [], KVCacheManager.free
    monkeypatch.setattr(KVCacheManager, "free", lambda *a, **k: (freed.append(a[1]), free(*a, **k)))
    with Engine.load(bundle, threads=1, max_sequences=3) as engine:
        engine.generate(prompts[0], **options)
        engine._cache.target.model.storage.max_table_blocks = 5  # two texts start, and each grows to three
        assert [tokens(stream) for stream in [engine.stream(p, **options) for p in prompts]] == texts
    assert len(freed) > len(set(freed))  # one was preempted
    compared = [(row.logits, alone[key]) for row in heard if (key := (*row.text, -1, *row.drafted)) in alone]
    assert len(compared) > 0.8 * len(heard)
    np.testing.assert_allclose(*map(np.concatenate, zip(*compared, strict=True)), atol=1e-4)


def test_without_the_kernel_the_head_drafts_the_same(bundle, monkeypatch):
    heard, runs = heads.listen(monkeypatch), []
    for switch in ("", "off"):
        monkeypatch.setenv("SPECDEC_KERNEL", switch)
        with Engine.load(bundle, threads=1, reproducible=False) as engine:
            streams = [
                engine.stream(text_ids(n), max_tokens=6, temperature=0, speculate="head") for n in (9, 20)
            ]
            assert all(map(tokens, streams))
        runs.append({(*row.text, -1, *row.drafted): row.logits for row in heard})
        heard.clear()
    both = runs[0].keys() & runs[1].keys()
    assert len(both) >= 8
    for text in both:
        np.testing.assert_allclose(runs[0][text], runs[1][text], atol=1e-3)


def test_a_draft_outlasts_the_heads_next_pass(bundle, monkeypatch):
    propose, compared = HeadDrafter.propose, []

    def interrupted(self, sequences, budgets):
        expected = [[offer.token for offer in draft] for draft in propose(self, sequences, budgets)]
        drafts = [iter(draft) for draft in propose(self, sequences, budgets)]
        got = [[offer.token for offer in itertools.islice(draft, 1)] for draft in drafts]
        other = self.cache.open(None, [])
        self.cache.forward([SequenceInput(other.slot, 0, [7] * 4, 4)]).wait()
        self.cache.close(other, 0)
        rest = [[offer.token for offer in draft] for draft in drafts]
        compared.append(([a + b for a, b in zip(got, rest, strict=True)], expected))
        return [()] * len(sequences)

    monkeypatch.setattr(HeadDrafter, "propose", interrupted)
    with Engine.load(bundle, threads=1, max_sequences=2) as engine:
        engine.generate(text_ids(9), max_tokens=4, temperature=0, speculate="head", draft_tokens=2)
    assert compared and all(got == expected != [[]] for got, expected in compared)


def test_a_text_may_fill_the_context(bundle, monkeypatch, caplog):
    heads.listen(monkeypatch)
    with Engine.load(bundle, threads=1, max_context=32) as engine:
        result = engine.generate(text_ids(20), temperature=0, speculate="head", **heads.FEW_TOKENS)
    assert len(result.token_ids) == 12 and "failed" not in caplog.text


@pytest.mark.parametrize("change", [{"guesses": 9}, {"mask_token": 512}, {"size": 0}])
def test_a_damaged_entry_is_refused(bundle, change):
    tree = json.loads((bundle / MANIFEST).read_text())
    tree["head"] |= change
    with pytest.raises(BundleError, match="damaged"):
        parse_manifest(json.dumps(tree).encode())


def test_a_markov_head_follows_the_tokens_that_were_drawn(tmp_path):
    """Its distribution is the target's only after the right predecessor, which is often not the likeliest."""
    target = heads.silence_layers(heads.target(tmp_path / "target"))
    head = heads.markov_twin(tmp_path / "head", target)
    export_bundle(target, tmp_path / "bundle", draft=head, providers="cpu", precision="fp32")
    options = {"max_tokens": 60, "temperature": 3, "top_k": 8, "ignore_eos": True, "draft_tokens": 5}
    with Engine.load(tmp_path / "bundle", threads=1) as engine:
        for seed in (None, 1):
            stats = engine.generate(text_ids(9), speculate="head", seed=seed, **options).stats
            assert stats.accepted == stats.drafted > 45

    def spoil(copy, _):
        np.savez(copy / "target/transitions.npz", predecessors=np.zeros(3))

    with pytest.raises(BundleError, match=r"Cannot read 'target/transitions\.npz'"):
        Engine.load(altered(tmp_path / "bundle", tmp_path / "spoilt", spoil), threads=1)
