"""A drafting head's graph, and the features that the target's graph gives it."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from specdec_export.graph.builder import Graph
from specdec_export.graph.operators import Operators
from specdec_export.graph.parts import lower_part
from specdec_export.trace.parts import BlockConvolution, Head, HeadLayer


def add_features(graph: Graph, operators: Operators, head: Head, taps: Sequence[str]) -> None:
    """In the target's graph: project the tapped hidden states, so that a token keeps one vector."""
    graph.scope = "head.features"
    if head.tap_norms:
        taps = [operators.normalize(norm, tap) for norm, tap in zip(head.tap_norms, taps, strict=True)]
    features = graph.op("Concat", *taps, axis=-1)
    if head.input_norm:
        features = operators.normalize(head.input_norm, features)
    if head.fc and head.wiring != "mtp":
        features = operators.linear(head.fc, features)
    if head.wiring == "dflash":
        features = operators.normalize(head.hidden_norm, features)
    graph.output("hidden_states", features, graph.dtype, ["tokens", head.size])


def lower_head(graph: Graph, operators: Operators, head: Head) -> str:
    """The head's own graph, up to the logits, whose name is returned."""
    graph.scope, norm = "head", operators.normalize
    ids = graph.reshape(graph.input("input_ids", np.int32, [1, "tokens"]), -1)
    features = graph.input("features", graph.dtype, ["tokens", head.size])
    vocab_size, is_context, is_mask = head.embedding.shape[0], "", ""

    def reaches(first: int) -> str:
        return graph.reshape(graph.op("Greater", ids, graph.constant(first - 1, np.int32)), -1, 1)

    if head.mask_token is not None:  # the id after two copies of the vocabulary marks a mask
        is_mask = reaches(2 * vocab_size)
        ids = graph.op("Where", graph.reshape(is_mask, -1), graph.constant(head.mask_token, np.int32), ids)
    if head.wiring == "dflash":  # an id in the second copy marks a position of the context
        is_context = reaches(vocab_size)
    if is_context or is_mask:
        ids = graph.op("Min", ids, graph.constant(vocab_size - 1, np.int32))
    if head.mask_features:
        features = graph.op(
            "Where", is_mask, graph.weight_once("head.mask_features", head.mask_features), features
        )
    hidden = embedded = lower_part(graph, operators, head.embedding, ids)
    if head.wiring == "eagle3":
        normed = norm(head.hidden_norm, features)
        hidden = normed if head.norm_before_residual else features
    elif head.fc and head.embedding_norm:
        both = norm(head.embedding_norm, embedded), norm(head.hidden_norm, features)
        hidden = operators.linear(head.fc, graph.op("Concat", *both, axis=-1))

    def attend(layer: HeadLayer, x: str) -> str:
        if is_context:  # the context's keys and values come from its features, in every layer
            x = graph.op("Where", is_context, features, x)
        return lower_part(graph, operators, layer.attention, x)

    convolved = partial(_convolved, graph, operators, is_mask)
    for layer in head.layers:
        graph.scope = layer.name
        if head.wiring == "eagle3" and layer is head.layers[0]:
            inputs = graph.op("Concat", norm(layer.attention_norm, embedded), normed, axis=-1)
        else:
            inputs = norm(layer.attention_norm, hidden)
        attended = convolved(layer.attention_convolution, partial(attend, layer), inputs)
        inputs, hidden = operators.add_and_normalize(layer.mlp_norm, hidden, attended)
        mixed = convolved(layer.mlp_convolution, partial(lower_part, graph, operators, layer.mlp), inputs)
        hidden = graph.op("Add", hidden, mixed)

    graph.scope = "head"
    final = norm(head.norm, hidden)
    logits = lower_part(graph, operators, head.lm_head, final)
    if head.logit_scale != 1:
        logits = graph.op("Mul", logits, graph.constant(head.logit_scale, np.float32))
    if head.logit_cap:
        cap = graph.constant(head.logit_cap, np.float32)
        logits = graph.op("Mul", graph.op("Tanh", graph.op("Div", logits, cap)), cap)
    if projection := head.transition_projection:
        projected = operators.logits(projection, final, graph.input("logit_index", np.int32, ["wanted"]))
        graph.output("transition_inputs", projected, np.float32, ["wanted", projection.shape[0]])
    if not (is_context or is_mask):  # it drafts step by step
        graph.output(
            "hidden_states", final if head.norm_output else hidden, graph.dtype, ["tokens", head.size]
        )
    return logits


def _convolved(
    graph: Graph,
    operators: Operators,
    is_mask: str,
    part: BlockConvolution | None,
    sublayer: Callable[[str], str],
    x: str,
) -> str:
    """The sublayer between its two convolutions, if it has any."""
    if part is None:
        return sublayer(x)
    kernels = part.kernels().astype(graph.dtype)
    size = kernels.shape[-1]
    groups = size // part.group_size
    changes = graph.reshape(operators.linear(part.projection, x), -1, 2 * part.taps * groups, 1)

    def convolve(side: int, values: str) -> str:
        total = ""
        for tap in range(part.taps):
            if tap:  # a mask follows a token of its own block, and a block's first token follows none
                padded = graph.op("Concat", graph.constant(np.zeros((1, size)), graph.dtype), values, axis=0)
                values = graph.op(
                    "Where", is_mask, graph.slice(padded, 0, -1, axis=0), graph.constant(0, graph.dtype)
                )
            first = (side * part.taps + tap) * groups
            base = graph.weight(f"{part.name}.kernel", kernels[side, tap].reshape(groups, -1))
            kernel = graph.op("Add", graph.slice(changes, first, first + groups, axis=1), base)
            term = graph.op("Mul", values, graph.reshape(kernel, -1, size))
            total = graph.op("Add", total, term) if total else term
        return total

    return convolve(1, sublayer(convolve(0, x)))
