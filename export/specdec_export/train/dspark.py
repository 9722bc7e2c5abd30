"""The DSpark network: Qwen3 layers that draft a block at once, and a Markov head that links its tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from specdec_export.train.network import Network, linear, norm, rotate

BLOCK = 7
"""Draft tokens in a pass. With the text's last token, the target then verifies eight."""
LAYERS = 2
_MOST_RANK = 256
_QUERY_GAIN = 2.0
"""Queries and keys are normalised, so without a gain attention could not single out one position."""


class DSpark(Network):
    """The network as it is trained. `published` gives the same function in the layout that others read.

    A published Markov head is two tables. Here the first is a small network over the token's embedding, and
    the second a map into the LM head's input, so that what is learnt of one token carries over to its like.
    """

    embedding_scale: Any
    """The size of the embedding's entries. What a layer adds is scaled by it."""

    def __init__(self, hidden: int, heads: int) -> None:
        super().__init__(hidden, heads)
        self.rank = min(_MOST_RANK, hidden)
        self.fc = linear(3 * hidden, hidden)
        self.layers = nn.ModuleList([Layer(hidden, heads, self.intermediate) for _ in range(LAYERS)])
        self.out = linear(hidden, hidden)
        self.markov_mlp = FeedForward(hidden, hidden)
        self.markov_in = linear(hidden, self.rank)
        self.markov_out = linear(self.rank, hidden)
        self.register_buffer("embedding_scale", torch.ones(()))

    def forward(
        self,
        taps: Any,
        embedding: Any,
        tokens: Any,
        positions: Any,
        lengths: Sequence[int],
        anchors: Sequence[Any],
    ) -> Any:
        """[anchors, BLOCK, hidden]: the output for each draft token, to be multiplied with `output_rows`.

        Texts of these `lengths` lie end to end, and `anchors` has for each the rows at which a block starts.
        The Markov head is given the text's own tokens, as it is wherever the draft so far is accepted.
        """
        context = norm(self.fc(self.whitened(taps)).float())
        starts, depths = torch.cat(list(anchors)), torch.arange(BLOCK, device=tokens.device)
        ids = torch.where(depths == 0, tokens[starts, None], mask_token(len(embedding)))
        hidden = embedding[ids.flatten()].float()
        all_positions = torch.cat([positions, (positions[starts, None] + depths).flatten()])
        masks, first = [], 0
        for length, own in zip(lengths, anchors, strict=True):
            anchor = own.repeat_interleave(BLOCK)[:, None]
            rows = torch.arange(first, first + length, device=tokens.device)
            masks.append(torch.cat([rows < anchor, anchor == anchor.T], 1))
            first += length
        for layer in self.layers:
            hidden = hidden + self.embedding_scale * layer(context, norm(hidden), all_positions, masks)
            hidden = hidden + self.embedding_scale * layer.mlp(norm(hidden))
        predecessors = tokens[(starts[:, None] + depths).clamp(max=len(tokens) - 1)]
        outputs = self.out(norm(hidden)).unflatten(0, (-1, BLOCK))
        return outputs + self.markov_out(self._markov(embedding[predecessors]))

    def _markov(self, embedded: Any) -> Any:
        whitened = norm(embedded.float()) @ self.embedding_map
        return self.markov_in(whitened + self.markov_mlp(whitened))

    @torch.no_grad()
    def published(self, output_weight: Any, embedding: Any) -> dict[str, Any]:
        rows, ones = self.output_rows(output_weight), torch.ones_like(self.output_mean)
        tensors = {
            "fc.weight": self.with_tap_maps(self.fc.weight),
            "hidden_norm.weight": ones,
            "norm.weight": ones,
            "lm_head.weight": rows @ self.out.weight,
            "markov_head.markov_w1.weight": torch.cat([self._markov(part) for part in embedding.split(8192)]),
            "markov_head.markov_w2.weight": rows @ self.markov_out.weight,
        }
        for index, layer in enumerate(self.layers):
            own = layer.published(self.embedding_scale)
            tensors |= {f"layers.{index}.{name}": tensor for name, tensor in own.items()}
        return tensors


class FeedForward(nn.Module):
    def __init__(self, hidden: int, intermediate: int) -> None:
        super().__init__()
        self.gate, self.up = (linear(hidden, intermediate) for _ in range(2))
        self.down = linear(intermediate, hidden)

    def forward(self, x: Any) -> Any:
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class Layer(nn.Module):
    """Calling it runs its attention. The biases are not trained: start.py aims them at nearby positions."""

    query_bias: Any
    key_bias: Any

    def __init__(self, hidden: int, heads: int, intermediate: int) -> None:
        super().__init__()
        self.heads = heads
        self.q, self.k, self.v, self.o = (linear(hidden, hidden) for _ in range(4))
        self.mlp = FeedForward(hidden, intermediate)
        self.register_buffer("query_bias", torch.zeros(hidden))
        self.register_buffer("key_bias", torch.zeros(hidden))

    def forward(self, context: Any, blocks: Any, positions: Any, masks: Sequence[Any]) -> Any:
        """Each text's mask says which rows of its context, and then of its blocks, each row of those sees."""
        both = torch.cat([context, blocks])
        query, key, value = (
            x.unflatten(-1, (self.heads, -1)).transpose(0, 1).float()
            for x in (self.q(blocks) + self.query_bias, self.k(both) + self.key_bias, self.v(both))
        )
        (query,) = rotate(positions[len(context) :], _QUERY_GAIN * norm(query))
        (key,) = rotate(positions, norm(key))
        counts = [len(mask) for mask in masks]
        sizes = [mask.shape[1] - len(mask) for mask in masks] + counts
        keys, values = key.split(sizes, 1), value.split(sizes, 1)
        mixed = []
        with torch.autocast("cpu", enabled=False):  # on the CPU, attention's gradient is faster in fp32
            for text, (own, mask) in enumerate(zip(query.split(counts, 1), masks, strict=True)):
                key, value = (torch.cat(pieces[text :: len(masks)], 1)[None] for pieces in (keys, values))
                mixed.append(functional.scaled_dot_product_attention(own[None], key, value, mask)[0])
        return self.o(torch.cat(mixed, 1).transpose(0, 1).flatten(1))

    def published(self, output_scale: Any) -> dict[str, Any]:
        ones = torch.ones_like(self.key_bias)
        head_ones = ones[: len(ones) // self.heads]
        weights = {
            "input_layernorm": ones,
            "self_attn.q_proj": self.q.weight,
            "self_attn.k_proj": self.k.weight,
            "self_attn.v_proj": self.v.weight,
            "self_attn.o_proj": output_scale * self.o.weight,
            "self_attn.q_norm": _QUERY_GAIN * head_ones,
            "self_attn.k_norm": head_ones,
            "post_attention_layernorm": ones,
            "mlp.gate_proj": self.mlp.gate.weight,
            "mlp.up_proj": self.mlp.up.weight,
            "mlp.down_proj": output_scale * self.mlp.down.weight,
        }
        biases = {"q": self.query_bias, "k": self.key_bias, "v": 0 * ones, "o": 0 * ones}
        tensors = {f"{name}.weight": weight for name, weight in weights.items()}
        return tensors | {f"self_attn.{name}_proj.bias": bias for name, bias in biases.items()}


def mask_token(vocab_size: int) -> int:
    """Any token will do that seldom ends a text. The last is a rare one, a special one or padding."""
    return vocab_size - 1
