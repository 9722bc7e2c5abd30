"""The CPU provider, which runs the graphs made for any provider."""

from specdec.backend.providers.base import Provider

CPU = Provider(
    "cpu",
    ("CPUExecutionProvider",),
    device="cpu",
    graphs=("cpu", "webgpu", "cuda", "tensorrt"),
    on_host=True,
    ragged=True,
    fixed_width=8,
)
