"""The outline of an ONNX file: its inputs, its outputs, and the files that hold its weights.

ONNX Runtime does not tell which files a graph needs, and the onnx package is too heavy for the runtime.
So this walks the protobuf itself and steps over the weights. The field numbers are those of onnx.proto.
"""

import math
import mmap
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from specdec.errors import BundleError

_DTYPES = {1: "float32", 6: "int32", 7: "int64", 9: "bool", 10: "float16", 16: "bfloat16"}
_MAX_NESTING = 32
_MAX_NAME = 4096


@dataclass(frozen=True)
class Port:
    """An input or an output."""

    dtype: str
    shape: tuple[int | None, ...]
    """None for a dimension that is free."""


@dataclass
class Outline:
    inputs: dict[str, Port] = field(default_factory=dict)
    outputs: dict[str, Port] = field(default_factory=dict)
    weight_files: dict[str, int] = field(default_factory=dict)
    """Each file of external data, as the graph names it, and the size that it must have at least."""
    weight_bytes: int = 0
    """Of all the tensors in those files."""
    largest_quantised: int = 0
    """The number of weights in its largest MatMulNBits."""
    operators: set[tuple[str, str]] = field(default_factory=set)
    """The domain and type of every node, those inside functions apart."""
    quantised_bits: Counter[int] = field(default_factory=Counter)
    """How many matrix products have weights of each number of bits."""
    readers: Counter[str] = field(default_factory=Counter)
    """For each input, how many nodes read it."""
    attended: dict[str, str] = field(default_factory=dict)
    """Each past that a GroupQueryAttention reads, and the present that it makes of it."""
    overwrites_window: bool = False
    """Its attention keeps a sliding window only, and drops what a rollback needs."""

    def updates_in_place(self, past: str, present: str) -> bool:
        """Whether one oversized buffer can be both. Any other reader would take its size for the length."""
        return self.attended.get(past) == present and self.readers[past] == 1


@dataclass(frozen=True)
class _Message:
    """A stretch of the file that holds one protobuf message, or one string."""

    data: bytes | mmap.mmap
    start: int
    end: int

    def fields(self) -> Iterator[tuple[int, "int | _Message"]]:
        position = self.start
        while position < self.end:
            key, position = self._varint(position)
            number, wire_type = key >> 3, key & 7
            if wire_type == 0:
                value, position = self._varint(position)
                yield number, value
            elif wire_type == 2:
                size, start = self._varint(position)
                position = start + size
                if position <= self.end:
                    yield number, _Message(self.data, start, position)
            elif wire_type in (1, 5):
                position += 8 if wire_type == 1 else 4
            else:
                raise ValueError("it is not a protobuf")
        if position > self.end:
            raise ValueError("it is cut short")

    def children(self, *numbers: int) -> Iterator["_Message"]:
        return (value for at, value in self.fields() if at in numbers and isinstance(value, _Message))

    def child(self, number: int) -> "_Message":
        return next(self.children(number), _Message(b"", 0, 0))

    def integer(self, number: int) -> int | None:
        return next((value for at, value in self.fields() if at == number and isinstance(value, int)), None)

    def text(self, number: int) -> str:
        return str(self.child(number))

    def __str__(self) -> str:
        return self.data[self.start : min(self.end, self.start + _MAX_NAME)].decode()

    def _varint(self, position: int) -> tuple[int, int]:
        value = 0
        for index, byte in enumerate(self.data[position : min(position + 10, self.end)]):
            value |= (byte & 0x7F) << (7 * index)
            if byte < 0x80:
                return value, position + index + 1
        raise ValueError("it is cut short")


def read_outline(path: Path) -> Outline:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if data[:23] == b"version https://git-lfs":
                raise BundleError(f"{str(path)!r} is only a Git LFS pointer. Fetch it with `git lfs pull`.")
            return parse_outline(data)
    except (OSError, ValueError) as error:
        raise BundleError(f"Cannot read {str(path)!r} as ONNX: {error}. Copy or export it again.") from error


def parse_outline(data: bytes | mmap.mmap) -> Outline:
    """Raises ValueError on what is not an ONNX model."""
    model = _Message(data, 0, len(data))
    graphs = list(model.children(7))  # ModelProto.graph
    if len(graphs) != 1:
        raise ValueError("it holds no graph")
    graph, outline = graphs[0], Outline()
    weights = {tensor.text(8) for tensor in graph.children(5)}  # old files list initializers as inputs too
    outline.inputs = {info.text(1): _port(info) for info in graph.children(11) if info.text(1) not in weights}
    outline.outputs = {info.text(1): _port(info) for info in graph.children(12)}
    _survey(graph, outline, 0)
    inside = Outline(weight_files=outline.weight_files)
    for function in model.children(25):  # ModelProto.functions
        _survey_nodes(function.children(7), inside, 0)
        for default in function.children(11):
            _survey_attribute(default, inside, 0)
    return outline


def _port(info: _Message) -> Port:
    tensor = info.child(2).child(1)  # ValueInfoProto.type.tensor_type
    sizes = (dimension.integer(1) for dimension in tensor.child(2).children(1))  # .shape.dim.dim_value
    shape = tuple(size if size and size < 1 << 31 else None for size in sizes)
    return Port(_DTYPES.get(tensor.integer(1) or 0, "another type"), shape)


def _survey(graph: _Message, outline: Outline, depth: int) -> None:
    if depth > _MAX_NESTING:
        raise ValueError("its graphs are nested too deeply")
    for tensor in graph.children(5):  # GraphProto.initializer
        _note_file(tensor, outline)
    _survey_nodes(graph.children(1), outline, depth)


def _survey_nodes(nodes: Iterator[_Message], outline: Outline, depth: int) -> None:
    for node in nodes:
        operator, inputs = node.text(4), [str(name) for name in node.children(1)]
        outline.operators.add((node.text(7), operator))
        outline.readers.update(name for name in inputs if name in outline.inputs)
        if operator == "GroupQueryAttention":
            outputs = [str(name) for name in node.children(2)]
            outline.attended.update(zip(inputs[3:5], outputs[1:3], strict=False))
        if operator in {"MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "QLinearMatMul"}:
            outline.quantised_bits[8] += 1
        if operator == "MatMulNBits":
            sizes = [field.integer(3) or 0 for field in node.children(5) if field.text(1) in ("N", "K")]
            outline.largest_quantised = max(outline.largest_quantised, math.prod(sizes))
        for attribute in node.children(5):
            if operator == "MatMulNBits" and attribute.text(1) == "bits":
                outline.quantised_bits[attribute.integer(3) or 4] += 1
            if operator == "GroupQueryAttention" and attribute.text(1) == "sliding_window_cache":
                outline.overwrites_window |= bool(attribute.integer(3))
            _survey_attribute(attribute, outline, depth)


def _survey_attribute(attribute: _Message, outline: Outline, depth: int) -> None:
    for tensor in attribute.children(5, 10):  # AttributeProto.t and .tensors
        _note_file(tensor, outline)
    for branch in attribute.children(6, 11):  # .g and .graphs
        _survey(branch, outline, depth + 1)


def _note_file(tensor: _Message, outline: Outline) -> None:
    if tensor.integer(14) == 1:  # TensorProto.data_location is EXTERNAL
        entries = {entry.text(1): entry.text(2) for entry in tensor.children(13)}
        name, size = entries.get("location", ""), int(entries.get("length", 0))
        end = int(entries.get("offset", 0)) + size
        outline.weight_bytes += size
        outline.weight_files[name] = max(end, outline.weight_files.get(name, 0))
