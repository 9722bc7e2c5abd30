"""The little of ONNX Runtime's C API that the CUDA operators use. kernels/cpu/operators/ort.h is its twin."""

import ctypes
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p

from specdec.backend.kernels.cuda.call import Tensor

FAIL, INVALID_ARGUMENT = 1, 2
"""Values of OrtErrorCode."""
ANY_TYPE = 0
ELEMENT_TYPES = {"float32": 1, "uint8": 2, "int32": 6, "float16": 10, "bfloat16": 16}
CUSTOM_OP_VERSION = 16
"""The first whose operators can return errors. ONNX Runtime reads no field of a later one."""

_TYPE_NAMES = {number: name for name, number in ELEMENT_TYPES.items()}

Registrar = CFUNCTYPE(c_void_p, c_void_p, c_void_p)
GetText = CFUNCTYPE(c_void_p, c_void_p)
GetCount = CFUNCTYPE(c_size_t, c_void_p)
GetOfIndex = CFUNCTYPE(c_int, c_void_p, c_size_t)
CreateKernel = CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_void_p, POINTER(c_void_p))
Compute = CFUNCTYPE(c_void_p, c_void_p, c_void_p)


class CustomOp(ctypes.Structure):
    """OrtCustomOp."""

    _fields_ = (
        ("version", ctypes.c_uint32),
        ("CreateKernel", c_void_p),
        ("GetName", GetText),
        ("GetExecutionProviderType", GetText),
        ("GetInputType", GetOfIndex),
        ("GetInputTypeCount", GetCount),
        ("GetOutputType", GetOfIndex),
        ("GetOutputTypeCount", GetCount),
        ("KernelCompute", c_void_p),
        ("KernelDestroy", c_void_p),
        ("GetInputCharacteristic", GetOfIndex),
        ("GetOutputCharacteristic", GetOfIndex),
        ("GetInputMemoryType", GetOfIndex),
        ("variadic", c_void_p * 4),
        ("CreateKernelV2", CreateKernel),
        ("KernelComputeV2", Compute),
    )


class OrtFailure(Exception):
    """A call failed. Whoever catches this hands `status` back to ONNX Runtime, which frees it."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status


class Api:
    """OrtApi, a table of functions that only ever grows. Each is found by its place in the table."""

    def __init__(self, address: int) -> None:
        table = ctypes.cast(address, POINTER(c_void_p))

        def at(place: int, *arguments: type) -> Callable[..., int | None]:
            return CFUNCTYPE(c_void_p, *arguments)(table[place])  # type: ignore[arg-type]

        self._create_status = at(0, c_int, c_char_p)
        self._create_domain = at(26, c_char_p, c_void_p)
        self._add_to_domain = at(27, c_void_p, c_void_p)
        self._add_domain = at(28, c_void_p, c_void_p)
        self._get_data = at(51, c_void_p, c_void_p)
        self._get_float = at(85, c_void_p, c_char_p, c_void_p)
        self._get_integer = at(86, c_void_p, c_char_p, c_void_p)
        self._get_string = at(87, c_void_p, c_char_p, c_void_p, c_void_p)
        self._get_input_count = at(88, c_void_p, c_void_p)
        self._get_input = at(90, c_void_p, c_size_t, c_void_p)
        self._get_output = at(91, c_void_p, c_size_t, c_void_p, c_size_t, c_void_p)
        self._release_status = CFUNCTYPE(None, c_void_p)(table[93])
        self._get_stream = at(193, c_void_p, c_void_p)
        self._get_type_and_shape = at(414, c_void_p, c_void_p, c_void_p, c_void_p)

    def status(self, code: int, message: str) -> int | None:
        return self._create_status(code, message.encode(errors="replace"))

    def add_operators(self, session_options: int, domain_name: str, operators: list[CustomOp]) -> None:
        """A domain must outlive its sessions and nothing tells when they end, so it is never released."""
        domain = c_void_p()
        _check(self._create_domain(domain_name.encode(), byref(domain)))
        for operator in operators:
            _check(self._add_to_domain(domain, byref(operator)))
        _check(self._add_domain(session_options, domain))

    def attribute(self, info: int, name: str, default: int | float | str) -> int | float | str:
        """The node's attribute, which has the type of `default`."""
        key = name.encode()
        if isinstance(default, str):
            size = c_size_t()
            if self._is_missing(self._get_string(info, key, None, byref(size))):
                return default
            text = ctypes.create_string_buffer(size.value)
            _check(self._get_string(info, key, text, byref(size)))
            return text.value.decode(errors="replace")
        number = c_float() if isinstance(default, float) else c_int64()
        read = self._get_float if isinstance(default, float) else self._get_integer
        return default if self._is_missing(read(info, key, byref(number))) else number.value

    def inputs(self, context: int, count: int) -> list[Tensor | None]:
        """The first `count` inputs, with None for each that the node leaves out."""
        given = c_size_t()
        _check(self._get_input_count(context, byref(given)))
        tensors: list[Tensor | None] = [None] * count
        for index in range(min(count, given.value)):
            value = c_void_p()
            _check(self._get_input(context, index, byref(value)))
            tensors[index] = self._tensor(value) if value else None
        return tensors

    def output(self, context: int, index: int, shape: tuple[int, ...]) -> Tensor | None:
        """Allocate an output. None if the node leaves it out."""
        value = c_void_p()
        _check(self._get_output(context, index, (c_int64 * len(shape))(*shape), len(shape), byref(value)))
        return self._tensor(value) if value else None

    def stream(self, context: int) -> int:
        stream = c_void_p()
        _check(self._get_stream(context, byref(stream)))
        return stream.value or 0

    def _tensor(self, value: c_void_p) -> Tensor:
        element_type = c_int()
        shape = POINTER(c_int64)()
        rank = c_size_t()
        data = c_void_p()
        _check(self._get_type_and_shape(value, byref(element_type), byref(shape), byref(rank)))
        _check(self._get_data(value, byref(data)))
        dtype = _TYPE_NAMES.get(element_type.value, "another type")
        return Tensor(data.value or 0, tuple(shape[: rank.value]), dtype)

    def _is_missing(self, status: int | None) -> bool:
        if status:
            self._release_status(status)
        return bool(status)


def _check(status: int | None) -> None:
    if status:
        raise OrtFailure(status)
