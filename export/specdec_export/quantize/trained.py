"""The rounding that a distilled draft was trained with. Its checkpoint holds it beside the weights.

The weights are the rounded ones as floats, so any library runs the model that was trained. Rounding those
again would add errors that no training has made up for, so the CPU's int4 graph takes the codes from here.
"""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from specdec.errors import BundleError
from specdec_export.quantize.blocks import pack
from specdec_export.quantize.conditioning import Conditioner
from specdec_export.quantize.rounding import Rounded
from specdec_export.trace.parts import Array, Linear

log = logging.getLogger("specdec.export")

FILE = "rounding.safetensors"
CONFIG_KEY = "specdec_rounding"
"""True in the config.json of a checkpoint that has the file."""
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


def write_rounding(path: Path, layers: Mapping[str, TrainedLayer]) -> None:
    """`layers` is keyed by the names of the linear layers."""
    from safetensors.numpy import save_file

    tensors = {}
    for name, (conditioner, rounded) in layers.items():
        tensors[f"{name}.outliers"] = conditioner.outliers
        tensors[f"{name}.factors"] = conditioner.factors
        tensors[f"{name}.codes"] = pack(rounded.codes, BITS)
        tensors[f"{name}.scales"] = rounded.scales
    save_file(tensors, path)


class TrainedRounding:
    """Reads that file."""

    def __init__(self, path: Path) -> None:
        from safetensors import SafetensorError
        from safetensors.numpy import load_file

        try:
            self._tensors = load_file(path)
        except SafetensorError as error:
            raise BundleError(f"{str(path)!r} is damaged ({error}). Copy it again, or delete it.") from error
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
            log.warning("%s does not match the draft's %s. Such layers are rounded anew.", FILE, linear.name)
        return None

    def _read(self, name: str) -> TrainedLayer:
        pairs = self._tensors[f"{name}.codes"]
        codes = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(pairs), -1)
        conditioner = Conditioner(self._tensors[f"{name}.outliers"], self._tensors[f"{name}.factors"])
        return TrainedLayer(conditioner, Rounded(codes, self._tensors[f"{name}.scales"]))
