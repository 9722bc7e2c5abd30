"""Adapters as PEFT saves them, and the check that one reads as the model that was trained."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch

import tiny
from exported import expected, text_ids
from specdec_export.check.reference import reference_logits
from specdec_export.checkpoint.model import Checkpoint
from specdec_export.checkpoint.source import Source


def train(folder: Path, model: Any, **lora: Any) -> Any:
    """Save `model` in `folder`/base, and an adapter that has moved off its start in `folder`/adapter."""
    tiny.save(folder / "base", model)
    return adapt(folder, model, **lora)


def adapt(folder: Path, model: Any, **lora: Any) -> Any:
    """The same for a base model that is saved already."""
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **lora)).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.peft_config["default"].base_model_name_or_path = str(folder / "base")
    adapted.save_pretrained(folder / "adapter")
    return adapted


def edit(adapter: Path, **fields: Any) -> None:
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def assert_reads_as(model: Any, adapter: Path) -> None:
    """Both the merged weights and the self-check's reference give the logits of `model`."""
    checkpoint, ids = Checkpoint(Source.find(adapter)), text_ids(24)
    checkpoint.check_weights()
    np.testing.assert_allclose(reference_logits(checkpoint, ids), expected(model, ids), atol=5e-4)
    merged = checkpoint.empty_model()
    merged.load_state_dict({name: checkpoint.read(name) for name in checkpoint.shapes}, assign=True)
    np.testing.assert_allclose(expected(merged, ids), expected(model, ids), atol=5e-4)
    np.testing.assert_allclose(expected(checkpoint.load_reference(), ids), expected(model, ids), atol=5e-4)
