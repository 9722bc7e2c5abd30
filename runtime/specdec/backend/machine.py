"""What this machine, or the container around this process, has to offer."""

import contextlib
import ctypes
import math
import os
import platform
import sys
from pathlib import Path, PurePosixPath

_ROOT = Path("/")


def default_threads(root: Path = _ROOT) -> int:
    """One thread for each physical core that this process may use, within the container's CPU quota."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    # Two threads on one core share its vector units, and each matrix product waits for the slower.
    cpus = root / "sys/devices/system/cpu"
    cores = len({_read(cpus / f"cpu{n}/topology/thread_siblings_list") or n for n in allowed})
    for folder in _control_groups(root, "cpu"):
        words = _read(folder / "cpu.max").split()
        words = words or [_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")]
        if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
            # Rounded down: a thread that the kernel throttles holds up all the others.
            cores = min(cores, math.floor(int(words[0]) / int(words[1])))
    return max(cores, 1)


def available_memory(root: Path = _ROOT) -> int:
    """Bytes of RAM, or the container's limit or that on the address space, where one is lower."""
    names = ("memory.max", "memory.limit_in_bytes")
    limits = [_read(folder / name) for folder in _control_groups(root, "memory") for name in names]
    return min([_physical_memory(), _address_space(), *(int(limit) for limit in limits if limit.isdigit())])


def return_freed_memory() -> None:
    """glibc keeps the holes in its heap resident until it is asked to give them back."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def processor() -> dict[str, str]:
    """The processor's name and instruction sets, which decide the kernels that ONNX Runtime picks."""
    first = _read(_ROOT / "proc/cpuinfo").partition("\n\n")[0]
    fields = {k.strip(): v.strip() for k, _, v in (line.partition(":") for line in first.splitlines())}
    return {
        "name": fields.get("model name") or platform.processor() or platform.machine(),
        "features": fields.get("flags") or fields.get("Features") or platform.platform(),
        "cache": fields.get("cache size", ""),
    }


def _control_groups(root: Path, controller: str) -> list[Path]:
    """This process's group and all above it, in both versions of cgroups. Any of them may set a limit."""
    mount = root / "sys/fs/cgroup"
    folders = [mount, mount / controller]
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, name = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = PurePosixPath(name.lstrip("/"))
            folders += [mount / (controllers and controller) / part for part in (group, *group.parents)]
    return folders


def _address_space() -> int:
    """What `ulimit -v` allows. A cache counts against it in full, though its pages are untouched."""
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def _physical_memory() -> int:
    if sys.platform == "win32":
        kilobytes = ctypes.c_ulonglong()
        known = ctypes.windll.kernel32.GetPhysicallyInstalledSystemMemory(ctypes.byref(kilobytes))
        return kilobytes.value << 10 if known else sys.maxsize
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(encoding="ascii", errors="replace").strip()
    return ""
