"""What each kind of part computes, in plain torch. Every provider's operators compute the same.

Values are [tokens, ...], of one sequence.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import functional

from specdec_export.trace.parts import (
    Activation,
    Attention,
    Convolution,
    DeltaNet,
    Experts,
    FeedForward,
    Latent,
    Linear,
    Mamba,
    Norm,
    Reader,
    Recurrent,
)

ACTIVATIONS: dict[Activation, Callable[[Any], Any]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}
"""Those that have no weights."""


@dataclass
class Text:
    """A few consecutive tokens that attend to each other."""

    positions: Any
    entries: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    """Each attention layer's keys and values, for the layers that share them."""


def linear(part: Linear, x: Any) -> Any:
    return functional.linear(x, _read(part.weight), _read(part.bias) if part.bias else None)


def norm(part: Norm, x: Any) -> Any:
    rows = x.reshape(-1, part.size)
    if part.centred:
        rows = rows - rows.mean(-1, keepdim=True)
    rows = rows * torch.rsqrt(rows.square().mean(-1, keepdim=True) + part.epsilon)
    rows = rows.reshape(-1, part.heads * part.size) * _read(part.weight)
    return (rows + _read(part.bias) if part.bias else rows).reshape(x.shape)


def feed_forward(part: FeedForward, x: Any, clamp: tuple[float, float] | None = None) -> Any:
    inner = linear(part.up, x)
    if not part.gated:
        return linear(part.down, _activate(part, inner))
    gate, up = inner.chunk(2, -1)
    if clamp:
        alpha, limit = clamp
        gate = gate.clamp(max=limit)
        return linear(part.down, gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1))
    return linear(part.down, _activate(part, gate) * up)


def experts(part: Experts, x: Any, router_input: Any) -> Any:
    chosen, weights = route(part, linear(part.router, router_input))
    y = torch.zeros_like(x)
    for index in chosen.unique().tolist():
        tokens, slots = torch.where(chosen == index)
        weight = weights[tokens, slots, None]
        before, after = (weight, 1) if part.weighs_input else (1, weight)
        y[tokens] += feed_forward(part.experts[index], x[tokens] * before, part.clamp) * after
    if part.shared:
        gate = torch.sigmoid(linear(part.shared_gate, x)) if part.shared_gate else 1
        y += feed_forward(part.shared, x) * gate
    return y


def route(part: Experts, logits: Any) -> tuple[Any, Any]:
    """The chosen experts and their weights, both [tokens, top_k]."""
    scores = logits.sigmoid() if part.scoring == "sigmoid" else logits.softmax(-1)
    ranks = scores + _read(part.choice_bias) if part.choice_bias else scores if part.groups else logits
    if groups := part.groups:
        grouped = ranks.reshape(len(ranks), groups.count, -1)
        kept = grouped.topk(groups.scored_by).values.sum(-1).topk(groups.chosen).indices
        penalty = torch.full(grouped.shape[:2], -torch.inf).scatter(1, kept, 0)
        ranks = (grouped + penalty[..., None]).flatten(1)
    chosen = ranks.topk(part.top_k).indices
    weights = scores.gather(1, chosen)
    if part.margin is not None:
        ordered = logits.sort(descending=True).values
        for slot in range(part.top_k):
            best, rest = ordered[:, slot, None], ordered[:, slot:]
            is_far = (best - rest) / torch.maximum(rest.abs(), best) > part.margin
            weights[:, slot] = rest.masked_fill(is_far, -torch.inf).softmax(-1)[:, 0]
    if part.normalized:
        weights = weights / weights.sum(-1, keepdim=True)
    return chosen, weights * _read(part.factors)[chosen] if part.factors else weights


def visible(queries: Any, keys: Any, window: int | None, chunk: int | None) -> Any:
    """[queries, keys]: whether a token at one position attends to that at another."""
    seen = keys <= queries[:, None]
    if window:
        seen &= keys > queries[:, None] - window
    if chunk:
        seen &= keys >= queries[:, None] // chunk * chunk
    return seen


def attention(part: Attention, x: Any, text: Text, angles: tuple[Any, Any] | None) -> Any:
    """`angles` are the rows of the rotary tables for the text's positions."""
    if part.latent:
        return _latent_attention(part, part.latent, x, text, angles)
    projected, width = linear(part.qkv, x), part.sizes[0]

    def prepare(values: Any, own_norm: Norm | None, rotates: bool) -> Any:
        values = values.reshape(len(x), -1, part.head_size)
        if own_norm and not part.norms_after_rotary:
            values = norm(own_norm, values)
        if rotates and angles:
            values = _rotate(values, *angles)
        return norm(own_norm, values) if own_norm and part.norms_after_rotary else values

    query = prepare(projected[:, :width], part.query_norm, bool(part.rotary))
    if part.shares is None:
        key, value = projected[:, width : sum(part.sizes)].chunk(2, -1)
        key = prepare(key, part.key_norm, bool(part.rotary))
        text.entries[part.layer] = key, prepare(value, part.value_norm, False)
    key, value = (
        entries.repeat_interleave(part.heads // part.kv_heads, 1)
        for entries in text.entries[part.layer if part.shares is None else part.shares]
    )
    if part.query_scales:
        query = query * _read(part.query_scales)[text.positions, None]
    scores = torch.einsum("qhc,khc->hqk", query, key) * part.scale
    if part.softcap:
        scores = torch.tanh(scores / part.softcap) * part.softcap
    scores = scores.masked_fill(~visible(text.positions, text.positions, part.window, part.chunk), -torch.inf)
    if part.sinks:
        scores = torch.cat([scores, _read(part.sinks)[:, None, None].expand(-1, len(x), 1)], -1)
    attended = torch.einsum("hqk,khc->qhc", scores.softmax(-1)[..., : len(x)], value).flatten(1)
    return linear(part.out, attended * projected[:, -width:].sigmoid() if part.gated else attended)


def _latent_attention(
    part: Attention, latent: Latent, x: Any, text: Text, angles: tuple[Any, Any] | None
) -> Any:
    sizes = [part.qkv.shape[0] - latent.size - part.head_size, latent.size, part.head_size]
    query, vectors, rotary_key = linear(part.qkv, x).split(sizes, -1)
    if latent.query_up and latent.query_norm:
        query = linear(latent.query_up, norm(latent.query_norm, query))
    if part.query_scales:
        query = query * _read(part.query_scales)[text.positions]
    pieces = query.tensor_split([part.heads * part.head_size], -1)
    rotary_query, plain_query = (piece.reshape(len(x), part.heads, -1) for piece in pieces)
    if part.rotary and angles:
        rotary_query = _rotate(rotary_query, *angles)
        rotary_key = _rotate(rotary_key[:, None], *angles)[:, 0]
    vectors = norm(latent.norm, vectors)
    expansions = _read(latent.expansion.weight).reshape(part.heads, -1, latent.size)
    to_keys, to_values = expansions.tensor_split([latent.key_size], 1)
    scores = torch.einsum("qhl,kl->hqk", torch.einsum("qhc,hcl->qhl", plain_query, to_keys), vectors)
    scores = (scores + torch.einsum("qhc,kc->hqk", rotary_query, rotary_key)) * part.scale
    scores = scores.masked_fill(~visible(text.positions, text.positions, None, None), -torch.inf)
    attended = torch.einsum("hql,hcl->qhc", scores.softmax(-1) @ vectors, to_values)
    return linear(part.out, attended.flatten(1))


def recurrent(part: Recurrent, x: Any) -> Any:
    projected = linear(part.projection, x)
    if isinstance(part, DeltaNet):
        return linear(part.out, _delta_rule(part, projected))
    if isinstance(part, Mamba):
        return linear(part.out, _mamba(part, projected))
    b, c, values = projected.chunk(3, -1)
    return linear(part.out, c * _convolve(part.convolution, b * values))


def _delta_rule(part: DeltaNet, projected: Any) -> Any:
    count, heads = len(projected), part.value_heads
    keys, values = part.key_heads * part.key_size, heads * part.value_size
    mixed, z, b, a = projected.split([2 * keys + values, values, heads, heads], -1)
    query, key, value = functional.silu(_convolve(part.convolution, mixed)).split([keys, keys, values], -1)

    def unit(vectors: Any) -> Any:
        vectors = vectors.reshape(count, part.key_heads, -1).repeat_interleave(heads // part.key_heads, 1)
        return vectors * torch.rsqrt(vectors.square().sum(-1, keepdim=True) + 1e-6)

    query, key, value = unit(query) * part.key_size**-0.5, unit(key), value.reshape(count, heads, -1)
    decays = torch.exp(-_read(part.a_log).exp() * functional.softplus(a + _read(part.dt_bias)))
    state, attended = torch.zeros(heads, part.key_size, part.value_size), []
    for token in range(count):
        state = state * decays[token, :, None, None]
        error = value[token] - torch.einsum("hk,hkv->hv", key[token], state)
        state = state + torch.einsum("hk,hv->hkv", key[token], error * b[token, :, None].sigmoid())
        attended.append(torch.einsum("hk,hkv->hv", query[token], state))
    return norm(part.norm, torch.stack(attended)).flatten(1) * functional.silu(z)


def _mamba(part: Mamba, projected: Any) -> Any:
    count, heads = len(projected), part.value_heads
    keys, values = part.key_heads * part.key_size, heads * part.value_size
    mixed, z, dt = projected.split([2 * keys + values, values, heads], -1)
    query, key, value = functional.silu(_convolve(part.convolution, mixed)).split([keys, keys, values], -1)
    query, key = (
        vectors.reshape(count, part.key_heads, -1).repeat_interleave(heads // part.key_heads, 1)
        for vectors in (query, key)
    )
    value = value.reshape(count, heads, -1)
    steps = functional.softplus(dt + _read(part.dt_bias)).clamp(*part.step_limits)
    decays = torch.exp(-_read(part.a_log).exp() * steps)
    state, attended = torch.zeros(heads, part.key_size, part.value_size), []
    for token in range(count):
        added = torch.einsum("hk,hv->hkv", key[token], value[token] * steps[token, :, None])
        state = state * decays[token, :, None, None] + added
        attended.append(torch.einsum("hk,hkv->hv", query[token], state))
    y, gate = (torch.stack(attended) + value * _read(part.skip)[:, None]).flatten(1), functional.silu(z)
    if part.norm is None:
        return y * gate
    return norm(part.norm, y) * gate if part.norm_before_gate else norm(part.norm, y * gate)


def _convolve(part: Convolution, x: Any) -> Any:
    taps = part.shape[1]
    y = (functional.pad(x, (0, 0, taps - 1, 0)).unfold(0, taps, 1) * _read(part.weight)).sum(-1)
    return y + _read(part.bias) if part.bias else y


def _rotate(x: Any, cos: Any, sin: Any) -> Any:
    half, cos, sin = cos.shape[-1], cos[:, None], sin[:, None]
    a, b, unrotated = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, unrotated], -1)


def _activate(part: FeedForward, x: Any) -> Any:
    if part.coefficients is None:
        return ACTIVATIONS[part.activation](x)
    positive, negative, slope, ceiling = part.coefficients().tolist()
    return (
        torch.where(x > 0, positive * x * x, negative * (torch.expm1(x.clamp(max=ceiling)) - x)) + slope * x
    )


def _read(reader: Reader) -> Any:
    return torch.from_numpy(reader())
