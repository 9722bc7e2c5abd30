"""The record that describes an execution provider. What differs between providers is data in it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from specdec.backend.settings import LoadSettings
from specdec.bundle import MAX_STEP, GraphKind, ProviderName

CAPTURED_WIDTHS = (1, 2, 3, 4, 5, 8, 12, 16)
"""Dense up to 5, where CUDA's int8 kernel ends; its int4 kernel ends at 16."""


@dataclass(frozen=True)
class Provider:
    name: ProviderName
    runtime_names: tuple[str, ...]
    """ONNX Runtime's name for it, then for those that take the nodes that it leaves."""
    device: str
    """The device type of its buffers."""
    graphs: tuple[ProviderName, ...]
    """Whose graphs it runs, the best first."""
    on_host: bool = False
    """NumPy can reach its buffers, so nothing is copied in or out."""
    max_batch_tokens: int = MAX_STEP
    ragged: bool = False
    """It honours `query_seqlens`, so several sequences can share a pass."""
    fixed_width: int = 16
    """The width of every pass, where no two widths round alike."""
    paged: bool = False
    """It has PagedAttention."""
    own_stream: bool = False
    """It runs on a CUDA stream of ours, where we capture and copy ourselves."""
    captured_widths: tuple[int, ...] = ()
    """The passes of one sequence that it captures, over a cache of slots."""
    captured_kind: GraphKind = "fused"
    """Graphs of other kinds work out shapes on the host here, which a captured graph cannot do."""
    capture_option: str | None = None
    """The option that turns ONNX Runtime's own graph capture on."""
    options: Mapping[str, str] = field(default_factory=dict)
    session_config: Mapping[str, str] = field(default_factory=dict)
    tuning: Mapping[str, str] = field(default_factory=dict)
    """Session settings that pick kernels by timing them, so that two loads may round differently."""
    device_option: str | None = None
    memory_option: str | None = None
    why_unavailable: Callable[[], str | None] = lambda: None
    """Why it cannot load here: a line with the cause, and a line with the cure."""

    def options_for(self, settings: LoadSettings, capture: bool, stream: int | None = None) -> dict[str, str]:
        chosen = [
            ("user_compute_stream", stream),
            (self.device_option, settings.device_id or None),  # naming it makes ONNX Runtime print a warning
            (self.memory_option, settings.memory_limit),
            (self.capture_option, 1 if capture else None),
        ]
        return {**self.options, **{name: str(value) for name, value in chosen if name and value is not None}}
