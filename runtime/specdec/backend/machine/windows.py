"""Windows' processors and memory, from kernel32. A container's limits are those of a job object.

Any call may fail or be missing, as some are under Wine. Each answer then falls back to a coarser one.
"""

import contextlib
import ctypes
import functools
import math
import os
import platform
import struct
import sys
from ctypes import c_size_t, c_uint16, c_uint32, c_uint64, pointer
from typing import Any, NamedTuple

from specdec.backend.machine.cpus import Cpus
from specdec.win32 import JOB_EXTENDED_LIMITS, JobLimits, MemoryCounters

_THIS_PROCESS = ctypes.c_void_p(-1)
_THIS_JOB = None

_RELATION_PROCESSOR_CORE = 0
# SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX for a core: Size, EfficiencyClass, and the Mask and Group of its
# GROUP_AFFINITY. A core lies in one group.
_CORE_RECORD = struct.Struct("<4xI xB20x2x QH6x")
_MAX_GROUPS = 64
_WHOLE_GROUP = 2**64 - 1

_LIMIT_PROCESS_MEMORY = 0x100
_LIMIT_JOB_MEMORY = 0x200

_JOB_CPU_RATE = 15
_RATE_ENABLE = 0x1
_RATE_HARD_CAP = 0x4
_RATE_MIN_MAX = 0x10
_WHOLE_MACHINE_RATE = 10_000

_PROCESSOR_KEY = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
_FEATURE_NUMBERS = range(128)  # PF_* in winnt.h, with room for later ones


class _CpuRate(ctypes.Structure):
    """JOBOBJECT_CPU_RATE_CONTROL_INFORMATION"""

    _fields_ = (("ControlFlags", c_uint32), ("CpuRate", c_uint32))


class _MemoryStatus(ctypes.Structure):
    """MEMORYSTATUSEX"""

    _fields_ = (
        ("dwLength", c_uint32),
        ("dwMemoryLoad", c_uint32),
        ("ullTotalPhys", c_uint64),
        ("other_sizes", c_uint64 * 6),
    )


class _Core(NamedTuple):
    efficiency_class: int
    """Higher on a faster core."""
    group: int
    mask: int
    """Its logical processors, as bits. Windows numbers them in groups of up to 64."""


def cpus() -> Cpus:
    cores = _cores() or [_Core(0, n // 64, 1 << n % 64) for n in range(os.cpu_count() or 1)]
    affinity = _affinity()
    masked = [core._replace(mask=core.mask & affinity.get(core.group, 0)) for core in cores]
    allowed = [core for core in masked if core.mask] or cores
    fastest = max(core.efficiency_class for core in allowed)
    return Cpus(
        logical=sum(core.mask.bit_count() for core in allowed),
        fast_cores=sum(core.efficiency_class == fastest for core in allowed),
        quota=_quota(sum(core.mask.bit_count() for core in cores)),
    )


def available_memory() -> int:
    limits = []
    status = _MemoryStatus(dwLength=ctypes.sizeof(_MemoryStatus))
    if _call("GlobalMemoryStatusEx", pointer(status)):
        limits.append(status.ullTotalPhys)
    job = JobLimits()
    if _query_job(JOB_EXTENDED_LIMITS, job):
        if job.LimitFlags & _LIMIT_PROCESS_MEMORY:
            limits.append(job.ProcessMemoryLimit)
        if job.LimitFlags & _LIMIT_JOB_MEMORY:
            limits.append(job.JobMemoryLimit)
    return min(limits, default=sys.maxsize)


def peak_memory() -> int | None:
    size = ctypes.sizeof(MemoryCounters)
    counters = MemoryCounters(cb=size)
    known = _call("K32GetProcessMemoryInfo", _THIS_PROCESS, pointer(counters), size)
    return int(counters.PeakWorkingSetSize) if known else None


def processor() -> dict[str, str]:
    numbers = [str(n) for n in _FEATURE_NUMBERS if _call("IsProcessorFeaturePresent", n)]
    # Windows has no number for VNNI or AMX. The identifier's family, model and stepping stand in for them.
    identifier = _registry_text("Identifier") or platform.processor()
    return {
        "name": _registry_text("ProcessorNameString") or identifier or platform.machine(),
        "features": " ".join([identifier, *numbers]),
        "cache": "",
    }


def _cores() -> list[_Core]:
    """All physical cores of the machine, or none if Windows does not tell."""
    size = c_uint32()
    _call("GetLogicalProcessorInformationEx", _RELATION_PROCESSOR_CORE, None, pointer(size))  # sets the size
    records = ctypes.create_string_buffer(size.value)
    if not _call("GetLogicalProcessorInformationEx", _RELATION_PROCESSOR_CORE, records, pointer(size)):
        return []
    return _parse_cores(records.raw[: size.value])


def _parse_cores(records: bytes) -> list[_Core]:
    cores = []
    offset = 0
    while offset + _CORE_RECORD.size <= len(records):
        size, efficiency_class, mask, group = _CORE_RECORD.unpack_from(records, offset)
        if size < _CORE_RECORD.size:
            return []
        cores.append(_Core(efficiency_class, group, mask))
        offset += size
    return cores


def _affinity() -> dict[int, int]:
    """For each group that this process may run in, the mask of its processors there."""
    numbers = (c_uint16 * _MAX_GROUPS)()
    count = c_uint16(_MAX_GROUPS)
    known = _call("GetProcessGroupAffinity", _THIS_PROCESS, pointer(count), numbers)
    groups = list(numbers)[: count.value] if known else [0]
    process_mask = c_size_t()
    system_mask = c_size_t()
    # Only a process that is confined to one group has a mask.
    if len(groups) == 1:
        _call("GetProcessAffinityMask", _THIS_PROCESS, pointer(process_mask), pointer(system_mask))
    return dict.fromkeys(groups, process_mask.value or _WHOLE_GROUP)


def _quota(machine_processors: int) -> float:
    """A job's weight or soft cap is no quota, since the job may still use all idle processors."""
    control = _CpuRate()
    if not _query_job(_JOB_CPU_RATE, control) or not control.ControlFlags & _RATE_ENABLE:
        return math.inf
    rate = 0
    if control.ControlFlags & _RATE_MIN_MAX:
        rate = control.CpuRate >> 16  # the field then holds MinRate and MaxRate
    elif control.ControlFlags & _RATE_HARD_CAP:
        rate = control.CpuRate
    # A rate is a whole number, so two processors of twelve come back as 1.9992.
    return round(machine_processors * rate / _WHOLE_MACHINE_RATE, 1) if rate else math.inf


def _query_job(kind: int, answer: ctypes.Structure) -> bool:
    """Fills `answer` from the innermost job around this process, if there is one."""
    return _call("QueryInformationJobObject", _THIS_JOB, kind, pointer(answer), ctypes.sizeof(answer), None)


def _registry_text(name: str) -> str:
    if sys.platform == "win32":
        import winreg

        with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _PROCESSOR_KEY) as key:
            return str(winreg.QueryValueEx(key, name)[0]).strip()
    return ""


def _call(name: str, *arguments: object) -> bool:
    """True if kernel32 has this function, and it returned true."""
    function = getattr(_kernel32(), name, None)
    return function is not None and bool(function(*arguments))


@functools.cache
def _kernel32() -> Any:
    # Not ctypes.windll's copy, on whose functions another library may have set its own argument types.
    return ctypes.WinDLL("kernel32") if sys.platform == "win32" else None  # type: ignore[attr-defined]
