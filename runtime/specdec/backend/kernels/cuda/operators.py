"""All of specdec's operators for CUDA. docs/cuda-kernel.md describes them."""

from specdec.backend.kernels.cuda.attention import ATTENTION
from specdec.backend.kernels.cuda.linear import LINEAR, LOGITS
from specdec.backend.kernels.cuda.logits import REDUCE_LOGITS
from specdec.backend.kernels.cuda.rows import EMBEDDING, NORM

OPERATORS = (LINEAR, LOGITS, ATTENTION, NORM, EMBEDDING, REDUCE_LOGITS)
