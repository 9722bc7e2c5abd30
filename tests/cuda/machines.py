"""The two ways to run launches on NumPy arrays: under emulation, and on a card. A test takes either."""

import numpy as np

from cuda import emulation
from specdec.backend.devices.cuda_stream import TO_DEVICE, TO_HOST, Stream
from specdec.backend.kernels.cuda.call import Card, Tensor

H100 = Card((9, 0), 132, 227 << 10)
A100 = Card((8, 0), 108, 163 << 10)
RTX_4090 = Card((8, 9), 128, 99 << 10)
CARDS = (H100, A100, RTX_4090)

POISON = 0xFF
"""Bytes of this are NaN in every float type."""


def poisoned(shape, dtype):
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8).fill(POISON)
    return array


class Emulated:
    """`place` the arrays, then `run` the launches. After that, the writable arrays hold the results."""

    card = Card((9, 0), 4, 227 << 10)
    """Few multiprocessors mean few idle blocks, and that a block takes several tiles even in a small test."""

    def __init__(self):
        self._arrays, self._regions = [], []

    def place(self, array, writable=False, early=False):
        """`early` says that a kernel may read the array before the last kernel has ended."""
        assert array.flags.c_contiguous
        self._arrays.append(array)
        self._regions.append(emulation.Region(array.ctypes.data, array.nbytes, writable, early))
        return Tensor(array.ctypes.data, array.shape, array.dtype.name)

    def run(self, launches, backwards=False):
        for launch in launches:
            emulation.run(launch, self._regions, backwards)

    def release(self):
        self._arrays, self._regions = [], []


class OnCard:
    """As `Emulated`. Each array lies between two margins of NaN, which must stay as they are."""

    MARGIN = 512

    def __init__(self, cache_folder):
        from specdec.backend.kernels.cuda.launcher import Launcher

        self._stream = Stream(0)
        self._launcher = Launcher(0, cache_folder)
        self._placed = []
        self.card = self._launcher.card

    def place(self, array, writable=False, early=False):
        image = poisoned(array.nbytes + 2 * self.MARGIN, np.uint8)
        image[self.MARGIN : -self.MARGIN] = array.reshape(-1).view(np.uint8)
        address = self._stream.allocate(image.nbytes)
        self._stream.copy(address, image.ctypes.data, image.nbytes, TO_DEVICE)
        self._placed.append((array, writable, image, address))
        return Tensor(address + self.MARGIN, array.shape, array.dtype.name)

    def run(self, launches, backwards=False):
        """The card chooses its own order."""
        for launch in launches:
            self._launcher.launch(launch, self._stream.handle)
        for index, (array, writable, before, address) in enumerate(self._placed):
            after = np.empty_like(before)
            self._stream.copy(after.ctypes.data, address, after.nbytes, TO_HOST)
            self._stream.synchronize()
            if writable:
                inside = slice(self.MARGIN, -self.MARGIN)
                array.reshape(-1).view(np.uint8)[:] = before[inside] = after[inside]
            assert np.array_equal(before, after), f"a kernel wrote beside tensor {index}, or to an input"

    def release(self):
        self._placed = []
        self._stream.close()
        self._stream = Stream(0)
