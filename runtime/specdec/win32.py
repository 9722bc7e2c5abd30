"""The structures of kernel32 that more than one layer reads. They can be declared on any system."""

import ctypes
from ctypes import c_size_t, c_uint32, c_uint64

JOB_EXTENDED_LIMITS = 9
"""The class of a job's information that `JobLimits` holds."""


class JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION"""

    _fields_ = (
        ("time_limits", c_uint64 * 2),
        ("LimitFlags", c_uint32),
        ("working_set_limits", c_size_t * 2),
        ("ActiveProcessLimit", c_uint32),
        ("Affinity", c_size_t),
        ("scheduling_classes", c_uint32 * 2),
        ("IoInfo", c_uint64 * 6),
        ("ProcessMemoryLimit", c_size_t),
        ("JobMemoryLimit", c_size_t),
        ("peaks", c_size_t * 2),
    )


class MemoryCounters(ctypes.Structure):
    """PROCESS_MEMORY_COUNTERS. `PagefileUsage` is the memory that the process has committed."""

    _fields_ = (
        ("cb", c_uint32),
        ("PageFaultCount", c_uint32),
        ("PeakWorkingSetSize", c_size_t),
        ("working_set_and_pools", c_size_t * 5),
        ("PagefileUsage", c_size_t),
        ("PeakPagefileUsage", c_size_t),
    )
