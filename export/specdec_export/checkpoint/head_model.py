"""A drafting head in torch, made of transformers' own layers. It calibrates and checks the head's graph."""

from collections.abc import Sequence
from typing import Any

import torch

from specdec_export.checkpoint.head_config import HeadConfig

_BLOCKS_OVER_A_TOKEN = 2
"""About how many blocks overlap. More measure the acceptance more closely, and take more memory."""


class HeadModel(torch.nn.Module):
    """`decoder` is a model of transformers without an LM head. It gains the modules that only a head has."""

    def __init__(self, decoder: Any, config: HeadConfig, tap_size: int) -> None:
        super().__init__()
        self.head, self.options = decoder, config
        size, count = decoder.config.hidden_size, len(config.taps)

        def norm(width: int = size) -> Any:
            return type(decoder.norm)(width, eps=decoder.config.rms_norm_eps)

        decoder.lm_head = torch.nn.Linear(size, config.vocab_size, bias=False)
        if config.projects_taps:
            inputs = 2 * size if config.kind == "mtp" else count * tap_size
            decoder.fc = torch.nn.Linear(inputs, size, bias=False)
        for layer, kind in zip(decoder.layers, config.layers.get("layer_types") or (), strict=False):
            if kind == "sliding_attention":  # Llama's own layers would pass over it
                layer.self_attn.sliding_window = config.layers.get("sliding_window")
        decoder.hidden_norm = norm()
        if config.kind == "mtp":
            decoder.embedding_norm = norm()
        if config.norm_taps_together:
            decoder.input_norm = norm(count * tap_size)
        if config.norm_each_tap:
            decoder.fc_norm = torch.nn.ModuleList([norm(tap_size) for _ in config.taps])
        if config.kind == "eagle3":  # its attention reads the embedding and the hidden state side by side
            attention = decoder.layers[0].self_attn
            for name in ("q_proj", "k_proj", "v_proj"):
                narrow = getattr(attention, name)
                setattr(
                    attention, name, torch.nn.Linear(2 * size, narrow.out_features, narrow.bias is not None)
                )

    def get_input_embeddings(self) -> Any:
        return self.head.embed_tokens

    def get_output_embeddings(self) -> Any:
        return self.head.lm_head

    def forward(self, ids: Any, taps: Sequence[Any]) -> Any:
        """From texts [rows, T] and the target's hidden states, the logits of the first text's drafts.

        Those of each anchor's first draft token come first, and then the rest of the last anchor's block. The
        other texts only calibrate the layers.
        """
        head, options = self.head, self.options
        if options.norm_each_tap:
            taps = [norm(tap) for norm, tap in zip(head.fc_norm, taps, strict=True)]
        features = torch.cat(list(taps), dim=-1)[:, :-1]
        if options.kind != "mtp" and options.projects_taps:
            features = head.fc(head.input_norm(features) if options.norm_taps_together else features)
        if options.kind == "dflash":
            hidden = self._blocks(ids, head.hidden_norm(features))
        else:
            hidden = self._steps(ids[:, 1:], features)
        end, blocks_after = hidden.shape[1], torch.arange(len(self.anchors(ids.shape[1]))).flip(0)
        firsts = end - options.guesses - blocks_after * max(options.block, 1)
        return self._logits(
            head.norm(hidden), torch.cat([firsts, torch.arange(end - options.guesses + 1, end)])
        )

    def anchors(self, length: int) -> Any:
        """The positions of the tokens that `forward` drafts after. The last is the text's last."""
        return torch.arange(length - 1, 0, -max(self.options.block // _BLOCKS_OVER_A_TOKEN, 1)).flip(0)

    def _logits(self, hidden: Any, rows: Any) -> Any:
        """Of these rows of the first text."""
        # Hooks that were added before this one, which calibrate the LM head, still see every text.
        with self.head.lm_head.register_forward_pre_hook(lambda _, inputs: (inputs[0][0, rows],)):
            logits = self.head.lm_head(hidden).mul_(self.options.logit_scale)
        cap = self.options.logit_cap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def _steps(self, next_ids: Any, features: Any) -> Any:
        head, positions = self.head, torch.arange(next_ids.shape[1])
        embedded, normed, first = head.embed_tokens(next_ids), head.hidden_norm(features), head.layers[0]
        if self.options.kind == "mtp":
            hidden = head.fc(torch.cat([head.embedding_norm(embedded), normed], dim=-1))
        else:
            hidden = normed if self.options.norm_before_residual else features
        for layer in head.layers:
            if layer is first and self.options.kind == "eagle3":
                inputs = torch.cat([layer.input_layernorm(embedded), normed], dim=-1)
            else:
                inputs = layer.input_layernorm(hidden)
            hidden = self._layer(layer, hidden, inputs, positions, positions[:, None] >= positions)
        return hidden

    def _blocks(self, ids: Any, context: Any) -> Any:
        """Many blocks follow the context, each seeing itself and the context before its anchor."""
        length, size = context.shape[1], self.options.block
        anchors = self.anchors(ids.shape[1])
        block_ids = torch.full((len(ids), len(anchors), size), self.options.mask_token)
        block_ids[:, :, 0] = ids[:, anchors]
        hidden = self.head.embed_tokens(torch.cat([ids[:, :-1], block_ids.flatten(1)], dim=1))
        hidden = hidden * self.options.embedding_scale
        positions = torch.cat([torch.arange(length), (anchors[:, None] + torch.arange(size)).flatten()])
        anchor = torch.cat([torch.arange(length), anchors.repeat_interleave(size)])
        is_context = torch.arange(len(positions)) < length
        visible = torch.where(is_context, positions < anchor[:, None], anchor == anchor[:, None])
        for layer in self.head.layers:
            inputs = torch.cat([context, layer.input_layernorm(hidden)[:, length:]], dim=1)
            causal = self.options.is_causal(layer.self_attn.sliding_window)
            seen = visible & (positions <= positions[:, None]) if causal else visible
            hidden = self._layer(layer, hidden, inputs, positions, seen)
        return hidden

    def _layer(self, layer: Any, hidden: Any, inputs: Any, positions: Any, visible: Any) -> Any:
        # Each token has its own window. In training, a DFlash block shares that of its first token.
        if window := getattr(layer.self_attn, "sliding_window", None):
            visible = visible & (positions[:, None] - positions < window)
        mask = torch.where(visible, 0.0, torch.finfo(torch.float32).min)[None, None]
        angles = self.head.rotary_emb(hidden, positions[None])
        hidden = hidden + layer.self_attn(inputs, position_embeddings=angles, attention_mask=mask)[0]
        mixed = layer.mlp(layer.post_attention_layernorm(hidden))
        return hidden + (mixed[0] if isinstance(mixed, tuple) else mixed)
