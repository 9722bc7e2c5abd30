"""One node of an operator with its inputs, to run on either machine and to compare with the reference."""

import itertools
import zlib
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

from cuda.machines import H100, Emulated, poisoned
from specdec.backend.kernels.cuda.call import Call
from specdec.backend.kernels.cuda.operators import OPERATORS

BY_NAME = {operator.name: operator for operator in OPERATORS}
_COMPUTED = {"x", "residual", "qkv", "keys", "logits", "ids"}
"""Inputs that the kernel before may have written. So may `values`, unless it holds a product's weights."""


class Node(NamedTuple):
    operator: str
    dtype: str
    inputs: dict
    attributes: dict

    def but(self, **changes):
        """With other inputs or attributes."""
        inputs = {name: changes.pop(name) for name in BY_NAME[self.operator].inputs if name in changes}
        return self._replace(inputs=self.inputs | inputs, attributes=self.attributes | changes)

    def expected(self, function):
        return function(**self.inputs, **self.attributes)

    def plan(self, machine=None, card=H100):
        """The launches, and the arrays that they fill. An output `present_x` is a copy of the input `x`."""
        machine = machine or Emulated()
        operator = BY_NAME[self.operator]
        assert set(self.inputs) <= set(operator.inputs) and set(self.attributes) <= set(operator.attributes)
        computed = _COMPUTED if self.operator in ("Linear", "Logits") else _COMPUTED | {"values"}
        tensors, outputs = {}, {}
        for name, array in self.inputs.items():
            if array is not None:
                array = np.array(array, order="C")
                is_updated = f"present_{name}" in operator.outputs
                tensors[name] = machine.place(array, writable=is_updated, early=name not in computed)
                if is_updated:
                    outputs[f"present_{name}"] = array

        def output(index, shape):
            name, dtype = list(operator.outputs.items())[index]
            if name.startswith("present_"):
                return tensors[name.removeprefix("present_")]
            assert name not in outputs
            outputs[name] = poisoned(shape, self.dtype if dtype == "T" else dtype)
            return machine.place(outputs[name], writable=True)

        inputs = [tensors.get(name) for name in operator.inputs]
        launches = operator.plan(Call(inputs, {**operator.attributes, **self.attributes}, output, card))
        assert all(launch.shared_bytes <= card.shared_bytes for launch in launches)
        return launches, [outputs[name] for name in operator.outputs if name != "scratch"]

    def run(self, machine, backwards=False):
        """The outputs, or the only one."""
        launches, outputs = self.plan(machine, machine.card)
        machine.run(launches, backwards)
        machine.release()
        return outputs if len(outputs) > 1 else outputs[0]


def generator(*seeds):
    return np.random.default_rng(zlib.crc32(repr(seeds).encode()))


def normal(random, dtype, *shape, spread=1.0, mean=0.0):
    return (mean + spread * random.standard_normal(shape, np.float32)).astype(dtype)


def random_matrix(random, dtype, rows, columns, bits, block=32):
    """The inputs `values` and `scales`. A product with them is about as large as its other factor."""
    if bits == 16:
        return {"values": normal(random, dtype, rows, columns, spread=columns**-0.5)}
    values = random.integers(256, size=(rows, columns // block, block * bits // 8), dtype=np.uint8)
    return {
        "values": values,
        "scales": normal(random, dtype, *values.shape[:2], spread=3.5 / 2**bits / columns**0.5),
    }


def typical_size(rows):
    return np.sqrt(np.square(rows).mean(-1, keepdims=True))


def assert_close(got, expected, dtype, roundings=2, typical=None):
    """Allows for rounding the result to `dtype`, and for so many such roundings of the terms of a sum."""
    step = float(ml_dtypes.finfo(dtype).eps)
    assert np.isfinite(expected).all()
    typical = typical_size(expected) if typical is None else typical
    error = np.abs(got.astype(np.float64) - expected) / (
        step * (np.abs(expected) + roundings * typical) + 1e-30
    )
    assert got.shape == expected.shape
    assert (error <= 1).all(), (
        f"{np.sum(~(error <= 1))} of {error.size} are wrong, by {error.max():.3g} times"
    )


def assert_same_bits(first, second):
    np.testing.assert_array_equal(
        first.view(f"u{first.itemsize}"), second.view(f"u{second.itemsize}"), strict=True
    )


def covering(*axes):
    """Every combination. All are `slow` but a few, which still have every value of each axis."""
    axes = [list(axis) for axis in axes]
    turns = range(max(map(len, axes)))
    quick = [tuple(axis[turn % len(axis)] for axis in axes) for turn in turns]
    return [
        pytest.param(*values, marks=() if values in quick else pytest.mark.long)
        for values in itertools.product(*axes)
    ]
