"""How a graph is told about a batch, and where its keys and values lie.

base               the interfaces, and the storage of a paged cache
ragged             the inputs that name each token's cell in a padded batch
kernel             paged: specdec's CPU kernel
paged_attention    paged: ONNX Runtime's PagedAttention on CUDA
cuda_kernel        paged: specdec's CUDA kernel
paged_cuda         what those two share
contiguous         a whole context for each slot: TensorRT, WebGPU, and graphs with no paged form
optimum            the same, as Optimum and onnxruntime-genai write graphs
slots, adapter     the memory of those two, and the adapter that lets them follow block tables
"""
