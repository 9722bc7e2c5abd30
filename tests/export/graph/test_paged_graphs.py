"""CUDA's paged graphs, on a NumPy PagedAttention, against their fused twins on the CPU provider."""

import numpy as np
import onnx
import pytest

import families
import heads
import tiny
from backend.host_cuda import PagedSession
from backend.support import exporting
from specdec.backend.library import ort
from specdec.bundle import BLOCK_SIZE, PAGED_GRAPH, PAGED_HEAD_GRAPH
from specdec_export import export_bundle

BLOCK_TABLES = np.array([[3, 1], [2, 4]], np.int32)
PASSES = [(250, 20), (9, 5), (1, 5)]
"""The new tokens of two sequences in each pass. The first sequence runs into its second block."""


def export(source, folder, draft=None):
    with exporting("cuda", precisions=("fp32",)):
        manifest = export_bundle(source, folder, draft=draft, providers="cuda")
    return folder / "target/cuda-fp32", manifest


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


def run(session, feed):
    names = [output.name for output in session.get_outputs()]
    results = session.run(names, {value.name: feed[value.name] for value in session.get_inputs()})
    return dict(zip(names, results, strict=True))


def assert_twins(fused_path, paged_path, cache, id_limit=tiny.VOCAB_SIZE):
    """The paged graph takes a batch, and the fused one each sequence alone. Returns what was compared."""
    fused = ort().InferenceSession(fused_path, providers=["CPUExecutionProvider"])
    paged = PagedSession(paged_path)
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
            (rng.integers(id_limit, size=n), np.arange(start, start + n), rng.normal(size=(n, heads.SIZE)))
            for start, n in zip(lengths, widths, strict=True)
        ]
        batch = token_inputs(*map(np.concatenate, zip(*sequences, strict=True))) | {
            "row_offsets": ints(0, *np.cumsum(widths)),
            "past_lengths": lengths,
            "block_table": BLOCK_TABLES[:count],
            "attention_bounds": ints(256, 300, 0),
        }
        found = run(paged, batch | blocks | states)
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


@pytest.mark.parametrize("kind", ["eagle3", "mtp", "dflash"])
def test_a_head_and_its_target_have_paged_twins(tmp_path, kind):
    if kind == "mtp":
        folder, manifest = export(heads.glm_with_mtp(tmp_path / "target"), tmp_path / "bundle")
    else:
        head = getattr(heads, kind)(tmp_path / "head")
        folder, manifest = export(heads.target(tmp_path / "target"), tmp_path / "bundle", head)
    assert f"target/cuda-fp32/{PAGED_HEAD_GRAPH}" in manifest.files
    target, head = manifest.target.variants[0], manifest.head.model.variants[0]
    assert "hidden_states" in assert_twins(folder / "model.onnx", folder / PAGED_GRAPH, target.cache)
    id_limit = tiny.VOCAB_SIZE * (2 if kind == "dflash" else 1)  # the upper half marks DFlash's context
    compared = assert_twins(folder / "head.onnx", folder / PAGED_HEAD_GRAPH, head.cache, id_limit)
    assert ("hidden_states" in compared) == (kind != "dflash")

    nodes = onnx.load(folder / PAGED_HEAD_GRAPH, load_external_data=False).graph.node
    attributes = {(a.name, a.i) for node in nodes for a in node.attribute if "causal" in a.name}
    assert attributes == ({("is_causal", 0)} if kind == "dflash" else set())


@pytest.mark.parametrize("case", ["qwen3_next", "lfm2", "gpt_oss", "gemma2"])
def test_hybrids_windows_sinks_and_soft_caps_have_paged_twins(tmp_path, case):
    folder, manifest = export(tiny.save(tmp_path / "source", families.model(case)), tmp_path / "bundle")
    cache = manifest.target.variants[0].cache
    compared = assert_twins(folder / "model.onnx", folder / PAGED_GRAPH, cache)
    assert ("present_state.0.history" in compared) == (case in ("qwen3_next", "lfm2"))
