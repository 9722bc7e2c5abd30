"""Compiles CUDA kernels for the CPU and runs them there. machine.cpp says what that shows, and what not."""

import ctypes
import functools
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
CACHE = ROOT / "build" / "emulation"
INCLUDES = [HERE, ROOT / "kernels" / "cuda"]
"""In the order of the search, so that the emulated primitives hide the card's."""

FLAGS = "-std=c++17 -shared -fPIC -pipe -Wall -Wextra -Werror -ffp-contract=off -fno-strict-aliasing"
FLAGS += " -fno-exceptions -fcf-protection=none"
MACHINE = "-O3 -fno-semantic-interposition"
WATCHED = (
    "-Og -fvisibility=hidden -nostdlib -fsanitize=thread,alignment --param=tsan-instrument-func-entry-exit=0"
)
"""Every load and store calls machine.cpp, which stands in for the sanitisers' libraries."""
SANITISED = "-Og -g -fvisibility=hidden -fsanitize=address,undefined -fno-sanitize-recover=all"
"""For a process that began with the address sanitiser's library loaded."""


class KernelFault(AssertionError):
    """A kernel did what a card forbids, or what gives no certain result on one."""


class Region(ctypes.Structure):
    _fields_ = (
        ("first", ctypes.c_void_p),
        ("bytes", ctypes.c_uint64),
        ("writable", ctypes.c_int),
        ("early", ctypes.c_int),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("module", "arguments", "regions")),
        *((name, ctypes.c_int) for name in ("region_count", "argument_bytes", "grid_x", "grid_y")),
        *((name, ctypes.c_int) for name in ("threads", "shared_bytes", "backwards", "finds_races")),
    )


def why_unavailable():
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "the emulation of CUDA needs Linux on x86-64"
    return None if shutil.which("g++") else "the emulation of CUDA needs g++"


def _with_headers(text, seen):
    """The text, and that of every header of ours that it reaches."""
    for name in re.findall(r'#include [<"](.+?)[>"]', text):
        paths = [folder / name for folder in INCLUDES if (folder / name).exists()]
        if paths and name not in seen:
            seen.add(name)
            text += _with_headers(paths[0].read_text(), seen)
    return text


def _build(program, flags, *libraries):
    command = ["g++", *FLAGS.split(), *flags.split(), *(f"-I{folder}" for folder in INCLUDES)]
    command += ["-x", "c++", "-", "-x", "none", *map(str, libraries)]
    digest = hashlib.sha256(f"{command}{_with_headers(program, set())}".encode()).hexdigest()
    library = CACHE / f"{digest[:24]}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        # Two processes may build the same library at once. Each puts a whole one in place.
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            built = Path(folder) / library.name
            environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
            done = subprocess.run(
                [*command, "-o", built], input=program, text=True, capture_output=True, env=environment
            )
            if done.returncode:
                raise RuntimeError(f"g++ refused\n{program}\n{done.stderr[:6000]}")
            built.replace(library)
    return library


@functools.cache
def machine_library():
    return _build("#include <machine.cpp>\n", MACHINE)


@functools.cache
def kernel_library(program):
    """The path of a library whose symbol `kernel` is the program's entry point."""
    sanitised = "libasan" in os.environ.get("LD_PRELOAD", "")
    return _build(program, SANITISED if sanitised else WATCHED, machine_library())


@functools.cache
def _entry_point(program):
    return ctypes.addressof(ctypes.c_char.in_dll(ctypes.CDLL(kernel_library(program)), "kernel"))


@functools.cache
def _emulate():
    function = ctypes.CDLL(machine_library()).emulate
    function.restype = ctypes.c_char_p
    return function


def run(launch, regions, backwards=False):
    """Runs a `Launch` whose addresses are the host's. It may touch only the `regions`."""
    table = (Region * len(regions))(*regions)
    described = _Launch(
        _entry_point(launch.kernel.program),
        ctypes.addressof(launch.arguments),
        ctypes.addressof(table),
        len(table),
        ctypes.sizeof(launch.arguments),
        *launch.grid,
        launch.threads,
        launch.shared_bytes,
        backwards,
        True,
    )
    if complaint := _emulate()(ctypes.byref(described)):
        raise KernelFault(f"{launch.kernel.name}: {complaint.decode()}")


if __name__ == "__main__":  # as the null driver runs it
    print(kernel_library(Path(sys.argv[1]).read_text()))
