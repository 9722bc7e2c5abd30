"""A Mac's processors and memory, from sysctl. macOS has neither affinity nor a CPU quota."""

import ctypes
import os
import platform
import sys

from specdec.backend.machine import posix
from specdec.backend.machine.cpus import Cpus

_FEATURES = (
    *(f"arm.FEAT_{name}" for name in ("FP16", "DotProd", "I8MM", "BF16", "SME", "SME2")),
    *("avx1_0", "avx2_0", "fma", "f16c", "avx512f", "avx512bw", "avx512vl"),
)
"""The instruction sets under hw.optional that a matrix product may use."""


def cpus() -> Cpus:
    logical = os.cpu_count() or 1
    # Level 0 has the fastest cores. Older versions of macOS have no levels.
    cores = _number("hw.perflevel0.physicalcpu") or _number("hw.physicalcpu") or logical
    return Cpus(logical=logical, fast_cores=cores)


def available_memory() -> int:
    return posix.available_memory()


def peak_memory() -> int | None:
    if sys.platform != "darwin":  # elsewhere the figure is in kilobytes, or missing
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def processor() -> dict[str, str]:
    name = _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode(errors="replace").strip()
    features = [feature for feature in _FEATURES if _number(f"hw.optional.{feature}")]
    return {
        "name": name or platform.machine(),
        # Under Rosetta the name is the same, but the architecture is not.
        "features": " ".join([platform.machine(), *features]),
        "cache": str(_number("hw.perflevel0.l2cachesize") or _number("hw.l2cachesize") or ""),
    }


def _number(name: str) -> int:
    return int.from_bytes(_sysctl(name), sys.byteorder)


def _sysctl(name: str) -> bytes:
    """The value's bytes, or none if this Mac has no such value."""
    value = ctypes.create_string_buffer(256)
    size = ctypes.c_size_t(len(value))
    failed = _libc().sysctlbyname(name.encode(), value, ctypes.pointer(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
