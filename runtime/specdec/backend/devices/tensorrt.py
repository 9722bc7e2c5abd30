"""Builds and runs a TensorRT engine with TensorRT's own interface.

ONNX Runtime 1.32's provider parses a graph into a weakly typed network, in which TensorRT refuses to update a
cache in place. It also has one execution context, where each captured shape needs its own.
"""

import functools
import mmap
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from specdec.backend.devices.cuda import CudaDevice
from specdec.backend.devices.cuda_stream import Stream
from specdec.backend.graph import TYPE_NAMES
from specdec.bundle.outline import Outline, Port
from specdec.errors import ProviderError
from specdec.installing import extra_hint

OLDEST = (10, 15)
"""The first release that updates a cache in place."""

Profile = Mapping[str, tuple[tuple[int, ...], ...]]
"""For each input, its smallest shape, the one that kernels are chosen for, and its largest."""


def library() -> Any:
    try:
        import tensorrt
    except ImportError as error:
        cure = extra_hint("tensorrt")
        raise ProviderError(f"TensorRT's Python package cannot be imported ({error}).\n{cure}") from error
    if tuple(map(int, tensorrt.__version__.split(".")[:2])) < OLDEST:
        cure = extra_hint("tensorrt")
        raise ProviderError(f"TensorRT is {tensorrt.__version__}, and this graph needs 10.15.\n{cure}")
    return tensorrt


def build_engine(graph: Path, engine: Path, profile: Profile, capacity: int, workspace: int | None) -> None:
    trt, log = library(), _log()
    builder = trt.Builder(log)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, log)
    if not parser.parse(_with_capacity(graph.read_bytes(), capacity), str(graph)):
        raise RuntimeError(f"TensorRT cannot parse the graph: {parser.get_error(0)}")
    config, shapes = builder.create_builder_config(), builder.create_optimization_profile()
    for name, bounds in profile.items():
        shapes.set_shape(name, *bounds)
    config.add_optimization_profile(shapes)
    if workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace)
    built = builder.build_serialized_network(network, config)
    if built is None:
        raise RuntimeError(f"TensorRT cannot build the engine: {log.take_error()}")
    engine.write_bytes(built)


class EngineSession:
    """An engine, with as much of `InferenceSession`'s interface as our decoder uses."""

    def __init__(self, path: Path, outline: Outline, stream: Stream) -> None:
        self._outline, self._stream, self._log = outline, stream, _log()
        self._runtime = library().Runtime(self._log)
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            self._engine = self._runtime.deserialize_cuda_engine(content)
        if self._engine is None:
            raise ProviderError(
                f"TensorRT cannot load its engine: {self._log.take_error()}\nDelete {str(path.parent)!r}."
            )
        # Passes run one after another, so all contexts share their scratch memory.
        self._scratch_bytes = max(1, self._engine.device_memory_size_v2)
        self._scratch = stream.allocate(self._scratch_bytes)
        self._shared_context = self._new_context()

    def get_inputs(self) -> list[Any]:
        return _arguments(self._outline.inputs)

    def get_outputs(self) -> list[Any]:
        return _arguments(self._outline.outputs)

    def get_input_memory_infos(self) -> list[Any]:
        return [SimpleNamespace(name="Cuda")] * len(self._outline.inputs)

    def get_provider_graph_assignment_info(self) -> list[Any]:
        """An engine leaves no node to another provider."""
        return []

    def io_binding(self, captured: bool = False) -> "_Binding":
        """A captured graph holds the state of its context, so that context can serve no other shape."""
        return _Binding(self._new_context() if captured else self._shared_context)

    def run_with_iobinding(self, binding: "_Binding", _: object) -> None:
        context = binding.context
        if context.addresses is not binding.addresses:
            context.addresses = None
            accepted = [context.inner.set_input_shape(*item) for item in binding.shapes.items()]
            accepted += [context.inner.set_tensor_address(*item) for item in binding.addresses.items()]
            if not all(accepted):
                raise RuntimeError(f"TensorRT refuses a buffer: {self._log.take_error()}")
            context.addresses = binding.addresses
        if not context.inner.execute_async_v3(self._stream.handle):
            raise RuntimeError(f"TensorRT cannot run the engine: {self._log.take_error()}")

    def _new_context(self) -> SimpleNamespace:
        strategy = library().ExecutionContextAllocationStrategy.USER_MANAGED
        context = self._engine.create_execution_context(strategy)
        if context is None:
            raise MemoryError(self._log.take_error())
        context.set_device_memory(self._scratch, self._scratch_bytes)
        return SimpleNamespace(inner=context, addresses=None)


class EngineDevice(CudaDevice):
    alignment = 256  # what TensorRT asks for

    def new_binding(self, captured: bool) -> Any:
        return self.session.io_binding(captured)


class _Binding:
    def __init__(self, context: SimpleNamespace) -> None:
        self.context = context
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.addresses: dict[str, int] = {}

    def bind_input(self, name: str, *place: Any) -> None:
        """`place` is as ONNX Runtime takes it: device, its id, element type, shape and address."""
        self.shapes[name], self.addresses[name] = place[-2:]

    def bind_output(self, name: str, *place: Any) -> None:
        self.addresses[name] = place[-1]


def _arguments(ports: Mapping[str, Port]) -> list[Any]:
    return [
        SimpleNamespace(name=name, shape=port.shape, type=f"tensor({TYPE_NAMES.get(port.dtype)})")
        for name, port in ports.items()
    ]


def _with_capacity(graph: bytes, capacity: int) -> bytes:
    """The parser wants a cache of fixed capacity, and the runtime has no `onnx` to edit a graph with.

    A named dimension is field 2 of its message. It becomes field 1, a number, padded to the same length.
    """
    number = bytes((capacity >> 7 * index) & 0x7F | (0x80 if index < 8 else 0) for index in range(9))
    return graph.replace(b"\x12\x08capacity", b"\x08" + number)


def _log() -> Any:
    return _logger(library().ILogger)


@functools.cache
def _logger(interface: Any) -> Any:
    """A logger that keeps TensorRT's last error, since its calls only return that they failed.

    The process has one, which is never freed: TensorRT goes on using the first logger that it was given.
    """

    class Log(interface):  # type: ignore[misc]
        _error: str | None = None

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(interface.Severity.ERROR):
                self._error = message

        def take_error(self) -> str:
            """Each error is given once, so that it is not taken for the cause of a later failure."""
            error = self._error
            self._error = None
            return error or "it gave no reason."

    return Log()
