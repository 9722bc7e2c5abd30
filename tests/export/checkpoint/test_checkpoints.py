"""Checkpoints as people have them, and those that must be refused."""

import json
import shutil
from pathlib import Path
from typing import Any

import huggingface_hub.errors
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
from exported import decoder, drive, expected, text_ids
from specdec.bundle.pack import pack
from specdec.errors import BundleError
from specdec_export import export_bundle
from specdec_export.checkpoint.configuration import make_config
from specdec_export.checkpoint.model import Checkpoint
from specdec_export.checkpoint.source import Source


def assert_exports_as(model: Any, source: Path, **options: Any) -> None:
    bundle = source.with_name("bundle")
    export_bundle(source, bundle, **{"providers": "cpu", "precision": "fp32", "max_context": 64} | options)
    with decoder(bundle) as ours:
        np.testing.assert_allclose(drive(ours, text_ids(48)), expected(model, text_ids(48)), atol=5e-4)


def edit(path: Path, *, drop: tuple[str, ...] = (), **fields: Any) -> None:
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(kept | fields))


@pytest.fixture
def source(tiny_bundle: Path, tmp_path: Path) -> Path:
    return shutil.copytree(tiny_bundle.parent / "target", tmp_path / "model")


def test_sharded_bf16(tmp_path: Path) -> None:
    source = tiny.save(tmp_path / "model", tiny.model().to(torch.bfloat16), max_shard_size="60KB")
    shards = sorted(source.glob("model-*.safetensors"))
    assert len(shards) > 2
    rounded = tiny.model()
    for parameter in rounded.parameters():
        parameter.data = parameter.data.bfloat16().float()
    assert_exports_as(rounded, source)
    shards[1].unlink()
    with pytest.raises(BundleError, match=f"{shards[1].name}.* is missing"):
        export_bundle(source, tmp_path / "other")


def test_pickle_only_when_asked_for(tmp_path: Path) -> None:
    source = tiny.save(tmp_path / "model", tiny.model(), safe_serialization=False)
    with pytest.raises(BundleError, match="--allow-pickle"):
        export_bundle(source, tmp_path / "bundle")
    assert_exports_as(tiny.model(), source, allow_pickle=True)


LINEAR = {"rope_type": "linear", "factor": 8.0}
LONG = {"short_factor": [1.0] * 8, "long_factor": [1.0 + i for i in range(8)]}
VERSION_5 = {
    "llama": ({"rope_theta": 500.0, "rope_scaling": LINEAR}, {"rope_theta": 500.0, **LINEAR}),
    "gpt_neox": (
        {"rotary_emb_base": 500, "rotary_pct": 0.5, "intermediate_size": 128},
        {"rope_type": "default", "rope_theta": 500, "partial_rotary_factor": 0.5},
    ),
    "gemma3_text": (
        {
            "rope_theta": 5e4,
            "rope_local_base_freq": 50.0,
            "rope_scaling": LINEAR,
            "head_dim": 16,
            "query_pre_attn_scalar": 16,
            "sliding_window": 12,
            "layer_types": ["sliding_attention", "full_attention"],
        },
        {
            "full_attention": {"rope_theta": 5e4, **LINEAR},
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        },
    ),
    "phi3": (
        {"original_max_position_embeddings": 32, "rope_scaling": {"type": "longrope", **LONG}},
        {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 32, **LONG},
    ),
}


@pytest.mark.parametrize("model_type", VERSION_5)
def test_a_configuration_of_transformers_5(model_type: str, tmp_path: Path) -> None:
    fields, rope = VERSION_5[model_type]
    model = tiny.model(model_type, **fields)
    source = tiny.save(tmp_path / "model", model)
    gone = (
        "rope_theta",
        "rope_scaling",
        "rope_local_base_freq",
        "rotary_emb_base",
        "rotary_pct",
        "partial_rotary_factor",
    )
    edit(source / "config.json", drop=gone, rope_parameters=rope, transformers_version="5.0.0")
    edit(source / "tokenizer_config.json", tokenizer_class="TokenizersBackend")
    assert_exports_as(model, source, long_rope=model_type == "phi3")


@pytest.mark.parametrize("model_type", ["phi3", "llama"])
@pytest.mark.parametrize(
    ("given", "scale"),
    [({}, 1.8**0.5), ({"factor": 2.0}, 1.2**0.5), ({"factor": 2.0, "attention_factor": 1.5}, 1.5)],
)
def test_longrope_keeps_the_scale_that_transformers_5_gives_it(
    model_type: str, given: dict, scale: float, tmp_path: Path
) -> None:
    source = tiny.checkpoint(tmp_path / "model", model_type, original_max_position_embeddings=32)
    rope = VERSION_5["phi3"][1] | given
    edit(source / "config.json", drop=("rope_theta", "rope_scaling"), rope_parameters=rope)
    checkpoint = Checkpoint(Source.find(source))
    for model in (checkpoint.empty_model(), checkpoint.load_reference()):
        assert model.model.rotary_emb.attention_scaling == pytest.approx(scale)


@tiny.needs_optimum
def test_no_other_rotary_setting_of_transformers_5_is_lost() -> None:
    plain = {"rope_type": "default", "rope_theta": 50.0}
    assert make_config("model", {"model_type": "gpt_oss", "rope_parameters": plain}).rope_scaling is None
    rope = {"full_attention": plain, "sliding_attention": plain | LINEAR}
    with pytest.raises(BundleError, match=r"'sliding_attention\.rope_type'.*export-latest"):
        make_config("model", {"model_type": "gemma3_text", "rope_parameters": rope})


@pytest.mark.parametrize("model_type", ["llama", pytest.param("gptj", marks=tiny.needs_optimum)])
def test_a_stored_head_overrules_a_configuration_that_ties_it(
    model_type: str, tmp_path: Path, caplog: pytest.LogCaptureFixture
) -> None:
    model = tiny.model(model_type, **({"rotary_dim": 8} if model_type == "gptj" else {}))
    source = tiny.save(tmp_path / "model", model)
    edit(source / "config.json", tie_word_embeddings=True)
    assert_exports_as(model, source)
    assert "The stored head is used" in caplog.text


@tiny.needs_optimum
@pytest.mark.filterwarnings("ignore")  # the tracer's
def test_an_optimum_graph_keeps_the_cap_on_attention_or_is_not_packed(tmp_path: Path) -> None:
    from optimum.exporters.onnx import onnx_export_from_model

    model = tiny.model("gemma2", head_dim=12, query_pre_attn_scalar=12, attn_logit_softcapping=2.0)
    assert_exports_as(model, tiny.save(tmp_path / "model", model))

    model.set_attn_implementation("sdpa")  # as optimum-cli loads it
    onnx_export_from_model(model, tmp_path / "onnx", task="text-generation-with-past", do_validation=False)
    with pytest.raises(BundleError, match=r"lacks the soft cap .*attn_logit_softcapping"):
        pack(tmp_path / "onnx", tmp_path / "packed")


def store(source: Path, tensors: dict[str, torch.Tensor]) -> None:
    file = source / "model.safetensors"
    save_file({name: t.clone() for name, t in load_file(file).items()} | tensors, file, {"format": "pt"})


def test_a_stored_layer_with_no_place_stops_the_export(source: Path) -> None:
    edit(source / "config.json", num_hidden_layers=1)
    with pytest.raises(BundleError, match=r"no place for: 'model.layers.1.input_layernorm.weight'.*6 more"):
        export_bundle(source, source.with_name("bundle"), providers="cpu")
    assert not source.with_name("bundle").exists()


@pytest.mark.parametrize(
    ("model_type", "layer"),
    [
        ("llama", "model.layers.0.self_attn"),
        pytest.param("gptj", "transformer.h.0.attn", marks=tiny.needs_optimum),
    ],
)
def test_so_does_a_stored_bias(model_type: str, layer: str, tmp_path: Path) -> None:
    source = tiny.checkpoint(tmp_path / "model", model_type)
    store(source, {f"{layer}.q_proj.bias": torch.ones(64)})
    with pytest.raises(BundleError, match=r"no place for: .*q_proj\.bias"):
        export_bundle(source, tmp_path / "bundle", providers="cpu")


def test_tensors_that_change_no_logit_are_left_out(source: Path) -> None:
    names = (
        "model.rotary_emb.inv_freq",
        "v_head.summary.weight",
        "vision_tower.proj.weight",
        "mtp.norm.weight",
    )
    names += ("model.layers.2.enorm.weight", "model.layers.2.self_attn.q_proj.weight")  # half an MTP layer
    store(source, {name: torch.ones(8) for name in names})
    store(source, {"model.layers.0.self_attn.q_proj.bias": torch.zeros(64)})
    assert_exports_as(tiny.model(), source)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            {"model_type": "llama", "quantization_config": {"quant_method": "gptq"}},
            "already quantised.*original",
        ),
        ({"model_type": "t5", "is_encoder_decoder": True}, "encoder-decoder"),
        ({"model_type": "bart"}, "encoder-decoder"),
        ({"model_type": "mamba"}, "recurrent state"),
        ({"model_type": "rwkv"}, "RwkvSelfAttention"),
        ({"model_type": "jamba"}, "recurrent state"),
        ({"model_type": "newer", "layer_types": ["linear_attention", "full_attention"]}, "is unknown"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "left to right"),
        ({"model_type": "vit"}, "left to right"),
        ({"model_type": "llava", "text_config": {"model_type": "llama"}}, "Save its language model"),
        ({"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}, "code of its own"),
        ({"model_type": "ctrl", "n_layer": 1}, "Optimum has no decoder"),
        ({"model_type": "llama", "hidden_size": "wide"}, "config.json"),
        ({"model_type": "llama", "num_hidden_layers": 0}, "config.json"),
        ({"model_type": "llama", "num_hidden_layers": 1, "max_position_embeddings": "many"}, "config.json"),
        ({"model_type": "gemma3_text", "rope_parameters": {"sliding_attention": 3}}, "config.json"),
        ({"layers": 3}, "architecture None"),
        ({}, "no config.json"),
    ],
)
def test_refused_from_the_configuration_alone(config: dict, message: str, tmp_path: Path) -> None:
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(BundleError, match=message):
        export_bundle(tmp_path, tmp_path / "out" / "bundle")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("cut", "cut short"),
        ("missing", "lacks the weight 'model.norm.weight'"),
        ("shape", "has the shape"),
        ("int8", "already quantised"),
        ("no tokenizer", "has no tokenizer"),
    ],
)
def test_a_damaged_checkpoint_is_named(damage: str, message: str, source: Path, tmp_path: Path) -> None:
    file = source / "model.safetensors"
    weights = {
        name: tensor.clone() for name, tensor in load_file(file).items() if name != "model.norm.weight"
    }
    if damage == "cut":
        file.write_bytes(file.read_bytes()[:-100])
    elif damage == "no tokenizer":
        (source / "tokenizer.json").unlink()
    else:
        norm = {"shape": torch.ones(3), "int8": torch.ones(64, dtype=torch.int8)}.get(damage)
        save_file(weights | ({} if norm is None else {"model.norm.weight": norm}), file)
    with pytest.raises(BundleError, match=message):
        export_bundle(source, tmp_path / "bundle")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (huggingface_hub.errors.GatedRepoError, "is gated.*HF_TOKEN"),
        (huggingface_hub.errors.RepositoryNotFoundError, "neither a folder nor a model"),
        (huggingface_hub.errors.RevisionNotFoundError, "no revision 'v2'"),
        (huggingface_hub.errors.LocalEntryNotFoundError, "the network"),
    ],
)
def test_what_the_hub_refuses(
    error: type, message: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    def refuse(*_: Any, **__: Any) -> None:
        raise error("refused")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(BundleError, match=message):
        export_bundle("owner/model", tmp_path / "bundle", revision="v2")


def test_a_draft_with_another_tokenizer_brings_it_along(
    tiny_bundle: Path, tmp_path: Path, caplog: pytest.LogCaptureFixture
) -> None:
    assert not (tiny_bundle / "draft-tokenizer").exists()
    bundle = tiny.bundle(tmp_path, draft={"tokenizer_size": 400, "vocab_size": 400}, max_context=64)
    draft = json.loads((bundle / "specdec.json").read_text())["draft"]
    assert (draft["tokenizer"], draft["vocab_size"]) == ("draft-tokenizer", 400)
    assert "another tokenizer" in caplog.text


def test_a_tokenizer_without_tokenizer_json_is_converted(source: Path) -> None:
    tiny.tokenizer().backend_tokenizer.model.save(str(source))
    (source / "tokenizer.json").unlink()
    edit(source / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert_exports_as(tiny.model(), source)
    assert (source.with_name("bundle") / "tokenizer/chat_template.jinja").read_text() == tiny.CHAT_TEMPLATE


def test_generation_settings_reach_the_manifest(source: Path, tmp_path: Path) -> None:
    edit(source / "generation_config.json", eos_token_id=[2, 0], do_sample=True, temperature=0.6)
    manifest = export_bundle(source, tmp_path / "bundle", providers="cpu", max_context=32)
    assert (manifest.end_tokens, manifest.sampling.temperature) == ((2, 0), 0.6)
    assert (manifest.target.source, manifest.target.context_length) == ("model", 32)
    assert str(tmp_path) not in (tmp_path / "bundle/specdec.json").read_text()


@pytest.mark.hub
def test_smollm2_matches_transformers(smollm2_bundle: Path) -> None:
    target = json.loads((smollm2_bundle / "specdec.json").read_text())["target"]
    assert len(target["revision"]) == 40
    assert target["variants"][0]["check"]["max_difference"] < 0.002
    assert len(np.load(smollm2_bundle / target["reference"])["token_ids"]) >= 400
