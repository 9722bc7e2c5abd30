"""Heads as their authors save them: what is recognised, shared, checked and refused."""

import json
import logging

import numpy as np
import pytest

import heads
import tiny
from exported import text_ids
from specdec import BundleError, Engine
from specdec.bundle import Bundle
from specdec_export import export_bundle
from specdec_export.api import plan_jobs
from specdec_export.dry_run import report


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return heads.target(tmp_path_factory.mktemp("heads") / "target")


@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_a_head_is_quantised_and_checked_like_its_target(target, tmp_path, kind):
    head = getattr(heads, kind)(tmp_path / "head")
    options = {"providers": ["cpu", "cuda"], "precision": ["cpu=int8", "cuda=fp16"]}
    manifest = export_bundle(target, tmp_path / "bundle", draft=head, **options)
    assert (manifest.format, manifest.draft, manifest.head.kind) == (2, None, kind)
    assert Bundle.open(tmp_path / "bundle").manifest == manifest
    cpu, cuda = manifest.head.model.variants
    assert (cpu.precision, cuda.precision) == ("int8", "fp16")
    assert 0 < cuda.check.kl < cpu.check.kl < 0.02

    import onnx

    def stored(file):
        graph = onnx.load(tmp_path / "bundle/target/cpu-int8" / file, load_external_data=False).graph
        return {
            tensor.name: str(tensor.external_data) for tensor in graph.initializer if tensor.external_data
        }

    shared = {name.split(".")[-2] for name, _ in stored("head.onnx").items() & stored("model.onnx").items()}
    assert shared - {"rotary_emb"} == ({"embed_tokens", "lm_head"} if kind == "dflash" else {"embed_tokens"})


def test_glms_last_layer_becomes_the_head_unasked(tmp_path, caplog):
    folder = heads.glm_with_mtp(tmp_path / "target")
    manifest = export_bundle(folder, tmp_path / "bundle", providers="cpu", precision="fp32")
    assert (manifest.head.kind, manifest.head.model.variants[0].check.status) == ("mtp", "passed")
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    with Engine.load(tmp_path / "bundle", threads=1) as engine:
        assert engine.generate(text_ids(9), max_tokens=6, speculate="head", draft_tokens=2).stats.drafted


def test_an_incomplete_prediction_layer_is_reported_and_left_out(tmp_path, caplog):
    folder = tiny.checkpoint(tmp_path / "target", "qwen3")
    heads.add_tensors(folder, heads.random_weights({"mtp.fc": (64, 128)}))
    caplog.set_level("INFO", "specdec.export")
    assert export_bundle(folder, tmp_path / "bundle", providers="cpu", precision="fp32").head is None
    assert "incomplete" in caplog.text and "'mtp.fc.weight'" in caplog.text


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"hidden_size": 96}, {}, "hidden size is 96, not 64"),
        ({"vocab_size": 600}, {}, "vocabulary is 600, not 512"),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [2, 9, 20]}}, {}, r"\[2, 9, 20\] of 4"),
        ({"speculators_model_type": "medusa"}, {}, "'medusa', which specdec does not run"),
        ({"hidden_size": 96, "speculators_config": {"verifier": {"name_or_path": "a/b"}}}, {}, "for 'a/b'"),
        ({"dflash_config": {}}, {}, "lacks a field"),
        ({"architectures": ["PEagleDraftModel"], "mask_token_id": 5}, {}, "lacks .*norm_before_residual"),
        ({"architectures": ["Gemma4DSparkModel"]}, {}, "dspark with Gemma 4's layers"),
        ({"dflash_config": {"projector_type": "domino"}}, {}, "'domino', which specdec does not run"),
        ({"dflash_config": {"attention_value_scale": 0.5}}, {}, "'attention_value_scale' = 0.5"),
        ({"eagle_config": {"use_last_layernorm": False}}, {}, "'use_last_layernorm' = False"),
        ({}, {"draft_precision": "int4"}, "takes the target's precision"),
        ({}, {"providers": "tensorrt"}, "cannot run on tensorrt"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_before_its_weights_are_read(
    target, tmp_path, fields, options, message
):
    head = heads.eagle3(tmp_path / "head", **fields)
    (head / "model.safetensors").unlink()
    with pytest.raises(BundleError, match=message):
        export_bundle(target, tmp_path / "bundle", draft=head, **options)


def test_a_map_that_leaves_the_vocabulary_is_refused(target, tmp_path):
    head = heads.eagle3(tmp_path / "head")
    heads.add_tensors(head, {"d2t": np.full(heads.DRAFT_VOCAB, tiny.VOCAB_SIZE)})
    with pytest.raises(BundleError, match="does not map into the target's vocabulary"):
        export_bundle(target, tmp_path / "bundle", draft=head, providers="cpu")


def test_a_hub_model_refuses_a_head_of_its_shape_that_names_another(target, tmp_path, monkeypatch):
    import dataclasses

    from specdec_export.checkpoint.source import Source

    head, find = heads.eagle3(tmp_path / "head"), Source.find
    config = json.loads((head / "config.json").read_text())

    def from_the_hub(name, *arguments, **options):
        source = find(name, *arguments, **options)
        return (
            dataclasses.replace(source, name="mirror/Tiny-1B-FP8", revision="1") if name == target else source
        )

    def plan(made_for):
        verifier = {"speculators_config": {"verifier": {"name_or_path": made_for}}}
        (head / "config.json").write_text(json.dumps(config | verifier))
        return plan_jobs(target, draft=head, providers="cpu")

    monkeypatch.setattr(Source, "find", from_the_hub)
    assert "is supported: eagle3" in report(plan("maker/tiny-1b"), None, False)
    with pytest.raises(BundleError, match="made for 'maker/other-1b', not for 'mirror/Tiny-1B-FP8'"):
        plan("maker/other-1b")


def configured(target, head):
    return plan_jobs(target, draft=head, providers="cpu")[0].head.options


@pytest.mark.parametrize(
    ("fields", "taps"),
    [
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 3]}}, (2, 3, 4)),  # SpecForge
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [2, 3, 4]}}, (2, 3, 4)),  # NVIDIA
        ({"eagle_aux_hidden_state_layer_ids": [1, 2, 3]}, (1, 2, 3)),  # speculators
        ({"target_layer_ids": [-1, 1, 2]}, (0, 2, 3)),  # DeepSpec
        ({"eagle_config": {"use_aux_hidden_state": False}}, (heads.DEPTH + 1,)),
    ],
)
def test_layers_are_numbered_as_each_trainer_numbers_them(target, tmp_path, fields, taps):
    assert configured(target, heads.eagle3(tmp_path / "head", **fields)).taps == taps


@pytest.mark.parametrize(
    ("fields", "scale"),
    [({}, 8), ({"input_embedding_scale": 3}, 3), ({"speculators_model_type": "dflash"}, 1)],
)
def test_gemmas_embedding_is_scaled_as_each_trainer_scales_it(tmp_path, fields, scale):
    gemma = heads.target(tmp_path / "target", model_type="gemma3_text")
    assert configured(gemma, heads.dflash(tmp_path / "head", **fields)).embedding_scale == scale


def test_scales_a_cap_and_causal_blocks_reach_the_graph(target, tmp_path):
    fields = {"input_embedding_scale": 3, "output_multiplier": 2, "final_logit_softcapping": 1.5}
    head = heads.dflash(tmp_path / "head", is_causal=True, **fields)
    options = configured(target, head)
    assert (options.logit_scale, options.logit_cap, options.is_causal(None)) == (2, 1.5, True)
    manifest = export_bundle(target, tmp_path / "bundle", draft=head, providers="cpu", precision="fp32")
    assert manifest.head.model.variants[0].check.status == "passed"


def test_a_tensor_that_has_no_place_is_refused_by_name(target, tmp_path):
    head = heads.eagle3(tmp_path / "head")
    heads.add_tensors(head, {"fc.bias": np.ones(heads.SIZE, np.float32)})
    with pytest.raises(BundleError, match=r"no place .* 'fc\.bias'"):
        export_bundle(target, tmp_path / "bundle", draft=head, providers="cpu")
