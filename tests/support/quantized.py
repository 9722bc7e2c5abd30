"""Writes quantised checkpoints. Each writer leaves its model with the weights that the files stand for."""

import copy
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

import tiny


class Grid(NamedTuple):
    """weight[n, k] = (codes[n, k] - zeros[n, groups[k]]) * scales[n, groups[k]]"""

    codes: Any
    scales: Any
    zeros: Any
    groups: Any
    bits: int

    @property
    def weight(self) -> Any:
        return (self.codes - self.zeros[:, self.groups]) * self.scales[:, self.groups]


Packer = Callable[[Grid], dict[str, Any]]


def linears(model: Any) -> Iterator[tuple[str, Any]]:
    for path, module in model.named_modules():
        is_router = re.search(r"\.(gate|router|shared_expert_gate)$", path)
        if isinstance(module, torch.nn.Linear | Conv1D) and "." in path and not is_router:
            yield path, module


def to_grid(weight: Any, bits: int, group: int, symmetric: bool, shuffled: bool) -> Grid:
    columns, top = weight.shape[1], 2**bits - 1
    groups = torch.arange(columns) // (group if group > 0 else columns)
    if shuffled:  # layers with one input share their order, since GPTQ takes it from that input
        groups = groups[torch.randperm(columns, generator=torch.Generator().manual_seed(0))]
    parts = [weight[:, groups == i] for i in range(groups.max() + 1)]
    low, high = (torch.stack([end(part, dim=1) for part in parts], dim=1) for end in (torch.amin, torch.amax))
    if symmetric:
        low, high = torch.minimum(low, -high), torch.maximum(high, -low)
    scales = ((high - low) / top).half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(1, top)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    return Grid(codes.long(), scales, zeros.long(), groups, bits)


def words(values: Any, bits: int) -> Any:
    """Each row as one stream of bits, cut into int32."""
    stream = (values[..., None] >> torch.arange(bits) & 1).reshape(len(values), -1, 32)
    return (stream << torch.arange(32)).sum(dim=2).int()


def pack_awq(grid: Grid) -> dict[str, Any]:
    def interleaved(values: Any) -> Any:
        return words(values.T.reshape(values.shape[1], -1, 4, 2).transpose(2, 3).flatten(1), 4)

    return {
        "qweight": interleaved(grid.codes),
        "qzeros": interleaved(grid.zeros),
        "scales": grid.scales.T.half(),
    }


def pack_gptq(grid: Grid, version: int = 1) -> dict[str, Any]:
    return {
        "qweight": words(grid.codes, grid.bits).T,
        "qzeros": words(grid.zeros.T - int(version == 1), grid.bits),
        "scales": grid.scales.T.half(),
        "g_idx": grid.groups.int(),
    }


def rewrite(folder: Path, config: dict[str, Any], replaced: dict[str, dict[str, Any]]) -> Path:
    """Give a saved checkpoint this `quantization_config`, and other tensors in place of some of its keys."""
    tensors = load_file(folder / "model.safetensors")
    for key, others in replaced.items():
        del tensors[key]
        tensors |= others
    save_file({key: t.contiguous().clone() for key, t in tensors.items()}, folder / "model.safetensors")
    fields = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(fields | {"quantization_config": config}))
    return folder


def save_packed(folder: Path, model: Any, pack: Packer, **config: Any) -> Path:
    """AWQ or GPTQ, with weights that are rounded to nearest."""
    replaced = {}
    for path, module in linears(model):
        weight = module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
        options = (
            config["bits"],
            config["group_size"],
            config.get("sym", False),
            config.get("desc_act", False),
        )
        grid = to_grid(weight, *options)
        weight.copy_(grid.weight)
        replaced[f"{path}.weight"] = {f"{path}.{name}": tensor for name, tensor in pack(grid).items()}
    return rewrite(tiny.save(folder, model), config, replaced)


def save_awq(folder: Path, model: Any, pack: Packer = pack_awq, **config: Any) -> Path:
    usual = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": 64, "zero_point": True}
    return save_packed(folder, model, pack, **usual | config)


def save_gptq(folder: Path, model: Any, pack: Packer = pack_gptq, **config: Any) -> Path:
    return save_packed(folder, model, pack, **{"quant_method": "gptq", "bits": 4, "group_size": 64} | config)


def save_compressed(folder: Path, model: Any, preset: str, **weights: Any) -> Path:
    """A preset of compressed-tensors, with changes to its `weights`, by that library's own compressor."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as q
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = q.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = arguments = scheme.weights.model_copy(update=weights)
    packed = copy.deepcopy(model)
    q.apply_quantization_config(
        packed, q.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    )
    for path, module in linears(packed):
        weight, grid = module.weight.data, (*module.weight_scale.shape, 1)[:2]
        height, width = arguments.block_structure or (len(weight) // grid[0], weight.shape[1] // grid[1])
        padded = torch.zeros(grid[0] * height, grid[1] * width)
        padded[: len(weight), : weight.shape[1]] = weight
        blocks, overall = padded.reshape(grid[0], height, grid[1], width), None
        if hasattr(module, "weight_global_scale"):
            overall = module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
        scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, overall)
        scales, zeros = (tensor.reshape(module.weight_scale.shape) for tensor in (scales, zeros))
        module.weight_scale.data = scales
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data = zeros
        rounded = q.fake_quantize(weight, scales, zeros, arguments, global_scale=overall)
        model.get_submodule(path).weight.data = rounded
    compressor = ModelCompressor.from_pretrained_model(packed)
    compressor.compress_model(packed)
    tiny.save(folder, packed)
    compressor.update_config(folder)
    return folder


def to_fp8(weight: Any, block: tuple[int, int]) -> tuple[Any, Any]:
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], block)[0] / 448
    return (weight / torch.kron(scales, torch.ones(block))).to(torch.float8_e4m3fn), scales.squeeze()


def save_fp8(folder: Path, model: Any, block: tuple[int, int], quantize: Any = to_fp8) -> Path:
    replaced = {}
    for path, module in linears(model):
        values, scales = quantize(module.weight.data, block)
        grid = scales.reshape(len(values) // block[0], -1)
        module.weight.data = values.float() * torch.kron(grid, torch.ones(block))
        replaced[f"{path}.weight"] = {f"{path}.weight": values, f"{path}.weight_scale_inv": scales}
    return rewrite(tiny.save(folder, model), {"quant_method": "fp8", "weight_block_size": block}, replaced)


def save_mxfp4(folder: Path, model: Any) -> Path:
    """gpt-oss with random experts, whose values are those that transformers' own decoder gives."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    generator, replaced = torch.Generator().manual_seed(0), {}
    for key, parameter in model.named_parameters():
        if key.endswith((".gate_up_proj", ".down_proj")):
            experts, inputs, outputs = parameter.shape
            shape = (experts, outputs, inputs // 32)
            blocks = torch.randint(256, (*shape, 16), generator=generator).byte()
            scales = torch.randint(120, 124, shape, generator=generator).byte()
            parameter.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            replaced[key] = {f"{key}_blocks": blocks, f"{key}_scales": scales}
    return rewrite(tiny.save(folder, model), {"quant_method": "mxfp4"}, replaced)
