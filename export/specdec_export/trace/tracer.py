"""Traces transformers' own forward pass through Optimum, with a placeholder node for each part.

No weight is loaded, so this costs the same for any size of model. The trace holds what lies between the
parts: residuals, multipliers and soft caps. graph/lower.py turns it into the graph of each provider.
"""

import warnings
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import torch
from optimum.exporters.onnx import OnnxConfig, export
from optimum.utils import NormalizedConfig

from specdec_export.checkpoint.model import Checkpoint
from specdec_export.trace.parts import PLACEHOLDER, Attention, Part


def trace(checkpoint: Checkpoint, parts: dict[str, Part], scratch: Path) -> onnx.GraphProto:
    model = checkpoint.empty_model()
    for path, part in parts.items():
        module = model.get_submodule(path)
        for held in (module._parameters, module._buffers, module._modules):
            held.clear()
        module.forward = partial(
            _placeholder_forward, path, model.config.hidden_size, isinstance(part, Attention)
        )
    file = scratch / "trace.onnx"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they concern masks and rotary tables, which no placeholder reads
        export(
            _LogitsOnly(model),
            _TraceConfig(model.config, task="text-generation"),
            file,
            do_constant_folding=False,
            disable_dynamic_axes_fix=True,
        )
    return onnx.load(file).graph


def _placeholder_forward(path: str, width: int, is_attention: bool, /, *inputs: Any, **named: Any) -> Any:
    result = _Placeholder.apply(inputs[0] if inputs else named["hidden_states"], path, width)
    return (result, None) if is_attention else result


class _Placeholder(torch.autograd.Function):
    """Returns zeros, and is exported as one node that names the module which it replaces."""

    @staticmethod
    def forward(context: Any, x: Any, path: str, width: int) -> Any:
        return torch.zeros(*x.shape[:2], width)

    @staticmethod
    def symbolic(graph: Any, x: Any, path: str, width: int) -> Any:
        node = graph.op(f"specdec::{PLACEHOLDER}", x, path_s=path)
        return node.setType(x.type().with_dtype(torch.float32).with_sizes([1, None, width]))


class _LogitsOnly(torch.nn.Module):
    """Wraps the model to take ids and positions, and return only the logits."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.config = model.config

    def forward(self, input_ids: Any, position_ids: Any) -> dict[str, Any]:
        # A ready mask, [1, 1, T, T], keeps transformers from building one.
        mask = torch.zeros(1, 1, 2, 2)
        output = self.model(input_ids, attention_mask=mask, position_ids=position_ids, use_cache=False)
        return {"logits": output.logits}


class _TraceConfig(OnnxConfig):
    """Tells Optimum the inputs of `_LogitsOnly`."""

    NORMALIZED_CONFIG_CLASS = NormalizedConfig

    @property
    def inputs(self) -> dict[str, dict[int, str]]:
        return {"input_ids": {1: "tokens"}, "position_ids": {1: "tokens"}}

    def generate_dummy_inputs(self, framework: str = "pt", **shapes: int) -> dict[str, Any]:
        return {name: torch.arange(2)[None] for name in self.inputs}
