"""The output folder: a head in the layout of `speculators`, its learning curve, and a run's state."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from specdec_export.train.dspark import BLOCK, LAYERS, DSpark, mask_token
from specdec_export.train.network import NORM_EPSILON, ROPE_THETA, Network
from specdec_export.train.objective import STEPS
from specdec_export.train.target import Target


def describe(
    head: Network, name: str, config: Any, taps: list[int], context: int, size: int
) -> dict[str, Any]:
    """config.json of an EAGLE-3 head for the target `name`, with a vocabulary of `size` tokens."""
    return {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": STEPS}],
            "verifier": {"name_or_path": name, "architectures": config.architectures or []},
        },
        "dtype": "bfloat16",
        "draft_vocab_size": size,
        "eagle_aux_hidden_state_layer_ids": taps,
        "norm_before_residual": True,
        "target_hidden_size": config.hidden_size,
        "tie_word_embeddings": False,
        "transformer_layer_config": {
            "model_type": "llama",
            "vocab_size": config.vocab_size,
            "hidden_size": config.hidden_size,
            "intermediate_size": head.intermediate,
            "hidden_act": "silu",
            "num_hidden_layers": 1,
            "num_attention_heads": head.heads,
            "num_key_value_heads": head.heads,
            "head_dim": config.hidden_size // head.heads,
            "max_position_embeddings": context,
            "rms_norm_eps": NORM_EPSILON,
            "rope_theta": ROPE_THETA,  # for transformers 4
            "rope_parameters": {"rope_type": "default", "rope_theta": ROPE_THETA},
            "tie_word_embeddings": False,
        },
    }


def describe_dspark(
    head: DSpark, name: str, config: Any, taps: list[int], context: int, size: int
) -> dict[str, Any]:
    """The same for a DSpark head."""
    fields = describe(head, name, config, taps, context, size)
    del fields["eagle_aux_hidden_state_layer_ids"], fields["norm_before_residual"]
    fields["speculators_config"]["algorithm"] = "dspark"
    fields["speculators_config"]["proposal_methods"][0]["speculative_tokens"] = BLOCK
    fields["transformer_layer_config"] |= {
        "model_type": "qwen3",
        "num_hidden_layers": LAYERS,
        "attention_bias": True,
    }
    return fields | {
        "architectures": ["DSparkDraftModel"],
        "speculators_model_type": "dspark",
        "aux_hidden_state_layer_ids": taps,
        "block_size": BLOCK,
        "mask_token_id": mask_token(config.vocab_size),
        "sample_from_anchor": True,
        "markov_rank": head.rank,
        "markov_head_type": "vanilla",
        "enable_confidence_head": False,
        "confidence_head_with_markov": False,
    }


def write_head(folder: Path, head: Network, config: dict[str, Any], target: Target, vocabulary: Any) -> None:
    """`vocabulary` is in rising order."""
    published = head.published(target.output_weight[vocabulary], target.embedding)
    tensors = {name: x.to("cpu", torch.bfloat16, copy=True).contiguous() for name, x in published.items()}
    if len(vocabulary) < len(target.output_weight):
        ids = vocabulary.cpu()
        tensors["d2t"] = ids - torch.arange(len(ids))
        tensors["t2d"] = torch.zeros(len(target.output_weight), dtype=torch.bool).index_fill(0, ids, True)
    replace(folder / "model.safetensors", lambda path: save_file(tensors, path, {"format": "pt"}))
    replace(folder / "config.json", lambda path: path.write_text(json.dumps(config, indent=2) + "\n"))


def write_curve(folder: Path, curve: list[dict[str, Any]]) -> None:
    replace(
        folder / "curve.jsonl", lambda path: path.write_text("".join(json.dumps(p) + "\n" for p in curve))
    )


def replace(path: Path, write: Callable[[Path], object]) -> None:
    """A kill leaves the old file or the new one."""
    write(path.with_suffix(".partial"))
    os.replace(path.with_suffix(".partial"), path)
