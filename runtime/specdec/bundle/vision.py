"""What a manifest says of a model that takes images. docs/bundle.md describes the encoder's graph."""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

from specdec.options import TokenId

ProcessorKind = Literal["idefics3", "gemma3", "gemma4", "pixtral", "qwen"]
_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 28)]
_Markup = Annotated[str, msgspec.Meta(max_length=256)]
_Token = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
_Spread = Annotated[float, msgspec.Meta(gt=0)]


@dataclass(frozen=True)
class ImageProcessor:
    """How an image becomes patches and tokens, as in transformers' processor of that `kind`."""

    kind: ProcessorKind
    patch_size: Annotated[int, msgspec.Meta(gt=0, le=256)]
    """In pixels."""
    merge_size: Annotated[int, msgspec.Meta(gt=0, le=16)]
    """A square of patches with this side becomes one token."""
    size: Annotated[int, msgspec.Meta(gt=0, le=1 << 28)]
    """The side of a tile (idefics3) or of the square (gemma3); or the most that an image has of tokens
    (gemma4), of pixels along a side (pixtral) or of pixels (qwen)."""
    resample: Annotated[int, msgspec.Meta(ge=0, le=5)]
    """Pillow's number for the filter."""
    mean: tuple[float, float, float]
    std: tuple[_Spread, _Spread, _Spread]
    placeholder: _Token
    """What the chat template writes where an image's tokens go."""
    token: _Token
    """Stands in the prompt for each vector of the encoder."""
    opening: _Markup = ""
    closing: _Markup = ""
    """The tokens around an image. For qwen the template writes them, and for the others the processor."""
    row_end: _Markup = ""
    """For pixtral: the token between two rows."""
    min_pixels: _Count = 0
    """For qwen."""
    tiled_size: _Count = 0
    """For idefics3: the longer side of the image that is cut into tiles. 0: it is not cut."""
    embedded_token: TokenId = 0
    """The id that the decoder gets with each vector. Gemma 4's layers have embeddings of their own for it."""

    @property
    def token_size(self) -> int:
        """The side, in pixels, of the square that one token stands for."""
        return self.patch_size * self.merge_size

    @property
    def widest_run(self) -> int:
        """The most tokens of one image, for the kinds whose decoder reads an image in one pass."""
        return self.size if self.kind == "gemma4" else (self.size // self.token_size) ** 2


@dataclass(frozen=True)
class Encoder:
    """One graph of the vision encoder. The decoder's graph for the same provider takes its vectors."""

    provider: Literal["cpu", "cuda"]
    precision: Literal["fp32", "fp16", "int8"]
    graph: str
    """The .onnx file. It has a folder to itself and its weights."""
    error: float | None = None
    """From the self-check: how far its vectors are from transformers', relative to their length."""
    kl: float | None = None
    """From the self-check: the decoder's KL divergence from transformers on a text after an image."""


@dataclass(frozen=True)
class VisionEntry:
    processor: ImageProcessor
    encoders: tuple[Encoder, ...]
    whole_images: bool = False
    """An image's tokens attend to its later ones, so a pass must not end inside an image."""

    def encoder_for(self, provider: str) -> Encoder | None:
        """`provider` is the one that the decoder's graph was made for."""
        return next((encoder for encoder in self.encoders if encoder.provider == provider), None)
