"""The CUDA operators in NumPy, in float64. Each takes its operator's inputs and attributes by name."""

import math

import numpy as np

BLOCK_SIZE, TOP = 256, 64

_ACTIVATIONS = {
    "": lambda x: x,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
}


def wide(array):
    return np.asarray(array).astype(np.float64)


def matrix(values, scales, columns):
    """Floats as they are, or MatMulNBits' codes times their scales."""
    if scales is None:
        return wide(values)
    rows = len(values)
    if values[0].size == columns:
        integers = wide(values) - 128
    else:
        integers = wide(np.stack([values & 15, values >> 4], axis=-1)).reshape(*values.shape[:2], -1) - 8
    return (integers * wide(scales).reshape(rows, -1, 1)).reshape(rows, columns)


def norm(x, weight, bias=None, *, epsilon=0.0, centred=0):
    x = wide(x)
    if centred:
        x = x - x.mean(-1, keepdims=True)
    y = x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * wide(weight)
    return y if bias is None else y + wide(bias)


def embedding(ids, values, scales=None, *, output_size):
    return matrix(values, scales, output_size)[ids]


def linear(
    x,
    values,
    scales=None,
    factors=None,
    outliers=None,
    outlier_weights=None,
    norm_weight=None,
    norm_bias=None,
    bias=None,
    residual=None,
    *,
    output_size,
    input_size=None,
    gated=0,
    activation="",
    scale=0.0,
    epsilon=0.0,
    largest_norm_weight=0.0,
):
    """Also the operator Logits."""
    x = wide(x) if norm_weight is None else norm(x, norm_weight, norm_bias, epsilon=epsilon)
    weights = matrix(values, scales, x.shape[1])[: 2 * output_size if gated else output_size]
    y = (x if factors is None else x * wide(factors)) @ weights.T
    if outliers is not None:
        y += x[:, outliers] @ wide(outlier_weights)
    if bias is not None:
        y += wide(bias)
    activated = _ACTIVATIONS[activation](y[:, :output_size])
    y = (activated * y[:, output_size:] if gated else activated) * (scale or 1)
    return y if residual is None else y + wide(residual)


def reduce_logits(logits, inverse_temperature):
    """The largest logits, their ids, and the softmax's denominator. Of equals the lowest id comes first."""
    logits = wide(logits)
    ids = np.argsort(-logits, axis=1, kind="stable")[:, :TOP]
    with np.errstate(invalid="ignore"):
        terms = np.exp((logits - logits.max(1, keepdims=True)) * wide(inverse_temperature))
    return np.take_along_axis(logits, ids, 1), ids.astype(np.int32), terms.sum(1, keepdims=True)


def attention(
    qkv,
    keys,
    values,
    position_ids,
    cells,
    parents,
    runs,
    block_table,
    cos=None,
    sin=None,
    sinks=None,
    query_norm=None,
    key_norm=None,
    *,
    heads,
    scale,
    window=0,
    softcap=0.0,
    bidirectional=0,
    epsilon=0.0,
):
    """The attended values, which are 0 for a token in no run, and new copies of the cache in its own type."""
    kv_heads, size = keys.shape[2:]
    (positions,) = position_ids
    queries, new_keys, new_values = np.split(
        wide(qkv).reshape(len(qkv), -1, size), [heads, heads + kv_heads], axis=1
    )
    if query_norm is not None:
        queries = norm(queries, query_norm, epsilon=epsilon)
        new_keys = norm(new_keys, key_norm, epsilon=epsilon)
    if cos is not None:
        angles = wide(cos[positions])[:, None], wide(sin[positions])[:, None]
        queries, new_keys = _rotated(queries, *angles), _rotated(new_keys, *angles)
    keys, values = keys.copy(), values.copy()
    key_cells, value_cells = keys.reshape(-1, kv_heads, size), values.reshape(-1, kv_heads, size)
    key_cells[cells], value_cells[cells] = new_keys, new_values

    attended = np.zeros_like(queries)
    for first, count, row, fork in runs:
        if count == 0:
            break
        path = _path(first + count - 1, positions, cells, parents, block_table[row], fork)
        own_keys, own_values = (
            wide(stored[path]).repeat(heads // kv_heads, axis=1) for stored in (key_cells, value_cells)
        )
        for token in range(first, first + count):
            start = max(0, positions[token] - window + 1) if window else 0
            seen = slice(start, None if bidirectional else positions[token] + 1)
            scores = np.einsum("hd,khd->hk", queries[token], own_keys[seen]) * scale
            if softcap:
                scores = np.tanh(scores / softcap) * softcap
            largest = scores.max(1, keepdims=True)
            weights = np.exp(scores - largest)
            sunk = 0 if sinks is None else np.exp(wide(sinks)[:, None] - largest)
            weights /= weights.sum(1, keepdims=True) + sunk
            attended[token] = np.einsum("hk,khd->hd", weights, own_values[seen])
    return attended.reshape(len(qkv), -1), keys, values


def _rotated(x, cos, sin):
    half = cos.shape[-1]
    first, second, rest = np.split(x, [half, 2 * half], axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def _path(last, positions, cells, parents, blocks, fork):
    """The cell of each position, up to that of the token `last`."""
    chain = np.arange(min(fork, positions[last] + 1))
    branch = []
    while last >= 0 and positions[last] >= fork:
        branch.insert(0, cells[last])
        last = parents[last]
    return [*(blocks[chain // BLOCK_SIZE] * BLOCK_SIZE + chain % BLOCK_SIZE), *branch]
