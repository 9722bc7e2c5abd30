"""Which of a quantised checkpoint's integers the CPU kernel can hold as they are."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from specdec_export.checkpoint.integers import Integers
from specdec_export.plan.builds import Build
from specdec_export.quantize.blocks import kept_integers
from specdec_export.trace.parts import Linear

SCALE_FACTOR = 256
"""The kernel's scales are fp16. They are stored this much larger, and the inputs made as much smaller, so
that fp16 holds small bf16 scales exactly too."""
_LARGEST_SCALE = float(np.finfo(np.float16).max) / SCALE_FACTOR


class Grid(NamedTuple):
    """The form that all experts of a projection share in the kernel."""

    bits: int
    group: int


def kernel_integers(linear: Linear, build: Build) -> Integers | None:
    """The layer's own integers, if the kernel can hold them."""
    integers = kept_integers(linear, build)
    return integers if integers and np.abs(integers.scales).max() <= _LARGEST_SCALE else None


def common_grid(linears: Iterable[Linear], build: Build) -> Grid | None:
    """The bits and the group that hold every one of these experts. None if any cannot be kept.

    Experts share one rounding of their input, so they cannot each have an order of their own.
    """
    grids = []
    for linear in linears:
        integers = kernel_integers(linear, build)
        if integers is None or integers.inputs is not None:
            return None
        grids.append(Grid(integers.bits, integers.group))
    return Grid(max(grid.bits for grid in grids), min(grid.group for grid in grids))
