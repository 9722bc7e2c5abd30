"""Compiles a kernel for one card with NVRTC, which comes with the `gpu` extra. So nobody needs nvcc."""

import contextlib
import functools
import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any

from specdec.backend.kernels import cuda
from specdec.backend.kernels.cuda.call import Kernel
from specdec.errors import ProviderError
from specdec.installing import extra_hint, reinstall_hint

OPTIONS = (
    "--std=c++17",
    "--device-as-default-execution-space",
    # A product and a sum that the compiler fused on its own could round differently in each tile.
    "--fmad=false",
)
_HEADERS = "*.cuh"


def source_folder() -> Path:
    """The wheel's copy of kernels/cuda, or the checkout's own if the package runs from one."""
    checkout = Path(__file__).parents[5] / "kernels" / "cuda"
    installed = (Path(folder, "source") for folder in cuda.__path__)
    is_in_checkout = Path(__file__).parents[4].name == "runtime"
    for folder in (checkout,) if is_in_checkout else installed:
        if any(folder.glob(_HEADERS)):
            return folder
    raise ProviderError(f"its source was not installed. {reinstall_hint()}")


def why_unavailable() -> str | None:
    """The cause and the cure, if no kernel can be compiled here."""
    try:
        source_folder()
        _nvrtc().nvrtcVersion()
    except ProviderError as error:
        return str(error)
    except Exception as error:  # cuda-bindings reports a missing library in several ways
        cause = str(error).strip().partition("\n")[0]
        return f"NVRTC does not load ({cause}). {extra_hint('gpu')}"
    return None


def compile_kernel(kernel: Kernel, capability: tuple[int, int]) -> bytes:
    """The machine code."""
    return compile_with_log(kernel, capability)[0]


def compile_with_log(kernel: Kernel, capability: tuple[int, int], *options: str) -> tuple[bytes, str]:
    """The machine code, and what the compiler said."""
    nvrtc, sources = _nvrtc(), _sources()
    names = [name.encode() for name in sources]
    given = (*OPTIONS, "--gpu-architecture=sm_{}{}".format(*capability), *options)
    _, program = nvrtc.nvrtcCreateProgram(
        kernel.program.encode(), b"kernel.cu", len(names), list(sources.values()), names
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(given), [option.encode() for option in given])
        log = _read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program).rstrip(b"\0").decode()
        if status:
            raise ProviderError(
                f"specdec's CUDA kernel {kernel.name} does not compile for this GPU: {log[:2000]}\n"
                "Turn cuda_kernel off."
            )
        return _read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, program), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cached_kernel(kernel: Kernel, capability: tuple[int, int], cache_folder: Path) -> bytes:
    """As `compile_kernel`, from the cache folder if an earlier load has left it there whole."""
    key = repr((kernel.program, capability, OPTIONS, _nvrtc().nvrtcVersion()[1:], _sources()))
    path = cache_folder / "kernels" / hashlib.sha256(key.encode()).hexdigest()[:32]
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        digest, code = stored[:32], stored[32:]
        if hashlib.sha256(code).digest() == digest:
            return code
    code = compile_kernel(kernel, capability)
    with contextlib.suppress(OSError):  # it is then compiled at every load
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        os.chmod(file.name, 0o644)  # an image may be built by one user and run by another
        os.replace(file.name, path)
    return code


@functools.cache
def _sources() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(source_folder().glob(_HEADERS))}


def _nvrtc() -> Any:
    from cuda.bindings import nvrtc

    return nvrtc


def _read(get_size: Any, get: Any, program: Any) -> bytes:
    content = bytearray(get_size(program)[1])
    get(program, content)
    return bytes(content)
