"""What the runner needs of a device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from specdec.backend.graph import Types
from specdec.backend.library import ort
from specdec.model import PendingScores

ONNX_TYPES = {"float32": 1, "int32": 6, "float16": 10, "bfloat16": 16}
STORAGE = {"float32": np.float32, "int32": np.int32, "float16": np.float16, "bfloat16": np.uint16}
"""NumPy has no bfloat16, and a cache is only moved, never read."""
UNCAPTURED = -1


@dataclass
class Meter:
    """What a model's passes have cost so far."""

    uploaded: int = 0
    downloaded: int = 0
    seconds: float = 0.0
    """From the launch of each pass to its end. The rest of a round is host time."""


class Memory(Protocol):
    """Memory with addresses. Its copies happen in order with the device's passes.

    A strided copy moves `rows` runs of `size` bytes, whose starts lie a pitch apart.
    """

    place: tuple[str, int]
    """The device's type and index, as an IO binding takes them."""

    def allocate(self, sizes: Sequence[int]) -> list[int]:
        """The addresses of buffers of these sizes, filled with zeros."""

    def copy(self, to: int, source: int, size: int) -> None: ...

    def copy_strided(self, to: int, to_pitch: int, source: int, pitch: int, size: int, rows: int) -> None: ...

    def download(self, to: int, source: int, pitch: int, size: int, rows: int) -> None:
        """A strided copy to the host, where the runs lie end to end. It is done after `synchronize`."""

    def upload(self, to: int, pitch: int, source: int, size: int, rows: int) -> None:
        """The reverse. The source must last until `synchronize`."""

    def synchronize(self) -> None: ...

    def clear(self, address: int, size: int) -> None: ...

    def release(self, address: int, size: int) -> None:
        """These bytes are not needed for now, so the system may have their pages back."""


class Pass(Protocol):
    """The inputs and outputs of one shape of pass. They are bound once, and then only written and read."""

    @property
    def arrays(self) -> Mapping[str, NDArray[Any]]:
        """The inputs, on the host. Those that the graph does not declare are never read."""

    def launch(self, chained: int) -> None:
        """Run the graph. Its first `chained` tokens are the top candidates of the pass before."""

    def results(self, num_logits: int) -> PendingScores:
        """The scores of the first `num_logits` positions."""


class Device(Protocol):
    """Makes the passes of one session. They share their outputs."""

    meter: Meter
    max_chained_passes: int

    def bind(self, inputs: Types, num_logits: int, bind_cache: Callable[[Any], None], captured: bool) -> Pass:
        """`num_logits` positions reach the output head. A captured pass is recorded when it first runs."""

    def close(self) -> None: ...


def item_size(dtype: str) -> int:
    return np.dtype(STORAGE[dtype]).itemsize


def reads_on_host(session: Any) -> dict[str, bool]:
    """Whether the graph reads each input on the host. Bound elsewhere, one is copied once and goes stale."""
    places = zip(session.get_inputs(), session.get_input_memory_infos(), strict=True)
    return {argument.name: place.name.lower().startswith("cpu") for argument, place in places}


def run_options(graph_id: int = UNCAPTURED) -> Any:
    options = ort().RunOptions()
    options.log_severity_level = 4  # errors reach us as exceptions
    # Also without capture: each run asks for this entry, and a missing one costs a C++ exception.
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options
