"""Traces a module of transformers through Optimum, with a placeholder node in place of each part."""

import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import torch

from specdec_export.plan.extras import has_transformers_5
from specdec_export.trace.parts import PLACEHOLDER, Embedding, Experts, Linear, Part

_OPSET = 20


def replace_with_placeholder(module: Any, path: str, part: Part, results: tuple[bool, ...]) -> None:
    """`results` is the tuple that the module's caller expects, with True for the hidden states. Or empty."""
    for held in (module._parameters, module._buffers, module._modules):
        held.clear()
    module.weight = torch.zeros(1)  # a model may ask for its device
    module.forward = partial(_placeholder_forward, path, part, results)


def export_trace(model: Any, inputs: Mapping[str, Any], scratch: Path) -> onnx.GraphProto:
    """`inputs` are examples, each [1, tokens, ...]. The model has a `config`, and returns {"logits": ...}."""
    file = scratch / "trace.onnx"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they concern masks and rotary tables, which no placeholder reads
        (_export_with_torch if has_transformers_5() else _export_with_optimum)(model, inputs, file)
    return onnx.load(file).graph


def _export_with_torch(model: Any, examples: Mapping[str, Any], file: Path) -> None:
    torch.onnx.export(
        model,
        tuple(examples.values()),
        file,
        input_names=list(examples),
        output_names=["logits"],
        dynamic_axes={name: {1: "tokens"} for name in examples},
        opset_version=_OPSET,
        do_constant_folding=False,
        dynamo=False,
    )


def _export_with_optimum(model: Any, examples: Mapping[str, Any], file: Path) -> None:
    from optimum.exporters.onnx import OnnxConfig, export
    from optimum.utils import NormalizedConfig

    class TraceConfig(OnnxConfig):
        NORMALIZED_CONFIG_CLASS = NormalizedConfig

        @property
        def inputs(self) -> dict[str, dict[int, str]]:
            return {name: {1: "tokens"} for name in examples}

        def generate_dummy_inputs(self, framework: str = "pt", **shapes: int) -> dict[str, Any]:
            return dict(examples)

    config = TraceConfig(model.config, task="text-generation")
    export(model, config, file, do_constant_folding=False, disable_dynamic_axes_fix=True)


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
