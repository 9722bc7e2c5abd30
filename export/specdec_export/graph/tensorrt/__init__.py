"""Writes the graph for TensorRT, in standard ONNX alone.

operators    the parts of the decoder
attention    a ragged batch over a cache that is updated in place
weights      INT4 and FP8 linear layers
"""
