"""Prefixes from memory and from disk, through the engine on ONNX Runtime."""

import random
from unittest import mock

import pytest

import heads
import hybrids
import tiny
from backend.support import provider
from specdec import Engine, InvalidRequest
from specdec.kv_cache import DiskCache
from specdec_export import export_bundle

BLOCK_SIZE = 64


def text(length, seed):
    return random.Random(seed).choices(range(3, tiny.VOCAB_SIZE), k=length)


def on_disk(bundle, folder, **settings):
    return Engine.load(bundle, threads=1, prefix_cache_dir=folder, prefix_cache_size=1 << 26, **settings)


@pytest.mark.parametrize(("kernel", "paged"), [("", True), ("", False), ("off", False)])
def test_more_chats_than_slots_each_reuse_their_last_turn(tiny_bundle, monkeypatch, kernel, paged):
    monkeypatch.setenv("SPECDEC_KERNEL", kernel)
    options = {"max_tokens": 4, "temperature": 0, "speculate": "off"}
    chats = [text(70, 0) + text(10 * number, number) for number in range(1, 8)]
    answers = []
    with Engine.load(tiny_bundle, threads=1, max_sequences=2, paged_cache=paged) as engine:
        for turn in range(3):
            for number, chat in enumerate(chats):
                prompt = chat + text(20, 100 * turn + 10 + number)
                result = engine.generate(prompt, **options)
                # An answer's last token has not been read.
                assert result.stats.cached_tokens >= (len(chat) - 1 if turn else 70 * bool(number))
                chats[number] = prompt + result.token_ids
                answers.append((prompt, result.token_ids))
    with Engine.load(tiny_bundle, threads=1, paged_cache=paged, prefix_cache=False) as engine:
        assert [(prompt, engine.generate(prompt, **options).token_ids) for prompt, _ in answers] == answers


@pytest.fixture(scope="module")
def drafting_bundle(request, tmp_path_factory, tiny_int8_bundle):
    """A bundle, and the name of its drafter."""
    if request.param == "draft model":
        return tiny_int8_bundle, "draft"
    if request.param == "hybrid":
        return hybrids.bundle(tmp_path_factory, "qwen3_next", draft=True), "draft"
    return heads.bundle(tmp_path_factory, request.param), "head"


@pytest.mark.parametrize("paged", [True, False])
@pytest.mark.parametrize("drafting_bundle", ["draft model", "eagle3", "dflash", "hybrid"], indirect=True)
def test_memory_disk_and_a_prefill_give_the_same_answer(
    drafting_bundle, tmp_path, monkeypatch, caplog, paged
):
    bundle, drafter = drafting_bundle
    heard = heads.listen(monkeypatch)
    prompt = text(2 * BLOCK_SIZE + 20, 0)
    options = {"max_tokens": 12, "seed": 1, "temperature": 1, "logprobs": 3, "draft_tokens": 3}

    def answer(engine):
        """The tokens that were reused, and what must not depend on that: the drafts' fate too."""
        heard.clear()
        result = engine.generate(prompt, speculate=drafter, **options, **heads.FEW_TOKENS)
        stats = result.stats
        assert stats.drafted_by[drafter] and len(result.logprobs) == 12
        head_logits = [scored.logits.tolist() for scored in heard]
        return stats.cached_tokens, (
            result.token_ids,
            result.logprobs,
            stats.drafted,
            stats.accepted,
            head_logits,
        )

    with on_disk(bundle, tmp_path / "both", paged_cache=paged) as engine:
        reused, from_prefill = answer(engine)
        assert reused == 0
        assert answer(engine) == (len(prompt) - 1, from_prefill)
    # Here the drafter saves nothing, so a head must later read the target's hidden states from the disk.
    with on_disk(bundle, tmp_path / "target", paged_cache=paged) as engine:
        engine.generate(prompt, max_tokens=1, speculate="off")
    reads = []
    for folder in ("target", "both"):
        with (
            mock.patch.object(DiskCache, "read", autospec=True, side_effect=DiskCache.read) as read,
            on_disk(bundle, tmp_path / folder, paged_cache=paged) as engine,
        ):
            assert answer(engine) == (2 * BLOCK_SIZE, from_prefill)
        reads.append(read.call_count)
    assert reads[1] == 2 * reads[0]
    assert "failed" not in caplog.text


def test_files_serve_only_the_weights_layout_and_caller_that_wrote_them(tiny_bundle, tmp_path):
    def reused(bundle, cache_key=None, **settings):
        with on_disk(bundle, tmp_path / "prefixes", **settings) as engine:
            return engine.generate(text(100, 0), max_tokens=1, cache_key=cache_key).stats.cached_tokens

    # The same shapes and types, so that only the weights tell the two apart.
    other = tmp_path / "other"
    export_bundle(tiny_bundle.parent / "draft", other, providers="cpu", precision="fp32")
    assert reused(tiny_bundle) == 0
    assert reused(other) == 0
    assert reused(tiny_bundle, paged_cache=False) == 0
    assert reused(tiny_bundle, cache_key="another caller") == 0
    assert reused(tiny_bundle) == BLOCK_SIZE


def test_a_device_that_cannot_give_its_cache_refuses_a_folder(tmp_path):
    provider("webgpu")
    bundle = tiny.bundle(tmp_path, providers="webgpu", draft=False, max_context=32)
    with pytest.raises(InvalidRequest, match=r"cannot be copied from webgpu.*Leave prefix_cache_dir out"):
        on_disk(bundle, tmp_path / "prefixes", provider="webgpu", reproducible=False)


def test_a_heads_files_serve_only_the_target_whose_hidden_states_it_read(tmp_path, monkeypatch):
    """The two targets differ in their fingerprints alone, and the heads in nothing."""
    head = heads.eagle3(tmp_path / "head")
    bundle = tmp_path / "bundle"
    export_bundle(heads.target(tmp_path / "target"), bundle, draft=head, providers="cpu", precision="fp32")
    counts = []
    for target in ("one", "another"):
        monkeypatch.setattr("specdec.engine.loading.fingerprint", mock.Mock(side_effect=[target, "head"]))
        with on_disk(bundle, tmp_path / "prefixes") as engine:
            engine.generate(text(100, 0), max_tokens=8, speculate="head", draft_tokens=2, ignore_eos=True)
        counts.append(len(list(tmp_path.glob("prefixes/*/*.block"))))
    assert counts == [2, 4]
