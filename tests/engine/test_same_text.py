"""Real ONNX graphs say what transformers says, with speculation and without."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import tiny
from specdec import Engine
from specdec.errors import InvalidRequest
from specdec.sampling.distribution import NumpyGenerator
from specdec_export import export_bundle

PROMPTS = ["The lighthouse keeper opened the door and", "def add(a, b):\n    return a + b\n\ndef sub(a, b):"]
MODES = [{}, {"speculate": "lookup", "draft_tokens": 7}, {"speculate": "draft", "draft_tokens": 3}]


def transformers_greedy(source, ids, count, **options):
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    prompt = torch.tensor([ids])
    output = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, do_sample=False, **options
    )
    return output[0, len(ids) :].tolist()


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.3}])
def test_greedy_tokens_equal_transformers(engine, tiny_bundle, options):
    ids = engine.tokenize(PROMPTS[1] * 12)  # more than one chunk of prefill
    expected = transformers_greedy(tiny_bundle.parent / "target", ids, 40, **options)
    for mode in MODES:
        assert engine.generate(ids, max_tokens=40, **mode, **options).token_ids == expected


@pytest.mark.hub
def test_smollm2_equals_transformers(smollm2_bundle):
    with Engine.load(smollm2_bundle) as engine:
        for prompt in (PROMPTS[1], [{"role": "user", "content": "Name three rivers."}]):
            expected = transformers_greedy("HuggingFaceTB/SmolLM2-135M-Instruct", engine.tokenize(prompt), 32)
            assert engine.generate(prompt, max_tokens=32).token_ids == expected
        with pytest.raises(InvalidRequest, match="no draft model"):
            engine.generate("a", speculate="draft")


@pytest.mark.hub
@pytest.mark.long
def test_gpt2_with_distilgpt2_equals_transformers(tmp_path):
    source = "openai-community/gpt2"
    export_bundle(source, tmp_path / "b", draft="distilbert/distilgpt2", providers="cpu", precision="fp32")
    with Engine.load(tmp_path / "b") as engine:
        for prompt in PROMPTS:
            result = engine.generate(prompt, max_tokens=32, speculate="draft", draft_tokens=3)
            assert result.token_ids == transformers_greedy(source, engine.tokenize(prompt), 32)
            assert result.stats.accepted


@pytest.mark.parametrize("kernel", ["", "off"], ids=["kernel", "stock operators"])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8", "int4"])
def test_speculation_never_changes_greedy_or_seeded_tokens(tmp_path_factory, monkeypatch, precision, kernel):
    bundle = tiny.shared_bundle(tmp_path_factory, precision=precision)
    monkeypatch.setenv("SPECDEC_KERNEL", kernel)
    with Engine.load(bundle, prefix_cache=False) as engine:
        assert engine.reproducible
        for sampling in ({}, {"temperature": 0.8, "top_p": 0.9, "seed": 11}):
            options = {"max_tokens": 64, **sampling}
            plain = [engine.generate(prompt, speculate="off", **options).token_ids for prompt in PROMPTS]
            for mode in MODES:
                assert [engine.generate(prompt, **mode, **options).token_ids for prompt in PROMPTS] == plain
                assert [
                    result.token_ids for result in engine.generate_batch(PROMPTS, **mode, **options)
                ] == plain


@pytest.mark.parametrize("seeded", [False, True])
def test_sampled_texts_follow_transformers_distribution(engine, tiny_bundle, monkeypatch, seeded):
    monkeypatch.setattr(
        "specdec.sampling.sampler.NumpyGenerator", partial(NumpyGenerator, np.random.default_rng(0))
    )
    model, ids, draws = (
        AutoModelForCausalLM.from_pretrained(tiny_bundle.parent / "target"),
        [40, 41, 42],
        1500,
    )
    expected = {(): 1.0}
    for _ in range(4):  # 16 texts; the second and third tokens are drafted
        longer = {}
        for text, probability in expected.items():
            top = model(torch.tensor([[*ids, *text]])).logits[0, -1].detach().topk(2)
            for token, p in zip(top.indices.tolist(), (top.values / 1.5).softmax(0).tolist(), strict=True):
                longer[*text, token] = probability * p
        expected = longer

    options = {"max_tokens": 4, "temperature": 1.5, "top_k": 2, "speculate": "draft", "draft_tokens": 2}
    results = [engine.generate(ids, seed=n if seeded else None, **options) for n in range(draws)]
    counts = Counter(tuple(result.token_ids) for result in results)
    assert counts.keys() <= expected.keys()
    assert sum((counts[text] - draws * p) ** 2 / (draws * p) for text, p in expected.items()) < 37.7  # 0.1%
    assert (
        0 < sum(result.stats.accepted for result in results) < sum(result.stats.drafted for result in results)
    )


def test_a_rejection_after_a_sliding_window_has_filled(tmp_path):
    window = {"model_type": "mistral", "sliding_window": 8}
    target, draft = (
        tiny.checkpoint(tmp_path / name, **window, noise=n) for name, n in (("t", 0), ("d", 0.3))
    )
    export_bundle(target, tmp_path / "b", draft=draft, providers="cpu", precision="fp32")
    with Engine.load(tmp_path / "b") as engine:
        result = engine.generate(PROMPTS[0], max_tokens=48, speculate="draft", draft_tokens=4)
        assert result.token_ids == transformers_greedy(target, engine.tokenize(PROMPTS[0]), 48)
    assert result.stats.accepted < result.stats.drafted
