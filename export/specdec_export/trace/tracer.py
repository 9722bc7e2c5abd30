"""Traces transformers' own forward pass, with a placeholder node for each part.

No matrix is loaded, so this costs the same for any size of model. The trace holds what lies between the
parts: residuals, multipliers and soft caps. graph/lower.py turns it into the graph of each provider.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
import torch

from specdec_export.checkpoint.model import Checkpoint
from specdec_export.trace.modules import recognise
from specdec_export.trace.parts import Part
from specdec_export.trace.placeholders import export_trace, replace_with_placeholder
from specdec_export.trace.rehearsal import is_rotary

_INPUTS = ("input_ids", "position_ids")


def trace(
    checkpoint: Checkpoint, parts: dict[str, Part], scratch: Path, buffers: Mapping[str, Any] | None = None
) -> onnx.GraphProto:
    """`buffers` are the checkpoint's values for those of the model, such as a factor for each layer."""
    model = checkpoint.empty_model()
    for name in checkpoint.buffer_names:  # as a plain attribute, a buffer is traced as a constant
        path, _, kind = name.rpartition(".")
        default = model.get_submodule(path)._buffers.pop(kind)
        setattr(model.get_submodule(path), kind, (buffers or {}).get(name, default))
    results = recognise(checkpoint).results
    for path, part in parts.items():
        replace_with_placeholder(model.get_submodule(path), path, part, results[path])
    return export_trace(_LogitsOnly(model), {name: torch.arange(2)[None] for name in _INPUTS}, scratch)


class _LogitsOnly(torch.nn.Module):
    """Wraps the model to take ids and positions, and return only the logits."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.config = model.config
        for module in model.modules():
            if is_rotary(module):  # Llama 4's is complex, which ONNX lacks
                module.forward = _no_angles

    def forward(self, input_ids: Any, position_ids: Any) -> dict[str, Any]:
        # A ready mask, [1, 1, T, T], keeps transformers from building one.
        mask = torch.zeros(1, 1, 2, 2)
        output = self.model(input_ids, attention_mask=mask, position_ids=position_ids, use_cache=False)
        return {"logits": output.logits}


def _no_angles(*_: Any, **__: Any) -> tuple[Any, Any]:
    return torch.zeros(1, 2, 1), torch.zeros(1, 2, 1)
