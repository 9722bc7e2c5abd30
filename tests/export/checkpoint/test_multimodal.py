"""The text model of a multimodal checkpoint that has no processor. tests/vision has those with one."""

import json
import logging
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import families
import tiny
from exported import decoder, drive, expected, text_ids
from specdec.errors import BundleError
from specdec_export import export_bundle
from specdec_export.checkpoint.model import Checkpoint
from specdec_export.checkpoint.source import Source
from specdec_export.plan.families import TEXT_MODELS

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
_IMAGES = _TOWER | {"image_size": 28, "patch_size": 14}
_QWEN = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}
_LLAMA_4 = dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 16)

CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "gemma4": (
        "gemma4",
        {
            "vision_config": _TOWER | {"num_key_value_heads": 1, "position_embedding_size": 4},
            "audio_config": {"hidden_size": 16, "num_hidden_layers": 1, "output_proj_dims": 16},
        },
    ),
    "llama4": ("llama4", {"vision_config": _IMAGES | _LLAMA_4}),
    "mistral3": (
        "mistral",
        {"vision_config": _IMAGES | {"model_type": "pixtral"}, "tie_word_embeddings": False},
    ),
    "qwen3_5_moe": ("qwen3_5_moe", {"vision_config": _QWEN}),
}
"""The case of the text model, and the rest of the whole one's configuration."""


@pytest.mark.parametrize("model_type", CASES)
def test_the_text_model_is_exported_with_a_notice(
    model_type: str, tmp_path: Path, caplog: pytest.LogCaptureFixture
) -> None:
    from transformers import AutoConfig, AutoModelForImageTextToText

    case, fields = CASES[model_type]
    text = families.model(case, eos_token_id=[2, 0])
    config = AutoConfig.for_model(model_type, text_config=text.config.to_dict(), **fields)
    whole = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    inner = whole.language_model.model if model_type == "llama4" else whole.model.language_model
    inner.load_state_dict(text.model.state_dict())
    whole.get_output_embeddings().load_state_dict(text.lm_head.state_dict())
    source = tiny.save(tmp_path / "model", whole)
    (source / "generation_config.json").unlink()
    saved = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(saved | {"eos_token_id": None}))

    caplog.set_level(logging.INFO, "specdec.export")
    manifest = export_bundle(source, tmp_path / "bundle", providers="cpu", precision="fp32", max_context=64)
    (warning,) = (r.message for r in caplog.records if r.levelno > logging.INFO and "specdec" in r.name)
    assert "images are left out" in warning and "for images or sound are left out" in caplog.text
    assert (manifest.target.architecture, manifest.end_tokens) == (TEXT_MODELS[model_type], (2, 0))
    with decoder(tmp_path / "bundle") as ours:
        np.testing.assert_allclose(drive(ours, text_ids(48)), expected(whole, text_ids(48)), atol=5e-4)


def test_gemma4_may_store_keys_for_the_layers_that_share_them(tmp_path: Path) -> None:
    """The published checkpoints do, and `save_pretrained` does not."""
    text = families.model("gemma4")
    source = tiny.save(tmp_path / "model", text)
    stored = load_file(source / "model.safetensors")
    last = text.config.num_hidden_layers - 1
    for name in ("k_proj", "v_proj", "k_norm"):
        stored[f"model.layers.{last}.self_attn.{name}.weight"] = stored["model.norm.weight"].clone()

    def check() -> None:
        published = {key.replace("model.", "model.language_model.", 1): stored[key] for key in stored}
        save_file(published, source / "model.safetensors")
        Checkpoint(Source.find(source)).check_weights()

    check()
    stored[f"model.layers.{last}.self_attn.x_proj.weight"] = stored["model.norm.weight"].clone()
    with pytest.raises(BundleError, match="no place for"):
        check()
