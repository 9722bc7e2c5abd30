"""Make a bundle of ONNX decoders that exist already, with neither torch nor the onnx package."""

from specdec.bundle.pack.packer import pack, pack_model

__all__ = ["pack", "pack_model"]
