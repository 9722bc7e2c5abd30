"""The rounding that a distilled draft was trained with. Its checkpoint holds it beside the weights.

The weights are the rounded ones as floats, so any library runs the model that was trained. Rounding those
again would add errors that no training has made up for, so the CPU's int4 graph takes the codes from here.
"""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from specdec_export.quantize.blocks import pack
from specdec_export.quantize.conditioning import Conditioner
from specdec_export.quantize.rounding import Rounded
from specdec_export.trace.parts import Array, Linear

log = logging.getLogger("specdec.export")

BITS = 4
_TOLERANCE = 0.01
"""The checkpoint's weights are in bf16, whose relative error is below 0.004."""


class TrainedLayer(NamedTuple):
    conditioner: Conditioner
    rounded: Rounded

    def weight(self, columns: int) -> Array:
        """What the codes stand for, as [N, columns]. The outliers' columns are zero."""
        codes, scales = self.rounded
        levels = codes.reshape(*scales.shape, -1).astype(np.float32) - (1 << (BITS - 1))
        return self.conditioner.restore((levels * scales[..., None]).reshape(codes.shape))[:, :columns]


def rounding_tensors(layers: Mapping[str, TrainedLayer]) -> dict[str, Any]:
    """What the checkpoint stores. `layers` is keyed by the names of the linear layers."""
    tensors: dict[str, Any] = {}
    for name, (conditioner, rounded) in layers.items():
        tensors[f"{name}.outliers"] = conditioner.outliers
        tensors[f"{name}.factors"] = conditioner.factors
        tensors[f"{name}.codes"] = pack(rounded.codes, BITS)
        tensors[f"{name}.scales"] = rounded.scales
    return tensors


class TrainedRounding:
    """Reads those tensors."""

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self._tensors = tensors
        self._has_warned = False

    def of(self, linear: Linear, weight: Array) -> TrainedLayer | None:
        """The layer's rounding, unless it has none, or its weight has been changed since."""
        if f"{linear.name}.codes" not in self._tensors:
            return None
        try:
            layer = self._read(linear.name)
            error = weight - layer.weight(weight.shape[1])
            error[:, layer.conditioner.outliers] = 0
            if np.linalg.norm(error) <= _TOLERANCE * np.linalg.norm(weight):
                return layer
        except (KeyError, ValueError, IndexError):  # tensors of another shape
            pass
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "The draft's %s has changed since it was distilled, and is rounded anew.", linear.name
            )
        return None

    def _read(self, name: str) -> TrainedLayer:
        pairs = self._tensors[f"{name}.codes"]
        codes = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(pairs), -1)
        conditioner = Conditioner(self._tensors[f"{name}.outliers"], self._tensors[f"{name}.factors"])
        return TrainedLayer(conditioner, Rounded(codes, self._tensors[f"{name}.scales"]))
