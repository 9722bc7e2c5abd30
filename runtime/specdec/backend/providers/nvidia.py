"""Finds NVIDIA's driver and libraries, and says which is missing.

ONNX Runtime answers a missing library with a page of warnings and a model on the CPU, so we look first.
"""

import contextlib
import ctypes
import functools
import importlib.util
import io
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from specdec.backend.library import ort
from specdec.installing import WHEELS, extra_hint, installed

CUDA_MAJOR = 13
MINIMUM_DRIVER = 580
OLDEST_CAPABILITY = (7, 5)
"""CUDA 13 runs on nothing older."""
BUILT_FOR = {
    "linux-x86_64": ("7.5", "8.0", "8.6", "8.9", "9.0a", "12.0a"),
    "linux-aarch64": ("8.7", "8.9", "9.0a", "10.0f", "11.0a", "12.0f"),
    "win-amd64": ("7.5", "8.0", "8.6", "8.9", "12.0a"),
}
"""For each platform, the compute capabilities that its onnxruntime-gpu wheel has machine code for.

Code marked "a" runs on that capability alone. Other code also runs on the later minor versions of its major.
"""

_WINDOWS = sys.platform == "win32"
DRIVER = "nvcuda.dll" if _WINDOWS else "libcuda.so.1"
CUDA_LIBRARIES = (
    ("cudart64_13.dll", "cublasLt64_13.dll", "cublas64_13.dll")
    if _WINDOWS
    else ("libcudart.so.13", "libcublasLt.so.13", "libcublas.so.13", "libcurand.so.10")
)
CUDNN = "cudnn64_9.dll" if _WINDOWS else "libcudnn.so.9"  # only the TensorRT provider links it
TENSORRT_LIBRARIES = (
    ("nvinfer_10.dll", "nvonnxparser_10.dll") if _WINDOWS else ("libnvinfer.so.10", "libnvonnxparser.so.10")
)
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # values of CUdevice_attribute


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: str
    memory: int

    @property
    def version(self) -> tuple[int, int]:
        major, minor = self.capability.split(".")
        return int(major), int(minor)


@dataclass(frozen=True)
class Driver:
    cuda: tuple[int, int]
    """The newest CUDA that it runs."""
    gpus: tuple[Gpu, ...]


@functools.cache
def driver() -> Driver | None:
    library = _load(DRIVER)
    if library is None:
        return None
    version, count = ctypes.c_int(), ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    if library.cuInit(0) == 0:
        library.cuDeviceGetCount(ctypes.byref(count))
    gpus = tuple(_describe(library, index) for index in range(count.value))
    return Driver((version.value // 1000, version.value % 1000 // 10), gpus)


def gpus() -> tuple[Gpu, ...]:
    found = driver()
    return found.gpus if found else ()


def unfit(gpu: Gpu, dtype: str = "float16", *, ort_kernels: bool = True) -> str | None:
    """Why this card cannot run a graph with activations of that type: the cause, and then the cure.

    `ort_kernels` is False for a TensorRT engine, or a graph of our operators alone, which bring their own.
    """
    card = f"the {gpu.name} has compute capability {gpu.capability}"
    cure = "Choose another GPU with device_id, or take the cpu provider."
    # A wheel that was built elsewhere, or for another platform, has a list that we do not know.
    targets = BUILT_FOR.get(sysconfig.get_platform()) if "onnxruntime-gpu" in installed(*WHEELS) else None
    if ort_kernels and targets and not any(_runs_on(target, gpu) for target in targets):
        known = ", ".join(target.rstrip("af") for target in targets)
        if gpu.version >= OLDEST_CAPABILITY:
            cure = "Export the bundle with --provider tensorrt, or choose another GPU with device_id."
        return f"{card}, and onnxruntime-gpu has code only for {known}.\n{cure}"
    if gpu.version < OLDEST_CAPABILITY:
        return f"{card}, and CUDA {CUDA_MAJOR} needs 7.5.\n{cure}"
    if dtype == "bfloat16" and gpu.version < (8, 0):
        return f"{card}, and bf16 needs 8.0.\nExport the bundle again with --precision fp16."
    return None


def _runs_on(target: str, gpu: Gpu) -> bool:
    """Whether machine code for a target in `BUILT_FOR` runs on this card."""
    major, minor = map(int, target.rstrip("af").split("."))
    if target.endswith("a"):
        return gpu.version == (major, minor)
    return (major, minor) <= gpu.version < (major + 1, 0)


def tensorrt_version() -> int | None:
    library = _load(TENSORRT_LIBRARIES[0], _tensorrt_folder())
    return int(library.getInferLibVersion()) if library else None


def why_cuda_is_unavailable(*, ort_kernels: bool = True) -> str | None:
    faults = _wheel_faults("gpu") or _driver_faults() + _cuda_faults(CUDA_LIBRARIES, "gpu")
    return _explain(faults) or _no_card_fits(ort_kernels=ort_kernels)


def why_tensorrt_is_unavailable() -> str | None:
    faults = _wheel_faults("tensorrt") or (
        _driver_faults() + _cuda_faults((*CUDA_LIBRARIES, CUDNN), "tensorrt") + _tensorrt_faults()
    )
    return _explain(faults) or _no_card_fits(ort_kernels=False)


def _no_card_fits(*, ort_kernels: bool) -> str | None:
    faults = [unfit(gpu, ort_kernels=ort_kernels) for gpu in gpus()]
    return faults[0] if faults and all(faults) else None


_Faults = list[tuple[str, str]]  # (cause, cure). A cure that ends in a command must come last.


def _explain(faults: _Faults) -> str | None:
    """All the causes on one line and all the cures on the next, so that one attempt can mend them all."""
    if not faults:
        return None
    cures = " ".join(dict.fromkeys(cure for _, cure in faults))
    return f"{'; '.join(cause for cause, _ in faults)}.\n{cures}"


def _wheel_faults(extra: str) -> _Faults:
    if len(installed(*WHEELS)) > 1:
        cause = "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other"
        return [(cause, extra_hint(extra))]
    if "CUDAExecutionProvider" not in ort().get_available_providers():
        return [("this is ONNX Runtime's CPU build, and onnxruntime-gpu is needed", extra_hint(extra))]
    return []


def _driver_faults() -> _Faults:
    found = driver()
    cure = f"Install NVIDIA driver {MINIMUM_DRIVER} or newer."
    if found is None:
        return [(f"there is no NVIDIA driver ({DRIVER})", f"{cure} Start a container with --gpus all.")]
    if found.cuda[0] < CUDA_MAJOR:
        return [(f"the NVIDIA driver runs CUDA {found.cuda[0]}.{found.cuda[1]}, not {CUDA_MAJOR}", cure)]
    if not found.gpus:
        return [("the NVIDIA driver sees no GPU", "Check nvidia-smi and CUDA_VISIBLE_DEVICES.")]
    return []


def _cuda_faults(libraries: tuple[str, ...], extra: str) -> _Faults:
    missing = [name for name in libraries if not _load(name)]
    # A CUDA toolkit on the system's path has no cuDNN, without which attention takes slower kernels.
    if missing or not _load(CUDNN):
        with contextlib.redirect_stdout(io.StringIO()):  # it prints what it cannot find
            ort().preload_dlls(cuda=any(name != CUDNN for name in missing))
        missing = [name for name in missing if not _load(name)]
    faults = [(f"the CUDA library {missing[0]} is missing", extra_hint(extra))] if missing else []
    if not installed("cuda-bindings"):
        faults.append(("the package cuda-bindings is missing", extra_hint(extra)))
    return faults


def _tensorrt_faults() -> _Faults:
    # `preload_dlls` leaves TensorRT out. Once loaded here, the provider finds the libraries by name.
    missing = [name for name in TENSORRT_LIBRARIES if not _load(name, _tensorrt_folder())]
    return [(f"TensorRT 10 is missing ({missing[0]})", extra_hint("tensorrt"))] if missing else []


def _tensorrt_folder() -> Path | None:
    spec = importlib.util.find_spec("tensorrt_libs")
    return Path(spec.origin).parent if spec and spec.origin else None


def _load(name: str, folder: Path | None = None) -> ctypes.CDLL | None:
    for candidate in ([str(folder / name)] if folder else []) + [name]:
        with contextlib.suppress(OSError):
            return ctypes.CDLL(candidate)
    return None


def _describe(library: ctypes.CDLL, index: int) -> Gpu:
    device, major, minor, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    name = ctypes.create_string_buffer(256)
    library.cuDeviceGet(ctypes.byref(device), index)
    library.cuDeviceGetName(name, len(name), device)
    library.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
    library.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
    library.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
    return Gpu(name.value.decode(errors="replace"), f"{major.value}.{minor.value}", memory.value)
