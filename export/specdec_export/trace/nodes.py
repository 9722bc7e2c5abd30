"""Picks the nodes of a trace that compute the logits."""

import onnx

NO_OPS = {"Cast", "Identity", "Reshape"}
"""Between the parts, these only restate the shape or the type that a value already has."""


def data_inputs(node: onnx.NodeProto) -> list[str]:
    """The inputs of a node, without the shape that a Reshape takes."""
    return list(node.input[:1] if node.op_type in NO_OPS else node.input)


def live_nodes(traced: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The nodes whose values reach the logits, in order. That leaves out all arithmetic on shapes."""
    needed, nodes = {traced.output[0].name}, []
    for node in reversed(traced.node):
        if needed.intersection(node.output):
            needed.update(data_inputs(node))
            nodes.append(node)
    return nodes[::-1]
