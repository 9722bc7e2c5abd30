"""A drafting head in torch, made of transformers' own layers. It calibrates and checks the head's graph."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from specdec.bundle import TransitionsEntry
from specdec_export.checkpoint.head_config import ConvolutionConfig, HeadConfig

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
            inputs = 2 * size if config.wiring == "mtp" else count * tap_size
            decoder.fc = torch.nn.Linear(inputs, size, bias=False)
        for layer, kind in zip(decoder.layers, config.layers.get("layer_types") or (), strict=False):
            if kind == "sliding_attention":  # Llama's own layers would pass over it
                layer.self_attn.sliding_window = config.layers.get("sliding_window")
        decoder.hidden_norm = norm()
        if config.wiring == "mtp":
            decoder.embedding_norm = norm()
        if config.norm_taps_together:
            decoder.input_norm = norm(count * tap_size)
        if config.norm_each_tap:
            decoder.fc_norm = torch.nn.ModuleList([norm(tap_size) for _ in config.taps])
        if config.wiring == "eagle3":  # its attention reads the embedding and the hidden state side by side
            attention = decoder.layers[0].self_attn
            for name in ("q_proj", "k_proj", "v_proj"):
                narrow = getattr(attention, name)
                setattr(
                    attention, name, torch.nn.Linear(2 * size, narrow.out_features, narrow.bias is not None)
                )
        if config.kind == "peagle":  # what a mask has in place of the target's hidden states
            decoder.register_buffer("mask_hidden", torch.zeros(1, 1, count * tap_size))
        if config.convolution:
            for layer in decoder.layers:
                layer.attention_conv = _BlockConvolution(size, config.convolution)
                layer.mlp_conv = _BlockConvolution(size, config.convolution)
        if config.transitions:
            _add_transitions(decoder, config.transitions, config.vocab_size)

    def get_input_embeddings(self) -> Any:
        return self.head.embed_tokens

    def get_output_embeddings(self) -> Any:
        return self.head.lm_head

    def forward(self, ids: Any, taps: Sequence[Any]) -> tuple[Any, Any]:
        """From texts [rows, T] and the target's hidden states, the logits of the first text's drafts.

        Those of each anchor's first draft token come first, and then the rest of the last anchor's block. The
        other texts only calibrate the layers. The second result is the LM head's input for those logits.
        """
        head, options = self.head, self.options
        states = torch.cat(list(taps), dim=-1)[:, :-1]
        if options.wiring == "dflash":
            hidden = self._blocks(ids, head.hidden_norm(self._project(states)))
        elif options.block:
            masks = (len(ids), options.block - 1)
            next_ids = torch.cat([ids[:, 1:], torch.full(masks, options.mask_token)], dim=1)
            states = torch.cat([states, head.mask_hidden.expand(*masks, -1)], dim=1)
            hidden = self._steps(next_ids, self._project(states))
        else:
            hidden = self._steps(ids[:, 1:], self._project(states))
        last = hidden.shape[1] - options.guesses
        stride = options.block if options.wiring == "dflash" else 1
        firsts = last - stride * torch.arange(len(self.anchors(ids.shape[1]))).flip(0)
        rows, final = torch.cat([firsts, last + torch.arange(1, options.guesses)]), head.norm(hidden)
        logits = first_text_logits(head.lm_head, final, rows).mul_(options.logit_scale)
        if options.logit_cap:
            logits.div_(options.logit_cap).tanh_().mul_(options.logit_cap)
        return logits, final[0, rows]

    def anchors(self, length: int) -> Any:
        """The positions of the tokens that `forward` drafts after. The last is the text's last."""
        step = self.options.block // _BLOCKS_OVER_A_TOKEN if self.options.wiring == "dflash" else 1
        return torch.arange(length - 1, 0, -max(step, 1)).flip(0)

    def mask_features(self) -> Any:
        """[1, 1, size]: P-EAGLE's features for a mask token."""
        return self._project(self.head.mask_hidden)

    def _project(self, states: Any) -> Any:
        """From the tapped hidden states, side by side, to the features."""
        head, options = self.head, self.options
        if options.norm_each_tap:
            taps = states.chunk(len(options.taps), dim=-1)
            states = torch.cat([norm(tap) for norm, tap in zip(head.fc_norm, taps, strict=True)], dim=-1)
        if options.wiring == "mtp" or not options.projects_taps:
            return states
        return head.fc(head.input_norm(states) if options.norm_taps_together else states)

    def _steps(self, next_ids: Any, features: Any) -> Any:
        head, positions = self.head, torch.arange(next_ids.shape[1])
        embedded, normed, first = head.embed_tokens(next_ids), head.hidden_norm(features), head.layers[0]
        if self.options.wiring == "mtp":
            hidden = head.fc(torch.cat([head.embedding_norm(embedded), normed], dim=-1))
        else:
            hidden = normed if self.options.norm_before_residual else features
        for layer in head.layers:
            if layer is first and self.options.wiring == "eagle3":
                inputs = torch.cat([layer.input_layernorm(embedded), normed], dim=-1)
            else:
                inputs = layer.input_layernorm(hidden)
            hidden = hidden + self._attend(layer, inputs, positions, positions[:, None] >= positions)
            mixed = layer.mlp(layer.post_attention_layernorm(hidden))
            hidden = hidden + (mixed[0] if isinstance(mixed, tuple) else mixed)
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

        def attend(layer: Any, inputs: Any) -> Any:
            causal = self.options.is_causal(layer.self_attn.sliding_window)
            seen = visible & (positions <= positions[:, None]) if causal else visible
            return self._attend(layer, torch.cat([context, inputs[:, length:]], dim=1), positions, seen)

        for layer in self.head.layers:
            for name, norm, sublayer in (
                ("attention_conv", layer.input_layernorm, partial(attend, layer)),
                ("mlp_conv", layer.post_attention_layernorm, layer.mlp),
            ):
                if self.options.convolution:
                    hidden = hidden + getattr(layer, name)(sublayer, norm(hidden), positions - anchor)
                else:
                    hidden = hidden + sublayer(norm(hidden))
        return hidden

    def _attend(self, layer: Any, inputs: Any, positions: Any, visible: Any) -> Any:
        # Each token has its own window. In `speculators`, a DFlash block shares that of its first token.
        if window := getattr(layer.self_attn, "sliding_window", None):
            visible = visible & (positions[:, None] - positions < window)
        mask = torch.where(visible, 0.0, torch.finfo(torch.float32).min)[None, None]
        angles = self.head.rotary_emb(inputs, positions[None])
        return layer.self_attn(inputs, position_embeddings=angles, attention_mask=mask)[0]


def first_text_logits(lm_head: Any, hidden: Any, rows: Any) -> Any:
    """Of these rows of the first text. Earlier hooks, which calibrate the LM head, still see every text."""
    with lm_head.register_forward_pre_hook(lambda _, inputs: (inputs[0][0, rows],)):
        return lm_head(hidden)


class _BlockConvolution(torch.nn.Module):
    """DFlash 2's causal convolutions before and after a sublayer, whose kernels depend on the token."""

    base_kernel: Any

    def __init__(self, size: int, config: ConvolutionConfig) -> None:
        super().__init__()
        self._config = config
        self.register_buffer("base_kernel", torch.zeros(2, config.taps, size))
        self.kernel_projection = torch.nn.Linear(
            size, 2 * config.taps * size // config.group_size, bias=False
        )

    def forward(self, sublayer: Callable[[Any], Any], x: Any, depths: Any) -> Any:
        """`depths` says how many tokens of its own block lie before each token."""
        changes = self.kernel_projection(x).unflatten(-1, (2, self._config.taps, -1))

        def convolve(side: int, values: Any) -> Any:
            return sum(
                (
                    self.base_kernel[side, tap]
                    + changes[:, :, side, tap].repeat_interleave(self._config.group_size, -1)
                )
                * torch.where(depths[:, None] >= tap, values.roll(tap, dims=1), 0)
                for tap in range(self._config.taps)
            )

        return convolve(1, sublayer(convolve(0, x)))


def _add_transitions(decoder: Any, entry: TransitionsEntry, vocab_size: int) -> None:
    """These modules only give their weights a name and a shape. specdec/backend/transitions.py runs them."""
    size, rank, module = decoder.config.hidden_size, entry.rank, torch.nn.Module()
    predecessors = torch.nn.Embedding(decoder.config.vocab_size, rank)
    successors = torch.nn.Embedding(vocab_size, rank)
    if entry.kind == "selector":
        decoder.candidate_selector = module
        module.predecessor_codebook = predecessors
        module.successor_codebook = successors
        module.hidden_projection = torch.nn.Linear(size, rank, bias=False)
        return
    decoder.markov_head = module
    module.markov_w1 = predecessors
    module.markov_w2 = successors
    if entry.kind == "gated":
        module.gate_proj = torch.nn.Linear(size + rank, entry.width)
    elif entry.kind == "rnn":
        module.joint_proj = torch.nn.Linear(2 * rank + size, entry.width)
