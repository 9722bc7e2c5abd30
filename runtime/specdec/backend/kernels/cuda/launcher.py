"""Launches kernels on one GPU, and compiles each when it is first needed."""

import ctypes
import threading
from pathlib import Path
from typing import Any

from specdec.backend.devices.cuda_stream import call, driver_api
from specdec.backend.kernels.cuda.call import Card, Kernel, Launch
from specdec.backend.kernels.cuda.compiler import cached_kernel

_functions: dict[tuple[int, tuple[int, int], Kernel], Any] = {}
"""By device and capability. A module is never unloaded, since captured graphs go on using it."""
_loading = threading.Lock()


class Launcher:
    """The calling thread must have the device's context as its current one."""

    def __init__(self, device_id: int, cache_folder: Path) -> None:
        self._device_id = device_id
        self._cache_folder = cache_folder
        self._cuda = cuda = driver_api()
        call(cuda.cuInit, 0)
        (device,) = call(cuda.cuDeviceGet, device_id)

        def attribute(name: str) -> int:
            which = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(call(cuda.cuDeviceGetAttribute, which, device)[0])

        self.card = Card(
            (attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")),
            attribute("MULTIPROCESSOR_COUNT"),
            attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )
        self.overlaps_kernels = self.card.capability >= (9, 0)
        """Whether a kernel may start before the last has ended. See kernels/cuda/primitives.cuh."""

    def launch(self, launch: Launch, stream: int) -> None:
        cuda = self._cuda
        config = cuda.CUlaunchConfig()
        config.gridDimX, config.gridDimY = launch.grid
        config.blockDimX = launch.threads
        config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.sharedMemBytes = launch.shared_bytes
        config.hStream = cuda.CUstream(stream)
        if self.overlaps_kernels:
            overlap = cuda.CUlaunchAttribute()
            overlap.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs = [overlap]
            config.numAttrs = 1
        parameters = (ctypes.c_void_p * 1)(ctypes.addressof(launch.arguments))
        call(cuda.cuLaunchKernelEx, config, self._function(launch.kernel), ctypes.addressof(parameters), 0)

    def _function(self, kernel: Kernel) -> Any:
        key = self._device_id, self.card.capability, kernel
        with _loading:
            if key not in _functions:
                _functions[key] = self._load(kernel)
            return _functions[key]

    def _load(self, kernel: Kernel) -> Any:
        cuda = self._cuda
        code = cached_kernel(kernel, self.card.capability, self._cache_folder)
        (module,) = call(cuda.cuModuleLoadData, code)
        (function,) = call(cuda.cuModuleGetFunction, module, b"kernel")
        names = cuda.CUfunction_attribute
        limit = names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call(cuda.cuFuncSetAttribute, function, limit, self.card.shared_bytes)
        # Two kernels share a multiprocessor only if they ask for the same split of L1 and shared memory.
        call(cuda.cuFuncSetAttribute, function, names.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)
        return function
