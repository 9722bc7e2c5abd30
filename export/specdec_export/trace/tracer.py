"""Traces transformers' own forward pass, with a placeholder node for each part.

No matrix is loaded, so this costs the same for any size of model. The trace holds what lies between the
parts: residuals, multipliers and soft caps. graph/lower.py turns it into the graph of each provider.
"""

import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import torch

from specdec_export.checkpoint.model import Checkpoint
from specdec_export.plan.extras import has_transformers_5
from specdec_export.trace.parts import PLACEHOLDER, Attention, Embedding, Experts, Linear, Norm, Part

_INPUTS = ("input_ids", "position_ids")
_OPSET = 20


def trace(
    checkpoint: Checkpoint, parts: dict[str, Part], scratch: Path, buffers: Mapping[str, Any] | None = None
) -> onnx.GraphProto:
    """`buffers` are the checkpoint's values for those of the model, such as a factor for each layer."""
    model = checkpoint.empty_model()
    for name in checkpoint.buffer_names:  # as a plain attribute, a buffer is traced as a constant
        path, _, kind = name.rpartition(".")
        default = model.get_submodule(path)._buffers.pop(kind)
        setattr(model.get_submodule(path), kind, (buffers or {}).get(name, default))
    for path, part in parts.items():
        module = model.get_submodule(path)
        results = _results(checkpoint.config.model_type, path, part)
        for held in (module._parameters, module._buffers, module._modules):
            held.clear()
        module.weight = torch.zeros(1)  # a model may ask for its device
        module.forward = partial(_placeholder_forward, path, part, results)
    file = scratch / "trace.onnx"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they concern masks and rotary tables, which no placeholder reads
        (_export_with_torch if has_transformers_5() else _export_with_optimum)(_LogitsOnly(model), file)
    return onnx.load(file).graph


def _export_with_torch(model: Any, file: Path) -> None:
    torch.onnx.export(
        model,
        tuple(_example_inputs().values()),
        file,
        input_names=list(_INPUTS),
        output_names=["logits"],
        dynamic_axes={name: {1: "tokens"} for name in _INPUTS},
        opset_version=_OPSET,
        do_constant_folding=False,
        dynamo=False,
    )


def _export_with_optimum(model: Any, file: Path) -> None:
    from optimum.exporters.onnx import OnnxConfig, export
    from optimum.utils import NormalizedConfig

    class TraceConfig(OnnxConfig):
        NORMALIZED_CONFIG_CLASS = NormalizedConfig

        @property
        def inputs(self) -> dict[str, dict[int, str]]:
            return {name: {1: "tokens"} for name in _INPUTS}

        def generate_dummy_inputs(self, framework: str = "pt", **shapes: int) -> dict[str, Any]:
            return _example_inputs()

    config = TraceConfig(model.config, task="text-generation")
    export(model, config, file, do_constant_folding=False, disable_dynamic_axes_fix=True)


def _example_inputs() -> dict[str, Any]:
    return {name: torch.arange(2)[None] for name in _INPUTS}


def _results(model_type: str, path: str, part: Part) -> tuple[bool, ...]:
    """The tuple that the layer expects of this module, with True for the hidden states. Or empty."""
    if isinstance(part, Norm) and path.endswith(".router"):  # the experts get its result as their weights
        return False, True, False
    gives_scores = model_type in ("gpt_oss", "llama4_text") or (
        model_type in ("mixtral", "granitemoe") and not has_transformers_5()
    )
    return (
        (True, False) if isinstance(part, Attention) or (isinstance(part, Experts) and gives_scores) else ()
    )


def _placeholder_forward(
    path: str, part: Part, results: tuple[bool, ...], /, *inputs: Any, **named: Any
) -> Any:
    x = inputs[0] if inputs else named["hidden_states"]
    shape = [*x.shape, part.shape[1]] if isinstance(part, Embedding) else list(x.shape)
    if isinstance(part, Linear):
        shape[-1] = part.shape[0]
    others = [value for value in inputs[1:] if value is not None] if isinstance(part, Experts) else []
    result = _Placeholder.apply(path, tuple(map(int, shape)), x, *others)
    return tuple(result if used else None for used in results) or result


class _Placeholder(torch.autograd.Function):
    """Returns zeros, and is exported as one node that names the module which it replaces."""

    @staticmethod
    def forward(context: Any, path: str, shape: tuple[int, ...], *inputs: Any) -> Any:
        return torch.zeros(shape)

    @staticmethod
    def symbolic(graph: Any, path: str, shape: tuple[int, ...], *inputs: Any) -> Any:
        node = graph.op(f"specdec::{PLACEHOLDER}", *inputs, path_s=path)
        sizes = [*[None] * (len(shape) - 1), shape[-1]]
        return node.setType(inputs[0].type().with_dtype(torch.float32).with_sizes(sizes))


class _LogitsOnly(torch.nn.Module):
    """Wraps the model to take ids and positions, and return only the logits."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.config = model.config
        for module in model.modules():
            if "Rotary" in type(module).__name__:  # Llama 4's is complex, which ONNX lacks
                module.forward = _no_angles

    def forward(self, input_ids: Any, position_ids: Any) -> dict[str, Any]:
        # A ready mask, [1, 1, T, T], keeps transformers from building one.
        mask = torch.zeros(1, 1, 2, 2)
        output = self.model(input_ids, attention_mask=mask, position_ids=position_ids, use_cache=False)
        return {"logits": output.logits}


def _no_angles(*_: Any, **__: Any) -> tuple[Any, Any]:
    return torch.zeros(1, 2, 1), torch.zeros(1, 2, 1)
