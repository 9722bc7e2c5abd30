"""How a pass reaches ONNX Runtime: its inputs and outputs are bound once, and then only written and read."""

import functools
import time
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from specdec.backend.device import Device, Meter
from specdec.backend.graph import Types, output_types
from specdec.backend.library import ort
from specdec.model import Floats, Scores

GRAPH_ID, UNCAPTURED = "gpu_graph_id", -1


class Pass(Protocol):
    """The buffers of one shape of pass."""

    @property
    def arrays(self) -> Mapping[str, NDArray[Any]]:
        """The inputs, on the host. Those that the graph does not declare are never read."""

    def run(self, num_logits: int) -> Scores:
        """The scores of the first `num_logits` positions."""


class Runner(Protocol):
    """Makes the passes of one session. They share their outputs."""

    meter: Meter

    def bind(self, inputs: Types, positions: int, bind_cache: Callable[[Any], None], captured: bool) -> Pass:
        """`positions` reach the output head. A captured pass is recorded when it first runs."""

    def close(self) -> None: ...


def input_places(session: Any) -> dict[str, bool]:
    """Whether the graph reads each input on the host. Bound elsewhere, one is copied once and goes stale."""
    places = zip(session.get_inputs(), session.get_input_memory_infos(), strict=True)
    return {argument.name: place.name.lower().startswith("cpu") for argument, place in places}


def run_options(graph_id: int = UNCAPTURED) -> Any:
    options = ort().RunOptions()
    options.log_severity_level = 4  # errors reach us as exceptions
    # Also without capture: each run asks for this entry, and a missing one costs a C++ exception.
    options.add_run_config_entry(GRAPH_ID, str(graph_id))
    return options


class SessionRunner:
    """A `Runner` with ONNX Runtime's own buffers and its own capture: for the CPU and WebGPU."""

    def __init__(self, session: Any, device: Device, outputs: "HostOutputs | DeviceOutputs") -> None:
        self.session, self.device, self.outputs, self.meter = session, device, outputs, device.meter
        self.on_host = input_places(session)
        self._captures = 0

    def bind(self, inputs: Types, positions: int, bind_cache: Callable[[Any], None], captured: bool) -> Pass:
        self._captures += captured
        return _SessionPass(self, inputs, positions, bind_cache, self._captures if captured else UNCAPTURED)

    def close(self) -> None:
        self.session = self.device.session = None


class _SessionPass:
    def __init__(
        self,
        runner: SessionRunner,
        inputs: Types,
        positions: int,
        bind_cache: Callable[[Any], None],
        graph_id: int,
    ) -> None:
        self.arrays = {name: np.zeros(*kind) for name, kind in inputs.items()}
        self._outputs, self._positions, self._meter = runner.outputs, positions, runner.meter
        self._uploads: list[_Upload] = []
        binding = runner.session.io_binding()
        for name in sorted(inputs.keys() & runner.on_host.keys()):
            array = self.arrays[name]
            if runner.on_host[name]:
                value = ort().OrtValue.ortvalue_from_numpy(array)  # shares the array's memory
            else:
                value = runner.device.allocate(array.shape, array.dtype.name)
                self._uploads.append(_Upload(runner.device, value, array))
            binding.bind_ortvalue_input(name, value)
        bind_cache(binding)
        runner.outputs.bind(binding, positions)
        self._run = functools.partial(runner.session.run_with_iobinding, binding, run_options(graph_id))

    def run(self, num_logits: int) -> Scores:
        for upload in self._uploads:
            upload()
        start = time.perf_counter()
        self._run()
        self._meter.seconds += time.perf_counter() - start
        return self._outputs.read(self._positions, num_logits)


class _Upload:
    """Sends an input to the device, if it has changed."""

    def __init__(self, device: Device, value: Any, array: NDArray[Any]) -> None:
        self._device, self._value, self._array, self._sent = device, value, array, b""

    def __call__(self) -> None:
        if (content := self._array.tobytes()) != self._sent:
            self._device.upload(self._value, self._array)
            self._sent = content


class HostOutputs:
    def __init__(self, vocab_size: int, max_rows: int) -> None:
        types = output_types(max_rows, vocab_size)
        self._arrays = {name: np.zeros(shape, dtype) for name, (shape, dtype) in types.items()}
        ids, top, denominator, logits = self._arrays.values()
        row = list(logits).__getitem__
        self._scores = [Scores(ids[:n], top[:n], denominator[:n, 0], row) for n in range(max_rows + 1)]

    def bind(self, binding: Any, rows: int) -> None:
        for name, array in self._arrays.items():
            binding.bind_ortvalue_output(name, ort().OrtValue.ortvalue_from_numpy(array[:rows]))

    def read(self, rows: int, num_logits: int) -> Scores:
        return self._scores[num_logits]


class DeviceOutputs:
    """The top candidates come over after every pass, and the logits only if someone asks for a row."""

    def __init__(self, vocab_size: int, device: Device) -> None:
        self._vocab_size, self._device = vocab_size, device
        self._values: dict[int, dict[str, Any]] = {}
        self._nothing = HostOutputs(vocab_size, 0).read(0, 0)

    def bind(self, binding: Any, rows: int) -> None:
        if rows not in self._values:
            types = output_types(rows, self._vocab_size)
            self._values[rows] = {name: self._device.allocate(*kind) for name, kind in types.items()}
        for name, value in self._values[rows].items():
            binding.bind_ortvalue_output(name, value)

    def read(self, rows: int, num_logits: int) -> Scores:
        if not num_logits:
            return self._nothing
        *reduced, logits = self._values[rows].values()
        ids, top, denominator = (self._device.download(value)[:num_logits] for value in reduced)
        fetched: list[Floats] = []

        def row(index: int) -> Floats:
            if not fetched:  # an OrtValue cannot be sliced, so the first request brings every row
                fetched.extend(self._device.download(logits))
            return fetched[index]

        return Scores(ids, top, denominator[:, 0], row, on_device=True)
