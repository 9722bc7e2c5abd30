"""What an operator is given, and what it gives back: the kernels to launch. Nothing here touches a GPU."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

FLOAT_TYPES = {"float16": "Half", "bfloat16": "BFloat"}
"""The types of activations, and their names in kernels/cuda/primitives.cuh."""
ALIGNMENT = 16
"""Kernels read vectors of this many bytes."""


class Refusal(ValueError):
    """A node's inputs or attributes do not fit together. A bundle is not trusted, so all are checked."""


class Tensor(NamedTuple):
    address: int
    shape: tuple[int, ...]
    dtype: str


class Card(NamedTuple):
    """What a launch depends on. No result does."""

    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int
    """The most shared memory that one block may have."""


class Call(NamedTuple):
    """One run of one node."""

    inputs: Sequence[Tensor | None]
    """One for each of the operator's inputs. None is one left out."""
    attributes: Mapping[str, Any]
    """One for each of the operator's attributes."""
    output: Callable[[int, tuple[int, ...]], Tensor]
    """Allocates the output of this index in this shape. An operator asks once for each."""
    card: Card


class Kernel(NamedTuple):
    source: str
    """A file of kernels/cuda."""
    name: str
    """A structure that the file defines, with its template arguments."""

    @property
    def program(self) -> str:
        """The text to compile. It has one entry point, which is called `kernel`."""
        return f"#include <{self.source}>\nusing Chosen = {self.name};\nENTRY_POINT(Chosen)\n"


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int]
    threads: int
    shared_bytes: int
    arguments: ctypes.Structure
    """The kernel's one parameter."""


class Operator(NamedTuple):
    name: str
    inputs: Mapping[str, str]
    """Each one's type. "T" is the type of the activations, and "weights" is that or uint8."""
    required_inputs: int
    outputs: Mapping[str, str]
    attributes: Mapping[str, int | float | str]
    """Each with its default, whose type is the attribute's."""
    plan: Callable[[Call], list[Launch]]


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise Refusal(complaint)


def checked(tensor: Tensor | None, name: str, dtype: str, *shape: int | None) -> Tensor:
    """The tensor, if it is there and has this type and shape. None stands for any size above 0."""
    if tensor is None or tensor.dtype != dtype or len(tensor.shape) != len(shape):
        raise Refusal(f"{name} is no tensor of {dtype} in {len(shape)} dimensions")
    sizes = zip(tensor.shape, shape, strict=True)
    require(all(size > 0 and wanted in (None, size) for size, wanted in sizes), f"{name} has the wrong shape")
    require(tensor.address % ALIGNMENT == 0, f"{name} is misaligned")
    return tensor


def optional_address(tensor: Tensor | None, name: str, dtype: str, *shape: int | None) -> int:
    """As `checked`, for an input that may be left out. A kernel then gets a null pointer."""
    return checked(tensor, name, dtype, *shape).address if tensor else 0


def divide_up(count: int, size: int) -> int:
    return -(-count // size)


def fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    """The `_fields_` of a kernel's arguments. Each group is a C type and the names that have it."""
    return [(name, kind) for kind, names in groups for name in names.split()]
