"""Adapters on experts, routers, recurrent layers and image encoders, against PEFT's own merge."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

import families
import tiny
from adapters import adapt, assert_reads_as, edit, train
from specdec.errors import BundleError
from specdec_export.checkpoint.model import Checkpoint
from specdec_export.checkpoint.source import Source

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
STACKS = ["experts.down_proj", "experts.gate_up_proj"]
SQUARE = {"intermediate_size": 64}
TRAINED = {
    "nested": (
        "gpt_oss",
        SQUARE,
        {
            "target_modules": ["q_proj"],
            "target_parameters": [*STACKS, "down_proj_bias", "router.weight"],
            "rank_pattern": {"gate_up_proj": 2},
        },
    ),
    "inputs first": ("llama4", {}, {"target_modules": ["down_proj"], "target_parameters": STACKS}),
    "all linear": ("qwen3_next", {}, {"target_modules": "all-linear"}),
    "saved": ("lfm2", {}, {"target_modules": ["in_proj", "out_proj"], "modules_to_save": ["conv.conv"]}),
}


@pytest.mark.parametrize("case", TRAINED)
def test_an_adapter_on_experts_or_recurrent_layers_is_the_trained_model(case, tmp_path):
    family, fields, lora = TRAINED[case]
    assert_reads_as(train(tmp_path, families.model(family, **fields), **lora), tmp_path / "adapter")


def test_factors_that_could_lie_either_way_round_are_refused(tmp_path):
    trained = train(
        tmp_path, families.model("gpt_oss", **SQUARE), target_modules=[], target_parameters=STACKS[:1]
    )
    with pytest.raises(BundleError, match="do not say which trained it"):
        assert_reads_as(trained, tmp_path / "adapter")


def modules_of(tensors):
    """Modules that hold these tensors, as some release of transformers would. They cannot be run."""
    root = torch.nn.Module()
    for name, tensor in tensors.items():
        *path, last, kind = name.split(".")
        parent = root
        for step in path:
            if not hasattr(parent, step):
                parent.add_module(step, torch.nn.Module())
            parent = getattr(parent, step)
        if not hasattr(parent, last):
            is_linear = tensor.ndim == 2
            module = torch.nn.Linear(*tensor.shape[::-1], bias=False) if is_linear else torch.nn.Module()
            parent.add_module(last, module)
        setattr(getattr(parent, last), kind, torch.nn.Parameter(tensor.clone()))
    return root


def stacked(tensors):
    """Mixtral's tensors as transformers 5 holds them."""
    result = {key: tensor for key, tensor in tensors.items() if ".experts." not in key}
    for module in {key.partition(".experts.")[0] + ".experts" for key in tensors.keys() - result.keys()}:
        gate, up, down = (
            torch.stack([tensors[f"{module}.{expert}.{piece}.weight"] for expert in range(4)])
            for piece in ("w1", "w3", "w2")
        )
        result[f"{module}.gate_up_proj"] = torch.cat([gate, up], dim=1)
        result[f"{module}.down_proj"] = down
    return {key.replace("block_sparse_moe", "mlp"): tensor for key, tensor in result.items()}


def unstacked(tensors):
    result = {}
    for key, tensor in tensors.items():
        module, _, kind = key.replace(".mlp.", ".block_sparse_moe.").rpartition(".")
        pieces = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}.get(kind)
        if pieces is None:
            result[f"{module}.{kind}"] = tensor
            continue
        for expert, matrix in enumerate(tensor):
            for piece, rows in zip(pieces, matrix.chunk(len(pieces)), strict=True):
                result[f"{module}.{expert}.{piece}.weight"] = rows
    return result


SEPARATE = {"target_modules": ["w3", "0.w2", "gate", "q_proj"], "rank_pattern": {r"1\.w3": 2}}
STACKED = {"target_modules": ["q_proj"], "target_parameters": [*STACKS, "gate.weight"]}
RELEASES = {
    "transformers 4": (False, SEPARATE | {"use_dora": True}, None),
    "transformers 4, pissa": (False, SEPARATE | {"init_lora_weights": "pissa"}, None),
    "transformers 4, saved": (False, {"target_modules": ["w1"], "modules_to_save": ["gate", "w2"]}, None),
    "transformers 5": (True, STACKED | {"alpha_pattern": {"down_proj": 2}}, None),
    "transformers 5, square": (True, {"target_parameters": STACKS[:1]}, None),
    "transformers 5, saved": (True, {"target_modules": ["q_proj"], "modules_to_save": ["experts"]}, None),
    "peft 0.18": (True, STACKED, "0.18.1"),
    "peft 0.18, square": (True, {"target_parameters": STACKS[:1]}, "0.18.1"),
}


@pytest.mark.parametrize("case", RELEASES)
def test_an_adapter_on_experts_is_read_whichever_release_trained_it(case, tmp_path):
    is_stacked, lora, old_peft = RELEASES[case]
    model = families.model("mixtral", **SQUARE)
    tensors = load_file(tiny.save(tmp_path / "base", model) / "model.safetensors")
    modules = modules_of(stacked(tensors) if is_stacked else tensors)
    for module in modules.modules():
        module.is_transposed = bool(old_peft)  # which is how PEFT took every stack until 0.19
    merged = adapt(tmp_path, modules, **lora).merge_and_unload().state_dict()
    if old_peft:
        edit(tmp_path / "adapter", peft_version=old_peft)
    merged = {key: tensor.clone() for key, tensor in unstacked(merged).items()}
    save_file(merged, tiny.save(tmp_path / "merged", model) / "model.safetensors")
    assert_reads_as(type(model).from_pretrained(tmp_path / "merged"), tmp_path / "adapter")

    ours, theirs = (Checkpoint(Source.find(tmp_path / name)) for name in ("adapter", "merged"))
    for name in (name for name, shape in ours.shapes.items() if len(shape) == 3):
        torch.testing.assert_close(ours.read(name, 2), theirs.read(name, 2))


def test_factors_that_target_parameters_does_not_explain_are_refused(tmp_path):
    train(tmp_path, families.model("gpt_oss"), target_modules=[], target_parameters=STACKS)
    edit(tmp_path / "adapter", target_parameters=STACKS[:1])
    with pytest.raises(BundleError, match="do not match its target_parameters"):
        Checkpoint(Source.find(tmp_path / "adapter")).check_weights()


MULTIMODAL = {
    "everywhere": {
        "target_modules": r".*(v_proj|fc1|patch_embedding|position_embedding)",
        "alpha_pattern": {"model.language_model.layers.0.self_attn.v_proj": 30, "fc1": 1},
        "modules_to_save": ["multi_modal_projector"],
        "trainable_token_indices": {"language_model.embed_tokens": [5, 40]},
        "use_dora": True,
    },
    "images only": {
        "target_modules": ["fc2"],
        "target_parameters": ["multi_modal_projector.mm_input_projection_weight"],
    },
    "biases": {"target_modules": ["fc2"], "lora_bias": True},
}


@pytest.mark.parametrize("case", MULTIMODAL)
def test_an_adapter_of_a_multimodal_model_merges_into_its_text_model_and_its_encoder(case, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=families.model("gemma3").config.to_dict(),
        vision_config=sizes | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    whole = AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    base = {name: p.detach().clone() for name, p in whole.named_parameters() if "language_model" not in name}
    trained = train(tmp_path, whole, **MULTIMODAL[case])
    assert_reads_as(trained, tmp_path / "adapter")

    merged = trained.merge_and_unload().state_dict()
    assert any(not torch.equal(tensor, merged[name]) for name, tensor in base.items())
    checkpoint = Checkpoint(Source.find(tmp_path / "adapter"))
    for name, tensor in base.items():
        torch.testing.assert_close(checkpoint.adapt_reference(name, tensor), merged[name])
        for tower in ("vision_tower.", "vision_tower.vision_model."):  # in transformers 5 and 4
            spelling = re.sub(r"vision_tower\.(vision_model\.)?", tower, name)
            torch.testing.assert_close(checkpoint.adapt(spelling, tensor), merged[name])
    checkpoint.check_image_adapter(base)
    with pytest.raises(BundleError, match="fits no weight"):
        checkpoint.check_image_adapter([name for name in base if ".fc" not in name])
