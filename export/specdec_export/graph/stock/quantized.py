"""Rewrites an Optimum graph with quantised weights. Only its MatMul nodes change."""

from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from specdec_export.checkpoint.integers import Integers
from specdec_export.checkpoint.model import Checkpoint
from specdec_export.graph.builder import WEIGHTS_FILE, Graph
from specdec_export.graph.weights.blocks import BlockWeights
from specdec_export.plan.builds import Build
from specdec_export.trace.parts import Array, Linear, Role


def write_quantized(stock: Path, folder: Path, build: Build, checkpoint: Checkpoint) -> None:
    model = onnx.load(stock)
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    folder.mkdir(parents=True)
    with (folder / WEIGHTS_FILE).open("wb") as file:
        graph = Graph(file, "float32")
        weights = BlockWeights(graph, build)
        for node in model.graph.node:
            tensor = stored.get(node.input[1]) if node.op_type == "MatMul" else None
            if tensor is None or len(tensor.dims) != 2:
                graph.proto.node.append(node)
                continue
            columns, rows = tensor.dims
            role: Role = "head" if rows == checkpoint.vocab_size else "other"
            graph.scope = f"{node.name}/quantized"
            own = partial(_own_integers, checkpoint, node, tensor)
            linear = Linear(tensor.name, role, None, (rows, columns), partial(_read, tensor), None, own)
            graph.rename(weights.linear(linear, node.input[0]), node.output[0])
        for name in sorted(stored.keys() & _inputs(graph.proto)):
            graph.weight(name, numpy_helper.to_array(stored[name]))
        graph.proto.input.extend(model.graph.input)
        graph.proto.output.extend(model.graph.output)
        graph.save(folder, next(opset.version for opset in model.opset_import if not opset.domain))


def _read(tensor: onnx.TensorProto) -> Array:
    return np.ascontiguousarray(numpy_helper.to_array(tensor).T)


def _own_integers(checkpoint: Checkpoint, node: onnx.NodeProto, tensor: onnx.TensorProto) -> Integers | None:
    """A node's name only hints at its module, so the values must agree too."""
    ending = ".".join(["", *node.name.split("/")[1:-1], "weight"])
    names = [name for name in checkpoint.shapes if f".{name}".endswith(ending)]
    found = checkpoint.integers(names) if len(names) == 1 else None
    return found if found and np.array_equal(found.floats(), _read(tensor)) else None


def _inputs(graph: onnx.GraphProto) -> set[str]:
    """The values that nodes read, in the branches of an If too."""
    branches = [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]
    return {name for node in graph.node for name in node.input}.union(*map(_inputs, branches))
