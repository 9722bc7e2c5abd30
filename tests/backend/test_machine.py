"""Threads and memory on each operating system, from made-up machines."""

import ctypes
import os
import struct
import sys
from types import SimpleNamespace

import pytest

from backend.support import load
from specdec import Engine
from specdec.backend import machine, session
from specdec.backend.machine import linux, macos, windows
from specdec.backend.machine.cpus import Cpus

CPU = "sys/devices/system/cpu"
CGROUP = "sys/fs/cgroup"


def threads():
    return machine.default_threads(), machine.max_threads()


def test_this_machine_answers():
    assert 1 <= machine.default_threads() <= machine.max_threads() <= os.cpu_count()
    assert 10**7 < machine.peak_memory() < machine.available_memory() < 2**50
    assert machine.processor()["name"] and machine.processor()["features"]


def test_no_more_threads_start_than_can_run_at_once(tiny_bundle, monkeypatch, caplog):
    monkeypatch.setattr(machine._system, "cpus", lambda: Cpus(logical=64, fast_cores=32, quota=1.5))
    create = session._create
    pools = []

    def record(path, content, config, *others):
        pools.append(config.intra_op_num_threads)
        return create(path, content, config, *others)

    monkeypatch.setattr(session, "_create", record)
    machine._warn_once.cache_clear()
    assert [machine.thread_count(asked) for asked in (None, 1, 2)] == [1, 1, 2] and not caplog.text
    Engine.load(tiny_bundle, threads=16).close()
    assert set(pools) == {2} and caplog.text.count("2 of the 16 threads") == 1
    load(tiny_bundle, threads=3)  # the tests that compare thread counts load in this way
    assert pools[-1] == 3


@pytest.fixture
def on_linux(tmp_path, monkeypatch):
    def pretend(files, allowed=range(8)):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)

    monkeypatch.setattr(machine, "_system", linux)
    monkeypatch.setattr(linux, "_ROOT", tmp_path)
    return pretend


def siblings(*lists):
    return {f"{CPU}/cpu{n}/topology/thread_siblings_list": text for n, text in enumerate(lists)}


def capacities(*values):
    return {f"{CPU}/cpu{n}/cpu_capacity": value for n, value in enumerate(values)}


INTEL_HYBRID = siblings("0-1", "0-1", "2-3", "2-3", 4, 5, 6, 7) | {"sys/devices/cpu_core/cpus": "0-2,3"}
THREE_TIERS = capacities(160, 160, 160, 170, 498, 498, 498, 1024)


@pytest.mark.parametrize(
    ("files", "default", "most"),
    [
        ({}, 8, 8),
        ({f"{CGROUP}/cpu.max": "max 100000"}, 8, 8),
        ({f"{CGROUP}/cpu.max": "250000 100000"}, 2, 3),
        ({f"{CGROUP}/cpu.max": "20000 100000"}, 1, 1),
        ({"proc/self/cgroup": "0::/pod/box", f"{CGROUP}/pod/cpu.max": "300000 100000"}, 3, 3),
        ({f"{CGROUP}/cpu/cpu.cfs_quota_us": 400000, f"{CGROUP}/cpu/cpu.cfs_period_us": 100000}, 4, 4),
        ({f"{CGROUP}/cpu/cpu.cfs_quota_us": -1, f"{CGROUP}/cpu/cpu.cfs_period_us": 100000}, 8, 8),
        (siblings(*["0,4", "1,5", "2,6", "3,7"] * 2), 4, 8),
        (INTEL_HYBRID, 2, 8),
        (THREE_TIERS, 4, 8),
        (capacities(*[414] * 6, 1024, 1024), 2, 8),
        (capacities(*[765] * 6, 1024, 1024), 8, 8),
        (capacities(*[1024] * 8), 8, 8),
        (capacities(*["?"] * 8), 8, 8),
    ],
)
def test_linux_counts_fast_cores_within_the_quota(on_linux, files, default, most):
    on_linux(files)
    assert threads() == (default, most)


@pytest.mark.parametrize(
    ("files", "allowed", "default"),
    [(INTEL_HYBRID, [0, 1, 4], 1), (INTEL_HYBRID, [4, 5, 6], 3), (THREE_TIERS, [5, 6, 7], 3)],
)
def test_linux_counts_only_the_cores_of_its_affinity(on_linux, files, allowed, default):
    on_linux(files, allowed)
    assert threads() == (default, 3)


def test_memory_follows_the_containers_limit(on_linux):
    whole = machine.available_memory()
    on_linux({f"{CGROUP}/memory.max": "max"})
    assert machine.available_memory() == whole > 10**8
    on_linux({f"{CGROUP}/memory/memory.limit_in_bytes": 5000})
    assert machine.available_memory() == 5000


def test_a_limit_on_the_address_space_bounds_the_memory(monkeypatch):
    resource = pytest.importorskip("resource")
    limits = {resource.RLIMIT_AS: (5000, resource.RLIM_INFINITY)}
    monkeypatch.setattr(resource, "getrlimit", limits.get)
    assert machine.available_memory() == 5000


def test_arm_cores_with_the_same_features_have_different_names(on_linux):
    on_linux({"proc/cpuinfo": "Features\t: fp asimd\nCPU implementer\t: 0x41\nCPU part\t: 0xd0c"})
    assert machine.processor()["name"].endswith("CPU implementer 0x41, CPU part 0xd0c")
    assert machine.processor()["features"] == "fp asimd"


def write(address, data):
    """Answers as a successful call of Windows does."""
    ctypes.memmove(address, data, len(data))
    return True


@pytest.fixture
def on_windows(monkeypatch):
    """A kernel32 with only the given functions."""

    def pretend(**functions):
        monkeypatch.setattr(windows, "_kernel32", lambda: SimpleNamespace(**functions))

    monkeypatch.setattr(machine, "_system", windows)
    monkeypatch.setattr(os, "cpu_count", lambda: 6)
    return pretend


def core(efficiency_class, mask, group=0, size=48):
    return struct.pack("<IIBB20xHQH6x", 0, size, 0, efficiency_class, 1, mask, group).ljust(size, b"\0")


def topology(*cores):
    records = b"".join(cores)

    def answer(relation, buffer, size):
        fits = size[0] >= len(records)
        size[0] = len(records)
        return fits and write(buffer, records)

    return {"GetLogicalProcessorInformationEx": answer}


def affinity(mask, *groups):
    def list_groups(process, count, numbers):
        count[0] = len(groups)
        return bool(groups) and write(numbers, struct.pack(f"<{len(groups)}H", *groups))

    return {
        "GetProcessGroupAffinity": list_groups,
        "GetProcessAffinityMask": lambda process, own, system: write(own, struct.pack("<Q", mask)),
    }


def job(kind, data):
    def answer(handle, asked, buffer, size, written):
        return (asked, size) == (kind, len(data)) and write(buffer, data)

    return {"QueryInformationJobObject": answer}


def cpu_rate(flags, rate):
    return job(15, struct.pack("<II", flags, rate))


# Four fast cores with two logical processors each, and four efficiency cores.
HYBRID = topology(*(core(1, 3 << 2 * n) for n in range(4)), *(core(0, 256 << n) for n in range(4)))
TWO_GROUPS = topology(core(0, 3, size=64), core(0, 3 << 62), core(0, 3, group=1))


@pytest.mark.parametrize(
    ("functions", "default", "most"),
    [
        ({}, 6, 6),
        (affinity(0b101), 2, 2),
        (topology(core(0, 1, size=0)), 6, 6),
        (HYBRID, 4, 12),
        (HYBRID | affinity(0x107, 0), 2, 4),
        (HYBRID | affinity(0x700, 0), 3, 3),
        (HYBRID | cpu_rate(0x5, 1666), 2, 2),
        (HYBRID | cpu_rate(0x5, 1667) | affinity(0xFF, 0), 2, 2),
        (HYBRID | cpu_rate(0x11, 2500 << 16 | 100), 3, 3),
        (HYBRID | cpu_rate(0x3, 5), 4, 12),
        (HYBRID | cpu_rate(0x4, 1666), 4, 12),
        (TWO_GROUPS | affinity(3, 0, 1), 3, 6),
        (TWO_GROUPS | affinity(1, 1), 1, 1),
    ],
)
def test_windows_counts_fast_cores_within_the_affinity_and_the_job(on_windows, functions, default, most):
    on_windows(**functions)
    assert threads() == (default, most)


@pytest.mark.parametrize(("flags", "memory"), [(0, 9 << 32), (0x100, 7 << 32), (0x300, 5 << 32)])
def test_windows_memory_follows_the_jobs_limits(on_windows, flags, memory):
    def status(buffer):
        return buffer[0].dwLength == 64 and write(buffer, struct.pack("<8xQ48x", 9 << 32))

    on_windows(GlobalMemoryStatusEx=status, **job(9, struct.pack("<16xI92xQQ16x", flags, 7 << 32, 5 << 32)))
    assert machine.available_memory() == memory


def test_windows_tells_its_peak_memory_and_features(on_windows):
    def counters(process, buffer, size):
        return size == 72 and write(buffer, struct.pack("<8xQQ48x", 5 << 32, 1))

    on_windows(K32GetProcessMemoryInfo=counters, IsProcessorFeaturePresent=lambda number: number in (39, 40))
    assert machine.peak_memory() == 5 << 32
    assert machine.processor()["features"].endswith(" 39 40")


def test_windows_does_without_calls_that_fail(on_windows):
    names = ("GlobalMemoryStatusEx", "K32GetProcessMemoryInfo", *HYBRID, *affinity(1), *cpu_rate(0, 0))
    on_windows(**dict.fromkeys(names, lambda *_: 0))
    assert threads() == (6, 6)
    assert machine.available_memory() == sys.maxsize and machine.peak_memory() is None
    assert machine.processor()["name"]


def test_macos_counts_performance_cores(monkeypatch):
    values = {
        b"hw.perflevel0.physicalcpu": struct.pack("i", 6),
        b"hw.physicalcpu": struct.pack("i", 10),
        b"hw.perflevel0.l2cachesize": struct.pack("q", 1 << 24),
        b"hw.optional.arm.FEAT_I8MM": struct.pack("i", 1),
        b"hw.optional.arm.FEAT_SME": struct.pack("i", 0),
        b"machdep.cpu.brand_string": b"Apple M2 Pro\0",
    }

    def sysctlbyname(name, buffer, size, new, new_size):
        if name not in values:
            return -1
        write(buffer, values[name])
        size[0] = len(values[name])
        return 0

    monkeypatch.setattr(machine, "_system", macos)
    monkeypatch.setattr(macos, "_libc", lambda: SimpleNamespace(sysctlbyname=sysctlbyname))
    monkeypatch.setattr(os, "cpu_count", lambda: 12)
    assert threads() == (6, 12)
    found = machine.processor()
    assert (found["name"], found["cache"]) == ("Apple M2 Pro", "16777216")
    assert found["features"].split()[1:] == ["arm.FEAT_I8MM"]
    del values[b"hw.perflevel0.physicalcpu"]
    assert threads() == (10, 12)
    values.clear()
    assert threads() == (12, 12) and machine.processor()["name"]
