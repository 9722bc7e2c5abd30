"""specdec's CUDA kernel: operators of our own, which take the place of ONNX Runtime's in `kernel.onnx`.

The kernels are in kernels/cuda, and are compiled at load. The Python here runs only until a pass is captured.

call                  what an operator is given, and the launches that it answers with
operators             the list of operators; linear, attention, rows and logits plan their launches
tiles                 how a linear layer is cut into blocks, with tile and tile_tables
compiler, launcher    from source to machine code with NVRTC, and from there onto a stream
custom_ops, ort_api   the operators as ONNX Runtime sees them
support               whether the kernel can run here, and what a graph needs beside it
"""
