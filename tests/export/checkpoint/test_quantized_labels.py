"""Checkpoints whose tensors lie as in a format that is read, under the label of another tool."""

import json
from functools import partial

import pytest
import torch

import quantized as q
import tiny
from specdec.errors import BundleError
from specdec_export.checkpoint.model import Checkpoint
from specdec_export.checkpoint.source import Source

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


# Each writer takes a layer's weight, and gives the weight that its tensors stand for, and those tensors.
def packed(pack, bits=4, group=32, symmetric=False):
    def write(weight):
        grid = q.to_grid(weight, bits, group, symmetric, False)
        return grid.weight, {name: tensor for name, tensor in pack(grid).items() if name != "g_idx"}

    return write


def fp8(weight, shape=(-1, 1), inverse=False):
    scales = (weight.abs().amax(dim=1, keepdim=True) if shape else weight.abs().max()) / 448
    values = (weight / scales).to(torch.float8_e4m3fn)
    stored = {"weight_scale_inv": 1 / scales} if inverse else {"weight_scale": scales}
    stored = {name: tensor.reshape(shape) for name, tensor in stored.items()}
    return values.float() * scales, stored | {"weight": values, "input_scale_ub": torch.ones(1)}


def fp4(weight, group, name="weight", overall=None):
    """`overall` is the key and the value of NVFP4's second scale, which stands for a factor of 1 / 64."""
    codes = torch.randint(16, weight.shape)
    scales = torch.randint(120, 124, (len(weight), weight.shape[1] // group)).byte()
    factors = (scales.float() - 127).exp2()
    stored = {name: (codes[:, ::2] | codes[:, 1::2] << 4).byte(), "weight_scale": scales}
    if overall:
        stored |= {
            "weight_scale": (64 * factors).to(torch.float8_e4m3fn),
            overall[0]: torch.tensor(overall[1]),
        }
    return FP4[codes] * factors.repeat_interleave(group, dim=1), stored


def int8(weight, symmetric=True):
    grid = q.to_grid(weight, 8, -1, symmetric, False)
    stored = {"weight": (grid.codes - 128).char(), "weight_scale": grid.scales[:, 0]}
    return grid.weight, stored | ({} if symmetric else {"weight_zero_point": (grid.zeros[:, 0] - 128).char()})


def pack_quark(grid, offset=0):
    stored = q.pack_awq(grid._replace(codes=(grid.codes - offset) & 15, zeros=(grid.zeros - offset) & 15))
    return dict(zip(("weight", "weight_zero_point", "weight_scale"), stored.values(), strict=True))


def auto_round(packing, **fields):
    return {"quant_method": "auto-round", "packing_format": packing, "bits": 4, "group_size": 32} | fields


def modelopt(algorithm, **fields):
    return {"quant_method": "modelopt", "quant_algo": algorithm} | fields


def quark(dtype, qscheme, export=None, **weight):
    layers = {"weight": {"dtype": dtype, "qscheme": qscheme} | weight}
    return {"quant_method": "quark", "global_quant_config": layers, "export": export or {}}


GPTQ = packed(q.pack_gptq)
GPTQ_V2 = packed(partial(q.pack_gptq, version=2))
NVFP4 = partial(fp4, group=16, overall=("weight_scale_2", 1 / 64))
EXTRA = {"down_proj": {"bits": 8, "group_size": 48}, "o_proj": {"bits": 16, "data_type": "float"}}
MIXED = {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "NVFP4"}}
CASES = {
    "auto-round, gptq, extra_config": (
        auto_round("auto_round:auto_gptq", extra_config=EXTRA),
        {"": GPTQ, "down_proj": packed(q.pack_gptq, 8, 48), "o_proj": None},
    ),
    "auto-round, own": (auto_round("auto_round"), GPTQ_V2),
    "auto-round, gptqmodel": (auto_round("auto_round:gptqmodel"), GPTQ_V2),
    "auto-round, awq": (auto_round("auto_round:auto_awq"), packed(q.pack_awq)),
    "auto-round, early": (auto_round(None, quant_method="intel/auto-round", backend="gptq:exllamav2"), GPTQ),
    "auto-round, nvfp4": (
        auto_round("auto_round:llm_compressor", data_type="nv_fp", group_size=16),
        partial(fp4, group=16, name="weight_packed", overall=("weight_global_scale", 64.0)),
    ),
    "awq by auto-round": (
        {"quant_method": "AWQ", "provider": "auto-round", "zero_point": False},
        packed(q.pack_awq, symmetric=True),
    ),
    "fp8 by gptqmodel": (
        {"quant_method": "fp8", "weight_scale_semantics": "inverse"},
        partial(fp8, shape=(-1,), inverse=True),
    ),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, fp8),
    "modelopt, mixed": (
        modelopt("MIXED_PRECISION", quantized_layers=MIXED),
        {"": NVFP4, "q_proj": partial(fp8, shape=())},
    ),
    "modelopt, int8": (modelopt("W8A16"), int8),
    "quark, fp8": (quark("fp8_e4m3", "per_channel", ch_axis=0), partial(fp8, shape=(-1,))),
    "quark, int8": (quark("int8", "per_channel"), partial(int8, symmetric=False)),
    "quark, uint4": (quark("uint4", "per_group", group_size=32), packed(pack_quark)),
    "quark, int4": (quark("int4", "per_group", group_size=32), packed(partial(pack_quark, offset=8))),
    "quark, mxfp4": (quark("fp4", "per_group", group_size=32, scale_format="e8m0"), partial(fp4, group=32)),
    "quantize_config.json": ({"bits": 4, "group_size": 32, "desc_act": False}, GPTQ),
    "quant_config.json": ({"w_bit": 4, "q_group_size": 32, "version": "GEMM"}, packed(q.pack_awq)),
    "hf_quant_config.json": ({"quantization": {"quant_algo": "NVFP4"}}, NVFP4),
}


@pytest.mark.parametrize("case", CASES)
def test_a_label_gives_the_weights_that_its_tool_stored(case, tmp_path):
    config, writers = CASES[case]
    writers = writers if isinstance(writers, dict) else {"": writers}
    model, replaced = tiny.model(num_hidden_layers=1), {}
    for path, module in q.linears(model):
        if write := writers.get(path.rpartition(".")[2], writers[""]):
            module.weight.data, stored = write(module.weight.data)
            replaced[f"{path}.weight"] = {f"{path}.{name}": tensor for name, tensor in stored.items()}
    model.save_pretrained(tmp_path)
    if case.endswith(".json"):
        (tmp_path / case).write_text(json.dumps(config))
        config = None
    checkpoint = Checkpoint(Source.find(q.rewrite(tmp_path, config, replaced)))
    checkpoint.check_weights()
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(checkpoint.read(name), parameter.data, rtol=1e-5, atol=1e-7)
    integers = checkpoint.integers(["model.layers.0.mlp.up_proj.weight"])
    assert checkpoint.quantization.integers == (integers is not None)
    assert integers is None or integers.bits == checkpoint.quantization.bits


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (auto_round("auto_round:fp8_static"), "packing 'auto_round:fp8_static'"),
        (auto_round(None, backend="auto_round:exllamav2"), "packing 'auto_round:exllamav2'"),
        (auto_round("auto_round", extra_config={"up_proj": {"bits": 6}}), "6 bits"),
        (auto_round("auto_round", data_type="mx_int"), "mx_int"),
        (auto_round("auto_round", act_bits=8), "integer activations"),
        (auto_round("auto_round:auto_awq", extra_config={"up_proj": {"bits": 8}}), "other than 4 bits"),
        (auto_round("auto_round:llm_compressor", data_type="nvfp4_v2"), "nvfp4_v2"),
        (auto_round("auto_round", rotation_config={"block_size": 32}), "rotations"),
        ({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"}, "rotations"),
        (modelopt("W4A16_AWQ"), "W4A16_AWQ"),
        (quark("fp6_e2m3", "per_group"), "fp6_e2m3"),
        (quark("int8", "per_channel", ch_axis=1), "axis 1"),
        (quark("uint4", "per_group", {"pack_method": "order"}), "pack_method"),
        (quark("int8", "per_tensor", {"weight_format": "fake_quantized"}), "fake_quantized"),
        (quark("int8", "per_tensor") | {"algo_config": [{"name": "rotation"}]}, "rotations"),
    ],
)
def test_a_variant_that_is_not_read_is_refused_by_name(config, reason, tmp_path):
    fields = {"model_type": "gemma3", "text_config": {"quantization_config": config}}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(BundleError, match=reason):
        Checkpoint(Source.find(tmp_path))
