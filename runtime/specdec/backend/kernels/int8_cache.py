"""Turns a graph's KV cache into the CPU kernel's 8-bit one, as the graph is loaded.

The cache is a tensor of int32 words. A position's key or value is four codes to a word, padded to a multiple
of 64 codes, and then one word for its step. So code that only moves positions treats it like any other cache.
"""

from dataclasses import replace
from typing import Any, cast

from specdec.backend.graph import cache_tensors
from specdec.bundle import CacheShape

_INT32 = 6


def int8_cache_shape(cache: CacheShape) -> CacheShape:
    """The same cache in 8 bits, with its head sizes in words. No manifest holds such a shape."""
    uneven = tuple(replace(layer, head_size=_words(layer.head_size)) for layer in cache.uneven)
    return replace(cache, head_size=_words(cache.head_size), dtype=cast(Any, "int32"), uneven=uneven)


def declare_int8_cache(graph: Any, cache: CacheShape) -> None:
    """Change the types of an editable graph's past and present. `cache` is from `int8_cache_shape`."""
    words = {name: size for pairs, _, size in cache_tensors(cache) for pair in pairs for name in pair}
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.name in words:
            value.type.tensor_type.elem_type = _INT32
            for dimension in value.type.tensor_type.shape.dim[3:]:
                dimension.dim_value = words[value.name]


def _words(head_size: int) -> int:
    """`position_bytes` of kernels/cpu/kernels.h, in words."""
    return 16 * -(-head_size // 64) + 1
