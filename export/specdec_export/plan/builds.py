"""Which graphs to write: one for each model and provider. What a provider can run is data here."""

from dataclasses import dataclass, replace
from typing import Literal

from specdec.bundle import GraphKind, Precision, ProviderName

FloatName = Literal["float32", "float16", "bfloat16"]

_FLOATS: dict[Precision, FloatName] = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_BITS: dict[Precision, int] = {"fp32": 32, "fp16": 16, "bf16": 16, "int8": 8, "fp8": 8, "int4": 4}


@dataclass(frozen=True)
class Abilities:
    """What one provider can run."""

    precisions: tuple[Precision, ...]
    """The default comes first."""
    kind: GraphKind
    ragged: bool
    """Whether one pass can hold several sequences, with different numbers of new tokens."""
    kernel: bool = False
    """Whether its graphs are written for our own operators, whose activations are always fp32."""
    paged: bool = False
    """Whether it gets a second graph, with a paged cache."""
    draft_precision: Precision | None = None
    """A draft's default, if not the target's. A draft that fails its check in it gets the target's."""
    quantized_activations: tuple[FloatName, ...] = ("float32",)
    """The activation types that go with quantised weights: the checkpoint's if listed, or else the first."""
    softcap: bool = True
    """Whether its fused attention can cap the scores. If not, such a model gets the standard graph."""


ABILITIES: dict[ProviderName, Abilities] = {
    "cpu": Abilities(
        ("int8", "int4", "fp32", "fp16"), "fused", ragged=True, kernel=True, draft_precision="int4"
    ),
    # CUDA's GroupQueryAttention has no fp32 kernel.
    "cuda": Abilities(
        ("fp16", "bf16", "int8", "int4"),
        "fused",
        ragged=True,
        paged=True,
        quantized_activations=("float16", "bfloat16"),
    ),
    # TensorRT parses neither GroupQueryAttention nor MatMulNBits.
    "tensorrt": Abilities(
        ("fp16", "bf16", "fp32", "fp8", "int4"),
        "in-place",
        ragged=True,
        quantized_activations=("float16", "bfloat16"),
    ),
    # WebGPU takes `query_seqlens` and `softcap` without complaint, and then computes something else.
    "webgpu": Abilities(("fp16", "fp32", "int8", "int4"), "fused", ragged=False, softcap=False),
}


@dataclass(frozen=True)
class Build:
    """One graph to write."""

    provider: ProviderName
    precision: Precision
    is_draft: bool = False
    tentative: bool = False
    """The precision is the provider's `draft_precision`, not the user's choice, and so may be raised."""
    trained_in: str = "float32"
    """The type of the checkpoint's weights. A model trained in bf16 may overflow in fp16."""

    @property
    def fallback(self) -> "Build":
        """A tentative build in the provider's default precision. Any other build is its own fallback."""
        return (
            replace(self, precision=self.abilities.precisions[0], tentative=False) if self.tentative else self
        )

    @property
    def name(self) -> str:
        return f"{self.provider}-{self.precision}"

    @property
    def abilities(self) -> Abilities:
        return ABILITIES[self.provider]

    @property
    def bits(self) -> int:
        return _BITS[self.precision]

    @property
    def quantized(self) -> bool:
        return self.precision not in _FLOATS

    @property
    def dtype(self) -> FloatName:
        """The type of the activations."""
        return "float32" if self.abilities.kernel else self.float_type

    @property
    def float_type(self) -> FloatName:
        """The type of whatever weights are not quantised."""
        supported = self.abilities.quantized_activations
        return _FLOATS.get(self.precision) or next(
            (name for name in supported if name == self.trained_in), supported[0]
        )
