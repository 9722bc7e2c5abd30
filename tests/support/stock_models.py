"""A small decoder shaped like those of onnxruntime-genai's builder, for tests to bend."""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import vocabularies

VOCAB, CONTEXT, HEADS, HEAD_SIZE = 400, 96, 2, 16
HIDDEN = HEADS * HEAD_SIZE


def graph(*, last_only: bool = False, seed: int = 0) -> onnx.ModelProto:
    """Embedding, one GroupQueryAttention with rotary tables that end at the context, and a head."""
    rng = np.random.default_rng(seed)
    angles = np.outer(np.arange(CONTEXT), 100.0 ** -np.linspace(0, 1, HEAD_SIZE // 2))
    floats = {
        "embedding": rng.normal(size=(VOCAB, HIDDEN)),
        "qkv": rng.normal(size=(HIDDEN, 3 * HIDDEN)) * 0.3,
        "head": rng.normal(size=(HIDDEN, VOCAB)) * (np.arange(VOCAB) > vocabularies.EOS),
        "cos": np.cos(angles),
        "sin": np.sin(angles),
    }
    integers = {"one": [1], "axis": 1, "from": [-1 if last_only else 0], "to": [1 << 30]}
    weights = [numpy_helper.from_array(array.astype(np.float32), name) for name, array in floats.items()]
    weights += [numpy_helper.from_array(np.array(value, np.int64), name) for name, value in integers.items()]
    pasts, presents = ([f"{side}.0.key", f"{side}.0.value"] for side in ("past_key_values", "present"))
    node = helper.make_node
    nodes = [
        node("ReduceSum", ["attention_mask", "one"], ["count"], keepdims=0),
        node("Sub", ["count", "one"], ["last"]),
        node("Cast", ["last"], ["seqlens"], to=TensorProto.INT32),
        node("Shape", ["attention_mask"], ["shape"]),
        node("Gather", ["shape", "axis"], ["length"]),
        node("Cast", ["length"], ["total"], to=TensorProto.INT32),
        node("Gather", ["embedding", "input_ids"], ["x"]),
        node("MatMul", ["x", "qkv"], ["packed"]),
        node(
            "GroupQueryAttention",
            ["packed", "", "", *pasts, "seqlens", "total", "cos", "sin"],
            ["attended", *presents],
            domain="com.microsoft",
            num_heads=HEADS,
            kv_num_heads=HEADS,
            do_rotary=1,
        ),
        node("Add", ["x", "attended"], ["y"]),
        node("Slice", ["y", "from", "to", "one"], ["kept"]),
        node("MatMul", ["kept", "head"], ["logits"]),
    ]
    port = helper.make_tensor_value_info
    inputs = [port(name, TensorProto.INT64, ["batch", name]) for name in ("input_ids", "attention_mask")]
    inputs += [port(name, TensorProto.FLOAT, ["batch", HEADS, "past", "size"]) for name in pasts]
    outputs = [port("logits", TensorProto.FLOAT, ["batch", "positions", VOCAB])]
    outputs += [port(name, TensorProto.FLOAT, ["batch", HEADS, "total", "size"]) for name in presents]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    body = helper.make_graph(nodes, "decoder", inputs, outputs, weights)
    return helper.make_model(body, opset_imports=opsets, ir_version=10)


def save(folder: Path, model: onnx.ModelProto | None = None, family: str = "byte-level") -> Path:
    vocabularies.save(folder, family)
    onnx.save(model or graph(), folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    decoder = {"filename": "model.onnx", "head_size": HEAD_SIZE, "session_options": {"provider_options": []}}
    settings = {"context_length": CONTEXT, "eos_token_id": [2, 0], "type": "llama", "decoder": decoder}
    search = {"do_sample": False, "top_k": 50}
    (folder / "genai_config.json").write_text(json.dumps({"model": settings, "search": search}))
    return folder
