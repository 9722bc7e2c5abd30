"""Each primitive does what kernels/cuda/primitives.cuh says, and the emulation catches mistakes."""

import ctypes
import math
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from cuda.emulation import KernelFault
from cuda.machines import poisoned
from specdec.backend.kernels.cuda.call import FLOAT_TYPES, Kernel, Launch

THREADS, INPUTS, OUTPUTS = 64, 16, 42


class Probe(Kernel):
    @property
    def program(self):
        source = Path(__file__).with_name(self.source).read_text()
        return f"{source}\nusing Chosen = {self.name};\nENTRY_POINT(Chosen)\n"


class Arguments(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_uint64) for name in ("inputs", "outputs", "counter"))


def probe(machine, name, inputs, grid, shared_bytes, backwards=False):
    outputs = poisoned((math.prod(grid), THREADS, OUTPUTS), np.uint32)
    arguments = Arguments(
        machine.place(inputs, early=True).address,
        machine.place(outputs, writable=True).address,
        machine.place(np.zeros(1, np.uint32), writable=True).address,
    )
    machine.run([Launch(Probe("probes.cuh", name), grid, THREADS, shared_bytes, arguments)], backwards)
    return outputs


def each_primitive(machine, dtype):
    random = np.random.default_rng(0)
    limits = ml_dtypes.finfo(dtype)
    step, tiny, largest = float(limits.eps), float(limits.smallest_subnormal), float(limits.max)
    pairs = random.normal(size=(THREADS, 12)).astype(dtype)
    pairs[40, :6] = [3 * tiny, tiny, 0.5, 5, 0, 2 * tiny]
    floats = random.normal(size=(THREADS, 8)).astype(np.float32)
    edges = [1 + step / 2, 1 + 1.5 * step, tiny / 2, -1.5 * tiny, largest * (1 + step / 8), -0.0]
    floats[:6, 4] = edges
    floats[:3, 5] = [largest * (1 + step / 3), -np.inf, 2 - step / 4]
    floats[:, 6] *= 10
    floats[:4, 6] = [0, -127, -1e30, -np.inf]
    anything = random.integers(1 << 32, size=(THREADS, 2), dtype=np.uint32)
    anything[:4, 0] = np.array([tiny, -np.inf, np.nan, -0.0], dtype).view(np.uint16)
    inputs = np.hstack([pairs.view(np.uint32), floats.view(np.uint32), anything])
    return inputs, probe(
        machine, f"EachPrimitive<{FLOAT_TYPES[dtype]}>", inputs, (3, 2), 13 * 4 * THREADS + 4
    )


def as_type(words, dtype):
    return np.ascontiguousarray(words).view(dtype)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_each_primitive_does_what_the_header_says(machine, dtype):
    inputs, blocks = each_primitive(machine, dtype)
    out, equal = blocks[0], np.testing.assert_array_equal
    pairs = as_type(inputs[:, :6], dtype).astype(np.float64)
    floats, results = as_type(inputs, np.float32), as_type(out, np.float32)
    threads = np.arange(THREADS)

    matrices = as_type(inputs[threads * 5 % THREADS, :4], np.uint16).reshape(2, 4, 8, 8)
    for got, expected in ((out[:, :4], matrices), (out[:, 4:8], matrices.swapaxes(2, 3))):
        equal(got, as_type(expected, np.uint32).transpose(0, 2, 3, 1).reshape(THREADS, 4))
    equal(out[:, 8:12], inputs[:, 4:8] * (threads % 3 > 0)[:, None])
    equal(out[:, 12:16], inputs[:, 8:12] * (threads % 2)[:, None])
    equal(out[:, 16], inputs[:, 15] * (threads % 5 > 0))

    # The axes are the warp, g, t, which 8 of the 16 products, which 8 of the rows, and the half of a pair.
    a, b = pairs[:, :8].reshape(2, 8, 4, 2, 2, 2), pairs[:, 8:].reshape(2, 8, 4, 2, 2)
    product = np.einsum("wgtkrh,wntkh->wgrn", a, b).reshape(2, 8, 2, 4, 2).swapaxes(2, 3)
    np.testing.assert_allclose(results[:, 17:21], floats[:, 6:10] + product.reshape(THREADS, 4), atol=1e-5)

    with np.errstate(over="ignore", invalid="ignore"):
        equal(out[:, 21:22], as_type(floats[:, 10:12].astype(dtype), np.uint32))
        equal(results[:, 23], inputs[:, 14].astype(np.uint16).view(dtype).astype(np.float32))
    equal(out[:, 22:23], as_type((pairs[:, :2] * pairs[:, 2:4] + pairs[:, 4:6]).astype(dtype), np.uint32))
    choices = inputs[:, 15:] >> np.arange(0, 16, 4) & 7
    equal(
        as_type(out[:, 24:25], np.uint8),
        np.take_along_axis(as_type(inputs[:, [14, 0]], np.uint8), choices, 1),
    )
    equal(out[:, 25:30], inputs[threads[:, None] ^ [1, 2, 4, 8, 16], 6])
    equal(results[:4, 30], [1, 0, 0, 0])
    np.testing.assert_allclose(results[4:, 30], np.exp2(floats[4:, 12].astype(np.float64)), rtol=2**-21)

    value = floats[:, 13]
    for column, function in ((31, math.exp), (32, math.tanh), (33, math.erf)):
        np.testing.assert_allclose(results[:, column], [function(each) for each in value], rtol=2**-21)
    equal(results[:, 34], np.sqrt(np.maximum(value, 0)))
    equal(results[:, 35], value.astype(np.float64) ** 2 - value * value, "fmaf must round only once")
    equal(results[:, 36], value * value - floats[:, 6], "nothing may be fused unasked")
    equal(np.sort(out[:, 37]), threads)
    equal(np.sort(blocks[:, 0, 38]), range(6))
    equal(out[:, 39], ml_dtypes.finfo(dtype).nmant)
    equal(out[:, 40], inputs[:, 14])
    equal(out[:, 41], inputs[:, 14] & inputs[:, 15] | inputs[:, 0])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_the_emulation_agrees_with_the_card(card, emulated, dtype):
    real, ours = (each_primitive(machine, dtype)[1][0] for machine in (card, emulated))
    card.release()
    rounded, in_any_order = [17, 18, 19, 20, 23, 30, 31, 32, 33], [37, 38]
    exact = np.setdiff1d(range(OUTPUTS), rounded + in_any_order)
    np.testing.assert_array_equal(real[:, exact], ours[:, exact])
    real, ours = (as_type(words[:, rounded], np.float32) for words in (real, ours))
    np.testing.assert_allclose(real, ours, rtol=1e-6, atol=1e-5)


def mistaken(emulated, mistake, backwards=False):
    inputs = np.arange(THREADS * INPUTS, dtype=np.uint32) // INPUTS
    return probe(emulated, f"Mistaken<{mistake}>", inputs, (1, 1), 4 * THREADS, backwards).ravel()


@pytest.mark.parametrize(("backwards", "order"), [(False, [0, 1]), (True, [1, 0])])
def test_warps_run_in_either_order(emulated, backwards, order):
    assert mistaken(emulated, 0, backwards)[: THREADS + 2].tolist() == [*range(THREADS)][::-1] + order


def test_a_copy_lands_only_at_its_wait(emulated):
    assert np.isnan(mistaken(emulated, 5)[:THREADS].view(np.float32)).all()


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (1, "writes to global memory before wait_for_last_kernel"),
        (2, "reads tensor 2 before wait_for_last_kernel"),
        (3, "ends without wait_for_last_kernel"),
        (4, "reads 4 bytes outside every tensor"),
        (6, "a race"),
        (7, "a race"),
        (8, "byte 256 is outside the 256 of shared memory"),
        (9, "a misaligned access"),
        (10, "a deadlock"),
        (11, "writes to tensor 0, an input"),
        (12, "arrives with no barrier"),
        (13, "a copy is still on its way"),
    ],
)
def test_the_emulation_catches_a_mistake(emulated, mistake, complaint):
    with pytest.raises(KernelFault, match=complaint):
        mistaken(emulated, mistake)
