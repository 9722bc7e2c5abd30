"""Makes the built-in operators between ours compute on the null driver, where their own kernels do nothing.

`wrap` turns each such node of a graph into a custom one that carries the original. `register` supplies those
operators, which run ONNX's reference implementation on the null GPU's memory, and are captured like kernels.
So the graph's wiring and our nodes are tested, but not ONNX Runtime's kernels or its fusions of them.
"""

import ctypes
import math
import traceback

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from specdec.backend.kernels import DOMAIN
from specdec.backend.kernels.cuda import ort_api, support
from specdec.backend.kernels.cuda.call import Operator

_MORE_TYPES = {"int64": onnx.TensorProto.INT64, "bool": onnx.TensorProto.BOOL}
_MOST_INPUTS, _MOST_OUTPUTS = 4, 3
_COMPARISONS = {"Equal", "Greater", "GreaterOrEqual", "Less"}
_callbacks = []  # a captured graph holds their addresses


def wrap(path):
    """Rewrites the graph in this file. Returns the kinds of the nodes that it has wrapped."""
    model = onnx.load(path, load_external_data=False)
    graph, wrapped = model.graph, set()
    codes = {port.name: port.type.tensor_type.elem_type for port in graph.input}
    codes |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    types = {name: onnx.helper.tensor_dtype_to_np_dtype(code).name for name, code in codes.items()}
    activations = next(dtype for name, dtype in types.items() if name.startswith("past_blocks."))
    ours = {operator.name: operator.outputs.values() for operator in support.OPERATORS}
    for node in graph.node:
        if node.domain == DOMAIN:
            declared = zip(node.output, ours[node.op_type], strict=True)
            types |= {name: activations if dtype == "T" else dtype for name, dtype in declared}
            continue
        dtype = "bool" if node.op_type in _COMPARISONS else types[node.input[node.op_type == "Where"]]
        if node.op_type == "Cast":
            dtype = onnx.helper.tensor_dtype_to_np_dtype(node.attribute[0].i).name
        types |= dict.fromkeys(node.output, dtype)
        if node.op_type != "Reshape":  # it only copies, which the null driver does
            wrapped.add(node.op_type)
            name, original = f"BuiltIn_{dtype}_{len(node.output)}", node.SerializeToString().hex()
            node.CopyFrom(onnx.helper.make_node(name, node.input, node.output, domain=DOMAIN, node=original))
    onnx.save(model, path)
    return wrapped


def register():
    """From now on, a session on our CUDA kernel can also run wrapped nodes."""
    ort_api.ELEMENT_TYPES |= _MORE_TYPES
    ort_api._TYPE_NAMES |= {code: name for name, code in _MORE_TYPES.items()}
    inputs = {f"input {index}": "weights" for index in range(_MOST_INPUTS)}  # which stands for any type
    for dtype in ort_api.ELEMENT_TYPES:
        for count in range(1, _MOST_OUTPUTS + 1):
            outputs = {f"output {index}": dtype for index in range(count)}
            support.OPERATORS += (
                Operator(f"BuiltIn_{dtype}_{count}", inputs, 1, outputs, {"node": ""}, _plan),
            )


def _plan(call):
    node = onnx.NodeProto.FromString(bytes.fromhex(call.attributes["node"]))
    evaluator = ReferenceEvaluator(node)
    inputs = {name: _view(tensor) for name, tensor in zip(node.input, call.inputs, strict=False)}
    with np.errstate(all="ignore"):  # during a capture, only the shapes mean anything
        results = evaluator.run(None, inputs)
    outputs = [_view(call.output(index, result.shape)) for index, result in enumerate(results)]

    @ctypes.CFUNCTYPE(ctypes.c_int)
    def compute():
        try:
            with np.errstate(all="ignore"):
                for output, result in zip(outputs, evaluator.run(None, inputs), strict=True):
                    output[...] = result
        except Exception:
            traceback.print_exc()
            return 1
        return 0

    _callbacks.append(compute)
    assert ctypes.CDLL("libcudart.so.13").null_enqueue(compute) == 0
    return []


def _view(tensor):
    size = math.prod(tensor.shape) * np.dtype(tensor.dtype).itemsize
    return np.ndarray(tensor.shape, tensor.dtype, (ctypes.c_char * size).from_address(tensor.address))
