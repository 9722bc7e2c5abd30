"""The CUDA provider. The stream and the buffers that it runs on are in backend/devices."""

from specdec.backend.providers import nvidia
from specdec.backend.providers.base import CAPTURED_WIDTHS, Provider

CUDA = Provider(
    "cuda",
    ("CUDAExecutionProvider",),
    device="cuda",
    graphs=("cuda", "tensorrt"),
    ragged=True,
    paged=True,
    own_stream=True,
    captured_widths=CAPTURED_WIDTHS,
    # By default fp32 products are rounded to 10 bits, and the arena doubles whenever it grows.
    options={"use_tf32": "0", "arena_extend_strategy": "kSameAsRequested"},
    session_config={
        # Otherwise the arena keeps the memory of every weight that has been repacked.
        "session.use_device_allocator_for_initializers": "1",
    },
    # Without these kernels, quantised weights are expanded in every pass of more than a few tokens.
    tuning={"ep.cuda.fpa_intb_gemm": "1", "ep.cuda.fpa_intb_profile_m": "1,2,4,8,16,32,64,128,256"},
    device_option="device_id",
    memory_option="gpu_mem_limit",
    why_unavailable=nvidia.why_cuda_is_unavailable,
)
