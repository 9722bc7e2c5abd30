"""specdec's CPU kernel: the library of custom operators that is built from `kernels/` on installation.

A graph also spells each of them out in stock operators, so it runs without the library, more slowly.
The operators for CUDA are in cuda/.
"""

import ctypes
import itertools
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specdec.bundle.outline import Outline
from specdec.errors import ProviderError
from specdec.installing import reinstall_hint

DOMAIN = "specdec"
PANEL = 32
"""The kernel stores the weights of this many outputs together, and the keys of this many positions."""
SWITCH = "SPECDEC_KERNEL"
"""An environment variable: the name of a variant, or "off"."""

_FILE = "libspecdec_kernel.dll" if sys.platform == "win32" else "libspecdec_kernel.so"
_REFERENCE = "reference"
EXACT_OPERATORS = frozenset({"Add", "Sub", "Mul", "Div", "Cast", "Concat", "Gather", "Reshape", "Split"})
"""Stock operators that only move numbers, or round each one on its own as IEEE 754 prescribes."""


class KernelUnavailable(Exception):
    """The message gives the cause and the cure."""


@dataclass(frozen=True)
class Kernel:
    path: Path
    variant: str
    """The instruction set that it uses."""

    def register(self, session_options: Any) -> None:
        if not open_library(self.path).specdec_choose_variant(self.variant.encode()):
            raise ProviderError(
                f"The operating system does not let this process use {self.variant!r}. Linux refuses AMX "
                f"while a thread has a small signal stack. Unset {SWITCH}."
            )
        session_options.register_custom_ops_library(str(self.path))


def uses_kernel(graph: Outline) -> bool:
    return any(domain == DOMAIN for domain, _ in graph.operators)


def is_width_invariant(graph: Outline) -> bool:
    """Whether, on the kernel, a token's scores have the same bits in a pass of any shape."""
    return all(domain == DOMAIN or kind in EXACT_OPERATORS for domain, kind in graph.operators)


def is_switched_off() -> bool:
    """Whether the environment turns our operators off, those for CUDA too."""
    return _asked_for() == "off"


def find_kernel() -> Kernel:
    """The default variant for this processor, or the one that the environment asks for."""
    asked = _asked_for()
    if is_switched_off():
        raise KernelUnavailable(f"{SWITCH} is off. Unset it.")
    path = library_path()
    names = variants(path)
    if asked and asked not in names:
        raise ProviderError(f"{SWITCH} is {asked!r}, but this processor runs {', '.join(names)}, or off.")
    if not asked and names == [_REFERENCE]:  # which is slower than the stock operators
        raise KernelUnavailable("this processor has neither AVX2 nor Arm's dot product.")
    return Kernel(path, asked or names[0])


def library_path() -> Path:
    for folder in __path__:  # an editable installation has two: the source, and what was built
        if (path := Path(folder, _FILE)).is_file():
            return path
    raise KernelUnavailable(f"its library was not built. {reinstall_hint()}")


def variants(path: Path) -> list[str]:
    """Those that this processor can run, the default first."""
    names = map(open_library(path).specdec_variant_name, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


def open_library(path: Path) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(path))
        library.specdec_variant_name.restype = ctypes.c_char_p
    except (OSError, AttributeError) as error:
        raise KernelUnavailable(f"its library does not load ({error}). {reinstall_hint()}") from error
    return library


def _asked_for() -> str:
    return os.environ.get(SWITCH, "").strip().lower()
