"""A drafting head's graph, and the features that the target's graph gives it."""

from collections.abc import Sequence

import numpy as np

from specdec_export.graph.builder import Graph
from specdec_export.graph.operators import Operators
from specdec_export.graph.parts import lower_part
from specdec_export.trace.parts import Head


def add_features(graph: Graph, operators: Operators, head: Head, taps: Sequence[str]) -> None:
    """In the target's graph: project the tapped hidden states, so that a token keeps one vector."""
    graph.scope = "head.features"
    if head.tap_norms:
        taps = [operators.normalize(norm, tap) for norm, tap in zip(head.tap_norms, taps, strict=True)]
    features = graph.op("Concat", *taps, axis=-1)
    if head.input_norm:
        features = operators.normalize(head.input_norm, features)
    if head.fc and head.kind != "mtp":
        features = operators.linear(head.fc, features)
    if head.kind == "dflash":
        features = operators.normalize(head.hidden_norm, features)
    graph.output("hidden_states", features, graph.dtype, ["tokens", head.size])


def lower_head(graph: Graph, operators: Operators, head: Head) -> str:
    """The head's own graph, up to the logits, whose name is returned."""
    graph.scope, norm = "head", operators.normalize
    ids = graph.reshape(graph.input("input_ids", np.int32, [1, "tokens"]), -1)
    features = graph.input("features", graph.dtype, ["tokens", head.size])
    if head.kind == "dflash":  # an id past the vocabulary marks a position of the context
        last_id = graph.constant(head.embedding.shape[0] - 1, np.int32)
        is_context = graph.reshape(graph.op("Greater", ids, last_id), -1, 1)
        ids = graph.op("Min", ids, last_id)
    hidden = embedded = lower_part(graph, operators, head.embedding, ids)
    if head.kind == "eagle3":
        normed = norm(head.hidden_norm, features)
        hidden = normed if head.norm_before_residual else features
    elif head.fc and head.embedding_norm:
        both = norm(head.embedding_norm, embedded), norm(head.hidden_norm, features)
        hidden = operators.linear(head.fc, graph.op("Concat", *both, axis=-1))

    for layer in head.layers:
        graph.scope = layer.name
        if head.kind == "eagle3" and layer is head.layers[0]:
            inputs = graph.op("Concat", norm(layer.attention_norm, embedded), normed, axis=-1)
        else:
            inputs = norm(layer.attention_norm, hidden)
        if head.kind == "dflash":  # the context's keys and values come from its features, in every layer
            inputs = graph.op("Where", is_context, features, inputs)
        attended = lower_part(graph, operators, layer.attention, inputs)
        inputs, hidden = operators.add_and_normalize(layer.mlp_norm, hidden, attended)
        hidden = graph.op("Add", hidden, lower_part(graph, operators, layer.mlp, inputs))

    graph.scope = "head"
    final = norm(head.norm, hidden)
    logits = lower_part(graph, operators, head.lm_head, final)
    if head.logit_scale != 1:
        logits = graph.op("Mul", logits, graph.constant(head.logit_scale, np.float32))
    if head.logit_cap:
        cap = graph.constant(head.logit_cap, np.float32)
        logits = graph.op("Mul", graph.op("Tanh", graph.op("Div", logits, cap)), cap)
    if head.kind != "dflash":
        graph.output(
            "hidden_states", final if head.norm_output else hidden, graph.dtype, ["tokens", head.size]
        )
    return logits
