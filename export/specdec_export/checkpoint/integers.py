"""A weight as a quantised checkpoint stores it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Integers(NamedTuple):
    """weight = (codes - zeros) * scales, in groups of consecutive columns. Arrays have a row per output."""

    codes: NDArray[np.uint8]
    """[N, K], a byte each."""
    scales: NDArray[np.float32]
    """[N, K / group]"""
    zeros: NDArray[np.uint8]
    """[N, K / group]. All 2 ** (bits - 1) if the weight is symmetric."""
    bits: int
    inputs: NDArray[np.intp] | None = None
    """[K]: the input that each column meets, if they are not in order (GPTQ's act-order)."""

    @staticmethod
    def join(pieces: Sequence["Integers | None"]) -> "Integers | None":
        """The rows of all pieces. None if a piece is None, or if they differ in the order of their inputs."""
        given = [piece for piece in pieces if piece is not None]
        if len(given) < len(pieces) or len({p.inputs is None or p.inputs.tobytes() for p in given}) > 1:
            return None
        bits, group = max(p.bits for p in given), int(np.gcd.reduce([p.group for p in given]))
        codes, scales, zeros, *_ = zip(*(p.widened(bits).regrouped(group) for p in given), strict=True)
        return Integers(
            np.concatenate(codes), np.concatenate(scales), np.concatenate(zeros), bits, given[0].inputs
        )

    @property
    def group(self) -> int:
        return int(self.codes.shape[1] // self.scales.shape[1])

    @property
    def symmetric(self) -> bool:
        return bool((self.zeros == 1 << self.bits - 1).all())

    def rows(self, order: NDArray[np.intp]) -> "Integers":
        return self._replace(codes=self.codes[order], scales=self.scales[order], zeros=self.zeros[order])

    def widened(self, bits: int) -> "Integers":
        """The same weight in as many bits or more. A symmetric one stays so."""
        if bits == self.bits:
            return self
        shift = np.uint8((1 << bits - 1) - (1 << self.bits - 1))
        return self._replace(codes=self.codes + shift, zeros=self.zeros + shift, bits=bits)

    def regrouped(self, group: int) -> "Integers":
        """The same weight in groups of a size that divides the present one."""
        count = self.group // group
        return self._replace(scales=self.scales.repeat(count, axis=1), zeros=self.zeros.repeat(count, axis=1))

    def floats(self) -> NDArray[np.float32]:
        """The weight [N, K], with its inputs in order."""
        groups = self.codes.reshape(*self.scales.shape, -1).astype(np.float32)
        groups -= self.zeros[..., None]
        groups *= self.scales[..., None]
        weight = groups.reshape(self.codes.shape)
        return weight if self.inputs is None else weight.take(np.argsort(self.inputs), axis=1)
