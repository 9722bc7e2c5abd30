"""A model's linear layers as the CPU kernel computes them in 4 bits, in a form that can be trained.

The codes are chosen once, by GPTQ. Training then moves what the kernel keeps in floats: each output's scales,
each input's factor, and the columns of the outliers. So every step sees the very model that will be exported,
and no gradient has to be passed through a rounding (after Kim et al., 2023, PEQA). An output's scales move
together, since moving each group's apart would need the gradient of the whole matrix.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from specdec_export.quantize.conditioning import GROUP, OUTLIERS, Conditioner
from specdec_export.quantize.quantizer import CLIPS, group_size
from specdec_export.quantize.rounding import Rounded, gptq
from specdec_export.quantize.trained import BITS, TrainedLayer
from specdec_export.trace.parts import Linear

_ZERO = 1 << (BITS - 1)
_DAMPING = 0.05
"""Less than the export's, since there are ten times as many tokens to calibrate on."""


class RoundedLinear(nn.Module):
    """One linear layer of the kernel, which may stand for several modules, such as q, k and v.

    All parameters start at 0, and a step of the same size in any of them changes the output about as much.
    """

    def __init__(self, linear: Linear) -> None:
        super().__init__()
        self.linear = linear
        rows, columns = linear.shape
        padded = -(-columns // GROUP) * GROUP
        groups = padded // group_size(padded, BITS)
        outliers = min(OUTLIERS, columns)
        self.register_buffer("levels", torch.zeros(rows, groups, padded // groups, dtype=torch.int8))
        self.register_buffer("outliers", torch.zeros(outliers, dtype=torch.long))
        self.register_buffer("first_scales", torch.zeros(rows, groups))
        self.register_buffer("first_factors", torch.zeros(padded))
        self.register_buffer("first_outlier_weights", torch.zeros(rows, outliers))
        self.register_buffer("outlier_units", torch.zeros(outliers))
        self.log_scales = nn.Parameter(torch.zeros(rows))
        self.log_factors = nn.Parameter(torch.zeros(padded))
        self.outlier_changes = nn.Parameter(torch.zeros(rows, outliers))

    @torch.no_grad()
    def round(self, conditioner: Conditioner, hessian: Any, outlier_sizes: Any) -> None:
        """`hessian` sums x.T @ x over conditioned inputs. `outlier_sizes` is the RMS of those inputs."""
        weight = self.linear.weight()
        conditioned = conditioner.condition(weight)
        group = self.levels.shape[2]
        codes, scales = gptq(conditioned, hessian, BITS, group, CLIPS[BITS], _DAMPING)
        self.levels.copy_(torch.from_numpy(codes.astype(np.int8) - _ZERO).view_as(self.levels))
        self.outliers.copy_(torch.from_numpy(conditioner.outliers))
        self.first_scales.copy_(torch.from_numpy(scales))
        self.first_factors.copy_(torch.from_numpy(conditioner.factors))
        self.first_outlier_weights.copy_(torch.from_numpy(weight[:, conditioner.outliers]))
        output_size = np.sqrt(np.square(conditioned).mean() * hessian.trace())
        self.outlier_units.copy_(output_size / len(self.outliers) ** 0.5 / outlier_sizes.clamp(min=1e-6))

    @property
    def scales(self) -> Any:
        return self.first_scales * self.log_scales.exp()[:, None]

    @property
    def factors(self) -> Any:
        return self.first_factors * self.log_factors.exp()

    @property
    def outlier_weights(self) -> Any:
        return self.first_outlier_weights + self.outlier_changes * self.outlier_units

    def forward(self, x: Any) -> Any:
        """The rows of `linear`, in its order and without its bias."""
        scaled = x * self.log_factors[: x.shape[-1]].exp()
        outliers = x[..., self.outliers] @ self.outlier_weights.T
        return torch.addcmul(outliers, scaled @ self._first_weight.T, self.log_scales.exp())

    @torch.no_grad()
    def trained(self) -> TrainedLayer:
        return self._with(self.factors, self.scales)

    def _with(self, factors: Any, scales: Any) -> TrainedLayer:
        conditioner = Conditioner(self.outliers.int().cpu().numpy(), factors.cpu().numpy())
        codes = (self.levels + _ZERO).flatten(1).to("cpu", torch.uint8).numpy()
        return TrainedLayer(conditioner, Rounded(codes, scales.cpu().numpy()))

    @torch.no_grad()
    def module_weights(self, model: Any) -> dict[str, Any]:
        """The same layer as floats, under the names and in the shapes of the model's own parameters."""
        weight = torch.from_numpy(self.trained().weight(self.linear.shape[1]))
        weight[:, self.outliers.cpu()] = self.outlier_weights.cpu()
        weights = {}
        for path, columns in zip(self.linear.modules, self._split(model, weight.T), strict=True):
            is_transposed = isinstance(model.get_submodule(path), Conv1D)
            weights[f"{path}.weight"] = columns if is_transposed else columns.T
        return weights

    def replace_modules(self, model: Any) -> None:
        """Make the model's modules give this layer's outputs. The first to run computes them for all."""
        weight = self._with(self.first_factors, self.first_scales).weight(self.linear.shape[1])
        self._first_weight = torch.from_numpy(weight).to(self.levels.device).contiguous()
        waiting: dict[int, Any] = {}

        def forward(index: int, module: Any, x: Any) -> Any:
            if index not in waiting:
                waiting.update(enumerate(self._split(model, self(x))))
            output = waiting.pop(index)
            return output if module.bias is None else output + module.bias

        for index, path in enumerate(self.linear.modules):
            module = model.get_submodule(path)
            module.forward = partial(forward, index, module)

    def _split(self, model: Any, outputs: Any) -> Sequence[Any]:
        """[..., N] in the order of `linear` -> each module's outputs."""
        if self.linear.order is not None:
            outputs = outputs[..., np.argsort(self.linear.order)]
        modules = [model.get_submodule(path) for path in self.linear.modules]
        sizes = [module.nf if isinstance(module, Conv1D) else module.out_features for module in modules]
        return list(outputs.split(sizes, -1))


@torch.no_grad()
def calibrate(model: Any, layers: Sequence[RoundedLinear], passes: Sequence[Callable[[], object]]) -> None:
    """Round the layers. Each of `passes` runs the unrounded model on some text."""
    seen: dict[RoundedLinear, _Inputs] = {}

    def observe(layer: RoundedLinear, inputs: Any) -> None:
        if layer not in seen:
            seen[layer] = _Inputs(Conditioner.fit(layer.linear.weight(), inputs.cpu().numpy()))
        seen[layer].add(inputs)

    with _watching(model, layers, observe):
        for run in passes:
            run()
    for layer, inputs in seen.items():
        sizes = (inputs.outlier_squares / inputs.count).sqrt()
        layer.round(inputs.conditioner, inputs.products.numpy() / inputs.count, sizes)


class _Inputs:
    """Sums over the inputs of one layer."""

    def __init__(self, conditioner: Conditioner) -> None:
        self.conditioner = conditioner
        self.count = 0
        self.products = torch.zeros(2 * [len(conditioner.factors)])
        self.outlier_squares = torch.zeros(len(conditioner.outliers))

    def add(self, inputs: Any) -> None:
        inputs = inputs.cpu()
        conditioned = torch.from_numpy(self.conditioner.condition_inputs(inputs.numpy()))
        self.products.addmm_(conditioned.T, conditioned)
        self.outlier_squares += inputs[:, self.conditioner.outliers].square().sum(0)
        self.count += len(inputs)


@contextmanager
def _watching(
    model: Any, layers: Sequence[RoundedLinear], observe: Callable[[RoundedLinear, Any], None]
) -> Iterator[None]:
    def hook(layer: RoundedLinear, _: Any, inputs: Any) -> None:
        observe(layer, inputs[0].flatten(0, -2))

    handles = [
        model.get_submodule(layer.linear.name).register_forward_pre_hook(partial(hook, layer))
        for layer in layers
    ]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()
