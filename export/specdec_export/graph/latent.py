"""Multi-head latent attention (DeepSeek-AI, 2024), over a cache of latent vectors.

transformers expands each latent vector into a key and a value for every head. Here the two expansions move to
the other side of the products: the key's is applied to the query, and the value's to what is attended. All
heads then attend to the same vectors, and the cache holds only those and the rotary part of the key.
"""

from collections.abc import Callable

import numpy as np

from specdec_export.graph.attention import AttentionInputs, Normalize, rotate_pairs
from specdec_export.graph.builder import Graph
from specdec_export.trace.parts import Array, Attention, Linear

MultiplyHeads = Callable[[str, Array, str], str]
"""From a name, the weights [heads, K, N] and a value [T, heads * K], gives [T, heads * N]."""


def latent_attention(
    graph: Graph,
    part: Attention,
    projected: str,
    linear: Callable[[Linear, str], str],
    normalize: Normalize,
    multiply_heads: MultiplyHeads,
    attend: Callable[[Attention, str], str],
) -> str:
    """From the output of `part.qkv` to the input of `part.out`."""
    latent = part.latent
    assert latent is not None
    query_size = part.qkv.shape[0] - latent.size - part.head_size
    query, vector, rotary_key = graph.split(projected, query_size, latent.size, part.head_size)
    if latent.query_up and latent.query_norm:
        query = linear(latent.query_up, normalize(latent.query_norm, query))
    if part.query_scales:
        table = graph.weight_once("query_scales", part.query_scales)
        positions = graph.reshape(graph.input("position_ids", np.int32, [1, "tokens"]), -1)
        query = graph.op("Mul", query, graph.op("Gather", table, positions))
    rotary_query, plain_query = graph.split(query, part.heads * part.head_size, part.heads * latent.key_size)
    expansions = latent.expansion.weight().reshape(part.heads, -1, latent.size)
    to_keys, to_values = np.split(expansions, [latent.key_size], axis=1)
    latent_query = multiply_heads(f"{latent.expansion.name}.keys", to_keys, plain_query)
    row = graph.op("Concat", rotary_query, rotary_key, latent_query, normalize(latent.norm, vector), axis=-1)
    return multiply_heads(f"{latent.expansion.name}.values", to_values.swapaxes(1, 2), attend(part, row))


def standard_latent_attention(
    graph: Graph, inputs: AttentionInputs, cache: np.dtype, heads: int, sizes: tuple[int, int], scale: float
) -> list[str]:
    """What is attended [T, heads * latent size], and the rotary keys and latent vectors after the pass.

    `sizes` are those of the last two. GroupQueryAttention has one size for both, so this is in standard
    operators, and in float32.
    """
    rotary_size, latent_size = sizes
    rotary, latent = graph.split(inputs.qkv, (heads + 1) * rotary_size, (heads + 1) * latent_size)
    slots, positions = _places(graph, inputs)
    rotary = _rotate(graph, inputs, graph.reshape(rotary, -1, heads + 1, rotary_size), positions, rotary_size)
    latent = graph.reshape(latent, -1, heads + 1, latent_size)

    places = graph.op("Concat", slots, graph.op("Sub", slots, slots), positions, axis=1)
    places = graph.reshape(graph.cast(places, np.int32, np.int64), -1, 1, 3)
    zero, one = (graph.constant(number, np.int32) for number in (0, 1))
    keys = graph.op("Range", zero, graph.reshape(inputs.total_sequence_length), one)
    # What lies past a slot's end may be NaN, which a weight of 0 would not hide.
    ends = graph.reshape(inputs.seqlens_k, -1, 1, 1, 1)
    is_written = graph.op("LessOrEqual", graph.reshape(keys, -1, 1), ends)
    presents, written, products = [], [], []
    for new, past in ((rotary, inputs.past_key), (latent, inputs.past_value)):
        entry = graph.cast(graph.slice(new, heads, heads + 1, axis=1), np.float32, cache)
        presents.append(graph.op("ScatterND", past, places, entry))
        stored = graph.cast(graph.op("Gather", presents[-1], keys, axis=2), cache, np.float32)
        written.append(
            graph.op("Where", is_written, stored, graph.constant(0, np.float32))
        )  # [B, 1, L, size]
        query = graph.op("Gather", graph.slice(new, 0, heads, axis=1), inputs.spread_index)
        products.append(graph.op("MatMul", query, graph.op("Transpose", written[-1], perm=[0, 1, 3, 2])))
    scores = graph.op(
        "Mul", graph.op("Add", *products), graph.constant(scale, np.float32)
    )  # [B, S, heads, L]
    own = graph.op("Gather", graph.reshape(positions, -1, 1, 1), inputs.spread_index)
    hidden = graph.constant(np.finfo(np.float32).min, np.float32)
    scores = graph.op("Where", graph.op("LessOrEqual", keys, own), scores, hidden)
    attended = graph.op("MatMul", graph.op("Softmax", scores, axis=-1), written[1])
    cells = graph.reshape(attended, -1, heads * latent_size)
    return [graph.op("Gather", cells, inputs.cell_of_token), *presents]


def _places(graph: Graph, inputs: AttentionInputs) -> tuple[str, str]:
    """Each token's slot and its position, both [T, 1]."""
    width = graph.op("Gather", graph.op("Shape", inputs.spread_index), graph.constant(1))
    width = graph.cast(width, np.int64, np.int32)
    cells = graph.reshape(inputs.cell_of_token, -1, 1)
    slots = graph.op("Div", cells, width)
    ends = graph.op("Add", inputs.seqlens_k, graph.constant(1, np.int32))
    starts = graph.op("Gather", graph.op("Sub", ends, inputs.query_seqlens), slots)
    return slots, graph.op("Add", starts, graph.op("Mod", cells, width))


def _rotate(graph: Graph, inputs: AttentionInputs, x: str, positions: str, size: int) -> str:
    """Apply RoPE, if there is any, to all channels of [T, heads, size]."""
    if not inputs.cos:
        return x
    cos, sin = (graph.op("Gather", table, positions) for table in (inputs.cos, inputs.sin))
    a, b = graph.split(x, size // 2, size // 2)
    return graph.op("Concat", *rotate_pairs(graph, a, b, cos, sin), axis=-1)
