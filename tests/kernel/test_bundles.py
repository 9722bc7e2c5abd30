"""Exported graphs on the installed kernel, and without it."""

import json
import logging
import random
import shutil

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import tiny
from backend.support import all_logits, altered, load
from backend.test_probe import assert_cuts_agree, prints
from exported import drive, expected, text_ids
from specdec import BundleError, Engine, ProviderError
from specdec.backend import kernels, probe
from specdec.backend.padding import Padding
from specdec.cli.main import main
from specdec.kv_cache import ModelCache, Scorer, SequenceInput
from specdec_export import export_bundle

# No size is a multiple of a panel or a chunk.
ODD = {
    "vocab_size": 515,
    "hidden_size": 72,
    "intermediate_size": 200,
    "head_dim": 24,
    "tie_word_embeddings": True,
}
ERRORS = {"fp32": 1e-5, "fp16": 0.005, "int8": 0.06, "int4": 0.5}
"""From transformers' logits, as a share of their spread."""


@pytest.fixture(scope="module", params=ERRORS)
def odd(request, tmp_path_factory):
    """The precision and the bundle. Its draft is the same model, so that a head in 4 bits is among them."""
    folder, precision = tmp_path_factory.mktemp("odd"), request.param
    source = tiny.checkpoint(folder / "model", **ODD)
    export_bundle(
        source,
        folder / "bundle",
        draft=source,
        providers="cpu",
        precision=precision,
        draft_precision=precision,
    )
    return precision, folder / "bundle"


def test_every_width_and_batch_gives_the_same_bits_with_no_padding_and_no_probe(odd, monkeypatch):
    monkeypatch.delattr(probe, "find_padding")
    model = load(odd[1], slots=3, reproducible=True, threads=2)
    assert model.kernel == kernels.find_kernel().variant and model.padding == Padding()
    assert_cuts_agree(model, 512)


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3", "gemma3_text"])
def test_a_tree_gets_the_bits_of_plain_steps_and_its_kept_path_those_of_a_chain(family, tmp_path):
    source = tiny.checkpoint(tmp_path / "model", family)
    export_bundle(source, tmp_path / "bundle", providers="cpu", precision="int8")
    for int8_cache in (False, True):
        assert_a_tree_is_as_plain_steps(Scorer(load(tmp_path / "bundle", slots=3, int8_cache=int8_cache)))


def assert_a_tree_is_as_plain_steps(scorer):
    text = random.Random(0).choices(range(250), k=68)
    inputs = [
        SequenceInput(2, 20, [1, 2, 3], 3, parents=[-1, 0, 0]),
        # Its longest branch reaches past its trunk, and past its last block.
        SequenceInput(0, 61, list(range(10, 19)), 9, parents=[-1, 0, 1, 0, 3, 3, 5, 6, 2]),
    ]
    scorer.forward([SequenceInput(0, 0, text[:61], 0), SequenceInput(2, 0, text[:20], 0)])
    found = all_logits(scorer.forward(inputs))
    scorer._cache.keep(inputs[1], [3, 5, 6, 7])
    found = [*found, scorer.forward([SequenceInput(0, 66, [7], 1)]).logits(0).copy()]
    texts = [
        text[: item.start] + path_to(item, index) for item in inputs for index in range(len(item.tokens))
    ]
    for logits, tokens in zip(found, [*texts, [*texts[-2], 7]], strict=True):
        np.testing.assert_array_equal(logits, scorer.forward([SequenceInput(1, 0, tokens, 1)]).logits(0))


def path_to(item, index):
    return [*path_to(item, item.parents[index]), item.tokens[index]] if index >= 0 else []


def test_built_in_operators_are_given_no_branches(tiny_int8_bundle, monkeypatch):
    monkeypatch.setenv("SPECDEC_KERNEL", "off")
    model = load(tiny_int8_bundle)
    assert not model.max_branch_tokens
    with pytest.raises(ValueError, match="with 1 on branches"):
        Scorer(model).forward([SequenceInput(0, 0, [1, 2, 3], 3, parents=[-1, 0, 0])])


def test_every_installed_variant_and_thread_count_gives_the_same_bits(odd, monkeypatch):
    tokens, results = random.Random(0).choices(range(500), k=140), []
    for index, variant in enumerate(kernels.variants(kernels.library_path())):
        monkeypatch.setenv("SPECDEC_KERNEL", variant)
        model = load(odd[1], threads=1 + index % 3)
        assert model.kernel == variant
        results.append(prints(model, tokens, [70, *range(1, 13)]))
    assert len(results) > 1 and all(result == results[-1] for result in results)


@pytest.mark.parametrize("role", ["target", "draft"])
@pytest.mark.parametrize("kernel", ["", "off"], ids=["kernel", "built-in operators"])
def test_the_graph_is_valid_onnx_and_near_transformers(odd, role, kernel, monkeypatch, tmp_path):
    precision, folder = odd
    graph = folder / role / f"cpu-{precision}"
    onnx.checker.check_model(graph / "model.onnx")

    def swap(copy, _):
        shutil.copytree(graph, copy / "target" / graph.name, dirs_exist_ok=True)

    monkeypatch.setenv("SPECDEC_KERNEL", kernel)
    logits = drive(Scorer(load(altered(folder, tmp_path / "copy", swap))), text_ids(70))
    wanted = expected(tiny.model(**ODD), text_ids(70))
    assert np.std(logits - wanted) < ERRORS[precision] * np.std(wanted)


def test_an_operator_that_is_not_known_to_be_exact_is_probed(tmp_path):
    source = tiny.checkpoint(tmp_path / "model", "gemma2", head_dim=16, sliding_window=70, vocab_size=515)
    export_bundle(source, tmp_path / "bundle", providers="cpu", precision="int8")
    model = load(tmp_path / "bundle", slots=3, reproducible=True, cache_dir=tmp_path)
    assert (tmp_path / "widths").exists() and model.padding == Padding()
    assert_cuts_agree(model, 512)


@pytest.mark.parametrize("paged", [True, False])
@pytest.mark.parametrize("length", [1, 31, 32, 45])
def test_a_copied_prefix_may_end_inside_a_panel_of_keys(tiny_int8_bundle, length, paged):
    cache = ModelCache(load(tiny_int8_bundle, slots=2, paged_cache=paged))
    ids = text_ids(60)
    first = cache.open(None, ids)
    whole = all_logits(cache.forward([SequenceInput(first.slot, 0, ids, 60)]).wait())
    cache.commit(first, 60, partial=True)
    second = cache.open(None, ids[: length + 1])
    assert second.tokens == ids[:length]
    rest = cache.forward([SequenceInput(second.slot, length, ids[length:], 60 - length)]).wait()
    assert (all_logits(rest) == whole[length:]).all()


@pytest.fixture(params=["missing", "broken", "old processor"])
def cause(request, monkeypatch, tmp_path):
    """Takes the kernel away, and gives a part of the reason that a user must be told."""
    if request.param == "old processor":
        monkeypatch.setattr(kernels, "variants", lambda _: ["reference"])
        return "neither AVX2"
    if request.param == "broken":
        (tmp_path / kernels.library_path().name).write_text("no library")
    monkeypatch.setattr(kernels, "__path__", [str(tmp_path)])
    return {"missing": "was not built", "broken": "does not load"}[request.param]


def test_without_the_kernel_the_engine_warns_and_gives_the_same_text(tiny_bundle, request, cause, caplog):
    with caplog.at_level(logging.WARNING), Engine.load(tiny_bundle) as engine:
        assert engine.kernel is None and engine.reproducible
        prompt = text_ids(10)
        (token,) = engine.generate(prompt, max_tokens=1).token_ids
    assert token == expected(tiny.model(), prompt)[-1].argmax()
    assert "without specdec's CPU kernel" in caplog.text and cause in caplog.text

    report = json.loads(CliRunner().invoke(main, ["doctor", "--json"]).stdout)
    (finding,) = (finding for finding in report["findings"] if finding["check"] == "kernel")
    assert finding["status"] == "warning" and cause in finding["summary"]


@pytest.mark.parametrize(
    ("kernel", "status", "words"),
    [("reference", "ok", "(reference kernel)"), ("off", "warning", "without specdec's kernel")],
)
def test_doctor_and_bench_say_what_runs(tiny_bundle, monkeypatch, kernel, status, words):
    monkeypatch.setenv("SPECDEC_KERNEL", kernel)
    bench = ["bench", str(tiny_bundle), "--mode=off", "--task=chat", "--max-tokens=2"]
    assert words in CliRunner().invoke(main, bench).stdout
    report = json.loads(
        CliRunner().invoke(main, ["doctor", "--json", str(tiny_bundle), "--max-context=80"]).stdout
    )
    assert [f["status"] for f in report["findings"] if "kernel" in f["check"]] == [status] * 3


def test_an_unknown_variant_is_refused_with_the_choices(tiny_bundle, monkeypatch):
    monkeypatch.setenv("SPECDEC_KERNEL", "mmx")
    with pytest.raises(
        ProviderError, match=r"SPECDEC_KERNEL is 'mmx', but this processor runs .*reference, or off"
    ):
        Engine.load(tiny_bundle)


def edited(folder, destination, edit):
    def change(copy, entry):
        path = copy / entry.variants[0].graph
        model = onnx.load(path, load_external_data=False)
        edit(model)
        path.write_bytes(model.SerializeToString())

    return altered(folder, destination, change)


def test_a_damaged_graph_is_a_bundle_error(tiny_int8_bundle, tmp_path):
    def swap_weights(model):
        first, *_, head = (node for node in model.graph.node if node.op_type == "Linear")
        head.input[1] = first.input[1]

    with pytest.raises(BundleError, match=r"damaged: .*specdec\.Linear: the scales do not fit"):
        Engine.load(edited(tiny_int8_bundle, tmp_path / "copy", swap_weights))


def test_a_function_cannot_read_a_file_that_the_manifest_does_not_list(tiny_int8_bundle, tmp_path):
    def point_elsewhere(model):
        tensor = next(node for node in model.functions[0].node if node.op_type == "Constant").attribute[0].t
        onnx.external_data_helper.set_external_data(tensor, "other.bin")

    with pytest.raises(BundleError, match=r"reads weights from 'other\.bin'"):
        Engine.load(edited(tiny_int8_bundle, tmp_path / "copy", point_elsewhere))
