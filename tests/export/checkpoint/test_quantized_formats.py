"""Each format gives back the weights that were quantised, and what cannot be read is refused."""

import importlib
import importlib.util
import json
import logging
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import pytest
import torch

import quantized as q
import tiny
from specdec.errors import BundleError
from specdec_export import export_bundle
from specdec_export.checkpoint.integers import Integers
from specdec_export.checkpoint.model import Checkpoint
from specdec_export.checkpoint.source import Source
from specdec_export.plan.extras import has_transformers_5

DOWN = "model.layers.0.mlp.down_proj"
V2 = {"pack": partial(q.pack_gptq, version=2), "checkpoint_format": "gptq_v2"}
WRITERS: dict[str, Callable[..., Path]] = {
    "awq": q.save_awq,
    "gptq": partial(q.save_gptq, sym=True),
    "gptq v2": partial(q.save_gptq, **V2),
    "gptq act-order, short last group": partial(q.save_gptq, desc_act=True, group_size=48),
    "gptq 2 bits": partial(q.save_gptq, bits=2),
    "gptq 3 bits": partial(q.save_gptq, bits=3),
    "gptq 8 bits by channel": partial(q.save_gptq, bits=8, group_size=-1),
    **{
        preset: partial(q.save_compressed, preset=preset, group_size=32)
        for preset in ("W4A16", "W4A16_ASYM", "W8A16", "W4A8")
    },
    **{
        preset: partial(q.save_compressed, preset=preset)
        for preset in ("W8A8", "FP8", "FP8_DYNAMIC", "NVFP4A16", "MXFP4A16", "MXFP8A16")
    },
    "W8A8 asymmetric": partial(q.save_compressed, preset="W8A8", symmetric=False),
    "FP8_BLOCK": partial(q.save_compressed, preset="FP8_BLOCK", block_structure=[48, 48]),
    "fp8 by block": partial(q.save_fp8, block=(32, 32)),
    "fp8 with squeezed scales": partial(q.save_fp8, block=(32, 64)),
}


def assert_reads_as(model: Any, folder: Path) -> Checkpoint:
    checkpoint = Checkpoint(Source.find(folder))
    checkpoint.check_weights()
    for name, parameter in model.named_parameters():
        np.testing.assert_allclose(checkpoint.read(name), parameter.data, rtol=1e-5, atol=1e-7, err_msg=name)
    return checkpoint


@pytest.mark.parametrize("name", WRITERS)
def test_a_format_gives_its_weights(name: str, tmp_path: Path, caplog: Any) -> None:
    model = tiny.model(num_hidden_layers=1)
    checkpoint = assert_reads_as(model, WRITERS[name](tmp_path, model))
    assert not [r for r in caplog.records if r.name == "specdec.export" and r.levelno >= logging.WARNING]
    integers = checkpoint.integers([f"{DOWN}.weight"])
    assert (integers is None) == ("FP8" in name.upper())
    assert checkpoint.quantization.integers == (integers is not None)


def test_gpt2_keeps_its_transposed_weights(tmp_path: Path) -> None:
    model = tiny.model("gpt2")
    assert_reads_as(model, q.save_gptq(tmp_path, model))


def test_mxfp4_experts_whole_and_one_by_one(tmp_path: Path) -> None:
    model = tiny.model(
        "gpt_oss", num_local_experts=3, num_experts_per_tok=2, head_dim=16, intermediate_size=32
    )
    checkpoint = assert_reads_as(model, q.save_mxfp4(tmp_path, model))
    for name in ("model.layers.1.mlp.experts.gate_up_proj", "model.layers.1.mlp.experts.down_proj"):
        wanted = model.get_parameter(name).data[2]
        np.testing.assert_array_equal(checkpoint.read(name, 2), wanted)
        np.testing.assert_array_equal(checkpoint.integers([name], 2).floats(), wanted.T)


@pytest.mark.parametrize("ending", ["_scale", "_scale_inv"])
def test_fp8_with_one_scale_and_scales_for_activations(ending: str, tmp_path: Path, caplog: Any) -> None:
    model = tiny.model()
    caplog.set_level(logging.INFO, "specdec.export")
    weight = model.get_parameter(f"{DOWN}.weight").data
    values = (weight * 256).to(torch.float8_e4m3fn)
    weight.copy_(values.float() / 256)
    stored = {f"{DOWN}.weight": values, f"{DOWN}.weight{ending}": torch.tensor(1 / 256)}
    stored |= dict.fromkeys([f"{DOWN}.input_scale", "model.layers.0.self_attn.k_scale"], torch.tensor(1.0))
    q.rewrite(tiny.save(tmp_path, model), {"quant_method": "fp8"}, {f"{DOWN}.weight": stored})
    assert_reads_as(model, tmp_path)
    assert len(caplog.messages) == 1 and "2 scales for activations" in caplog.text


def test_a_gptq_zero_point_of_0_borrows_from_its_neighbour(tmp_path: Path) -> None:
    model = tiny.model()
    weight = model.get_parameter(f"{DOWN}.weight").data
    grid = q.to_grid(weight, 4, 64, False, False)
    grid.zeros[::3] = 0
    weight.copy_(grid.weight)
    stored = q.pack_gptq(grid, version=2)
    stored["qzeros"] -= 0x11111111  # as GPTQModel goes from version 2 to 1
    replaced = {f"{DOWN}.weight": {f"{DOWN}.{name}": tensor for name, tensor in stored.items()}}
    config = {"quant_method": "gptq", "bits": 4, "group_size": 64}
    assert_reads_as(model, q.rewrite(tiny.save(tmp_path, model), config, replaced))


def test_pieces_join_across_bits_and_groups_but_not_across_orders() -> None:
    def piece(bits: int, group: int) -> Integers:
        random = np.random.default_rng(bits).integers
        scales = random(1, 9, (3, 64 // group)).astype(np.float32)
        return Integers(
            random(2**bits, size=(3, 64), dtype="u1"), scales, random(7, size=scales.shape, dtype="u1"), bits
        )

    a, b = piece(4, 64), piece(8, 16)
    np.testing.assert_array_equal(Integers.join([a, b]).floats(), np.concatenate([a.floats(), b.floats()]))
    assert Integers.join([a, None]) is None
    assert Integers.join([a, a._replace(inputs=np.arange(64)[::-1])]) is None


def compressed(**fields: Any) -> dict[str, Any]:
    groups = {"all": {"weights": fields.pop("weights", {"num_bits": 4})}}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": groups,
    } | fields


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        ({"quant_method": "awq", "version": "GEMV"}, "GEMV"),
        ({"quant_method": "awq", "zero_point": False}, "zero points"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*mlp": {"bits": 5}}}, "5 bits"),
        (compressed(transform_config={"config_groups": {"R1": {}}}), "transforms"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse"),
        (compressed(format="marlin-24"), "marlin-24"),
        (compressed(weights={"type": "float", "num_bits": 6}), "6 bits"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "shape"),
        ({"quant_method": "awq", "group_size": "large"}, "not valid"),
        ("awq", "not valid"),
    ],
)
def test_refused_from_the_configuration_alone(config: Any, reason: str, tmp_path: Path) -> None:
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": config}))
    with pytest.raises(BundleError, match=reason):
        export_bundle(tmp_path, tmp_path / "out")


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"quantization": {"bits": 4}}, "MLX"),
        ({"model_type": "gpt_neox", "quantization_config": {"quant_method": "awq"}}, "activation function"),
        ({}, "hf_quant_config.json"),
    ],
)
def test_refused_for_what_lies_outside_quantization_config(fields: dict, reason: str, tmp_path: Path) -> None:
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | fields))
    (tmp_path / "hf_quant_config.json").write_text("{}")
    with pytest.raises(BundleError, match=reason):
        export_bundle(tmp_path, tmp_path / "out")


@pytest.mark.parametrize("damage", [{"scales": torch.ones(5, 64)}, {"g_idx": torch.full([128], 9)}, {}])
def test_pieces_that_do_not_fit_are_named(damage: dict, tmp_path: Path) -> None:
    q.save_gptq(tmp_path, tiny.model())
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    replaced = {f"{DOWN}.{name}": {f"{DOWN}.{name}": tensor} for name, tensor in damage.items()}
    q.rewrite(tmp_path, config, replaced or {f"{DOWN}.qzeros": {}})
    with pytest.raises(BundleError, match=f"{DOWN}.weight.* is not stored as"):
        Checkpoint(Source.find(tmp_path)).read(f"{DOWN}.weight")


def test_the_download_is_as_large_as_the_quantised_files(tmp_path: Path) -> None:
    weights = q.save_awq(tmp_path, tiny.model(intermediate_size=2048).half()) / "model.safetensors"
    size = weights.stat().st_size
    for path in (weights, *tmp_path.glob("token*")):
        path.unlink()
    source = Source("owner/name", tmp_path, "commit")
    assert Checkpoint(source).download_bytes == pytest.approx(size, rel=0.1)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {"total_size": 10**9}}))
    assert Checkpoint(source).download_bytes == pytest.approx(10**9, rel=1e-4)


@pytest.mark.skipif(not has_transformers_5(), reason="the quantiser of transformers 4 needs Triton")
def test_fp8_files_by_transformers(tmp_path: Path) -> None:
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    def quantize(weight: Any, block: tuple[int, int]) -> Any:
        owner = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block))
        stored = Fp8Quantize(owner).convert({"layer.weight": weight})
        return stored["layer.weight"], stored["layer.weight_scale_inv"]

    model = tiny.model()
    assert_reads_as(model, q.save_fp8(tmp_path, model, (16, 32), quantize))


def library(name: str, monkeypatch: Any) -> Any:
    """A module of a package whose `__init__` needs CUDA or an older transformers, and so is passed over."""
    top = name.partition(".")[0]
    spec = importlib.util.find_spec(top) or pytest.skip(f"needs {top}, installed with --no-deps")
    package = ModuleType(top)
    package.__path__ = list(spec.submodule_search_locations)
    monkeypatch.setitem(sys.modules, top, package)
    return importlib.import_module(name)


def as_linear(grid: q.Grid) -> Any:
    linear = torch.nn.Linear(*grid.codes.shape[::-1], bias=False)
    linear.weight.data = grid.weight
    return linear


@pytest.mark.long
def test_files_by_autoawq(tmp_path: Path, monkeypatch: Any) -> None:
    layer, model = library("awq.modules.linear.gemm", monkeypatch).WQLinear_GEMM, tiny.model()

    def pack(grid: q.Grid) -> Any:
        return layer.from_linear(
            as_linear(grid), 4, 64, scales=grid.scales.T, zeros=grid.zeros.T
        ).state_dict()

    assert_reads_as(model, q.save_awq(tmp_path, model, pack))


@pytest.mark.long
@pytest.mark.parametrize("desc_act", [False, True])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_files_by_autogptq(bits: int, desc_act: bool, tmp_path: Path, monkeypatch: Any) -> None:
    module, model = library("auto_gptq.nn_modules.qlinear.qlinear_cuda", monkeypatch), tiny.model()

    def pack(grid: q.Grid) -> Any:
        layer = module.QuantLinear(bits, 32, *grid.codes.shape[::-1], bias=False)
        layer.pack(as_linear(grid), grid.scales, grid.zeros.float(), grid.groups.int())
        return layer.state_dict()

    assert_reads_as(model, q.save_gptq(tmp_path, model, pack, bits=bits, group_size=32, desc_act=desc_act))
