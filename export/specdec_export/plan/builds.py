"""Which graphs to write: one for each model and provider. What a provider can run is data here."""

from dataclasses import dataclass, replace
from typing import Literal

from specdec.bundle import GraphKind, Precision, ProviderName

FloatName = Literal["float32", "float16", "bfloat16"]

_FLOATS: dict[Precision, FloatName] = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_BITS: dict[Precision, int] = {"fp32": 32, "fp16": 16, "bf16": 16, "int8": 8, "fp8": 8, "int4": 4}
_COARSE_TO_FINE: tuple[Precision, ...] = ("int8", "fp8", "fp16", "fp32")

NBITS_BLOCKS = (128, 64, 32, 16)
"""The sizes of block that all of MatMulNBits' kernels take."""


@dataclass(frozen=True)
class Quantization:
    """How a quantised checkpoint stores its linear layers, by its config.json."""

    name: str
    bits: int
    """The fewest bits that hold its values. As integers, FP4 values take 8."""
    integers: bool = True
    """Whether the values are integers times scales. FP8's are not."""
    group: int = 0
    """How many inputs share a scale. 0 stands for all."""
    stored_bits: int | None = None
    """The bits of a weight in the files, if not `bits`."""
    adapted: bool = False
    """An adapter is merged into the weights, which takes them off their grid."""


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
    """Whether it gets graphs with a paged cache too: in built-in operators, and in our own for CUDA."""
    heads: bool = False
    """Whether it runs a drafting head."""
    draft_precision: Precision | None = None
    """A draft's default, if not the target's. A draft that fails its check in it gets the target's."""
    quantized_activations: tuple[FloatName, ...] = ("float32",)
    """The activation types that go with quantised weights: the checkpoint's if listed, or else the first."""
    softcap: bool = True
    """Whether its fused attention can cap the scores. If not, such a model gets the standard graph."""
    blocks: tuple[int, ...] = ()
    """The sizes of block in which it can hold a checkpoint's own integers, the largest first."""
    fp8_block: int = 0
    """The fewest inputs that can share a scale in its FP8 weights. 0: an output has only one scale."""


ABILITIES: dict[ProviderName, Abilities] = {
    "cpu": Abilities(
        ("int8", "int4", "fp32", "fp16"),
        "fused",
        ragged=True,
        kernel=True,
        heads=True,
        draft_precision="int4",
        blocks=(128, 64, 32),
    ),
    # CUDA's GroupQueryAttention has no fp32 kernel.
    "cuda": Abilities(
        ("fp16", "bf16", "int8", "int4", "fp8"),
        "fused",
        ragged=True,
        paged=True,
        heads=True,
        blocks=NBITS_BLOCKS,
        fp8_block=16,
        quantized_activations=("float16", "bfloat16"),
    ),
    # TensorRT parses neither GroupQueryAttention nor MatMulNBits.
    "tensorrt": Abilities(
        ("fp16", "bf16", "fp32", "fp8", "int4"),
        "in-place",
        ragged=True,
        blocks=(128, 64),
        quantized_activations=("float16", "bfloat16"),
    ),
    # WebGPU takes `query_seqlens` and `softcap` without complaint, and then computes something else.
    "webgpu": Abilities(
        ("fp16", "fp32", "int8", "int4"), "fused", ragged=False, softcap=False, blocks=NBITS_BLOCKS
    ),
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
    by_default: bool = False
    """The user named no precision, so a quantised checkpoint or the self-check may decide it."""
    source: Quantization | None = None
    """How the checkpoint is quantised, if it is."""
    rounds_again: bool = False
    """Keeping the checkpoint's values has failed the self-check, so they are rounded like any weights."""

    @property
    def fallback(self) -> "Build":
        """A tentative build in the provider's default precision. Any other build is its own fallback."""
        return (
            replace(self, precision=self.abilities.precisions[0], tentative=False) if self.tentative else self
        )

    @property
    def finer(self) -> "Build | None":
        """What replaces this build if it loses too much. None if the user chose it, or if none is finer."""
        if self.tentative:
            return self.fallback
        if self.is_draft or not self.by_default:  # a lossy draft costs only speed
            return None
        if self.keeps_integers_on_cpu:  # the loss is then the activations', which only a rotation lessens
            return replace(self, precision="int8", rounds_again=True)
        wider = (p for p in _COARSE_TO_FINE if _BITS[p] > self.bits and p in self.abilities.precisions)
        return next((replace(self, precision=precision) for precision in wider), None)

    @property
    def needs_check(self) -> bool:
        """Whether it rounds a target's weights or activations although nobody chose that."""
        rounds = not self.keeps_values or self.keeps_integers_on_cpu
        return self.by_default and not self.is_draft and self.quantized and rounds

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
    def keeps_lm_head_in_floats(self) -> bool:
        """Whether the LM head is left as it is when the other linear layers are quantised."""
        return self.provider == "tensorrt" or self.precision == "fp8"

    @property
    def keeps_values(self) -> bool:
        """Whether the graph holds a quantised checkpoint's own values, and does not round them again."""
        source = self.source
        if source is None or source.adapted or self.rounds_again or not self.quantized:
            return False
        if self.precision == "fp8":
            block = self.abilities.fp8_block
            return not source.integers and (source.group % block if block else source.group) == 0
        fits = any(source.group % block == 0 for block in self.abilities.blocks)
        return source.integers and source.bits <= self.bits and fits

    @property
    def keeps_integers_on_cpu(self) -> bool:
        """Whether it keeps the values on the CPU, which still rounds the activations to 8 bits."""
        return self.keeps_values and self.abilities.kernel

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
