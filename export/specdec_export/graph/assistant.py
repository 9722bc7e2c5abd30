"""The graph of Gemma 4's assistant, and the features that the target's graph gives it.

An assistant attends to the target's keys and values, while an attention operator reads only a cache that it
writes itself. So a position's features carry that position's keys and values, and the assistant files them in
a cache of its own. Every step of a draft runs at the position of the newest of them, and passes them on.
"""

from collections.abc import Sequence

import numpy as np

from specdec_export.graph.builder import Graph
from specdec_export.graph.operators import Operators
from specdec_export.graph.parts import lower_part
from specdec_export.trace.parts import Assistant, AssistantLayer, Clusters


def add_assistant_features(graph: Graph, head: Assistant, taps: Sequence[str]) -> None:
    """In the target's graph: its last hidden state, and the keys and values as they are projected."""
    graph.scope = "head.features"
    entries = [
        graph.slice(graph.projections[source.layer], source.sizes[0], sum(source.sizes))
        for source in head.sources
    ]
    features = graph.op("Concat", *taps, *entries, axis=-1)
    graph.output("hidden_states", features, graph.dtype, ["tokens", head.size])


def lower_assistant(graph: Graph, operators: Operators, head: Assistant) -> str:
    """The head's own graph, up to the logits, whose name is returned."""
    graph.scope, norm = "head", operators.normalize
    ids = graph.reshape(graph.input("input_ids", np.int32, [1, "tokens"]), -1)
    features = graph.input("features", graph.dtype, ["tokens", head.size])
    state, *entries = graph.split(features, *head.feature_sizes)
    both = graph.op("Concat", lower_part(graph, operators, head.embedding, ids), state, axis=-1)
    hidden = operators.linear(head.pre_projection, both)

    for layer in head.layers:
        graph.scope = layer.name
        qkv = _query(graph, operators, layer, norm(layer.attention_norm, hidden))
        if layer.attention.shares is None:
            qkv = graph.op("Concat", qkv, entries[layer.source], axis=-1)
        attended = operators.linear(layer.attention.out, operators.attend(layer.attention, qkv))
        inputs, hidden = operators.add_and_normalize(
            layer.mlp_norm, hidden, norm(layer.attended_norm, attended)
        )
        hidden = graph.op(
            "Add", hidden, norm(layer.mixed_norm, lower_part(graph, operators, layer.mlp, inputs))
        )
        hidden = graph.op("Mul", hidden, graph.constant(layer.scale, graph.dtype))

    graph.scope = "head"
    final = norm(head.norm, hidden)
    following = graph.op("Concat", operators.linear(head.post_projection, final), *entries, axis=-1)
    graph.output("hidden_states", following, graph.dtype, ["tokens", head.size])
    logits = lower_part(graph, operators, head.lm_head, final)
    return (
        graph.op("Min", logits, _ceilings(graph, operators, head.clusters, final))
        if head.clusters
        else logits
    )


def _query(graph: Graph, operators: Operators, layer: AssistantLayer, x: str) -> str:
    """The query stands one position after the newest key. So it turns once here, and then in attention."""
    attention = layer.attention
    assert attention.rotary and attention.rotary.size == attention.head_size  # as all of Gemma 4's are
    cos, sin = (table[1] for table in attention.rotary.tables())
    length = np.hypot(cos, sin)  # the tables may hold a scale, which attention applies itself
    query = graph.reshape(operators.linear(attention.qkv, x), -1, attention.head_size)
    query = operators.normalize(layer.query_norm, query)
    low, high = graph.split(query, len(cos), len(cos))
    swapped = graph.op("Concat", high, low, axis=-1)
    kept = graph.op("Mul", query, graph.constant(np.tile(cos / length, 2), graph.dtype))
    turned = graph.op("Mul", swapped, graph.constant(np.append(-sin / length, sin / length), graph.dtype))
    return graph.reshape(graph.op("Add", kept, turned), -1, attention.sizes[0])


def _ceilings(graph: Graph, operators: Operators, clusters: Clusters, final: str) -> str:
    """[R, vocabulary]: a bound on each logit, which excludes the tokens outside the chosen clusters."""
    scores = operators.logits(clusters.centroids, final, graph.input("logit_index", np.int32, ["wanted"]))
    top, _ = graph.ops("TopK", scores, graph.constant([clusters.chosen]), outputs=[True, True], axis=-1)
    is_excluded = graph.op("Less", scores, graph.slice(top, clusters.chosen - 1, clusters.chosen))
    bounds = (graph.constant(bound, np.float32) for bound in (clusters.excluded, np.inf))
    of_tokens = graph.weight("head.clusters", clusters.of_tokens)
    return graph.op("Gather", graph.op("Where", is_excluded, *bounds), of_tokens, axis=1)
