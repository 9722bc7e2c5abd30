"""CUDA's paged graphs, with ONNX Runtime's attention and with ours, against their fused twins."""

import onnx
import pytest

import families
import heads
import tiny
from backend.support import exporting
from specdec.bundle import KERNEL_GRAPH, KERNEL_HEAD_GRAPH, PAGED_GRAPH, PAGED_HEAD_GRAPH
from specdec_export import export_bundle
from twins import assert_twins


def export(source, folder, draft=None):
    with exporting("cuda", precisions=("fp32",)):
        manifest = export_bundle(source, folder, draft=draft, providers="cuda")
    return folder / "target/cuda-fp32", manifest


@pytest.mark.parametrize(
    "kind",
    [
        "eagle3",
        "mtp",
        "dflash",
        "dflash2",
        *(pytest.param(kind, marks=pytest.mark.long) for kind in ("dspark", "peagle")),
    ],
)
def test_a_head_and_its_target_have_paged_twins(tmp_path, kind):
    if kind == "mtp":
        folder, manifest = export(heads.glm_with_mtp(tmp_path / "target"), tmp_path / "bundle")
    else:
        head = getattr(heads, kind)(tmp_path / "head")
        folder, manifest = export(heads.target(tmp_path / "target"), tmp_path / "bundle", head)
    assert {f"target/cuda-fp32/{file}" for file in (PAGED_HEAD_GRAPH, KERNEL_HEAD_GRAPH)} <= set(
        manifest.files
    )
    target, head = manifest.target.variants[0], manifest.head.model.variants[0]
    for file in (PAGED_GRAPH, KERNEL_GRAPH):
        compared = assert_twins(folder / "model.onnx", folder / file, target.cache, tiny.VOCAB_SIZE)
        assert "hidden_states" in compared
    assert head.check.status == "passed"
    is_stepwise = kind in ("eagle3", "mtp")
    # The second third marks DFlash's context, and the last the masks of DFlash 2 and P-EAGLE.
    id_limit = tiny.VOCAB_SIZE * (1 if is_stepwise else 3)
    for file in (PAGED_HEAD_GRAPH, KERNEL_HEAD_GRAPH):
        compared = assert_twins(folder / "head.onnx", folder / file, head.cache, id_limit)
        assert ("hidden_states" in compared) == is_stepwise
        assert ("transition_inputs" in compared) == (kind in ("dspark", "dflash2"))

    nodes = onnx.load(folder / PAGED_HEAD_GRAPH, load_external_data=False).graph.node
    attributes = {(a.name, a.i) for node in nodes for a in node.attribute if "causal" in a.name}
    assert attributes == ({("is_causal", 0)} if kind in ("dflash", "dflash2", "dspark") else set())


@pytest.mark.parametrize("case", ["qwen3_next", "lfm2", "gpt_oss", "gemma2"])
def test_hybrids_windows_sinks_and_soft_caps_have_paged_twins(tmp_path, case):
    folder, manifest = export(tiny.save(tmp_path / "source", families.model(case)), tmp_path / "bundle")
    cache = manifest.target.variants[0].cache
    assert manifest.format == (2 if cache.state else 1)  # the further graphs keep no older release away
    for file in (PAGED_GRAPH, KERNEL_GRAPH):
        compared = assert_twins(folder / "model.onnx", folder / file, cache, tiny.VOCAB_SIZE)
        assert ("present_state.0.history" in compared) == (case in ("qwen3_next", "lfm2"))
