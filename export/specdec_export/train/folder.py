"""The output folder: a head in the layout of `speculators`, its learning curve, and a run's state."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from specdec_export.train.head import NORM_EPSILON, ROPE_THETA, Head
from specdec_export.train.objective import STEPS
from specdec_export.train.target import Target


def describe(head: Head, name: str, config: Any, taps: list[int], context: int, size: int) -> dict[str, Any]:
    """config.json of a head for the target `name`, with a vocabulary of `size` tokens."""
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


def write_head(folder: Path, head: Head, config: dict[str, Any], target: Target, vocabulary: Any) -> None:
    """`vocabulary` is in rising order."""
    tensors = head.published(target.output_weight[vocabulary])
    # Given no embedding, `speculators` 0.9 drafts from uninitialised memory, with no error.
    tensors["embed_tokens.weight"] = target.embedding.to("cpu", torch.bfloat16)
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
