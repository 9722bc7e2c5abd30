"""When the graph for our CUDA kernel is chosen, and what its passes are told. No operator runs here."""

import logging
from array import array
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import tiny
from backend.host_cuda import HostStream, PagedSession, at, pretend_a_gpu
from backend.support import altered, load
from specdec.backend import PROVIDERS, LoadSettings
from specdec.backend import load as loading
from specdec.backend.fingerprint import fingerprint
from specdec.backend.kernels.cuda import compiler, support
from specdec.backend.kernels.cuda.attention import WIDEST_SPLIT
from specdec.backend.layouts.cuda_kernel import NO_FORK, WIDTHS
from specdec.backend.layouts.paged_attention import PagedAttentionLayout
from specdec.backend.providers import nvidia
from specdec.bundle import KERNEL_GRAPH, Bundle
from specdec.bundle.outline import Outline
from specdec.engine.sizing import footprint
from specdec.errors import BundleError, ProviderError
from specdec.kv_cache import SequenceInput
from specdec.kv_cache.batch import make_batch
from specdec_export import export_bundle

CONTEXT = 131072


class Listener(PagedSession):
    """Keeps the inputs of its last pass, as they lie on the device."""

    def __init__(self, path):
        self._graph = onnx.load(path, load_external_data=False).graph
        self.file = path.name

    def run_with_iobinding(self, binding, _):
        self.told = {name: x.tolist() for name, x in binding.inputs.items() if not name.startswith("past_b")}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda-kernel")
    source = tiny.checkpoint(folder / "source", max_position_embeddings=CONTEXT, num_hidden_layers=1)
    export_bundle(source, folder / "bundle", providers="cuda", precision="fp16")
    return folder / "bundle"


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    def open_session(bundle, entry, variant, *_, graph, **__):
        return Listener(bundle.path(graph or variant.graph))

    pretend_a_gpu(monkeypatch)
    monkeypatch.setattr(loading, "open_session", open_session)
    monkeypatch.setattr(compiler, "why_unavailable", lambda: None)
    monkeypatch.setattr(support, "Launcher", lambda *_: None)
    monkeypatch.setattr(PagedAttentionLayout, "warm_up", lambda *_: None)


def on_cuda(folder, **settings):
    return load(folder, "cuda", "cuda", **{"context_length": 1024} | settings)


def told(model, *sequences, chained=False):
    """Each sequence is its input and its blocks."""
    inputs, tables = zip(*sequences, strict=True)
    model.forward(make_batch(inputs, [array("i", blocks) for blocks in tables], {}, chained)).wait()
    return SimpleNamespace(**model.session.told)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_by_default_it_runs_and_repeats_with_no_probe_and_no_warning(bundle, caplog):
    captures = HostStream.captures
    model = on_cuda(bundle, reproducible=None)
    assert (model.kernel, model.session.file, model.reproducible) == ("cuda", KERNEL_GRAPH, True)
    assert model.layout.captured_widths == WIDTHS and warnings(caplog) == []
    assert HostStream.captures - captures == len(WIDTHS) + 6  # and the lone prefills


@pytest.mark.parametrize(
    ("settings", "switch", "file"),
    [
        ({"cuda_kernel": False}, "", "paged.onnx"),
        ({}, "off", "paged.onnx"),
        ({}, "avx2", KERNEL_GRAPH),
        ({"paged_cache": False}, "", "model.onnx"),
        ({"graph_capture": False}, "", "paged.onnx"),
        ({"graph_capture": False, "cuda_kernel": True}, "", KERNEL_GRAPH),
    ],
)
def test_what_the_user_turns_off_is_left_out_in_silence(bundle, monkeypatch, caplog, settings, switch, file):
    monkeypatch.setenv("SPECDEC_KERNEL", switch)
    model = on_cuda(bundle, **settings)
    assert (model.session.file, model.kernel) == (file, "cuda" if file == KERNEL_GRAPH else None)
    assert warnings(caplog) == []


@pytest.mark.parametrize("cause", ["NVRTC does not load", "compute capability 8.0", "library was not built"])
def test_what_keeps_it_from_running_is_named_and_is_an_error_if_it_was_asked_for(
    bundle, monkeypatch, caplog, cause
):
    if "NVRTC" in cause:
        monkeypatch.setattr(compiler, "why_unavailable", lambda: cause)
    elif "capability" in cause:
        monkeypatch.setattr(nvidia, "gpus", lambda: (nvidia.Gpu("T4", "7.5", 1 << 30),))
    else:
        monkeypatch.setattr(support.kernels, "_FILE", "missing")
    assert on_cuda(bundle).kernel is None
    (warning,) = warnings(caplog)
    assert "without specdec's CUDA kernel" in warning and cause in warning
    with pytest.raises(ProviderError, match=f"cuda_kernel=True: .*{cause}"):
        on_cuda(bundle, cuda_kernel=True)


def test_a_bundle_without_the_graph_runs_as_it_did(bundle, tmp_path, caplog):
    older = altered(bundle, tmp_path / "older", lambda copy, _: next(copy.rglob(KERNEL_GRAPH)).unlink())
    assert on_cuda(older).session.file == "paged.onnx" and warnings(caplog) == []
    with pytest.raises(ProviderError, match="the bundle has no graph for it"):
        on_cuda(older, cuda_kernel=True)


def test_a_graph_that_gives_attention_other_indices_is_refused(bundle, tmp_path):
    def swap(copy, _):
        path = next(copy.rglob(KERNEL_GRAPH))
        model = onnx.load(path, load_external_data=False)
        next(node for node in model.graph.node if node.op_type == "Attention").input[4] = "parents"
        path.write_bytes(model.SerializeToString())

    with pytest.raises(BundleError, match="its attention does not read position_ids, cells"):
        on_cuda(altered(bundle, tmp_path / "swapped", swap))


@pytest.mark.parametrize(
    ("operator", "invariant", "needs_kernels"),
    [("Reshape", True, False), ("Tanh", True, True), ("MatMulNBits", False, True), ("QMoE", False, True)],
)
def test_what_one_built_in_operator_takes_from_a_graph(operator, invariant, needs_kernels):
    graph = Outline(operators={("specdec", "Linear"), ("", operator)})
    assert support.is_width_invariant(graph) == invariant
    assert support.needs_built_in_kernels(graph) == needs_kernels


def test_the_fingerprint_tells_the_paths_the_cards_and_the_sources_apart(bundle, monkeypatch):
    ours, built_in = on_cuda(bundle), on_cuda(bundle, cuda_kernel=False)
    prints = [fingerprint(model, {}, LoadSettings()) for model in (ours, built_in)]
    monkeypatch.setattr(nvidia, "gpus", lambda: (nvidia.Gpu("A100", "8.0", 1 << 30),))
    prints.append(fingerprint(ours, {}, LoadSettings()))
    monkeypatch.setattr(compiler, "source_folder", lambda: bundle)
    prints.append(fingerprint(ours, {}, LoadSettings()))
    assert len(set(prints)) == 4


def test_the_footprint_holds_the_partial_results_of_a_long_context(bundle):
    opened = Bundle.open(bundle)
    short, long = (
        footprint(opened, opened.manifest.target, PROVIDERS["cuda"], LoadSettings(context_length=context))
        for context in (256, CONTEXT)
    )
    assert long - short >= WIDEST_SPLIT * 4 * (56 - 2) * (16 + 2) * 4


def test_a_chain_crosses_a_block_and_its_padding_goes_to_the_scratch_block(bundle):
    model = on_cuda(bundle, slots=2)
    told(model, (SequenceInput(0, 600, [9] * 4, 4), [1, 2, 3]))  # nothing of this may be left
    inputs = told(model, (SequenceInput(1, 254, [5, 6, 7], 2, 0.5), [7, 3]))
    assert (inputs.input_ids[0][:3], inputs.position_ids) == ([5, 6, 7], [[254, 255, 256, 0]])
    assert inputs.cells == [7 * 256 + 254, 7 * 256 + 255, 3 * 256, 3]
    assert inputs.parents == [-1, 0, 1, -1]
    assert inputs.runs[0] == [0, 3, 0, NO_FORK] and inputs.runs[1][1] == 0
    assert inputs.block_table[0][:2] == [7, 3]
    assert (inputs.logit_index[:2], inputs.inverse_temperature[:2]) == ([1, 2], [[2], [2]])


def test_in_a_batch_each_branch_is_a_run_that_forks_where_its_path_leaves_the_trunk(bundle):
    model = on_cuda(bundle, slots=3)
    tree = SequenceInput(2, 10, [5, 6, 7, 8, 9], 5, parents=[-1, 0, 0, 2, 2])
    inputs = told(model, (tree, [4]), (SequenceInput(0, 300, [1, 2], 1), [2, 6]))
    assert inputs.position_ids == [[10, 11, 11, 12, 12, 300, 301, 0]]
    assert inputs.cells == [1034, 1035, 2, 3, 4, 6 * 256 + 44, 6 * 256 + 45, 7]
    assert inputs.parents == [-1, 0, 0, 2, 2, -1, 5, -1]
    assert inputs.runs[:5] == [[0, 2, 0, NO_FORK], [2, 2, 0, 11], [4, 1, 0, 11], [5, 2, 1, NO_FORK], [0] * 4]
    assert (inputs.block_table[0][0], inputs.block_table[1][:2]) == (4, [2, 6])


def test_one_copy_keeps_a_run_of_branch_tokens_in_all_layers(bundle, monkeypatch):
    model, copies = on_cuda(bundle, slots=1), []
    told(model, (SequenceInput(0, 253, [5, 6, 7, 8, 9], 5, parents=[-1, 0, 0, 2, 3]), [4, 2]))
    blocks = model.storage.tensors[0]
    monkeypatch.setattr(blocks.memory, "copy_strided", lambda *arguments: copies.append(arguments))
    model.keep(0, [2, 3, 4], [4, 2])
    first, second, *_ = blocks.buffers
    cell, pitch = first.size // 256, second.address - first.address
    runs = [(4 * 256 + 254, 2, 2), (2 * 256, 4, 1)]  # The last token falls into the next block.
    start, tensors = first.address, len(blocks.buffers)
    assert copies == [
        (start + to * cell, pitch, start + at * cell, pitch, n * cell, tensors) for to, at, n in runs
    ]


def test_a_pass_may_be_all_runs(bundle):
    model = on_cuda(bundle, slots=2)
    inputs = told(model, (SequenceInput(0, 3, [5], 1), [1]), (SequenceInput(1, 4, [6], 1), [2]))
    assert inputs.runs == [[0, 1, 0, NO_FORK], [1, 1, 1, NO_FORK]]


def test_a_chained_pass_takes_the_top_candidates_of_the_last(bundle):
    model = on_cuda(bundle, slots=2)
    sequences = [(SequenceInput(slot, 3, [0], 1), [1 + slot]) for slot in (0, 1)]
    told(model, *sequences)
    candidates = at(model._device.candidates, (128,), np.int32)
    candidates[[0, 64]] = 41, 42
    assert told(model, *sequences, chained=True).input_ids == [[41, 42]]


def test_only_a_lone_prefill_scores_one_position(bundle):
    model = on_cuda(bundle, slots=2)
    prefill = (SequenceInput(0, 0, [1] * 40, 1), [1])
    assert len(told(model, prefill).logit_index) == 1
    assert len(told(model, prefill, (SequenceInput(1, 0, [1], 0), [2])).logit_index) == 48
    assert len(told(model, (SequenceInput(0, 0, [1] * 40, 2), [1])).logit_index) == 48


def test_an_upload_holds_no_row_of_an_idle_slot(bundle):
    model = on_cuda(bundle, slots=32, context_length=CONTEXT, cache_tokens=CONTEXT)
    before = model.meter.uploaded
    inputs = told(model, (SequenceInput(0, CONTEXT - 30, [1] * 30, 30), range(1, 513)))
    assert inputs.block_table[0] == list(range(1, 513)) and len(inputs.block_table) == 32
    assert model.meter.uploaded - before < 4096
