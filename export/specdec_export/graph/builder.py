"""Writes an ONNX graph node by node. Weights go to disk as they come, so no whole model is in memory."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike, NDArray
from onnx import helper, numpy_helper

from specdec_export.plan.builds import FloatName

GRAPH_FILE = "model.onnx"
HEAD_FILE = "head.onnx"
WEIGHTS_FILE = "model.onnx.data"
OPSET = 20
CONTRIB = "com.microsoft"

_IR_VERSION = 10
_ALIGNMENT = 4096  # lets ONNX Runtime map a weight instead of copying it
_INLINE_BYTES = 1024  # shape inference reads only tensors that lie in the graph's own file
_DTYPES: dict[FloatName, Any] = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}

Shape = Sequence[int | str]


class Graph:
    """A graph under construction. Values are their names; "" is an optional input left out."""

    def __init__(self, weights: BinaryIO, dtype: FloatName, lender: "Graph | None" = None) -> None:
        """A weight that `lender` has stored in the same file, equal and of one name, is not stored again."""
        self._lent = {tensor.name: tensor for tensor in lender.proto.initializer} if lender else {}
        self.dtype: np.dtype[Any] = np.dtype(_DTYPES[dtype])
        """The type of the activations."""
        self.scope = ""
        """Goes before the names of new nodes, so that a profile says which layer is which."""
        self.proto: onnx.GraphProto = onnx.GraphProto(name="decoder")
        self.extra_graphs: dict[str, onnx.GraphProto] = {}
        """Further graphs over the same weights, by the name of their file."""
        self.replacements: set[str] = set()
        """The names of the nodes that `replace` added."""
        self.projections: dict[int, str] = {}
        """By attention layer: its query, key and value, side by side."""
        self.functions: list[onnx.FunctionProto] = []
        self._weights = weights
        self._names: Counter[str] = Counter()
        self._constants: dict[tuple[object, ...], str] = {}
        self._stored_once: dict[str, str] = {}

    def input(self, name: str, dtype: DTypeLike, shape: Shape) -> str:
        """Declare an input on its first use, so that a graph has none that it does not read."""
        if all(value.name != name for value in self.proto.input):
            self.proto.input.append(_declare(name, dtype, shape))
        return name

    def output(self, name: str, value: str, dtype: DTypeLike, shape: Shape) -> str:
        self.rename(value, name)
        self.proto.output.append(_declare(name, dtype, shape))
        return name

    def rename(self, value: str, name: str) -> None:
        for node in reversed(self.proto.node):
            node.input[:] = [name if read == value else read for read in node.input]
            if value in node.output:
                node.output[list(node.output).index(value)] = name
                if node.name not in self.replacements:
                    return
        raise KeyError(value)

    def op(self, kind: str, *inputs: str, domain: str = "", **attributes: Any) -> str:
        """Add a node with one output. Attributes that are None are left out."""
        return self.ops(kind, *inputs, outputs=[True], domain=domain, **attributes)[0]

    def ops(
        self, kind: str, *inputs: str, outputs: Sequence[bool], domain: str = "", **attributes: Any
    ) -> list[str]:
        """Add a node, and return those of its outputs that are marked True."""
        name = self._unique(f"{self.scope}/{kind}")
        names = [f"{name}:{i}" if used else "" for i, used in enumerate(outputs)]
        given = list(inputs)
        while given and not given[-1]:
            given.pop()
        self.proto.node.append(helper.make_node(kind, given, names, name, domain=domain, **attributes))
        return [name for name in names if name]

    def replace(self, values: Sequence[str], kind: str, *inputs: str, **options: Any) -> None:
        """Add a node that computes `values` again, as its first outputs. `options` are those of `ops`.

        It is for one of the `extra_graphs`, and the caller takes it out of `proto` before saving.
        """
        options.setdefault("outputs", [True] * len(values))
        self.ops(kind, *inputs, **options)
        node = self.proto.node[-1]
        node.output[: len(values)] = values
        self.replacements.add(node.name)

    def weight(self, name: str, array: NDArray[Any]) -> str:
        """Store an array as it is. The caller chooses its type: `array.astype(graph.dtype)` for floats."""
        if array.nbytes > _INLINE_BYTES and name in self._lent and self._holds(self._lent[name], array):
            if not self._names[name]:
                self._unique(name)
                self.proto.initializer.append(self._lent[name])
            return name
        if array.nbytes > _INLINE_BYTES:
            return self.weight_in_pieces(name, [array])
        name = self._unique(name)
        self.proto.initializer.append(numpy_helper.from_array(array, name))
        return name

    def weight_once(self, name: str, read: Callable[[], NDArray[Any]]) -> str:
        """Store what `read` gives in the type of the activations, unless an earlier call stored that name."""
        if name not in self._stored_once:
            self._stored_once[name] = self.weight(name, read().astype(self.dtype, order="C", copy=False))
        return self._stored_once[name]

    def weight_in_pieces(self, name: str, pieces: Iterable[NDArray[Any]]) -> str:
        """Store arrays as one, joined along their first axis. Each is written before the next is made."""
        self._weights.write(bytes(-self._weights.tell() % _ALIGNMENT))
        offset, rows = self._weights.tell(), 0
        for piece in pieces:
            self._weights.write(np.ascontiguousarray(piece).view(np.uint8).data)
            rows += len(piece)
        name, shape = self._unique(name), (rows, *piece.shape[1:])
        tensor = self.proto.initializer.add(name=name, dims=shape, data_type=_onnx_type(piece.dtype))
        tensor.data_location = onnx.TensorProto.EXTERNAL
        place = {"location": WEIGHTS_FILE, "offset": offset, "length": self._weights.tell() - offset}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        return name

    def constant(self, values: ArrayLike, dtype: DTypeLike = np.int64) -> str:
        """A small tensor, stored once however often it is asked for."""
        array = np.asarray(values).astype(dtype)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self.weight("constant", array)
        return self._constants[key]

    def reshape(self, value: str, *shape: int) -> str:
        return self.op("Reshape", value, self.constant(shape))

    def split(self, value: str, *sizes: int) -> list[str]:
        """Split along the last axis."""
        return self.ops("Split", value, self.constant(sizes), outputs=[True] * len(sizes), axis=-1)

    def slice(self, value: str, start: int, stop: int, axis: int = -1) -> str:
        return self.op("Slice", value, *(self.constant([number]) for number in (start, stop, axis)))

    def cast(self, value: str, source: DTypeLike, to: DTypeLike) -> str:
        return value if np.dtype(source) == np.dtype(to) else self.op("Cast", value, to=_onnx_type(to))

    def save(self, folder: Path, opset: int = OPSET, name: str = GRAPH_FILE) -> None:
        for file, proto in ({name: self.proto} | self.extra_graphs).items():
            called = {(node.domain, node.op_type, node.overload) for node in proto.node}
            functions = [each for each in self.functions if (each.domain, each.name, each.overload) in called]
            nodes = [*proto.node, *(node for function in functions for node in function.node)]
            model = helper.make_model(
                proto,
                opset_imports=opsets_of(nodes, opset),
                functions=functions,
                ir_version=_IR_VERSION,
                producer_name="specdec-export",
            )
            (folder / file).write_bytes(model.SerializeToString())

    def _holds(self, tensor: onnx.TensorProto, array: NDArray[Any]) -> bool:
        if (tuple(tensor.dims), tensor.data_type) != (array.shape, _onnx_type(array.dtype)):
            return False
        self._weights.flush()
        offset = next(int(entry.value) for entry in tensor.external_data if entry.key == "offset")
        stored = np.memmap(self._weights.name, np.uint8, "r", offset, (array.nbytes,))
        return np.array_equal(stored, np.ascontiguousarray(array).view(np.uint8).reshape(-1))

    def _unique(self, name: str) -> str:
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}_{self._names[name]}"


def opsets_of(nodes: Iterable[onnx.NodeProto], opset: int = OPSET) -> list[onnx.OperatorSetIdProto]:
    others = sorted({node.domain for node in nodes} - {""})
    return [helper.make_opsetid("", opset), *(helper.make_opsetid(domain, 1) for domain in others)]


def _onnx_type(dtype: DTypeLike) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _declare(name: str, dtype: DTypeLike, shape: Shape) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _onnx_type(dtype), shape)
