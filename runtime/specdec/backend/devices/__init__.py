"""Where a model's memory lies, and how a pass is launched there.

base           the interfaces
blocks         equal pieces of some buffers: the blocks of a cache, or a hybrid's states
host           the CPU
cuda           a CUDA stream of our own, on which passes are captured and replayed
cuda_stream    the calls into CUDA
tensorrt       a TensorRT engine in the place of an ONNX Runtime session
opaque         a device whose buffers only ONNX Runtime can reach: WebGPU
"""
