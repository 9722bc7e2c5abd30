"""The buffers and the IO binding for one shape of pass. They are made once, and then only written to."""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from specdec.backend.device import Device
from specdec.backend.graph import Shape, output_types
from specdec.backend.library import ort
from specdec.bundle import MAX_STEP
from specdec.model import Floats, Row, Scores

GRAPH_ID, UNCAPTURED = "gpu_graph_id", -1


class Outputs(Protocol):
    """Where every pass of a model leaves its results."""

    def bind(self, binding: Any, rows: int) -> None: ...

    def read(self, rows: int, wanted: int) -> Scores:
        """The first `wanted` of the `rows` positions that the last pass computed."""


class HostOutputs:
    def __init__(self, vocab_size: int, max_rows: int) -> None:
        types = output_types(max_rows, vocab_size)
        self._arrays = {name: np.zeros(shape, dtype) for name, (shape, dtype) in types.items()}
        ids, top, mass, logits = self._arrays.values()
        row = list(logits).__getitem__
        self._scores = [Scores(ids[:n], top[:n], mass[:n, 0], row) for n in range(max_rows + 1)]

    def bind(self, binding: Any, rows: int) -> None:
        for name, array in self._arrays.items():
            binding.bind_ortvalue_output(name, ort().OrtValue.ortvalue_from_numpy(array[:rows]))

    def read(self, rows: int, wanted: int) -> Scores:
        return self._scores[wanted]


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

    def read(self, rows: int, wanted: int) -> Scores:
        if not wanted:
            return self._nothing
        *reduced, logits = self._values[rows].values()
        ids, top, mass = (self._device.download(value)[:wanted] for value in reduced)
        fetched: list[Floats] = []

        def row(index: int) -> Floats:
            if not fetched:  # an OrtValue cannot be sliced, so the first request brings every row
                fetched.extend(self._device.download(logits))
            return fetched[index]

        return Scores(ids, top, mass[:, 0], row)


class Step:
    """Inputs are written on the host. `run` uploads those that live on a device, if they have changed."""

    def __init__(self, session: Any, shape: Shape, places: dict[str, Device | None], graph_id: int) -> None:
        """`places` says where each declared input is read."""
        self.shape = shape
        self.binding = session.io_binding()
        self.layout: object = None
        """What `arrange` was last called for: rounds repeat, so most passes need not call it."""
        self._arrays = {name: np.zeros(*kind) for name, kind in shape.inputs().items()}
        self._uploads: list[_Upload] = []
        for name, device in places.items():
            array = self._arrays[name]
            if device:
                value = device.allocate(array.shape, array.dtype.name)
                self._uploads.append(_Upload(device, value, array))
            else:
                value = ort().OrtValue.ortvalue_from_numpy(array)  # shares the array's memory
            self.binding.bind_ortvalue_input(name, value)

        # A pass sweeps the processor's caches, and these touch far less code than NumPy's assignments.
        self.ids = self._view("input_ids")
        self.positions = self._view("position_ids")
        self.last_positions = self._view("seqlens_k")
        self.total_length = self._view("total_sequence_length")
        self.past_length = self._view("past_length")
        self.write_tokens: Callable[..., None]

        options = ort().RunOptions()
        options.log_severity_level = 4  # errors reach us as exceptions
        # Also without capture: each run asks for this entry, and a missing one costs a C++ exception.
        options.add_run_config_entry(GRAPH_ID, str(graph_id))
        self._run = functools.partial(session.run_with_iobinding, self.binding, options)

    def arrange(self, rows: Sequence[Row], widths: Sequence[int]) -> None:
        """Write the inputs that depend only on slots, sizes and temperatures. `widths` are padded."""
        arrays, widest = self._arrays, self.shape.widest
        for name in ("query_seqlens", "spread_index"):
            arrays[name].fill(0)
        index, heat = arrays["logit_index"], arrays["inverse_temperature"]
        offset = wanted = 0
        for row, width in zip(rows, widths, strict=True):
            batch, end = row.slot - self.shape.span.start, offset + len(row.tokens)
            arrays["query_seqlens"][batch] = width
            arrays["spread_index"][batch, :width] = _COUNTING[offset : offset + width]
            arrays["gather_index"][0, offset : offset + width] = _COUNTING[:width] + batch * widest
            index[wanted : wanted + row.wanted] = _COUNTING[end - row.wanted : end]
            heat[wanted : wanted + row.wanted + len(row.alternatives)] = min(1 / row.temperature, _LARGEST)
            offset, wanted = offset + width, wanted + row.wanted
            for position, _ in row.alternatives:  # it names the cell of the token that it stands in for
                arrays["gather_index"][0, offset] = batch * widest + position - row.start
                index[wanted] = offset
                offset, wanted = offset + 1, wanted + 1
        index[wanted:], heat[wanted:] = 0, 1
        # The padding is token 0. It follows the real tokens, so none of them attends to it.
        packer = struct.Struct(
            "".join(
                f"{len(row.tokens)}I{4 * (width - len(row.tokens))}x{len(row.alternatives)}I"
                for row, width in zip(rows, widths, strict=True)
            )
        )
        self.write_tokens = functools.partial(packer.pack_into, self.ids, 0)

    def run(self) -> None:
        for upload in self._uploads:
            upload()
        self._run()

    def _view(self, name: str) -> memoryview:
        return self._arrays[name].reshape(-1).data


class _Upload:
    def __init__(self, device: Device, value: Any, array: NDArray[Any]) -> None:
        self._device, self._value, self._array, self._sent = device, value, array, b""

    def __call__(self) -> None:
        if (content := self._array.tobytes()) != self._sent:
            self._device.upload(self._value, self._array)
            self._sent = content


_COUNTING = np.arange(MAX_STEP, dtype=np.int32)
_LARGEST = float(np.finfo(np.float32).max)  # infinity would make 0 * inf of the top logit
