"""The EAGLE-3 network: one Llama layer over the target's tapped states and the next token's embedding."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

NORM_EPSILON = 1e-6
ROPE_THETA = 1e7
"""So large that half of an attention head's channels hardly turn, and can match tokens at any distance."""


class Head(nn.Module):
    """The network as it is trained. `published` gives the same function in the layout that others read.

    Three fixed linear maps whiten the taps, the embedding and the output weights, which lets a short
    run get much further. They and the norms' gains are folded into their neighbours on the way out.
    """

    def __init__(self, hidden: int, heads: int) -> None:
        super().__init__()
        self.heads, self.intermediate = heads, -(-hidden * 8 // 3 // 128) * 128

        def linear(inputs: int, outputs: int) -> Any:
            return nn.Linear(inputs, outputs, bias=False)

        self.fc = linear(3 * hidden, hidden)
        self.q, self.k, self.v = (linear(2 * hidden, hidden) for _ in range(3))
        self.o, self.out = linear(hidden, hidden), linear(hidden, hidden)
        self.gate, self.up = (linear(hidden, self.intermediate) for _ in range(2))
        self.down = linear(self.intermediate, hidden)
        self.register_buffer("tap_map", torch.eye(hidden).repeat(3, 1, 1))
        self.register_buffer("embedding_map", torch.eye(hidden))
        self.register_buffer("output_map", torch.eye(hidden))
        self.register_buffer("feature_map", torch.eye(hidden))
        self.register_buffer("output_mean", torch.zeros(hidden))

    def forward(
        self, taps: Any, embeddings: Sequence[Any], positions: Any, lengths: Sequence[int]
    ) -> Iterator[Any]:
        """The output of each step of a draft from every position, to be multiplied with `output_rows`.

        Texts of these `lengths` lie end to end. Row t of `embeddings[step]` is that of token t + 1 + step.
        A later step may cover only the first few texts. It sees the first step's keys up to its own row, and
        the keys of its own draft, as it will when it drafts: EAGLE-3's training-time test.
        """
        whitened = [tap @ map_ for tap, map_ in zip(taps.chunk(3, -1), self.tap_map, strict=True)]
        hidden = self.fc(torch.cat(whitened, -1)).float()
        keys, values = [], []
        for step, embedding in enumerate(embeddings):
            hidden = _norm(hidden[: len(embedding)])
            embedded = _norm(embedding.float()) @ self.embedding_map
            both = torch.cat([embedded, hidden.to(embedded.dtype)], -1)
            query, key, value = (
                f(both).unflatten(-1, (self.heads, -1)).transpose(0, 1).float()
                for f in (self.q, self.k, self.v)
            )
            query, key = _rotate(positions[: len(hidden)] + step, query, key)
            keys.append(key.split(_first(lengths, len(hidden)), 1))
            values.append(value.split(_first(lengths, len(hidden)), 1))
            mixed = [
                _attend(own, [key[text] for key in keys], [value[text] for value in values])
                for text, own in enumerate(query.split(_first(lengths, len(hidden)), 1))
            ]
            hidden = hidden + self.o(torch.cat(mixed))
            normed = _norm(hidden).to(embedded.dtype)
            hidden = hidden + self.down(functional.silu(self.gate(normed)) * self.up(normed))
            yield self.out(_norm(hidden))

    def output_rows(self, weight: Any) -> Any:
        """Rows of the target's LM head, whitened. Taking off their mean shifts all logits alike."""
        return (weight.float() - self.output_mean) @ self.output_map

    @torch.no_grad()
    def published(self, output_weight: Any) -> dict[str, Any]:
        """The weights under the names of `speculators`, for these rows of the target's LM head."""
        taps = zip(self.fc.weight.chunk(3, 1), self.tap_map, strict=True)
        weights = {
            "fc": torch.cat([weight @ map_.T for weight, map_ in taps], 1),
            "layers.0.self_attn.o_proj": self.o.weight,
            "lm_head": self.output_rows(output_weight) @ self.out.weight,
        }
        for name in ("q", "k", "v"):
            embedded, hidden = getattr(self, name).weight.chunk(2, 1)
            weights[f"layers.0.self_attn.{name}_proj"] = torch.cat(
                [embedded @ self.embedding_map.T, hidden], 1
            )
        for name in ("gate", "up", "down"):
            weights[f"layers.0.mlp.{name}_proj"] = getattr(self, name).weight
        for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm"):
            weights[f"layers.0.{name}"] = torch.ones_like(self.output_mean)
        weights["norm"] = torch.ones_like(self.output_mean)
        return {f"{name}.weight": weight.bfloat16().cpu().contiguous() for name, weight in weights.items()}


def attention_heads(hidden: int) -> int:
    """Heads of a size that every engine has a kernel for, and at least two of them."""
    return next(hidden // size for size in (64, 32, 16, 8, 4, 2) if hidden % size == 0 and hidden > size)


def _norm(x: Any) -> Any:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + NORM_EPSILON)


def _first(lengths: Sequence[int], total: int) -> list[int]:
    """The first few lengths, which add up to `total`."""
    return [length for index, length in enumerate(lengths) if sum(lengths[:index]) < total]


def _rotate(positions: Any, *tensors: Any) -> Iterator[Any]:
    half = tensors[0].shape[-1] // 2
    angles = positions[:, None] * ROPE_THETA ** (-torch.arange(half, device=positions.device) / half)
    cos, sin = angles.cos(), angles.sin()
    for tensor in tensors:
        low, high = tensor.chunk(2, -1)
        yield torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def _attend(query: Any, keys: list[Any], values: list[Any]) -> Any:
    """One text's attention: [heads, tokens, size] for each step so far, to [tokens, hidden]."""
    own = torch.eye(query.shape[1], dtype=torch.bool, device=query.device)
    mask = torch.cat([torch.ones_like(own).tril(), *[own] * (len(keys) - 1)], 1) if len(keys) > 1 else None
    with torch.autocast("cpu", enabled=False):  # on the CPU, attention's gradient is faster in fp32
        mixed = functional.scaled_dot_product_attention(
            query[None], torch.cat(keys, 1)[None], torch.cat(values, 1)[None], mask, is_causal=mask is None
        )
    return mixed[0].transpose(0, 1).flatten(1)
