"""Writes blueprints.json: each model's trace and parts, which take transformers and Optimum to find.

python -m tools.gpu_check.record        after a change to the exporter's tracing or to its parts
"""

import dataclasses
import json
import tempfile
from pathlib import Path
from typing import Any

from onnx import numpy_helper
from transformers import AutoConfig

from specdec_export.checkpoint.model import Checkpoint
from specdec_export.checkpoint.source import Source
from specdec_export.trace.modules import find_parts
from specdec_export.trace.nodes import data_inputs, live_nodes
from specdec_export.trace.tracer import trace

from .blueprints import CONTEXT, FILE


def _sizes(layers: int, hidden: int, inner: int, heads: int, kv_heads: int, vocab: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "max_position_embeddings": CONTEXT,
        "pad_token_id": 0,
    }


_TINY = _sizes(2, 256, 512, 4, 2, 1024)
_UNGROUPED = _TINY | {"num_key_value_heads": 4}
_WINDOW = {"sliding_window": 48, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = _TINY | {"intermediate_size": 128, "moe_intermediate_size": 128, "num_experts_per_tok": 2}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "shared_expert_intermediate_size": 128,
}

MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", _TINY | {"head_dim": 128, "tie_word_embeddings": True}),
    "mistral": ("mistral", _TINY | {"sliding_window": 48}),
    "qwen2": ("qwen2", _TINY),
    "qwen3": ("qwen3", _TINY | {"head_dim": 128}),
    "smollm3": ("smollm3", _TINY | {"no_rope_layer_interval": 2}),
    "granite": ("granite", _TINY | {"residual_multiplier": 0.5, "attention_multiplier": 0.1}),
    "olmo2": ("olmo2", _TINY),
    "gemma2": ("gemma2", _TINY | _WINDOW | {"head_dim": 256, "attn_logit_softcapping": 3.0}),
    "gemma3_text": ("gemma3_text", _TINY | _WINDOW | {"head_dim": 256}),
    "phi3": ("phi3", _TINY | {"hidden_size": 384, "partial_rotary_factor": 0.5}),
    "gpt2": ("gpt2", _UNGROUPED | {"vocab_size": 1003}),
    "gpt_neox": ("gpt_neox", _UNGROUPED | {"hidden_size": 320}),
    "glm4": ("glm4", _TINY),
    "mixtral": ("mixtral", _EXPERTS | {"num_local_experts": 4}),
    "glm4_moe": ("glm4_moe", _EXPERTS | {"n_routed_experts": 4}),
    "gpt_oss": ("gpt_oss", _EXPERTS | _WINDOW | {"num_local_experts": 4}),
    "llama4_text": (
        "llama4_text",
        _EXPERTS
        | {
            "num_local_experts": 4,
            "num_experts_per_tok": 1,
            "no_rope_layer_interval": 2,
            "attention_chunk_size": 48,
        },
    ),
    "qwen3_next": ("qwen3_next", _EXPERTS | _DELTA_NET | {"num_experts": 4}),
    "lfm2": ("lfm2", _TINY | {"layer_types": ["conv", "full_attention"]}),
    # The shapes of Llama 3.1 8B and Llama 3.2 1B, and stand-ins for them that any machine can run.
    "8B": ("llama", _sizes(32, 4096, 14336, 32, 8, 128256)),
    "1B": ("llama", _sizes(16, 2048, 8192, 32, 8, 128256) | {"tie_word_embeddings": True}),
    "small target": ("llama", _sizes(2, 128, 256, 2, 1, 1024)),
    "small draft": ("llama", _sizes(1, 64, 128, 1, 1, 1024) | {"tie_word_embeddings": True}),
}

LIKE = {
    "glm": "glm4",
    "ministral3": "llama4_text",
    "qwen3_moe": "mixtral",
    "granitemoe": "mixtral",
    "qwen3_5_text": "qwen3_next",
    "qwen3_5_moe_text": "qwen3_next",
}
"""The families that have no blueprint, and the one whose graph has their operators."""
LEFT_OUT = {"gemma4_text", "gemma4_unified_text"}
"""Their traces hold values from a checkpoint. `specdec doctor` checks their bundles."""


def record(name: str) -> dict[str, Any]:
    family, fields = MODELS[name]
    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.for_model(family, **fields).save_pretrained(folder)
        checkpoint = Checkpoint(Source.find(folder, None, progress=False))
        parts = find_parts(checkpoint)
        traced = trace(checkpoint, parts, Path(folder))
    numbers = {value.name: value.name for value in traced.input}
    nodes = []
    for node in live_nodes(traced):
        numbers[node.output[0]] = str(len(numbers))
        detail = None
        if node.op_type == "Constant":
            detail = numpy_helper.to_array(node.attribute[0].t).tolist()
        elif node.domain:
            detail = node.attribute[0].s.decode()
        nodes.append([node.op_type, [numbers[x] for x in data_inputs(node)], numbers[node.output[0]], detail])
    blueprint = {"family": family, "nodes": nodes, "parts": {path: _plain(p) for path, p in parts.items()}}
    return dict(json.loads(json.dumps(blueprint)))


def _plain(value: Any) -> Any:
    """A part as its class's name and its fields. A way to read weights becomes True."""
    if dataclasses.is_dataclass(value):
        return {type(value).__name__: [_plain(getattr(value, f.name)) for f in dataclasses.fields(value)]}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return True if callable(value) else value


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}:{json.dumps(record(name), separators=(',', ':'))}" for name in MODELS)
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
