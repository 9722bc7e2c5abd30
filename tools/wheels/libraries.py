"""Reads what a compiled library asks of a system, from its own headers, on any machine."""

import hashlib
import struct
from dataclasses import dataclass
from pathlib import Path

import pefile
from elftools.elf.elffile import ELFFile
from macholib import mach_o
from macholib.MachO import MachO
from macholib.SymbolTable import SymbolTable

# Numbers of Apple's code signatures.
_CODE_DIRECTORY_SLOT = 0
_AD_HOC = 0x2
_SHA256 = 2


@dataclass(frozen=True)
class Library:
    processor: str
    """As its file format names it."""
    imports: frozenset[str]
    """The other libraries that it loads."""
    exports: frozenset[str]
    minimum_macos: tuple[int, int] | None = None
    is_signed: bool = False
    """Whether it has a valid ad-hoc signature of macOS."""


def read_elf(path: Path) -> Library:
    with path.open("rb") as file:
        elf = ELFFile(file)
        (dynamic,) = elf.iter_segments("PT_DYNAMIC")
        defined = (symbol for symbol in dynamic.iter_symbols() if symbol["st_shndx"] != "SHN_UNDEF")
        return Library(
            processor=elf["e_machine"],
            imports=frozenset(tag.needed for tag in dynamic.iter_tags("DT_NEEDED")),
            exports=frozenset(symbol.name for symbol in defined),
        )


def read_dll(path: Path) -> Library:
    dll = pefile.PE(data=path.read_bytes())
    exported = dll.DIRECTORY_ENTRY_EXPORT.symbols if hasattr(dll, "DIRECTORY_ENTRY_EXPORT") else []
    return Library(
        processor=pefile.MACHINE_TYPE[dll.FILE_HEADER.Machine],
        imports=frozenset(entry.dll.decode() for entry in dll.DIRECTORY_ENTRY_IMPORT),
        exports=frozenset(symbol.name.decode() for symbol in exported),
    )


def read_mach_o(path: Path) -> Library:
    file = MachO(str(path))
    (header,) = file.headers
    commands = {load.cmd: command for load, command, _ in header.commands}
    version = commands[mach_o.LC_BUILD_VERSION].minos
    signature = commands.get(mach_o.LC_CODE_SIGNATURE)
    return Library(
        processor=mach_o.CPU_TYPE_NAMES[header.header.cputype],
        imports=frozenset(name for _, _, name in header.walkRelocatables()),
        exports=frozenset(name.decode().removeprefix("_") for _, name in SymbolTable(file).extdefsyms),
        minimum_macos=(version >> 16, version >> 8 & 0xFF),
        is_signed=signature is not None and _is_signed_ad_hoc(path.read_bytes(), signature.dataoff),
    )


def _is_signed_ad_hoc(file: bytes, start: int) -> bool:
    """An ad-hoc signature is a hash of each page before it. macOS ends a process that meets a wrong one."""
    (count,) = struct.unpack_from(">I", file, start + 8)
    slots = dict(struct.unpack_from(">II", file, start + 12 + 8 * index) for index in range(count))
    directory = start + slots[_CODE_DIRECTORY_SLOT]
    flags, hashes_offset = struct.unpack_from(">II", file, directory + 12)
    signed_size, hash_type, page_bits = struct.unpack_from(">IxBxB", file, directory + 32)
    if not flags & _AD_HOC or hash_type != _SHA256 or signed_size != start:
        return False
    signed = file[:signed_size]
    page = 1 << page_bits
    hashes = b"".join(hashlib.sha256(signed[at : at + page]).digest() for at in range(0, signed_size, page))
    return file.startswith(hashes, directory + hashes_offset)
