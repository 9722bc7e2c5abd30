"""Cuts a CUDA library down to one card, by overwriting its other machine code with zeros.

The library keeps its layout, and zeros compress to almost nothing. CUDA loads a module only when one of its
kernels is first launched, so only a graph that needs a missing module fails.
"""

import re
import struct
import subprocess
from collections.abc import Iterator
from typing import NamedTuple

_CONTAINER = struct.Struct("<8sQ")  # A fat binary starts with its signature and the size of its modules.
_SIGNATURE = struct.pack("<IHH", 0xBA55ED50, 1, _CONTAINER.size)
_MODULE = struct.Struct("<4xIQI8xI")  # header size, size, compressed size, architecture
_KERNEL_NAME = re.compile(rb"\.text\.(_Z\w+)")
_OF_EXPERTS = re.compile(rb"moe|GroupProblemShape", re.IGNORECASE)  # The second is CUTLASS's grouped GEMM.
_SMALL_MODULE = 16 << 10
"""A module below this size is kept without a look at its kernels."""


class Module(NamedTuple):
    architecture: int
    offset: int
    size: int
    compressed_size: int
    """0 if it is not compressed."""


def cut_down(library: bytearray, architecture: int) -> dict[int, bytes]:
    """Leave only the code that a card runs, such as 90 for an H100, and take the experts' kernels out.

    Returns those kernels by their offset. Writing them back gives the card all its code again.
    """
    experts, has_code = {}, False
    for modules in list(_fat_binaries(library)):
        # A card runs the newest code of its own generation that is not newer than itself.
        built_for = [module.architecture for module in modules]
        runs = max(
            (a for a in built_for if a // 10 == architecture // 10 and a <= architecture), default=None
        )
        has_code |= runs is not None
        for module in modules:
            place = slice(module.offset, module.offset + module.size)
            if module.architecture == runs:
                if not _serves_experts(module, bytes(library[place])):
                    continue
                experts[module.offset] = bytes(library[place])
            library[place] = bytes(module.size)
    if not has_code:
        raise ValueError(f"onnxruntime-gpu has no code for compute capability {architecture / 10}.")
    return experts


def _fat_binaries(library: bytearray) -> Iterator[list[Module]]:
    """Each source file's modules: one for each architecture that it was compiled for."""
    position = 0
    while (position := library.find(_SIGNATURE, position)) >= 0:
        _, length = _CONTAINER.unpack_from(library, position)
        position += _CONTAINER.size
        end, modules = position + length, []
        while position < end:
            header_size, size, compressed_size, architecture = _MODULE.unpack_from(library, position)
            modules.append(Module(architecture, position + header_size, size, compressed_size))
            position += header_size + size
        yield modules


def _serves_experts(module: Module, code: bytes) -> bool:
    """True if most of the module's kernels are named for experts. The rest are then their helpers."""
    if module.size < _SMALL_MODULE:
        return False
    if module.compressed_size:
        frame = code[: module.compressed_size]
        code = subprocess.run(["zstd", "-dc"], input=frame, capture_output=True, check=True).stdout
    names = set(_KERNEL_NAME.findall(code))
    return 2 * sum(bool(_OF_EXPERTS.search(name)) for name in names) > len(names)
