"""Small random heads in their authors' layouts, and a record of what a head drafts inside the engine."""

import json
from typing import NamedTuple

import numpy as np

import tiny
from once import made_once
from scripted import generous_methods
from specdec.speculation.drafters import head as head_drafters
from specdec.speculation.drafters.head import HeadDrafter
from specdec.speculation.planner import Planner

DEPTH, SIZE, DRAFT_VOCAB, MASK = 4, 64, 64, 5
RANK = 8
BLOCK_OPTIONS = {"mask_token_id": MASK, "target_layer_ids": [0, 2]}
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
    config |= {"dflash_config": BLOCK_OPTIONS}
    return save(folder, config | fields, random_weights(shapes))


def _with_more(folder, config, shapes, **tensors):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    add_tensors(folder, random_weights(shapes) | tensors)
    return folder


def _random(*shape):
    return np.random.default_rng(shape).normal(scale=0.5, size=shape).astype(np.float32)


def dspark(folder, **fields):
    """In SpecForge's layout, with a recurrent Markov head."""
    options = {"projector_type": "dspark", "markov_rank": RANK, "markov_head_type": "rnn"}
    config = {"architectures": ["DSparkDraftModel"], "dflash_config": BLOCK_OPTIONS | options}
    shapes = {f"markov_head.markov_w{index}": (tiny.VOCAB_SIZE, RANK) for index in (1, 2)}
    shapes |= {"markov_head.joint_proj": (3 * RANK, 2 * RANK + SIZE), "confidence_head.proj": (1, SIZE)}
    bias = {"markov_head.joint_proj.bias": _random(3 * RANK)}
    return _with_more(dflash(folder), config | fields, shapes, **bias)


def dflash2(folder, **fields):
    options = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": RANK, "selector_top_k": 64}
    config = {"architectures": ["DFlash2DraftModel"], "dflash_config": BLOCK_OPTIONS | options}
    config |= {
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 12,
        "is_causal": False,
    }
    paths = [f"layers.{layer}.{name}_conv" for layer in (0, 1) for name in ("attention", "mlp")]
    shapes = {"candidate_selector.hidden_projection": (RANK, SIZE)}
    # As trained ones, the kernels lie near the identity. Others would magnify the rounding of fp16.
    identity = np.array([[1], [0]], np.float32)
    tensors = {f"{path}.base_kernel": identity + 0.4 * _random(2, 2, SIZE) for path in paths}
    tensors |= {f"{path}.kernel_projection.weight": 0.05 * _random(16, SIZE) for path in paths}
    codebook = _random(tiny.VOCAB_SIZE, RANK)
    tensors["candidate_selector.predecessor_codebook"] = codebook
    tensors["candidate_selector.successor_codebook"] = codebook[::-1].copy()
    return _with_more(dflash(folder), config | fields, shapes, **tensors)


def peagle(folder, **fields):
    config = {"ptd_token_id": MASK} | fields
    return _with_more(eagle3(folder), config, {}, mask_hidden=_random(1, 1, 3 * SIZE))


def silence_layers(folder):
    """From now on the layers of this model or head add nothing, and its final norm has no gain."""
    from safetensors.numpy import load_file

    stored = load_file(folder / "model.safetensors")
    silent = {key: 0 * value for key, value in stored.items() if "o_proj" in key or "down_proj" in key}
    norms = {key: np.ones_like(stored[key]) for key in ("norm.weight", "model.norm.weight") if key in stored}
    add_tensors(folder, silent | norms)
    return folder


def markov_twin(folder, silent_target):
    """A DSpark head whose block scores every token alike, and whose Markov head has the target's logits."""
    from safetensors.numpy import load_file

    stored = load_file(silent_target / "model.safetensors")
    table = stored["model.embed_tokens.weight"]
    tensors = {
        "norm.weight": np.zeros(SIZE, np.float32),
        "markov_head.markov_w1.weight": table / np.sqrt(np.mean(table**2, axis=1, keepdims=True) + 1e-6),
        "markov_head.markov_w2.weight": stored["lm_head.weight"],
    }
    options = BLOCK_OPTIONS | {"projector_type": "dspark", "markov_rank": SIZE}
    return _with_more(dflash(folder), {"dflash_config": options}, {}, **tensors)


def glm_with_mtp(folder):
    """A GLM-4.5 whose last layer is a multi-token-prediction head."""
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 16}
    return with_mtp(tiny.checkpoint(folder, "glm4_moe", **experts))


def with_mtp(folder):
    """Gives a checkpoint of two layers a third, as GLM and DeepSeek store their prediction layer."""
    from safetensors.numpy import load_file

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
                state = self._states[sequences[item.slot]]
                drafted = state.drafted or state.table.tokens[len(text) - 1 :]
                logits = np.array([scores.logits(index) for index in positions])
                heard.append(Heard(text, drafted, logits, scores.top_ids[positions, 0].tolist()))
        return [scores]

    monkeypatch.setattr(HeadDrafter, "run", record)
    for name, value in generous_methods(depth=3).items():
        monkeypatch.setattr(Planner, name, value)
    return heard


def listen_to_transitions(monkeypatch):
    """A record of each position that a block head rescored, after the draft tokens that it was given."""
    heard = []
    conditioned = head_drafters._conditioned

    def recording(block, sequence, length):
        def record(path):
            scores = block(path)
            heard.append(
                Heard(list(sequence.tokens), path[1:], scores.logits(0), scores.top_ids[0, :1].tolist())
            )
            return scores

        return conditioned(record, sequence, length)

    monkeypatch.setattr(head_drafters, "_conditioned", recording)
    return heard


def bundle(tmp_path_factory, kind):
    """`target` with the head that the function `kind` of this module saves, exported once in a test run."""
    from specdec_export import export_bundle

    def export(folder):
        head = globals()[kind](folder / "head")
        export_bundle(
            target(folder / "target"), folder / "bundle", draft=head, providers="cpu", precision="fp32"
        )

    return made_once(tmp_path_factory, f"head-{kind}", export) / "bundle"
