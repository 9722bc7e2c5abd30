"""Gemma 4's assistant in torch, made of transformers' own layers. It calibrates and checks the head's graph.

An assistant has no keys and values of its own. Each layer attends to those of the target's last layer of the
same type, sliding or full.
"""

from collections.abc import Sequence
from typing import Any

import torch

from specdec_export.checkpoint.head_config import HeadConfig
from specdec_export.checkpoint.head_model import first_text_logits

EXCLUDED = -60000.0
"""The logit of a token outside the chosen clusters."""


class AssistantModel(torch.nn.Module):
    """`decoder` is a Gemma 4 text model, all of whose layers share keys and values."""

    def __init__(self, decoder: Any, config: HeadConfig, tap_size: int) -> None:
        super().__init__()
        self.head, self.options = decoder, config
        size = decoder.config.hidden_size
        decoder.embed_tokens = torch.nn.Embedding(config.vocab_size, tap_size)  # the target's
        decoder.lm_head = torch.nn.Linear(size, config.vocab_size, bias=False)
        decoder.pre_projection = torch.nn.Linear(2 * tap_size, size, bias=False)
        decoder.post_projection = torch.nn.Linear(size, tap_size, bias=False)
        if config.clusters:
            decoder.masked_embedding = torch.nn.Module()
            decoder.masked_embedding.centroids = torch.nn.Linear(size, config.clusters.total, bias=False)
            decoder.masked_embedding.register_buffer("token_ordering", torch.arange(config.vocab_size))

    def get_input_embeddings(self) -> Any:
        return self.head.embed_tokens

    def get_output_embeddings(self) -> Any:
        return self.head.lm_head

    def anchors(self, length: int) -> Any:
        return torch.arange(1, length)

    def forward(self, ids: Any, taps: Sequence[Any]) -> tuple[Any, Any]:
        """As `HeadModel.forward`.

        `taps` has the target's last hidden state, and then the keys, before their rotation, and the values of
        each of `options.shared_layers`.
        """
        head, options = self.head, self.options
        features, *entries = (tap[:, :-1] for tap in taps)
        embedded = head.embed_tokens(ids[:, 1:]) * options.embedding_scale
        hidden = head.pre_projection(torch.cat([embedded, features], dim=-1))
        positions = torch.arange(hidden.shape[1])
        shared = {}
        for kind, keys, values in zip(options.shared_layers, entries[::2], entries[1::2], strict=True):
            cos, sin = (table[:, :, None] for table in head.rotary_emb(hidden, positions[None], kind))
            low, high = keys.chunk(2, dim=-1)
            rotated = keys * cos + torch.cat([-high, low], dim=-1) * sin
            shared[kind] = rotated.transpose(1, 2), values.transpose(1, 2)
        distance = positions[:, None] - positions
        for layer, kind in zip(head.layers, head.config.layer_types, strict=True):
            visible = (distance >= 0) & (distance < (visible_keys(layer.self_attn) or len(positions)))
            hidden = layer(
                hidden,
                shared_kv_states=shared,
                # A query stands at its token's position, which is one after that of the newest key.
                position_embeddings=head.rotary_emb(hidden, positions[None] + 1, kind),
                attention_mask=torch.where(visible, 0.0, torch.finfo(torch.float32).min)[None, None],
            )
        final = head.norm(hidden)
        head.post_projection(final)  # only a next step would read it, but it has to be calibrated
        logits = first_text_logits(head.lm_head, final, positions)
        if options.clusters:
            scores = head.masked_embedding.centroids(final[0])
            excluded = scores < scores.topk(options.clusters.chosen).values[:, -1:]
            clusters = cluster_of_each_token(head.masked_embedding.token_ordering, options.clusters.total)
            logits.masked_fill_(excluded[:, clusters], EXCLUDED)
        return logits, final[0]


def visible_keys(attention: Any) -> int | None:
    """transformers gives an assistant one key more than its sliding window says."""
    return attention.sliding_window + 1 if attention.sliding_window else None


def cluster_of_each_token(ordering: Any, count: int) -> Any:
    """`ordering` lists the tokens, cluster after cluster."""
    return ordering.argsort() // (len(ordering) // count)
