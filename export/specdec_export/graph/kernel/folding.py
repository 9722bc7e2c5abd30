"""Folds each norm into the products after it, and each constant factor and residual into the one before it.

No weights are read between two nodes, so fewer nodes are faster. A Llama layer becomes five: four Linear
nodes and attention. So does a layer with experts, where a router and an Experts node replace the MLP.
"""

from collections import defaultdict
from collections.abc import Callable

import onnx
from onnx import helper, numpy_helper

from specdec_export.graph.kernel.inputs import ExpertsInputs, LinearInputs

_PRODUCTS: dict[str, type[LinearInputs] | type[ExpertsInputs]] = {
    "Linear": LinearInputs,
    "Logits": LinearInputs,
    "Experts": ExpertsInputs,
}

TakesNorm = Callable[[onnx.NodeProto, onnx.NodeProto], bool]
"""Whether a product can compute a norm."""


def fold(graph: onnx.GraphProto, takes_norm: TakesNorm = lambda product, norm: True) -> None:
    folded = _fold_norms(graph, takes_norm) | _fold_results(graph)
    for index in reversed(range(len(graph.node))):
        if graph.node[index].name in folded:
            del graph.node[index]
    read = _readers(graph)
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in read:  # a folded factor, of which ONNX Runtime would warn
            del graph.initializer[index]


def _fold_norms(graph: onnx.GraphProto, takes_norm: TakesNorm) -> set[str]:
    """A norm that only products read is computed by each of them. Returns the names of the spare nodes."""
    readers, folded = _readers(graph), set()
    for norm in graph.node:
        uses = readers[norm.output[0]] if norm.op_type == "Norm" else []
        only_products = all(node.op_type in _PRODUCTS and place == 0 for node, place in uses)
        if uses and only_products and all(takes_norm(node, norm) for node, _ in uses):
            x, weight, *bias = norm.input
            for node, _ in uses:
                _set_inputs(node, _inputs(node)._replace(x=x, norm_weight=weight, norm_bias="".join(bias)))
                node.attribute.extend(norm.attribute)
            folded.add(norm.name)
    return folded


def _fold_results(graph: onnx.GraphProto) -> set[str]:
    """A product takes over a Mul by a constant, and then an Add. Returns the names of the spare nodes."""
    readers, folded = _readers(graph), set()
    producers = {name: node for node in graph.node for name in node.output}
    constants = {tensor.name for tensor in graph.initializer}
    scalars = {t.name: float(numpy_helper.to_array(t)) for t in graph.initializer if not t.dims}
    for node in graph.node:
        if node.op_type not in ("Add", "Mul"):
            continue
        for result, other in (list(node.input), list(node.input)[::-1]):
            product = producers.get(result)
            if product is None or product.op_type not in _PRODUCTS or len(readers[result]) > 1:
                continue
            if (inputs := _inputs(product)).residual:
                continue
            if node.op_type == "Add" and other not in constants:
                _set_inputs(product, inputs._replace(residual=other))
            elif node.op_type == "Mul" and scalars.get(other) and not _is_scaled(product):
                product.attribute.append(helper.make_attribute("scale", scalars[other]))
            else:
                continue
            # The product moves to this node's place in the order, where the residual is ready.
            output, name = node.output[0], node.name
            node.CopyFrom(product)
            node.output[0], product.name = output, name
            folded.add(name)
            break
    return folded


def _inputs(product: onnx.NodeProto) -> LinearInputs | ExpertsInputs:
    return _PRODUCTS[product.op_type](*product.input)


def _set_inputs(product: onnx.NodeProto, inputs: LinearInputs | ExpertsInputs) -> None:
    """Without those left out at the end, which CUDA's operators and older releases may not know."""
    product.input[:] = inputs
    while not product.input[-1]:
        del product.input[-1]


def _is_scaled(product: onnx.NodeProto) -> bool:
    return any(attribute.name == "scale" for attribute in product.attribute)


def _readers(graph: onnx.GraphProto) -> dict[str, list[tuple[onnx.NodeProto, int]]]:
    """The nodes that read each value, and as which input. An empty node stands for the graph's caller."""
    readers = defaultdict(list)
    for node in (*graph.node, onnx.NodeProto(input=[value.name for value in graph.output])):
        for place, name in enumerate(node.input):
            readers[name].append((node, place))
    return readers
