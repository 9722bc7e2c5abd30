"""How much GPU memory a model takes beside its weights and its KV cache.

The figures are upper bounds, provided that the widest pass runs first. ONNX Runtime's arena keeps what it
has allocated and never joins two allocations, so passes of rising width would each add their own.
"""

import math

from specdec.backend.kernels.cuda import support
from specdec.backend.kernels.cuda.attention import WIDEST_SPLIT, segments
from specdec.backend.providers.cuda_operators import has_flash_attention
from specdec.bundle import MAX_STEP, ModelEntry, Variant
from specdec.bundle.outline import AttentionShape, ExpertsShape, Outline

FIXED_BYTES = 192 << 20
"""cuBLAS's workspace, the kernels' code, the captured graphs, and one dense layer's activations."""

_LOGIT_COPIES = 5  # the logits, and the steps from them to the softmax denominator
_KERNEL_LOGIT_COPIES = 2  # the logits, and more than our reduction needs beside them
_HALF, _FLOAT = 2, 4  # bytes
_SCALE_BITS = 2  # for each quantised weight, at most
_EXPERT_WORKSPACES = 3
"""The arena mostly takes two. In some runs of the same graph it does not reuse one, and takes a third."""


def scratch_bytes(
    outline: Outline,
    entry: ModelEntry,
    variant: Variant,
    *,
    provider_name: str,
    paged: bool,
    capability: tuple[int, int],
    slots: int,
    capacity: int,
    num_logits: int,
    on_kernel: bool = False,
) -> int:
    """The bytes that a model needs on an NVIDIA card, and 0 on other providers.

    A pass holds up to `slots` sequences of up to `capacity` positions, and scores up to `num_logits` tokens.
    `outline` may be that of the variant's own graph or of its paged twin; `paged` says which of them runs.
    `on_kernel`: it is that of the graph for our CUDA kernel, with the attention shapes of either.
    """
    if provider_name not in ("cuda", "tensorrt"):
        return 0
    total = FIXED_BYTES + outline.weight_bytes // 100
    only_ours = on_kernel and not support.needs_built_in_kernels(outline)
    total += (_KERNEL_LOGIT_COPIES if only_ours else _LOGIT_COPIES) * _FLOAT * num_logits * entry.vocab_size
    # A quantised weight is repacked at load, or expanded to 16 bits in a wide pass.
    total += _HALF * outline.largest_quantised
    if state := variant.cache.state:  # each recurrent layer's inputs may be held until the pass ends
        total += _HALF * state.layers * (MAX_STEP + slots * state.history) * state.channels
    # Layers of one shape reuse the same scratch. Those of another shape may not fit into it.
    for layer in outline.attention:
        if on_kernel:
            total += _kernel_attention_bytes(layer, capacity)
        else:
            total += _attention_bytes(layer, paged, capability, slots, capacity)
    total += sum(_experts_bytes(layer, entry.expert_share) for layer in outline.experts)
    if variant.kind == "in-place":
        # TensorRT copies one layer's keys and values. The CUDA provider also transposes that copy.
        copies = 1 if provider_name == "tensorrt" else 2
        item_bytes = _FLOAT if variant.cache.dtype == "float32" else _HALF
        widest = max(layer.heads * layer.head_size for layer in variant.cache.each_layer)
        total += copies * 2 * slots * capacity * widest * item_bytes
    return total


def _attention_bytes(
    layer: AttentionShape, paged: bool, capability: tuple[int, int], slots: int, capacity: int
) -> int:
    # Contiguous attention pads every slot to the widest sequence. A paged pass has one more row, for padding.
    tokens = MAX_STEP if paged else slots * MAX_STEP
    rows = slots + 1 if paged else slots
    # The projection is gathered and unpacked, and the output may be summed in float32.
    total = 5 * _HALF * tokens * (layer.heads + 2 * layer.kv_heads) * layer.head_size
    if layer.has_bias:
        # No fused kernel takes a bias. The scores and their softmax are float32, over the whole capacity,
        # and so is a copy of the values. The bias and the mask that it comes from take one head's share.
        total += 2 * _FLOAT * tokens * (layer.heads + 1) * capacity
        total += _FLOAT * rows * capacity * layer.kv_heads * layer.head_size
    elif not has_flash_attention(capability, layer.head_size):
        # Without flash attention, the keys and the values are copied, with a head for each query head.
        total += 2 * _HALF * rows * capacity * layer.heads * layer.head_size
    return total


def _kernel_attention_bytes(layer: AttentionShape, capacity: int) -> int:
    # Each segment gives a float32 result, with its largest score and its sum. All layers share that memory.
    partial_results = _FLOAT * WIDEST_SPLIT * layer.heads * segments(capacity) * (layer.head_size + 2)
    projections = _HALF * MAX_STEP * 2 * (layer.heads + layer.kv_heads) * layer.head_size
    return partial_results + projections


def _experts_bytes(layer: ExpertsShape, expert_share: float | None) -> int:
    # A graph that routes by itself gives the operator one row for each choice, and a `top_k` of 1.
    top_k = max(layer.top_k, math.ceil((expert_share or 0) * layer.count))
    activations = _HALF * MAX_STEP * top_k * (2 * layer.hidden_size + 3 * layer.intermediate_size)
    # The operator times its products in a workspace, which holds activations and the larger product's
    # weights: the gate's and the up projection's. Quantised ones bring scales and zero points.
    bits = layer.bits + _SCALE_BITS if layer.bits else 8 * _HALF
    weights = 2 * layer.count * layer.hidden_size * layer.intermediate_size * bits // 8
    return _EXPERT_WORKSPACES * (weights + activations)
