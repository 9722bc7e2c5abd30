"""Graphs as Optimum and onnxruntime-genai's builder write them, on ONNX Runtime."""

import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from transformers import AutoModelForCausalLM

import stock_models
import tiny
from specdec import Engine
from specdec.backend import PROVIDERS, LoadSettings, load_decoder
from specdec.backend.layouts.optimum import _Copying, _InPlace, reduce_logits
from specdec.bundle import Bundle
from specdec.bundle.pack import pack
from specdec.kv_cache import ModelCache, SequenceInput

TOKENS = np.random.default_rng(0).integers(3, 400, 90).tolist()


@pytest.fixture(scope="module", params=["llama", "gpt2"])
def exported(request, tmp_path_factory):
    """A folder with a checkpoint, Optimum's export of it, and the bundle of that."""
    folder = tmp_path_factory.mktemp("optimum")
    checkpoint = tiny.checkpoint(folder / "checkpoint", request.param)
    command = [sys.executable, "-m", "optimum.commands.optimum_cli", "export", "onnx"]
    subprocess.run(
        [*command, "-m", checkpoint, "--task", "text-generation-with-past", folder / "onnx"], check=True
    )
    pack(folder / "onnx", folder / "bundle", draft=folder / "onnx")
    return folder


def load(folder):
    bundle = Bundle.open(folder)
    settings = LoadSettings(threads=1, slots=2, cache_dir=folder.parent / "cache")
    return load_decoder(bundle, bundle.manifest.target, PROVIDERS["cpu"], settings, "target")


def check_passes(model, expected, tolerance):
    """Prefill, steps, a wide step, a rollback and a reused prefix. `expected` is [len(TOKENS), V]."""
    cache = ModelCache(model)
    first = cache.open(None, [])

    def check(slot, start, end, wanted):
        scores = cache.forward([SequenceInput(slot, start, TOKENS[start:end], wanted)]).wait()
        assert len(scores.denominator) == wanted
        for index in range(wanted):
            np.testing.assert_allclose(scores.logits(index), expected[end - wanted + index], atol=tolerance)

    check(0, 0, 30, 0)
    check(0, 30, 40, 1)
    check(0, 40, 41, 1)
    cache.forward([SequenceInput(0, 41, [7] * 9, 9)]).wait()  # draft tokens that are all rejected
    check(0, 41, 46, 5)
    cache.commit(first, 35, partial=True)
    second = cache.open(None, TOKENS)
    assert (second.slot, second.tokens) == (1, TOKENS[:35])
    cache.forward([SequenceInput(0, 20, [9] * 30, 1)]).wait()
    check(1, 35, 90, 3)
    cache.close(second, 0)
    assert cache.open(None, []).slot == 1
    with pytest.raises(ValueError, match="past the end"):
        cache.forward([SequenceInput(1, 1, [5], 1)]).wait()
    check(1, 0, 3, 3)
    model.close()


def test_optimums_graph_gives_transformers_logits(exported):
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(exported / "checkpoint")(
            torch.tensor([TOKENS])
        ).logits[0]
    model = load(exported / "bundle")
    assert isinstance(model.layout.cache, _Copying)
    check_passes(model, expected.numpy(), 1e-3)


def test_optimums_graph_generates_transformers_tokens(exported):
    reference = AutoModelForCausalLM.from_pretrained(exported / "checkpoint")
    expected = reference.generate(torch.tensor([TOKENS[:9]]), max_new_tokens=40, do_sample=False)[
        0, 9:
    ].tolist()
    with Engine.load(exported / "bundle", threads=1, cache_dir=exported / "cache") as engine:
        drafted = engine.generate(TOKENS[:9], max_tokens=40, speculate="draft", draft_tokens=4)
        batch = engine.generate_batch([TOKENS[:9], TOKENS[:30], TOKENS[:9]], max_tokens=40, speculate="off")
    assert drafted.token_ids == batch[0].token_ids == batch[2].token_ids == expected
    assert drafted.stats.accepted > 25


@pytest.mark.parametrize("reads_length_from_past", [False, True])
def test_attention_that_allows_it_keeps_its_cache_in_place(tmp_path, reads_length_from_past):
    graph = stock_models.graph()
    empty = np.zeros((1, stock_models.HEADS, 0, stock_models.HEAD_SIZE), np.float32)
    feed = {"input_ids": np.array([TOKENS]), "attention_mask": np.ones((1, len(TOKENS)), np.int64)}
    feed |= {"past_key_values.0.key": empty, "past_key_values.0.value": empty}
    expected = onnxruntime.InferenceSession(graph.SerializeToString()).run(["logits"], feed)[0][0]
    if reads_length_from_past:
        graph.graph.node.append(onnx.helper.make_node("Shape", ["past_key_values.0.key"], ["past_shape"]))
    pack(stock_models.save(tmp_path / "source", graph), tmp_path / "bundle")
    model = load(tmp_path / "bundle")
    assert isinstance(model.layout.cache, _Copying if reads_length_from_past else _InPlace)
    check_passes(model, expected, 1e-3)


def test_scores_hold_the_top_candidates_the_denominator_and_any_nan():
    logits = np.random.default_rng(0).normal(size=(3, 500)).astype(np.float32)
    logits[1, 7], logits[2, 9] = np.nan, np.inf
    scores = reduce_logits(logits, np.full(3, 2, np.float32))
    assert scores.top_ids[0].tolist() == np.argsort(-logits[0])[:64].tolist()
    assert scores.top_logits[0].tolist() == sorted(logits[0], reverse=True)[:64]
    assert scores.denominator[0] == pytest.approx(np.exp(2 * (logits[0] - logits[0].max())).sum())
    assert np.isnan(scores.denominator[1:]).all()


@pytest.mark.long
@pytest.mark.hub
@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_the_real_builder(tmp_path, precision):
    if not (python := os.environ.get("SPECDEC_GENAI_PYTHON")):
        pytest.skip("set SPECDEC_GENAI_PYTHON to an interpreter that can run onnxruntime-genai's builder")
    from huggingface_hub import snapshot_download

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    checkpoint = snapshot_download(
        name, allow_patterns=["*config.json", "tokenizer.json", "model.safetensors"]
    )
    options = [
        "-i",
        checkpoint,
        "-o",
        tmp_path / "built",
        "-c",
        tmp_path / "cache",
        "-p",
        precision,
        "-e",
        "cpu",
    ]
    subprocess.run(
        [python, "-m", "onnxruntime_genai.models.builder", *options], check=True, capture_output=True
    )
    manifest = pack(tmp_path / "built", tmp_path / "bundle", draft=tmp_path / "built")
    assert manifest.target.variants[0].precision == precision
    with Engine.load(tmp_path / "bundle", max_context=512, cache_dir=tmp_path / "cache") as engine:
        prompt = engine.tokenize([{"role": "user", "content": "Explain how a ferry stays afloat."}])
        plain = engine.generate(prompt, max_tokens=48, speculate="off")
        drafted = engine.generate(prompt, max_tokens=48, speculate="draft", draft_tokens=4)
        assert engine.reproducible and drafted.token_ids == plain.token_ids and drafted.stats.accepted > 20
    if precision == "fp32":
        reference = AutoModelForCausalLM.from_pretrained(name)
        expected = reference.generate(torch.tensor([prompt]), max_new_tokens=48, do_sample=False)
        assert prompt + plain.token_ids == expected[0].tolist()
