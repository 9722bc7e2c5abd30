"""Folds each norm into the product after it, and each residual into the product before it.

Memory stands idle between two nodes, so a Llama layer is best as five: four products and attention.
"""

from collections import Counter

import onnx

from specdec_export.kernel.inputs import LinearInputs


def fold(graph: onnx.GraphProto) -> None:
    readers = Counter(name for node in graph.node for name in node.input)
    readers.update(value.name for value in graph.output)
    makers = {name: node for node in graph.node for name in node.output}
    folded: set[str] = set()

    def sole_source(name: str, kind: str) -> onnx.NodeProto | None:
        """The node of that kind that makes a value, if only one node reads the value."""
        maker = makers.get(name)
        return maker if maker is not None and maker.op_type == kind and readers[name] == 1 else None

    for node in graph.node:
        if node.op_type == "Linear" and (norm := sole_source(node.input[0], "Norm")):
            x, weight, *bias = norm.input
            node.input[:] = LinearInputs(*node.input)._replace(
                x=x, norm_weight=weight, norm_bias="".join(bias)
            )
            node.attribute.extend(norm.attribute)
            folded.add(norm.name)
        elif node.op_type == "Add" and all(name in makers for name in node.input):  # not a constant
            for result, other in (list(node.input), list(node.input)[::-1]):
                linear = sole_source(result, "Linear")
                if linear and not (inputs := LinearInputs(*linear.input)).residual:
                    # The product takes the sum's place, where both its inputs are ready.
                    total, name = node.output[0], node.name
                    node.CopyFrom(linear)
                    node.input[:], node.output[0], linear.name = inputs._replace(residual=other), total, name
                    folded.add(name)
                    break
    for index in reversed(range(len(graph.node))):
        if graph.node[index].name in folded:
            del graph.node[index]
