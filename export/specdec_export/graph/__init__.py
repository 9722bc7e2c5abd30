"""Stage 4: writes an ONNX graph and its weights for each provider.

lower                   turns the trace into one provider's graph; start here
parts                   puts each kind of part together from those below
builder                 adds nodes, and streams weights to disk
operators, attention    the parts in ONNX Runtime's built-in operators
experts                 a mixture of experts in those, for CUDA
weights/                linear layers and embeddings for those, in floats or quantised
kernel/                 the parts in specdec's own operators, for the CPU
paged                   CUDA's second graph, with a paged KV cache
cuda_kernel             CUDA's third graph: the paged one in specdec's own operators
tensorrt/               the graph for TensorRT
stock/                  Optimum's own graph, for an architecture that trace/ does not know

In shapes, T is the number of tokens in a pass, and a linear layer has N outputs and K inputs.
"""
