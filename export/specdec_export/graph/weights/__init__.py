"""Writes linear layers and embeddings with ONNX Runtime's built-in operators.

base          the interface
floats        MatMul or Gemm, and Gather
blocks        MatMulNBits and GatherBlockQuantized
calibrated    the same, with the head's outlier channels in floats
fp8           MatMulBlockQuantizedFp8Weight, for CUDA
"""
