"""The target in torch: it answers prompts in batches, and records what a drafter learns from."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from specdec.errors import BundleError
from specdec_export.checkpoint.keys import check_unused
from specdec_export.checkpoint.source import Source
from specdec_export.checkpoint.tensors import Tensors
from specdec_export.train.store import Record, common_start

LABELS = 24
"""How many of the target's likeliest tokens make the soft label of a position."""
_PREFILL_TOKENS = 1024
_BLOCK = 64


def tapped_layers(count: int) -> list[int]:
    """The layers whose *input* the head reads, counted from 0. vLLM's default, where they are distinct."""
    if count < 3:
        raise BundleError(f"The target has {count} layers, and a head reads three. Give a deeper model.")
    return [2, count // 2, count - 3] if count >= 7 else [0, count // 2, count - 1]


def training_device() -> Any:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def answering_memory() -> int:
    """The bytes that a batch of answers may take: 3 GB on the CPU, or half of a GPU's free memory."""
    return int(torch.cuda.mem_get_info()[0] // 2) if torch.cuda.is_available() else 3 << 30


class Target:
    """A causal language model on the training device. Implements `loop.Teacher`."""

    def __init__(
        self, source: Source, config: Any, end_tokens: Sequence[int], hidden_states: bool = True
    ) -> None:
        """Only a head needs `hidden_states`. Without them, a record's taps and features have no columns."""
        self.taps = tapped_layers(config.num_hidden_layers) if hidden_states else []
        self.device = training_device()
        on_gpu = self.device.type == "cuda"
        self.rows = 256 if on_gpu else 128
        has_bf16 = (
            torch.cuda.is_bf16_supported(including_emulation=False)
            if on_gpu
            else any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
        )
        self.dtype = torch.bfloat16 if has_bf16 else torch.float32
        tensors = Tensors(source, "model.safetensors", "pytorch_model.bin", False)  # fetches; refuses pickles
        self._model, report = AutoModelForCausalLM.from_pretrained(
            source.folder,
            config=config,
            dtype=self.dtype,
            device_map=self.device,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        if missing := sorted(report["missing_keys"]):
            raise BundleError(f"{source.name!r} lacks the weight {missing[0]!r}. Give the whole checkpoint.")
        check_unused(source.name, report["unexpected_keys"], tensors, ())
        self._model.eval().requires_grad_(False)
        if self._model.config._attn_implementation == "sdpa":
            AttentionInterface.register("specdec_grouped", _grouped_attention)
            AttentionMaskInterface.register("specdec_grouped", sdpa_mask)
            self._model.set_attn_implementation("specdec_grouped")
        self._end_tokens = torch.tensor(end_tokens, dtype=torch.long, device=self.device)
        self.embedding = self._model.get_input_embeddings().weight
        self.output_weight = self._model.get_output_embeddings().weight
        if hidden_states and self.embedding.shape[1] != config.hidden_size:
            raise BundleError(
                f"The embedding of {source.name!r} is narrower than its layers. No head fits it."
            )
        if self.dtype == torch.float32 and not on_gpu and torch.backends.cpu.get_cpu_capability() == "AVX512":
            _pack_weights(self._model)
        # Cohere and Granite scale their logits.
        self._logit_scale = (getattr(config, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1)

    def rows_at_once(self, length: int) -> int:
        config = self._model.config
        heads = config.num_attention_heads
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        cache = (
            2 * config.num_hidden_layers * (getattr(config, "num_key_value_heads", None) or heads) * head_size
        )
        memory = answering_memory()
        return max(1, int(memory // ((cache + 8 * config.hidden_size) * self.dtype.itemsize * length)))

    @torch.no_grad()
    def answer(
        self,
        prompts: Sequence[Sequence[int]],
        temperatures: Sequence[float],
        max_tokens: int,
        go_on: Callable[[int], bool],
    ) -> list[Record]:
        """A record for each prompt, or none at all if `go_on` said no at once. It gets each pass's position.

        All rows are at the same position, so nothing is padded: a row that is still within its prompt takes
        the prompt's next token in place of the one drawn.
        """
        count, device = len(prompts), self.device
        lengths = torch.tensor([len(prompt) for prompt in prompts], device=device)
        shortest, longest = int(lengths.min()), int(lengths.max()) + max_tokens
        shared = min(common_start(prompts), shortest - 1)
        tokens = torch.zeros(count, longest + 1, dtype=torch.long, device=device)
        for row, prompt in enumerate(prompts):
            tokens[row, : len(prompt)] = torch.tensor(prompt)
        heat = torch.tensor(temperatures, device=device)[:, None]
        ends = lengths + max_tokens
        cache = DynamicCache(config=self._model.config)
        cache.layers = [_InPlace(longest) if type(old) is DynamicLayer else old for old in cache.layers]

        kept: dict[str, Any] = {}
        rows, position = torch.arange(count, device=device), 0
        while len(rows) and go_on(position):
            if position < shared:  # such as a system message: one row reads it for all
                stop, reading = min(shared, position + _PREFILL_TOKENS), rows[:1]
            else:
                if position == shared > 0:
                    cache.reorder_cache(torch.zeros_like(rows))
                stop, reading = max(position + 1, min(shortest, position + _PREFILL_TOKENS // count)), rows
            found = self._read(tokens[reading, position:stop], cache)
            for name, value in found.items():
                if name not in kept:
                    kept[name] = value.new_empty(count, longest, value.shape[-1])
                kept[name][rows, position:stop] = value
            position = stop
            if position < shortest:
                continue
            ids, logits = found["label_ids"][:, -1].long(), found["label_logits"][:, -1]
            gumbel = -torch.empty_like(logits).exponential_().log()
            drawn = ids.gather(1, (logits + heat[rows] * gumbel).argmax(1, keepdim=True))[:, 0]
            answering = lengths[rows] <= position
            tokens[rows, position] = torch.where(answering, drawn, tokens[rows, position])
            ended = rows[answering & torch.isin(drawn, self._end_tokens)]
            ends[ended] = ends[ended].clamp(max=position)
            running = (ends[rows] > position).nonzero()[:, 0]
            if len(running) <= 0.9 * len(rows):  # dropping rows copies the cache, so it waits for several
                rows = rows[running]
                cache.reorder_cache(running)
            if len(rows) < count // 8 and position > longest - max_tokens // 2:
                break  # the last few rows would cost a whole pass for each token
        return [
            Record(
                tokens=tokens[row, :end].cpu(),
                shared=shared,
                prompt_length=len(prompts[row]),
                **{name: value[row, :end].cpu() for name, value in kept.items()},
            )
            for row, end in enumerate(ends.clamp(max=position).tolist() if kept else [])
        ]

    def _read(self, tokens: Any, cache: Any) -> dict[str, Any]:
        output = self._model(tokens, past_key_values=cache, use_cache=True, output_hidden_states=True)
        states = output.hidden_states  # [i] is the input of layer i, and the last that of the LM head
        logits, ids = likeliest(output.logits, LABELS)
        labels = {"label_ids": ids.int(), "label_logits": logits.float()}
        if not self.taps:
            return labels | dict.fromkeys(("taps", "features"), logits[..., :0].float())
        return labels | {
            "taps": torch.cat([states[layer] for layer in self.taps], -1).bfloat16(),
            "features": (states[-1] * self._logit_scale).bfloat16(),
        }


def likeliest(logits: Any, count: int) -> tuple[Any, Any]:
    """`logits.topk(count)`, but faster on the CPU: only the blocks with the largest maxima can hold them."""
    if logits.shape[-1] % _BLOCK or logits.shape[-1] < count * _BLOCK:
        return tuple(logits.topk(count))
    blocks = logits.unflatten(-1, (-1, _BLOCK)).amax(-1).topk(count).indices
    ids = (blocks[..., None] * _BLOCK + torch.arange(_BLOCK, device=logits.device)).flatten(-2)
    values, places = logits.gather(-1, ids).topk(count)
    return values, ids.gather(-1, places)


def _pack_weights(model: Any) -> None:
    """Lay the weights out for oneDNN once, where a plain `Linear` would do so in every pass."""
    if not (torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return
    for layer in model.modules():
        if type(layer) is torch.nn.Linear:
            packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight, 128)
            layer.forward = lambda x, packed=packed, bias=layer.bias: torch.ops.mkldnn._linear_pointwise(
                x, packed, bias, "none", [], ""
            )


def _grouped_attention(module: Any, query: Any, key: Any, value: Any, mask: Any, **options: Any) -> Any:
    """SDPA, but one token's query heads that share a key head go in as rows, so its keys are read once."""
    if query.shape[2] > 1 or mask is not None:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    rows = query.reshape(*key.shape[:2], -1, query.shape[3])
    mixed = torch.nn.functional.scaled_dot_product_attention(rows, key, value, scale=options.get("scaling"))
    return mixed.reshape(len(query), 1, query.shape[1], -1), None


class _InPlace(DynamicLayer):
    """A layer's cache that is allocated once. transformers' own is copied for every token."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity, self._length = capacity, 0
        self._buffers: list[Any] = []

    def update(self, keys: Any, values: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        if not self._buffers:
            self._buffers = [x.new_empty(*x.shape[:2], self._capacity, x.shape[3]) for x in (keys, values)]
            self.is_initialized, self.dtype, self.device = True, keys.dtype, keys.device
        start, self._length = self._length, self._length + keys.shape[2]
        for buffer, new in zip(self._buffers, (keys, values), strict=True):
            buffer[:, :, start : self._length] = new
        self.keys, self.values = (buffer[:, :, : self._length] for buffer in self._buffers)
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self._length

    def reorder_cache(self, rows: Any) -> None:
        for index, old in enumerate(self._buffers):
            self._buffers[index] = old.new_empty(len(rows), *old.shape[1:])
            self._buffers[index][:, :, : self._length] = old[rows, :, : self._length]
