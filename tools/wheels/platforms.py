"""The platforms that get a wheel, by their tags, and what the kernel's library must be on each."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from .libraries import Library, read_dll, read_elf, read_mach_o


@dataclass(frozen=True)
class System:
    kernel_file: str
    """The name that the runtime looks for."""
    read: Callable[[Path], Library]
    libraries: tuple[str, ...]
    """Patterns of those that every installation of the system has."""


@dataclass(frozen=True)
class Platform:
    system: System
    processor: str


LINUX = System("libspecdec_kernel.so", read_elf, ("libc.so.6", "libm.so.6", "libpthread.so.0", "ld-linux-*"))
WINDOWS = System("libspecdec_kernel.dll", read_dll, ("KERNEL32.dll", "api-ms-win-crt-*.dll"))
MACOS = System("libspecdec_kernel.so", read_mach_o, ("/usr/lib/libSystem.B.dylib",))

PLATFORMS = {
    "manylinux_2_28_x86_64": Platform(LINUX, "EM_X86_64"),
    "manylinux_2_28_aarch64": Platform(LINUX, "EM_AARCH64"),
    "win_amd64": Platform(WINDOWS, "IMAGE_FILE_MACHINE_AMD64"),
    "win_arm64": Platform(WINDOWS, "IMAGE_FILE_MACHINE_ARM64"),
    "macosx_14_0_arm64": Platform(MACOS, "ARM64"),
}
