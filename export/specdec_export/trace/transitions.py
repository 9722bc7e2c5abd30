"""Finds DSpark's Markov head or DFlash 2's selector, and splits it between the graph and the host.

specdec/backend/transitions.py has the arithmetic.
"""

import numpy as np

from specdec.backend.transitions import Tables
from specdec.bundle import TransitionsEntry
from specdec_export.checkpoint.head import HeadCheckpoint
from specdec_export.trace.parts import Array, Linear

_TABLES = {"selector": ("candidate_selector.predecessor_codebook", "candidate_selector.successor_codebook")}
_MARKOV_TABLES = ("markov_head.markov_w1", "markov_head.markov_w2")
_PROJECTIONS = {
    "gated": "head.markov_head.gate_proj",
    "rnn": "head.markov_head.joint_proj",
    "selector": "head.candidate_selector.hidden_projection",
}


def find_projection(checkpoint: HeadCheckpoint) -> Linear | None:
    """What the graph computes: the share of the transitions' one linear layer that reads the hidden state."""
    entry = checkpoint.options.transitions
    if not entry or not entry.width:
        return None
    name = _PROJECTIONS[entry.kind]

    def bias() -> Array:
        return np.asarray(checkpoint.read(f"{name}.bias").numpy())

    shape = (entry.width, checkpoint.config.hidden_size)
    has_bias = f"{name}.bias" in checkpoint.shapes
    return Linear(
        name, "router", None, shape, lambda: _split(checkpoint, entry)[0], bias if has_bias else None
    )


def read_tables(checkpoint: HeadCheckpoint, entry: TransitionsEntry) -> Tables:
    """What the host computes with."""
    names = _TABLES.get(entry.kind, _MARKOV_TABLES)
    predecessors, successors = (checkpoint.read(f"head.{name}.weight").numpy() for name in names)
    gates = _split(checkpoint, entry)[1].T if entry.width else np.zeros((0, 0), np.float32)
    ids = checkpoint.target_ids()
    return Tables(
        predecessors, successors, gates, np.arange(len(successors), dtype=np.int32) if ids is None else ids
    )


def _split(checkpoint: HeadCheckpoint, entry: TransitionsEntry) -> tuple[Array, Array]:
    """The layer's columns that meet the hidden state, and the others."""
    weight, size = (
        checkpoint.read(f"{_PROJECTIONS[entry.kind]}.weight").numpy(),
        checkpoint.config.hidden_size,
    )
    if entry.kind == "rnn":  # it reads its state, the predecessor, and then the hidden state
        return np.ascontiguousarray(weight[:, -size:]), weight[:, :-size]
    return np.ascontiguousarray(weight[:, :size]), weight[:, size:]
