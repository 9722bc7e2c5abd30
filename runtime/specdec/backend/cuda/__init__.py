"""What the CUDA and TensorRT providers need beyond ONNX Runtime.

runtime    a stream of our own, with its memory and its captured graphs
runner     passes on that stream
engine     a TensorRT engine in the place of a session
cache      the KV cache in device memory, by slots or by blocks
"""
