"""Linux's processors and memory, from /proc, /sys and the process's control groups."""

import contextlib
import math
import os
import platform
import re
from pathlib import Path, PurePosixPath

from specdec.backend.machine import posix
from specdec.backend.machine.cpus import Cpus

_ROOT = Path("/")
_CPU_FOLDER = "sys/devices/system/cpu"


def cpus() -> Cpus:
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    fast = _fast_processors().intersection(allowed) or allowed
    cores = {_read(_ROOT / _CPU_FOLDER / f"cpu{n}/topology/thread_siblings_list") or n for n in fast}
    return Cpus(logical=len(allowed), fast_cores=len(cores), quota=_quota())


def available_memory() -> int:
    names = ("memory.max", "memory.limit_in_bytes")
    limits = [_read(folder / name) for folder in _control_groups("memory") for name in names]
    return min([posix.available_memory(), *(int(limit) for limit in limits if limit.isdigit())])


def peak_memory() -> int | None:
    # getrusage's figure would start from the parent process's.
    match = re.search(r"VmHWM:\s*(\d+) kB", _read(_ROOT / "proc/self/status"))
    return int(match[1]) * 1024 if match else None


def processor() -> dict[str, str]:
    first = _read(_ROOT / "proc/cpuinfo").partition("\n\n")[0]
    fields = {k.strip(): v.strip() for k, _, v in (line.partition(":") for line in first.splitlines())}
    # Arm gives a core's maker and design as numbers, and usually no name.
    numbers = [f"{key} {fields[key]}" for key in ("CPU implementer", "CPU part") if key in fields]
    return {
        "name": ", ".join([fields.get("model name") or platform.machine(), *numbers]),
        "features": fields.get("flags") or fields.get("Features") or platform.platform(),
        "cache": fields.get("cache size", ""),
    }


def _fast_processors() -> set[int]:
    """The logical processors that are not on efficiency cores. Empty if Linux does not tell."""
    return _parse_list(_read(_ROOT / "sys/devices/cpu_core/cpus")) or _big_processors()


def _big_processors() -> set[int]:
    """All but the little cores of Arm's big.LITTLE, so both prime and middle cores."""
    texts = {path.parent.name: _read(path) for path in (_ROOT / _CPU_FOLDER).glob("cpu[0-9]*/cpu_capacity")}
    capacities = {int(name.removeprefix("cpu")): int(text) for name, text in texts.items() if text.isdigit()}
    if not capacities:
        return set()
    # A little core is about as weak as the weakest, and far below the strongest. Cores of one design
    # differ somewhat in their clocks, and some chips have no little cores.
    least_for_big = min(1.25 * min(capacities.values()), 2 / 3 * max(capacities.values()))
    return {n for n, capacity in capacities.items() if capacity >= least_for_big}


def _parse_list(text: str) -> set[int]:
    """The numbers in a list such as 0-3,8."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {n for first, last in spans for n in range(int(first), int(last or first) + 1)}


def _quota() -> float:
    quota = math.inf
    for folder in _control_groups("cpu"):
        words = _read(folder / "cpu.max").split()
        words = words or [_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")]
        if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
            quota = min(quota, int(words[0]) / int(words[1]))
    return quota


def _control_groups(controller: str) -> list[Path]:
    """This process's group and all above it, in both versions of cgroups. Any of them may set a limit."""
    mount = _ROOT / "sys/fs/cgroup"
    folders = [mount, mount / controller]
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        controllers, _, name = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = PurePosixPath(name.lstrip("/"))
            folders += [mount / (controllers and controller) / part for part in (group, *group.parents)]
    return folders


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(encoding="ascii", errors="replace").strip()
    return ""
