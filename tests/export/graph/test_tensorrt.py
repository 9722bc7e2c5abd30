"""TensorRT's graph: its logits on the CPU provider, and the engine that TensorRT-RTX builds with no GPU."""

import importlib
import os
import re
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import quantized
import tiny
from exported import expected, text_ids
from specdec.backend.devices import tensorrt as engine
from specdec.backend.library import ort
from specdec.backend.providers.tensorrt import in_place_profile
from specdec.bundle import CacheShape
from specdec.bundle.outline import read_outline
from specdec_export.checkpoint.model import Checkpoint
from specdec_export.checkpoint.source import Source
from specdec_export.graph.builder import GRAPH_FILE, WEIGHTS_FILE, Graph
from specdec_export.graph.lower import write_graph
from specdec_export.graph.tensorrt.operators import TENSORRT_OPSET
from specdec_export.graph.tensorrt.weights import DequantizedWeights
from specdec_export.plan.builds import Build, Quantization
from specdec_export.quantize.quantizer import Quantizer
from specdec_export.trace.modules import find_parts
from specdec_export.trace.parts import Linear
from specdec_export.trace.tracer import trace

CAPACITY, SLOTS = 128, 3
PROMISED = "SPECDEC_TEST_GPU_WHEEL" in os.environ  # .ci/gpu-wheel.sh installs TensorRT-RTX too
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12}
FAMILIES = {
    "llama": {"attention_bias": True, "hidden_size": 128, "tie_word_embeddings": True},
    "gemma2": {"head_dim": 32, "query_pre_attn_scalar": 20, "attn_logit_softcapping": 2.0, **MIXED},
    "gemma3_text": {"head_dim": 32, **MIXED},
    "olmo2": {},
    "gpt_neox": {"intermediate_size": 128, "rotary_pct": 0.25},
    "gpt2": {},
}


@pytest.fixture(scope="module")
def export(tmp_path_factory: pytest.TempPathFactory) -> Any:
    """Writes a family's graph, and returns its folder and transformers' model."""

    @cache
    def traced(family: str) -> tuple[Any, Any, Any]:
        family, _, gptq = family.partition("+")
        model, folder = tiny.model(family, **FAMILIES[family]), tmp_path_factory.mktemp(family)
        save = partial(quantized.save_gptq, desc_act=True) if gptq else tiny.save
        checkpoint = Checkpoint(Source.find(save(folder / "model", model), None, progress=False))
        checkpoint.check_weights()
        parts = find_parts(checkpoint)
        return model, parts, trace(checkpoint, parts, folder)

    @cache
    def write(family: str, dtype: Any = "float32", bits: int | None = None) -> tuple[Path, Any]:
        (model, parts, nodes), folder = traced(family), tmp_path_factory.mktemp("graph") / "graph"
        precision = {8: "fp8", 4: "int4", None: dtype.replace("bfloat", "bf").replace("float", "fp")}[bits]
        build = Build(
            "tensorrt",
            precision,
            trained_in=dtype,
            source=Quantization("GPTQ", 4, group=64) if family.endswith("+gptq") else None,
        )
        write_graph(folder, nodes, parts, build, Quantizer([build]), lambda: None)
        return folder, model

    return write


class Driver:
    """Feeds the graph as docs/bundle.md says, with one buffer as each past and its present."""

    def __init__(self, folder: Path) -> None:
        options = ort().SessionOptions()
        options.intra_op_num_threads = 1
        self.session = ort().InferenceSession(folder / GRAPH_FILE, options, ["CPUExecutionProvider"])
        self.lengths = [0] * SLOTS
        self.cache = {
            past.name: np.zeros(
                (SLOTS, past.shape[1], CAPACITY, past.shape[3]), "float16" if "16" in past.type else "float32"
            )
            for past in self.session.get_inputs()
            if past.name.startswith("past")
        }

    def run(self, rows: dict[int, tuple[int, list[int]]], keys: int = 64) -> np.ndarray:
        """`rows` gives slots their start and their tokens. Returns the logits of every token."""
        width = max(len(tokens) for _, tokens in rows.values())
        spread, widths = np.zeros((SLOTS, width)), np.zeros(SLOTS)
        ids, positions, cells = [], [], []
        for slot, (start, tokens) in rows.items():
            count = np.arange(len(tokens))
            spread[slot, count], widths[slot] = len(ids) + count, len(tokens)
            self.lengths[slot] = start + len(tokens)
            ids.extend(tokens)
            positions.extend(start + count)
            cells.extend(slot * width + count)
        integers = {
            "input_ids": [ids],
            "position_ids": [positions],
            "logit_index": range(len(ids)),
            "seqlens_k": np.maximum(self.lengths, 1) - 1,
            "query_seqlens": widths,
            "spread_index": spread,
            "gather_index": [cells],
            "key_positions": range(keys),
        }
        feed = {name: np.array(values, np.int32) for name, values in integers.items()}
        feed["inverse_temperature"] = np.ones((len(ids), 1), np.float32)
        binding = self.session.io_binding()
        binding.bind_output("logits")
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        for name, array in self.cache.items():
            buffer = ort().OrtValue.ortvalue_from_numpy(array)
            binding.bind_ortvalue_input(name, buffer)
            binding.bind_ortvalue_output(name.replace("past_key_values", "present"), buffer)
        self.session.run_with_iobinding(binding)
        return np.asarray(binding.get_outputs()[0].numpy())


@pytest.mark.parametrize("family", FAMILIES)
def test_ragged_passes_with_idle_slots_and_a_rollback_equal_transformers(family: str, export: Any) -> None:
    folder, model = export(family)
    driver, first, second = Driver(folder), text_ids(48), text_ids(30)[::-1]
    a, b = expected(model, first), expected(model, second)
    passes = [
        ({2: (0, first[:30])}, 30, [a[:30]]),
        ({0: (0, second[:20])}, 32, [b[:20]]),  # slot 2 lies idle
        ({2: (30, first[30:32] + first[:6]), 0: (20, second[20:21])}, 64, [a[30:32]]),  # six rejected
        ({0: (21, second[21:]), 2: (32, first[32:35])}, 35, [b[21:], a[32:35]]),
        ({2: (35, first[35:]), 1: (0, first[:1])}, CAPACITY, [a[35:], a[:1]]),
    ]
    for rows, keys, parts in passes:
        wanted = np.concatenate(parts)
        np.testing.assert_allclose(driver.run(rows, keys)[: len(wanted)], wanted, atol=5e-4)


def test_attention_reads_no_further_than_the_key_positions(export: Any) -> None:
    folder, model = export("llama")
    driver, ids = Driver(folder), text_ids(20)
    for array in driver.cache.values():
        array[:, :, 32:] = np.nan
    np.testing.assert_allclose(driver.run({0: (0, ids)}, keys=32), expected(model, ids), atol=5e-4)
    assert np.isnan(driver.run({0: (0, ids)}, keys=33)).all()


def test_a_nan_stays_in_its_slot(export: Any) -> None:
    folder, model = export("llama")
    driver, ids = Driver(folder), text_ids(20)
    driver.run({0: (0, ids[:8]), 1: (0, ids[:8])})
    driver.cache["past_key_values.0.value"][0] = np.nan
    assert np.isnan(driver.run({0: (8, ids[8:])})).all()
    np.testing.assert_allclose(driver.run({1: (8, ids[8:10])}), expected(model, ids)[8:10], atol=5e-4)


@pytest.mark.parametrize(("bits", "least", "most"), [(None, 0, 0.01), (8, 0.01, 0.2), (4, 0.1, 0.6)])
def test_fp16_activations_stay_near_transformers(
    bits: int | None, least: float, most: float, export: Any
) -> None:
    folder, model = export("llama", "float16", bits)
    ids = text_ids(40)
    wanted = expected(model, ids)
    assert least < np.std(Driver(folder).run({1: (0, ids)}) - wanted) / np.std(wanted) < most


def stored(folder: Path, weight: np.ndarray, role: Any, dtype: Any, bits: int) -> dict[str, np.ndarray]:
    """What a linear layer's weight becomes, as the onnx package reads it back."""
    with (folder / WEIGHTS_FILE).open("wb") as weights:
        graph = Graph(weights, dtype)
        linear = Linear("w", role, None, weight.shape, lambda: weight, None)
        DequantizedWeights(graph, Build("tensorrt", "int4" if bits == 4 else "fp8")).linear(linear, "x")
        graph.save(folder, TENSORRT_OPSET)
    return {t.name: numpy_helper.to_array(t) for t in onnx.load(folder / GRAPH_FILE).graph.initializer}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("bits", "error"), [(4, 0.11), (8, 0.03)])
def test_weights_have_positive_scales_and_keep_their_values(
    bits: int, error: float, dtype: str, tmp_path: Path
) -> None:
    weight = np.random.default_rng(0).normal(size=(100, 192)).astype(np.float32)
    weight[3], weight[4], weight[5] = 0, 1e-9 * weight[4], -np.abs(weight[5])
    weight[6] *= 5e-5  # its scales are subnormal in fp16, and so round coarsely
    tensors = stored(tmp_path, weight, "down", dtype, bits)
    codes, scales = tensors["w.codes"], tensors["w.scales"].astype(np.float32)
    assert codes.dtype == (ml_dtypes.int4 if bits == 4 else ml_dtypes.float8_e4m3fn)
    assert scales.min() > 0
    restored = codes.astype(np.float32) * (scales.repeat(64, axis=0) if bits == 4 else scales)
    assert np.std(restored.T - weight) < error


@pytest.mark.parametrize(
    ("role", "columns", "bits", "floats"),
    [("head", 64, 8, True), ("down", 96, 4, True), ("down", 96, 8, False)],
)
def test_the_head_and_a_weight_with_a_part_block_stay_floats(
    role: str, columns: int, bits: int, floats: bool, tmp_path: Path
) -> None:
    tensors = stored(tmp_path, np.ones((8, columns), np.float32), role, "float16", bits)
    assert ("w.weight" in tensors) == floats


@pytest.mark.parametrize(
    ("family", "dtype", "bits", "fused"),
    [
        ("llama", "float16", None, True),
        ("llama", "bfloat16", 4, True),
        ("llama+gptq", "float16", 4, True),
        ("gemma3_text", "float16", 8, True),
        ("gemma2", "bfloat16", None, False),
        ("gpt2", "float32", None, False),
    ],
)
def test_tensorrt_rtx_builds_an_engine(
    family: str, dtype: str, bits: int | None, fused: bool, export: Any, tmp_path: Path, monkeypatch: Any
) -> None:
    """TensorRT-RTX has TensorRT's interface and parser, and builds for an Ada GPU where there is none."""
    trt = importlib.import_module("tensorrt_rtx") if PROMISED else pytest.importorskip("tensorrt_rtx")
    lines, networks = [], []

    class Log(trt.ILogger):
        def take_error(self) -> str:
            return "\n".join(lines)

        def log(self, _: Any, message: str) -> None:
            lines.append(message)

    class Builder(trt.Builder):
        def build_serialized_network(self, network: Any, config: Any) -> Any:
            config.num_compute_capabilities, config.profiling_verbosity = 1, trt.ProfilingVerbosity.DETAILED
            config.set_compute_capability(trt.ComputeCapability.SM89, 0)
            networks.append(network)
            return super().build_serialized_network(network, config)

    monkeypatch.setattr(engine, "library", lambda: SimpleNamespace(**vars(trt) | {"Builder": Builder}))
    monkeypatch.setattr(engine, "_log", Log)
    graph = export(family, dtype, bits)[0] / GRAPH_FILE
    outline = read_outline(graph)
    _, heads, _, size = outline.inputs["past_key_values.0.key"].shape
    variant: Any = SimpleNamespace(cache=CacheShape(2, heads, size, dtype))
    profile = in_place_profile(outline, variant, SLOTS, 2304, "target")
    engine.build_engine(graph, tmp_path / "engine", profile, 2304, 1 << 30)

    (network,), log = networks, "\n".join(lines)
    layers = [network.get_layer(i).type.name for i in range(network.num_layers)]
    assert layers.count("KV_CACHE_UPDATE") == 4 and (tmp_path / "engine").stat().st_size > 10_000
    assert not any(network.get_input(i).is_shape_tensor for i in range(network.num_inputs))
    if fused:
        assert len(re.findall(r"^Name: _gemm_mha", log, re.M)) == 2
    if bits:  # each of the eight MatMuls is one layer with its dequantisation
        assert len(re.findall(r"^Name: \w+CastMulCastFc", log, re.M)) == 8
