"""Finds a layer's multi-head latent attention."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from specdec_export.checkpoint.keys import some
from specdec_export.trace.attention import attention_probe, pairs_in_halves
from specdec_export.trace.parts import Attention, Latent, Rotary
from specdec_export.trace.positions import find_rotary, find_window, possible_query_scales
from specdec_export.trace.probe import Probe, fit, refusal
from specdec_export.trace.reader import ModuleReader, Order
from specdec_export.trace.rehearsal import Call
from specdec_export.trace.tree import NARROW, Shape

_COMPRESSION = "kv_a_proj_with_mqa"
_COMMON = {_COMPRESSION, "kv_a_layernorm", "kv_b_proj", "o_proj"}
_LAYOUTS = (_COMMON | {"q_proj"}, _COMMON | {"q_a_proj", "q_a_layernorm", "q_b_proj"})
"""Its modules with weights, where the query has its full rank and where it has a low one."""
_LARGEST_SIZE = 512  # MAX_HEAD_SIZE of the CPU kernel


def is_latent_attention(modules: ModuleReader, path: str) -> bool:
    return f"{path}.{_COMPRESSION}" in modules


def check_latent_layout(modules: ModuleReader, path: str) -> None:
    """Refuse further modules, such as the indexer that picks the keys of sparse attention."""
    names = modules.weighted_children(path)
    if names not in _LAYOUTS:
        odd = min((names ^ layout for layout in _LAYOUTS), key=len)
        raise refusal(modules, path, f"differs from plain latent attention in its modules: {some(odd)}")
    if max(_sizes(modules, path)) > _LARGEST_SIZE:
        raise refusal(modules, path, f"has a latent vector or a rotary key of over {_LARGEST_SIZE} numbers")


def find_latent_attention(
    modules: ModuleReader, path: str, layer: int, index: int, calls: Sequence[Call]
) -> Attention:
    """`layer` is its layer of the model, and `index` counts the attention layers before it."""
    if any(find_window(modules, path, calls[-1])):
        raise refusal(modules, path, "has a window or chunks, which fused latent attention lacks")
    rotary = find_rotary(modules, calls)

    def probe(tree: ModuleReader) -> Probe[ModuleReader, Attention]:
        return attention_probe(_miniature(tree, path), path, calls, rotary)

    def candidates(tree: ModuleReader) -> Iterator[Attention]:
        return _candidates(tree, path, layer, index, rotary)

    return fit(modules, path, "fused latent attention", candidates, probe, path)


def _candidates(
    modules: ModuleReader, path: str, layer: int, index: int, rotary: Rotary | None
) -> Iterator[Attention]:
    module, (size, rotary_size) = modules[path], _sizes(modules, path)
    is_low_rank = f"{path}.q_b_proj" in modules
    first, last = (f"{path}.q_a_proj", f"{path}.q_b_proj") if is_low_rank else (f"{path}.q_proj",) * 2
    heads = getattr(module, "num_heads", None) or modules.config.num_attention_heads
    key_size = len(modules[last].weight) // heads - rotary_size
    expansion = modules.linear([f"{path}.kv_b_proj"], "expansion", layer)
    out = modules.linear([f"{path}.o_proj"], "o", layer)
    if min(key_size, rotary_size) < 1 or expansion.shape[0] != heads * key_size + out.shape[1]:
        return
    rotations: list[tuple[Rotary | None, Order]] = [(None, np.arange(rotary_size))]
    if rotary and rotary.size == rotary_size:
        rotations[:0] = [
            (rotary, pairs_in_halves(rotary_size, rotary_size)),
            (rotary, np.arange(rotary_size)),
        ]
    for query_scales, (own_rotary, channels) in itertools.product(
        list(possible_query_scales(module, modules.config, modules.checkpoint.context_length)), rotations
    ):
        by_head = np.arange(len(modules[last].weight)).reshape(heads, -1)
        queries = np.concatenate([by_head[:, key_size + channels].ravel(), by_head[:, :key_size].ravel()])
        width = len(modules[first].weight)
        rows = [
            np.arange(width) if is_low_rank else queries,
            width + np.arange(size),
            width + size + channels,
        ]
        yield Attention(
            layer=index,
            qkv=modules.linear([first, f"{path}.{_COMPRESSION}"], "qkv", layer, np.concatenate(rows)),
            out=out,
            heads=heads,
            kv_heads=1,
            head_size=rotary_size,
            scale=float(getattr(module, "scaling", (key_size + rotary_size) ** -0.5)),  # with YaRN's mscale
            window=None,
            softcap=None,
            rotary=own_rotary,
            query_norm=None,
            key_norm=None,
            query_scales=query_scales,
            latent=Latent(
                size=size,
                norm=next(modules.possible_norms(f"{path}.kv_a_layernorm")),
                expansion=expansion,
                key_size=key_size,
                query_norm=next(modules.possible_norms(f"{path}.q_a_layernorm")) if is_low_rank else None,
                query_up=modules.linear([last], "other", layer, queries) if is_low_rank else None,
            ),
        )


def _sizes(modules: ModuleReader, path: str) -> tuple[int, int]:
    """Of the latent vector, and of the key's rotary part."""
    size = modules[f"{path}.kv_b_proj"].weight.shape[1]
    return size, len(modules[f"{path}.{_COMPRESSION}"].weight) - size


def _miniature(modules: ModuleReader, path: str) -> ModuleReader:
    """It has the real heads. The hidden states and both low ranks are NARROW."""
    rows = dict.fromkeys(("q_a_proj", "q_a_layernorm", "kv_a_layernorm", "o_proj"), NARROW)
    rows[_COMPRESSION] = NARROW + _sizes(modules, path)[1]

    def resize(name: str, shape: Shape) -> Shape:
        owner = name.split(".")[-2]
        columns = shape[1:] if owner == "o_proj" else (NARROW,) * len(shape[1:])
        return rows.get(owner, shape[0]), *columns

    small = modules.miniature([path], resize)
    small[path].kv_lora_rank = NARROW
    return small
