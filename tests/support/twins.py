"""Runs CUDA's paged graphs on NumPy operators, against their fused twins on the CPU provider."""

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from backend import host_cuda
from cuda import reference
from specdec.backend.kernels import DOMAIN
from specdec.backend.library import ort
from specdec.bundle import BLOCK_SIZE, KERNEL_GRAPH, KERNEL_HEAD_GRAPH

BLOCK_TABLES = np.array([[3, 1], [2, 4]], np.int32)
PASSES = [(250, 20), (9, 5), (1, 5)]
"""The new tokens of two sequences in each pass. The first sequence runs into its second block."""


REFERENCES = {
    "Linear": reference.linear,
    "Logits": reference.linear,
    "Norm": reference.norm,
    "Embedding": reference.embedding,
    "ReduceLogits": reference.reduce_logits,
    "Attention": reference.attention,
}


class OnReference(OpRun):
    """One of our operators in float32."""

    op_domain = DOMAIN
    op_schema = None  # or Attention would get the attributes of ONNX's operator of that name

    def _run(self, *inputs, **_):
        node = self.onnx_node
        values = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        attributes = {name: x.decode() if isinstance(x, bytes) else x for name, x in values.items()}
        results = REFERENCES[node.op_type](*inputs, **attributes)
        results = list(results) if isinstance(results, tuple) else [results]
        results += [np.zeros(1)] * (len(node.output) - len(results))  # the scratch
        return tuple(x.astype(np.float32) if x.dtype == np.float64 else x for x in results)


class KernelSession(host_cuda.PagedSession):
    """Runs an fp32 graph for our CUDA operators."""

    def __init__(self, path):
        model = onnx.load(path)
        del model.functions[:]
        self._graph = model.graph
        operators = [type(name, (OnReference,), {}) for name in REFERENCES]
        operators += [host_cuda.SimplifiedLayerNormalization, host_cuda.SwiGLU]
        domain = host_cuda.Contrib.op_domain
        others = {node.op_type for node in model.graph.node if node.domain == domain} - {"SwiGLU"}
        operators += [type(name, (host_cuda.OnCpuProvider,), {"op_domain": domain}) for name in others]
        self._evaluator = ReferenceEvaluator(model, new_ops=operators)


def ints(*values):
    return np.array(values, np.int32)


def state_inputs(rng, state, num_tokens):
    """A hybrid's inputs for one sequence. Any indices in range serve, since both graphs get the same."""
    run = state.history + num_tokens + state.taps
    feed = {
        "history_index": rng.integers(run - state.taps, size=(1, state.history)),
        "run_index": rng.integers(run - state.taps, size=run),
        "run_offsets": ints(0, run),
        "token_index": rng.integers(run, size=num_tokens),
        "settled_index": rng.integers(run, size=7),
        "settled_offsets": ints(0, 7),
        "open_index": rng.integers(run, size=4),
        "open_offsets": ints(0, 4),
        "result_index": rng.integers(11, size=num_tokens),
    }
    feed = {name: values.astype(np.int32) for name, values in feed.items()}
    for layer in range(state.layers):
        shapes = {"history": (state.history, state.channels), "matrix": state.matrix or ()}
        for name, shape in shapes.items():
            feed[f"past_state.{layer}.{name}"] = rng.normal(size=(1, *shape)).astype(np.float32)
    return feed


def token_inputs(ids, positions, features):
    return {
        "input_ids": ids[None].astype(np.int32),
        "position_ids": positions[None].astype(np.int32),
        "features": features.astype(np.float32),
        "logit_index": np.arange(len(ids), dtype=np.int32),
        "inverse_temperature": np.ones((len(ids), 1), np.float32),
    }


def layout_inputs(lengths, widths):
    """Where a pass's tokens lie, both for PagedAttention and for our operator."""
    offsets, rows = ints(0, *np.cumsum(widths)), np.repeat(np.arange(len(widths)), widths)
    tokens = np.arange(len(rows))
    positions = lengths[rows] + tokens - offsets[rows]
    return {
        "block_table": BLOCK_TABLES[: len(widths)],
        "row_offsets": offsets,
        "past_lengths": lengths,
        "attention_bounds": ints(256, 300, 0),
        "cells": ints(*BLOCK_TABLES[rows, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE),
        "parents": ints(*np.where(tokens == offsets[rows], -1, tokens - 1)),
        "runs": ints(*[(offsets[row], width, row, 2**31 - 1) for row, width in enumerate(widths)]),
    }


def run(session, feed):
    names = [output.name for output in session.get_outputs()]
    results = session.run(names, {value.name: feed[value.name] for value in session.get_inputs()})
    return dict(zip(names, results, strict=True))


def assert_twins(fused_path, paged_path, cache, id_limit, paged=None):
    """The paged graph takes a batch, and the fused one each sequence alone. Returns what was compared."""
    fused = ort().InferenceSession(fused_path, providers=["CPUExecutionProvider"])
    is_ours = paged_path.name in (KERNEL_GRAPH, KERNEL_HEAD_GRAPH)
    paged = paged or (KernelSession if is_ours else host_cuda.PagedSession)(paged_path)
    size = next((value.shape[1] for value in fused.get_inputs() if value.name == "features"), 1)
    rng = np.random.default_rng(0)
    count = 1 if cache.state else 2
    blocks, slots = {}, [{} for _ in range(count)]
    for index, layer in enumerate(cache.each_layer):
        for side in (f"{index}.key", f"{index}.value"):
            blocks[f"past_blocks.{side}"] = np.zeros((5, BLOCK_SIZE, layer.heads, layer.head_size), "f4")
            for slot in slots:
                slot[f"past_key_values.{side}"] = np.zeros((1, layer.heads, 300, layer.head_size), "f4")

    lengths = np.zeros(count, np.int32)
    for widths in (ints(*widths[:count]) for widths in PASSES):
        states = state_inputs(rng, cache.state, widths[0]) if cache.state else {}
        sequences = [
            (rng.integers(id_limit, size=n), np.arange(start, start + n), rng.normal(size=(n, size)))
            for start, n in zip(lengths, widths, strict=True)
        ]
        batch = token_inputs(*map(np.concatenate, zip(*sequences, strict=True)))
        found = run(paged, batch | layout_inputs(lengths, widths) | blocks | states)
        blocks = {name: found[name.replace("past", "present")] for name in blocks}
        lengths = lengths + widths
        expected = []
        for sequence, slot, length, width in zip(sequences, slots, lengths, widths, strict=True):
            feed = token_inputs(*sequence) | {
                "seqlens_k": ints(length - 1),
                "total_sequence_length": ints(length),
                "query_seqlens": ints(width),
                "spread_index": ints(range(width)),
                "gather_index": ints(range(width)),
            }
            expected.append(run(fused, feed | slot | states))
            for name in slot:
                slot[name] = expected[-1][name.replace("past_key_values", "present")]
        compared = {name for name in expected[0] if not name.startswith("present.")}
        assert compared == {name for name in found if not name.startswith("present_blocks.")}
        for name in compared - {"top_ids"}:  # which two nearly equal logits may swap
            wanted = np.concatenate([outputs[name] for outputs in expected])
            np.testing.assert_allclose(found[name], wanted, atol=1e-3, rtol=1e-3, err_msg=name)
        assert found["top_ids"][:, 0].tolist() == [i for own in expected for i in own["top_ids"][:, 0]]
    return compared
