"""Small random heads in their authors' layouts, and a record of what a head drafts inside the engine."""

import json
from typing import NamedTuple

import numpy as np

import tiny
from scripted import generous_methods
from specdec.speculation.drafters.head import HeadDrafter
from specdec.speculation.planner import Planner

DEPTH, SIZE, DRAFT_VOCAB, MASK = 4, 64, 64, 5
TARGET_IDS = 3 + 7 * np.arange(DRAFT_VOCAB)
FEW_TOKENS = {"logit_bias": dict.fromkeys(TARGET_IDS[:4].tolist(), 100)}
"""With only these tokens to choose from, even a random head is often right."""
LAYERS = {
    "hidden_size": SIZE,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": tiny.VOCAB_SIZE,
    "max_position_embeddings": tiny.CONTEXT,
    "rope_theta": 500.0,  # not the target's, whose tables have the same name and shape
}


def target(folder, **fields):
    return tiny.checkpoint(folder, **({"num_hidden_layers": DEPTH} | fields))


def layer_shapes(prefix, inputs=SIZE, qk_norm=False):
    shapes = {f"self_attn.{name}_proj": (rows, inputs) for name, rows in (("q", 64), ("k", 32), ("v", 32))}
    shapes |= {"self_attn.o_proj": (SIZE, 64), "mlp.down_proj": (SIZE, 128)}
    shapes |= {"mlp.gate_proj": (128, SIZE), "mlp.up_proj": (128, SIZE)}
    shapes |= {"input_layernorm": (SIZE,), "post_attention_layernorm": (SIZE,)}
    shapes |= {"self_attn.q_norm": (16,), "self_attn.k_norm": (16,)} if qk_norm else {}
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def random_weights(shapes):
    rng = np.random.default_rng(3)
    return {
        f"{name}.weight": ((len(shape) == 1) + 0.15 * rng.normal(size=shape)).astype(np.float32)
        for name, shape in shapes.items()
    }


def save(folder, config, tensors):
    from safetensors.numpy import save_file

    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def _few_tokens():
    return {
        "d2t": TARGET_IDS - np.arange(DRAFT_VOCAB),
        "t2d": np.isin(np.arange(tiny.VOCAB_SIZE), TARGET_IDS),
    }


def eagle3(folder, **fields):
    shapes = layer_shapes("midlayer", 2 * SIZE) | {"midlayer.hidden_norm": (SIZE,), "norm": (SIZE,)}
    shapes |= {"fc": (SIZE, 3 * SIZE), "lm_head": (DRAFT_VOCAB, SIZE)}
    config = {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "num_hidden_layers": 1}
    config |= LAYERS | {"draft_vocab_size": DRAFT_VOCAB}
    return save(folder, config | fields, random_weights(shapes) | _few_tokens())


def dflash(folder, **fields):
    shapes = layer_shapes("layers.0", qk_norm=True) | layer_shapes("layers.1", qk_norm=True)
    shapes |= {"fc": (SIZE, 2 * SIZE), "hidden_norm": (SIZE,), "norm": (SIZE,)}
    config = {"architectures": ["DFlashDraftModel"], "model_type": "qwen3", "num_hidden_layers": 2}
    config |= LAYERS | {"block_size": 5, "num_target_layers": DEPTH}
    config |= {"dflash_config": {"mask_token_id": MASK, "target_layer_ids": [0, 2]}}
    return save(folder, config | fields, random_weights(shapes))


def glm_with_mtp(folder):
    """A GLM-4.5 whose last layer is a multi-token-prediction head."""
    from safetensors.numpy import load_file

    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 16}
    folder = tiny.checkpoint(folder, "glm4_moe", **experts)
    stored, last = load_file(folder / "model.safetensors"), "model.layers.2"
    layer = {
        key.replace("layers.1", "layers.2"): value for key, value in stored.items() if "layers.1." in key
    }
    own = {"eh_proj": (64, 128), "enorm": (64,), "hnorm": (64,), "shared_head.norm": (64,)}
    copies = {
        "embed_tokens": stored["model.embed_tokens.weight"],
        "shared_head.head": stored["lm_head.weight"],
    }
    add_tensors(
        folder,
        layer
        | random_weights({f"{last}.{name}": shape for name, shape in own.items()})
        | {f"{last}.{name}.weight": value for name, value in copies.items()},
    )
    return folder


def add_tensors(folder, tensors):
    from safetensors.numpy import load_file, save_file

    path = folder / "model.safetensors"
    save_file(load_file(path) | tensors, path, {"format": "pt"})


class Heard(NamedTuple):
    """What one pass of a head scored for one sequence."""

    text: list[int]
    drafted: list[int]
    logits: np.ndarray
    best: list[int]


def listen(monkeypatch):
    """From now on a head drafts a tree three tokens deep, whatever it costs. Returns a record."""
    heard = []
    run = HeadDrafter.run

    def record(self, inputs, *arguments):
        (scores,) = run(self, inputs, *arguments)
        sequences = {state.table.slot: sequence for sequence, state in self._states.items()}
        first = 0
        for item in inputs:
            positions = range(first, first + item.num_logits)
            first = positions.stop
            if positions:
                text = list(sequences[item.slot].tokens)
                drafted = self.cache.tables[item.slot].tokens[len(text) - 1 :]
                logits = np.array([scores.logits(index) for index in positions])
                heard.append(Heard(text, drafted, logits, scores.top_ids[positions, 0].tolist()))
        return [scores]

    monkeypatch.setattr(HeadDrafter, "run", record)
    for name, value in generous_methods(depth=3).items():
        monkeypatch.setattr(Planner, name, value)
    return heard
