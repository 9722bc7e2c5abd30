"""What the runner needs of a state."""

from collections.abc import Sequence
from typing import Any

from specdec.backend.graph import Types
from specdec.backend.layouts.base import Move, PassShape, Step
from specdec.model import ForwardBatch


class State:
    def inputs(self, shape: PassShape) -> Types:
        """The small inputs that it writes into a step's arrays."""
        return {}

    def bind(self, binding: Any, shape: PassShape) -> None:
        raise NotImplementedError

    def before(self, step: Step, batch: ForwardBatch) -> None:
        """The layout has written its inputs, and the pass is about to be launched."""

    def after(self, step: Step, batch: ForwardBatch) -> None:
        """The pass has been launched. Copies that are enqueued now follow it on the device."""

    def keep(self, moves: Sequence[Move]) -> None:
        """These branch tokens of the last pass were accepted. The layout has enqueued its own copies."""
