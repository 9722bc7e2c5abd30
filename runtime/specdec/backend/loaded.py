"""What the backend's models offer beyond `specdec.model.Model`."""

from typing import Any, Protocol

from specdec.backend.device import Meter
from specdec.backend.padding import Padding
from specdec.backend.providers import Provider
from specdec.model import Model


class LoadedModel(Model, Protocol):
    session: Any
    provider: Provider
    meter: Meter
    padding: Padding
    cache_dtype: str
    kernel: str | None
    """The variant of our CPU kernel that it runs on, or None on ONNX Runtime's own operators."""
    width_invariant: bool
    """Every operator of its graph gives the same bits at every width, so there is nothing to probe."""
    reproducible: bool
    """Its scores are known to be the same to the bit at every width."""

    @property
    def captured_widths(self) -> tuple[int, ...]:
        """The widths that replay a captured graph. A narrower pass is padded to the next of them."""

    def set_padding(self, padding: Padding) -> None: ...

    def warm_up(self) -> None:
        """Do now what a first pass of each shape would do later. It comes after `set_padding`."""

    def close(self) -> None: ...
