"""The EAGLE-3 network: one Llama layer over the target's tapped states and the next token's embedding."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn import functional

from specdec_export.train.network import Network, linear, norm, rotate


class Head(Network):
    """The network as it is trained. `published` gives the same function in the layout that others read."""

    def __init__(self, hidden: int, heads: int) -> None:
        super().__init__(hidden, heads)
        self.fc = linear(3 * hidden, hidden)
        self.q, self.k, self.v = (linear(2 * hidden, hidden) for _ in range(3))
        self.o, self.out = linear(hidden, hidden), linear(hidden, hidden)
        self.gate, self.up = (linear(hidden, self.intermediate) for _ in range(2))
        self.down = linear(self.intermediate, hidden)

    def forward(
        self, taps: Any, embeddings: Sequence[Any], positions: Any, lengths: Sequence[int]
    ) -> Iterator[Any]:
        """The output of each step of a draft from every position, to be multiplied with `output_rows`.

        Texts of these `lengths` lie end to end. Row t of `embeddings[step]` is that of token t + 1 + step.
        A later step may cover only the first few texts. It sees the first step's keys up to its own row, and
        the keys of its own draft, as it will when it drafts: EAGLE-3's training-time test.
        """
        hidden = self.fc(self.whitened(taps)).float()
        keys, values = [], []
        for step, embedding in enumerate(embeddings):
            hidden = norm(hidden[: len(embedding)])
            embedded = norm(embedding.float()) @ self.embedding_map
            both = torch.cat([embedded, hidden.to(embedded.dtype)], -1)
            query, key, value = (
                f(both).unflatten(-1, (self.heads, -1)).transpose(0, 1).float()
                for f in (self.q, self.k, self.v)
            )
            query, key = rotate(positions[: len(hidden)] + step, query, key)
            keys.append(key.split(_first(lengths, len(hidden)), 1))
            values.append(value.split(_first(lengths, len(hidden)), 1))
            mixed = [
                _attend(own, [key[text] for key in keys], [value[text] for value in values])
                for text, own in enumerate(query.split(_first(lengths, len(hidden)), 1))
            ]
            hidden = hidden + self.o(torch.cat(mixed))
            normed = norm(hidden).to(embedded.dtype)
            hidden = hidden + self.down(functional.silu(self.gate(normed)) * self.up(normed))
            yield self.out(norm(hidden))

    @torch.no_grad()
    def published(self, output_weight: Any, embedding: Any) -> dict[str, Any]:
        weights = {
            # Given no embedding, `speculators` 0.9 drafts from uninitialised memory, with no error.
            "embed_tokens": embedding,
            "fc": self.with_tap_maps(self.fc.weight),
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
        return {f"{name}.weight": weight for name, weight in weights.items()}


def _first(lengths: Sequence[int], total: int) -> list[int]:
    """The first few lengths, which add up to `total`."""
    return [length for index, length in enumerate(lengths) if sum(lengths[:index]) < total]


def _attend(query: Any, keys: list[Any], values: list[Any]) -> Any:
    """One text's attention: [heads, tokens, size] for each step so far, to [tokens, hidden]."""
    own = torch.eye(query.shape[1], dtype=torch.bool, device=query.device)
    mask = torch.cat([torch.ones_like(own).tril(), *[own] * (len(keys) - 1)], 1) if len(keys) > 1 else None
    with torch.autocast("cpu", enabled=False):  # on the CPU, attention's gradient is faster in fp32
        mixed = functional.scaled_dot_product_attention(
            query[None], torch.cat(keys, 1)[None], torch.cat(values, 1)[None], mask, is_causal=mask is None
        )
    return mixed[0].transpose(0, 1).flatten(1)
