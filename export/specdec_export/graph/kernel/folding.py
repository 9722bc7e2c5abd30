"""Folds each norm into the Linear after it, and each residual Add into the Linear before it.

No weights are read between two nodes, so fewer nodes are faster. A Llama layer becomes five: four Linear
nodes and attention.
"""

from collections import Counter

import onnx

from specdec_export.graph.kernel.inputs import LinearInputs


def fold(graph: onnx.GraphProto) -> None:
    consumers = Counter(name for node in graph.node for name in node.input)
    consumers.update(value.name for value in graph.output)
    producers = {name: node for node in graph.node for name in node.output}
    folded: set[str] = set()

    def sole_producer(name: str, kind: str) -> onnx.NodeProto | None:
        """The node of that kind that produces a value, if only one node reads the value."""
        node = producers.get(name)
        return node if node is not None and node.op_type == kind and consumers[name] == 1 else None

    for node in graph.node:
        if node.op_type == "Linear" and (norm := sole_producer(node.input[0], "Norm")):
            x, weight, *bias = norm.input
            node.input[:] = LinearInputs(*node.input)._replace(
                x=x, norm_weight=weight, norm_bias="".join(bias)
            )
            node.attribute.extend(norm.attribute)
            folded.add(norm.name)
        elif node.op_type == "Add" and all(name in producers for name in node.input):  # not a constant
            for result, other in (list(node.input), list(node.input)[::-1]):
                linear = sole_producer(result, "Linear")
                if linear and not (inputs := LinearInputs(*linear.input)).residual:
                    # The Linear moves to the Add's place in the order, where the residual is ready.
                    total, name = node.output[0], node.name
                    node.CopyFrom(linear)
                    node.input[:], node.output[0], linear.name = inputs._replace(residual=other), total, name
                    folded.add(name)
                    break
    for index in reversed(range(len(graph.node))):
        if graph.node[index].name in folded:
            del graph.node[index]
