"""Whole models and engines on our CUDA kernel, emulated behind the real onnxruntime-gpu."""

import base64
import random
from pathlib import Path

import numpy as np
import pytest

import heads
import tiny
from backend import built_in_operators, emulated_jobs
from backend.support import altered, emulating, needs_gpu_wheel, null_jobs
from exported import decoder, expected, scores
from specdec.bundle import BLOCK_SIZE
from specdec.kv_cache import SequenceInput
from specdec_export import export_bundle
from vision import models

pytestmark = needs_gpu_wheel
long = pytest.mark.long

TEXT = random.Random(1).choices(range(3, tiny.VOCAB_SIZE), k=270)
PROMPTS = [TEXT[:250], TEXT[100:101], TEXT[30:50]]  # the first answer runs into a second block
GREEDY, SEEDED = {"temperature": 0, "max_tokens": 12}, {"temperature": 1.5, "seed": 3, "max_tokens": 12}


def emulated(null_driver, *jobs, sm=90, **environment):
    environment = {"PYTHONPATH": Path(tiny.__file__).parent} | emulating(null_driver) | environment
    return null_jobs(null_driver, *jobs, sm=sm, script="emulated_jobs.py", **environment)


def exported(folder, source, providers="cuda", **options):
    """A bundle in which the built-in operators between ours also compute."""

    def wrap(copy, _):
        for graph in copy.glob("**/kernel*.onnx"):
            built_in_operators.wrap(graph)

    export_bundle(source, folder / "exported", providers=providers, **options)
    return altered(folder / "exported", folder / "bundle", wrap)


def assert_near(got, wanted, precision):
    """The error is held against the spread of the logits."""
    assert np.shape(got) == np.shape(wanted)
    limit = {"fp16": 0.02, "bf16": 0.2}[precision]
    np.testing.assert_allclose(got, wanted, atol=limit * np.std(wanted), rtol=0, equal_nan=False)


def batches(prompts, drafter, **options):
    """A chain of draft steps on the device takes no `options` that change the logits."""
    plain, drafting = {"speculate": "off"}, {"speculate": drafter}
    return {
        **{f"alone {index}": ([prompt], GREEDY | plain) for index, prompt in enumerate(prompts)},
        "batch": (prompts, GREEDY | plain),
        "chains": (prompts, GREEDY | drafting | {"draft_tokens": 3}),
        "seeded": (prompts, SEEDED | plain | options),
        "trees": (prompts, SEEDED | drafting | options),
    }


def assert_same_text(report, has_chains=True):
    alone = [each["tokens"][0] for name, each in report.items() if name.startswith("alone")]
    assert alone == report["batch"]["tokens"] == report["chains"]["tokens"]
    assert alone != report["seeded"]["tokens"] == report["trees"]["tokens"]
    assert report["batch"]["most sequences"] == len(alone)
    assert report["chains"]["drafted"] and bool(report["chains"]["chained passes"]) == has_chains
    assert 0 < report["trees"]["accepted"] < report["trees"]["drafted"]  # so some were rolled back
    assert report["trees"]["branch tokens"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory, null_driver):
    """One process runs them all, since it takes a while to start."""
    bundle = tiny.bundle(tmp_path_factory.mktemp("emulated"), providers="cuda", precision="fp16")
    long = ([TEXT], GREEDY | {"speculate": "off"})
    jobs = {
        "launches": {"job": "launches"},
        "cached": {"job": "requests", "batches": batches(PROMPTS, "draft") | {"first": long, "again": long}},
        "fresh": {
            "job": "requests",
            "batches": {"first": long},
            "prefix_cache": False,
            "graph_capture": False,
        },
    }
    reports = emulated(null_driver, *(job | {"bundle": bundle} for job in jobs.values()))
    return dict(zip(jobs, reports, strict=True))


def test_a_layer_takes_six_launches_and_all_are_ours(llama):
    assert all(name.startswith("specdec::") for name in llama["launches"])
    kinds = [name.removeprefix("specdec::").partition("<")[0] for name in llama["launches"]]
    layer = ["Linear", "CacheUpdate", "Attention", "Linear", "Linear", "Linear"]
    assert kinds[:13] == ["Embedding", *layer, *layer]
    assert len(kinds) <= 18


def test_greedy_tokens_are_those_of_transformers(llama):
    for prompt, tokens in zip(PROMPTS, llama["cached"]["batch"]["tokens"], strict=True):
        logits = expected(tiny.model(), prompt + tokens)[len(prompt) - 1 : -1]
        assert_near(logits[range(len(tokens)), tokens], logits.max(1), "fp16")


def test_neither_drafts_nor_neighbours_change_a_text(llama):
    assert_same_text(llama["cached"])
    assert llama["cached"]["chains"]["accepted"]
    assert llama["cached"]["trees"]["kept branches"]


def test_neither_a_cached_prefix_nor_a_replay_changes_a_text(llama):
    first, again, fresh = llama["cached"]["first"], llama["cached"]["again"], llama["fresh"]["first"]
    assert fresh["cached"] == [0] and 0 < first["cached"][0] < BLOCK_SIZE <= again["cached"][0]
    assert fresh["tokens"] == first["tokens"] == again["tokens"]


@long
@pytest.mark.parametrize("kind", ["eagle3", "dflash", "dspark", "dflash2", "peagle"])
def test_a_head_scores_as_on_the_cpu_and_keeps_the_text(tmp_path, null_driver, kind):
    target, head = heads.target(tmp_path / "target"), getattr(heads, kind)(tmp_path / "head")
    bundle = exported(tmp_path, target, ["cpu", "cuda"], draft=head, precision=["fp32", "cuda=fp16"])
    texts = [TEXT[:52], TEXT[70:75]]
    few_tokens = heads.FEW_TOKENS | {"temperature": 20}  # so that even a random head is often right
    logits, report = emulated(
        null_driver,
        {"job": "head_logits", "bundle": bundle, "texts": texts},
        {"job": "requests", "bundle": bundle, "batches": batches(texts, "head", **few_tokens)},
        NULL_GPU_BACKWARDS=1,
    )
    assert_near(logits, emulated_jobs.head_logits(bundle, texts, "cpu"), "fp16")
    assert_same_text(report, has_chains=kind == "eagle3")


@long
@pytest.mark.parametrize("case", ["idefics3", "qwen3_vl"])
def test_an_image_scores_as_on_the_cpu(tmp_path, null_driver, case):
    source = models.save(tmp_path / "source", case, models.model(case))
    bundle = exported(tmp_path, source, ["cpu", "cuda"], precision=["fp32", "cuda=fp16"])
    url = "data:;base64," + base64.b64encode(models.as_file(models.picture(1, 40, 12))).decode()
    chat = models.question("Look:", "What is it?")
    chat[0]["content"].insert(1, {"type": "image", "image": url})
    (logprobs,) = emulated(null_driver, {"job": "image_logprobs", "bundle": bundle, "chat": chat})
    np.testing.assert_allclose(logprobs, emulated_jobs.image_logprobs(bundle, chat, "cpu"), atol=0.05)


_QUIRKS = {"head_dim": 32, "sliding_window": 12, "query_pre_attn_scalar": 20}
_PLAIN_FAMILIES = ("mistral", "qwen2", "smollm3", "olmo2", "gpt2", "gpt_neox")


@long
@pytest.mark.parametrize(
    ("family", "precision", "fields"),
    [
        ("llama", "bf16", {"tie_word_embeddings": True}),
        *((family, "fp16", {}) for family in _PLAIN_FAMILIES),
        *((family, "fp16", _QUIRKS) for family in ("qwen3", "gemma2", "gemma3_text")),
        ("granite", "fp16", {"attention_multiplier": 0.2, "residual_multiplier": 0.5, "logits_scaling": 2.0}),
        ("phi3", "fp16", {"partial_rotary_factor": 0.5, "hidden_size": 128}),
    ],
)
def test_each_dense_family_has_the_logits_of_transformers(tmp_path, null_driver, family, precision, fields):
    model = tiny.model(family, **fields)
    bundle = exported(tmp_path, tiny.save(tmp_path / "source", model), precision=precision)
    (report,) = emulated(null_driver, {"job": "logits", "bundle": bundle, "text": TEXT[:60]}, sm=80)
    assert_near(report["together"], expected(model, TEXT[:60])[-3:], precision)
    assert report["alone"] == report["together"]


@long
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_quantised_weights_at_every_width(tmp_path, null_driver, precision, tied):
    """ONNX Runtime's own operators, on the CPU, read the same weights."""
    source = tiny.checkpoint(tmp_path / "source", tie_word_embeddings=tied)
    bundle = exported(tmp_path, source, precision=precision)
    (report,) = emulated(null_driver, {"job": "logits", "bundle": bundle, "text": TEXT, "widths": None})
    with decoder(bundle, "cuda") as scorer:
        scorer.prefill(0, TEXT[:-3])
        wanted = scores(scorer, SequenceInput(0, len(TEXT) - 3, TEXT[-3:], 3))
    assert_near(report["together"], wanted, "fp16")
    assert report["alone"] == report["together"]


@long
@pytest.mark.hub
def test_smollm2_gives_the_greedy_tokens_of_transformers(tmp_path, null_driver):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    export_bundle(name, tmp_path / "bundle", providers="cuda", precision="fp16")
    prompt = AutoTokenizer.from_pretrained(name).encode(
        "The capital of France is Paris. The capital of Spain"
    )
    model = AutoModelForCausalLM.from_pretrained(name).float()
    wanted = model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)[0, len(prompt) :]
    asked = {mode: ([prompt], GREEDY | {"speculate": mode}) for mode in ("off", "lookup")}
    job = {"job": "requests", "bundle": tmp_path / "bundle", "batches": asked, "widths": [1, 8]}
    (report,) = emulated(null_driver, job, timeout=1800)
    assert report["off"]["tokens"] == report["lookup"]["tokens"] == [wanted.tolist()]
    assert report["lookup"]["accepted"]
