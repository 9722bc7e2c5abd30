"""Writes the graph for TensorRT, in standard ONNX alone.

operators    the parts of the decoder
attention    a ragged batch over a cache that is updated in place
weights      INT4 and FP8 products
"""

from specdec_export.tensorrt.operators import TENSORRT_OPSET, TensorRTOperators

__all__ = ["TENSORRT_OPSET", "TensorRTOperators"]
