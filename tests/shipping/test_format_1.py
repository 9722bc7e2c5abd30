"""Format 1, frozen. Nothing here comes from the exporter or from specdec.bundle.

If a change to the runtime breaks this test, it breaks the bundles that users have: mend the runtime.

The model has one layer whose queries are zero, so attention is the mean of the values so far. That is
simple enough to work out by hand, and still goes wrong if the cache or a rollback does.
"""

import hashlib
import json

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from specdec import Engine

LETTERS = "abcdefghijklmnopqrs$"
VOCAB, SIZE = 20, 16
EMBEDDING, HEAD = np.random.RandomState(1).randn(2, VOCAB, SIZE).astype(np.float32)
HEAD[-1] = 0  # so that the end token never wins by itself

MANIFEST = """{
  "format": 1,
  "target": {
    "source": "frozen", "revision": null, "architecture": "mean", "vocab_size": 20, "context_length": 64,
    "tokenizer": "tokenizer", "reference": null,
    "variants": [{
      "provider": "cpu", "precision": "fp32", "kind": "%(kind)s", "graph": "target/cpu-fp32/model.onnx",
      "cache": {"layers": 1, "heads": 1, "head_size": 16, "dtype": "float32"},
      "check": {"status": "not run", "max_difference": null, "kl": null, "top_agreement": null, "note": null}
    }]
  },
  "draft": {
    "source": "frozen", "revision": "0", "architecture": "mean", "vocab_size": 20, "context_length": 64,
    "tokenizer": "tokenizer", "reference": null,
    "variants": [{
      "provider": "cpu", "precision": "fp32", "kind": "%(kind)s", "graph": "draft/cpu-fp32/model.onnx",
      "cache": {"layers": 1, "heads": 1, "head_size": 16, "dtype": "float32"},
      "check": {"status": "passed", "max_difference": 0.0, "kl": 0.0, "top_agreement": 1.0, "note": null}
    }]
  },
  "end_tokens": [19],
  "sampling": {
    "do_sample": false, "temperature": null, "top_k": null, "top_p": null, "min_p": null,
    "repetition_penalty": null
  },
  "files": %(files)s
}"""

TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "decoder": {"type": "Fuse"},
    "model": {"type": "BPE", "vocab": {letter: i for i, letter in enumerate(LETTERS)}, "merges": []},
}

PAST = ["past_key_values.0.key", "past_key_values.0.value"]
PRESENT = ["present.0.key", "present.0.value"]
CACHE = ["B", 1, "capacity", SIZE]


def node(operator, inputs, outputs, **attributes):
    return helper.make_node(operator, inputs.split(), outputs.split(), **attributes)


def fused_attention():
    inputs = {
        "seqlens_k": ["B"],
        "total_sequence_length": [1],
        "query_seqlens": ["B"],
        "spread_index": ["B", "S"],
        "gather_index": [1, "T"],
    }
    arguments = [
        "zeros",
        "zeros",
        "values",
        *PAST,
        "seqlens_k",
        "total_sequence_length",
        *[""] * 9,
        "query_seqlens",
    ]
    return inputs, [
        node("Gather", "x spread_index", "values"),  # [B, S, size]
        node("Sub", "values values", "zeros"),
        helper.make_node(
            "GroupQueryAttention",
            arguments,
            ["padded", *PRESENT],
            domain="com.microsoft",
            num_heads=1,
            kv_num_heads=1,
        ),
        node("Reshape", "padded rows", "cells"),
        node("Gather", "cells gather_index", "packed"),
        node("Reshape", "packed rows", "mean"),
    ]


def standard_attention():
    return {"past_length": [1]}, [
        node("Equal", "ids ids", "true"),
        node("Cast", "true", "ones", to=TensorProto.INT32),
        node("CumSum", "ones zero", "counted", exclusive=1),
        node("Add", "counted past_length", "places"),  # [T]
        node("Unsqueeze", "places last", "place"),
        node("Unsqueeze", "x front", "values"),  # [1, 1, T, size]
        node("Shape", "values", "shape"),
        node("Expand", "place shape", "indices"),
        node("ScatterElements", f"{PAST[0]} indices values", PRESENT[0], axis=2),
        node("ScatterElements", f"{PAST[1]} indices values", PRESENT[1], axis=2),
        node("Reshape", f"{PRESENT[1]} rows", "cells"),  # [capacity, size]
        node("LessOrEqual", "capacity place", "seen"),
        node("Cast", "seen", "weights", to=TensorProto.FLOAT),
        node("LpNormalization", "weights", "shares", p=1),
        node("MatMul", "shares cells", "mean"),
    ]


def graph(kind, head):
    own_inputs, attention = {"fused": fused_attention, "standard": standard_attention}[kind]()
    nodes = [
        node("Reshape", "input_ids last", "ids"),
        node("Gather", "embedding ids", "x"),  # [T, size]
        *attention,
        node("Sum", "x mean mean mean", "hidden"),
        node("Gather", "hidden logit_index", "wanted"),
        node("MatMul", "wanted head", "logits"),
        node("TopK", "logits k", "top_logits top_indices"),
        node("Cast", "top_indices", "top_ids", to=TensorProto.INT32),
        node("ReduceMax", "logits last", "max"),
        node("Sub", "logits max", "shifted"),
        node("Mul", "shifted inverse_temperature", "scaled"),
        node("Exp", "scaled", "terms"),
        node("ReduceSum", "terms last", "mass"),
    ]
    constants = {"embedding": EMBEDDING, "head": head.T, "capacity": np.arange(64 + 256, dtype=np.int32)}
    shapes = {"last": [-1], "rows": [-1, SIZE], "front": [0, 1], "k": [VOCAB], "zero": 0}
    constants |= {name: np.array(value, np.int64) for name, value in shapes.items()}
    used = {name for each in nodes for name in each.input}

    def declare(element, shapes):
        return [helper.make_tensor_value_info(name, element, shape) for name, shape in shapes.items()]

    whole, real = TensorProto.INT32, TensorProto.FLOAT
    inputs = declare(whole, {"input_ids": [1, "T"], "logit_index": ["R"], **own_inputs})
    inputs += declare(real, {"inverse_temperature": ["R", 1], **dict.fromkeys(PAST, CACHE)})
    outputs = declare(real, {"logits": ["R", VOCAB], "top_logits": ["R", VOCAB], "mass": ["R", 1]})
    outputs += declare(whole, {"top_ids": ["R", VOCAB]}) + declare(real, dict.fromkeys(PRESENT, CACHE))
    weights = [numpy_helper.from_array(value, name) for name, value in constants.items() if name in used]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph(nodes, kind, inputs, outputs, weights), opset_imports=opsets, ir_version=10
    )
    return model.SerializeToString()


def write_bundle(folder, kind):
    contents = {
        "target/cpu-fp32/model.onnx": graph(kind, HEAD),
        "draft/cpu-fp32/model.onnx": graph(kind, HEAD + np.float32(0.4) * EMBEDDING[::-1]),
        "tokenizer/tokenizer.json": json.dumps(TOKENIZER).encode(),
        "tokenizer/tokenizer_config.json": b'{"chat_template": "{{ messages[0].content }}s"}',
    }
    for name, data in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    files = {
        name: {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        for name, data in contents.items()
    }
    (folder / "specdec.json").write_text(MANIFEST % {"kind": kind, "files": json.dumps(files)})


def by_hand(prompt, count):
    ids = [LETTERS.index(letter) for letter in prompt]
    for _ in range(count):
        ids.append(int(np.argmax(HEAD @ (EMBEDDING[ids[-1]] + 3 * EMBEDDING[ids].mean(0)))))
    return "".join(LETTERS[token] for token in ids[len(prompt) :])


@pytest.mark.parametrize("kind", ["fused", "standard"])
def test_a_format_1_bundle_loads_and_generates(kind, tmp_path):
    write_bundle(tmp_path, kind)
    with Engine.load(tmp_path, provider="cpu") as engine:
        prompts = ["a", "badge", "mirror"]
        results = engine.generate_batch(prompts, max_tokens=24, speculate="draft", draft_tokens=3)
        assert [result.text for result in results] == [by_hand(prompt, 24) for prompt in prompts]
        assert 0 < sum(r.stats.accepted for r in results) < sum(r.stats.drafted for r in results)
        assert engine.generate([{"role": "user", "content": "cab"}], max_tokens=8).text == by_hand("cabs", 8)
        ended = engine.generate("a", logit_bias={19: 100})
        assert (ended.token_ids, ended.finish_reason) == ([19], "stop")
