"""The outline of an ONNX file: its inputs, its outputs, and the files that hold its weights.

ONNX Runtime does not tell which files a graph needs, so the graph is parsed here too.
"""

import mmap
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from specdec.bundle.onnx_proto import EXTERNAL, model_class
from specdec.errors import BundleError

_DTYPES = {1: "float32", 6: "int32", 7: "int64", 9: "bool", 10: "float16", 16: "bfloat16"}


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


def read_outline(path: Path) -> Outline:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if data[:23] == b"version https://git-lfs":
                raise BundleError(f"{str(path)!r} is only a Git LFS pointer. Fetch it with `git lfs pull`.")
            return parse_outline(data)
    except (OSError, ValueError) as error:
        raise BundleError(f"Cannot read {str(path)!r} as ONNX: {error}. Copy or export it again.") from error


def parse_outline(data: bytes | mmap.mmap) -> Outline:
    """Raises ValueError on what is not an ONNX model.

    The parser holds one copy of any weights that lie inside the file, until this returns.
    """
    model = model_class()()
    try:
        with memoryview(data) as view:
            model.ParseFromString(view)
    except DecodeError as error:
        raise ValueError("it is cut short, damaged or of another format") from error
    if not model.HasField("graph"):
        raise ValueError("it holds no graph")
    graph, outline = model.graph, Outline()
    weights = {tensor.name for tensor in graph.initializer}  # old files list initializers as inputs too
    outline.inputs = {info.name: _port(info) for info in graph.input if info.name not in weights}
    outline.outputs = {info.name: _port(info) for info in graph.output}
    _survey_graph(graph, outline)
    inside = Outline(weight_files=outline.weight_files)  # of a function, only the files count
    for function in model.functions:
        _survey_nodes(function.node, inside)
        _survey_attributes(function.attribute_proto, inside)
    return outline


def _port(info: Any) -> Port:
    tensor = info.type.tensor_type
    shape = tuple(dim.dim_value if 0 < dim.dim_value < 1 << 31 else None for dim in tensor.shape.dim)
    return Port(_DTYPES.get(tensor.elem_type, "another type"), shape)


def _survey_graph(graph: Any, outline: Outline) -> None:
    for tensor in graph.initializer:
        _note_file(tensor, outline)
    _survey_nodes(graph.node, outline)


def _survey_nodes(nodes: Iterable[Any], outline: Outline) -> None:
    for node in nodes:
        operator, integers = node.op_type, {attribute.name: attribute.i for attribute in node.attribute}
        outline.operators.add((node.domain, operator))
        outline.readers.update(name for name in node.input if name in outline.inputs)
        if operator == "GroupQueryAttention":
            outline.attended.update(zip(node.input[3:5], node.output[1:3], strict=False))
            outline.overwrites_window |= bool(integers.get("sliding_window_cache"))
        elif operator == "MatMulNBits":
            weights = integers.get("N", 0) * integers.get("K", 0)
            outline.largest_quantised = max(outline.largest_quantised, weights)
            outline.quantised_bits[integers.get("bits") or 4] += 1
        elif operator in {"MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "QLinearMatMul"}:
            outline.quantised_bits[8] += 1
        _survey_attributes(node.attribute, outline)


def _survey_attributes(attributes: Iterable[Any], outline: Outline) -> None:
    """Constants and the branches of an If can name weight files too. The parser limits their nesting."""
    for attribute in attributes:
        for tensor in (attribute.t, *attribute.tensors):
            _note_file(tensor, outline)
        for branch in (attribute.g, *attribute.graphs):
            _survey_graph(branch, outline)


def _note_file(tensor: Any, outline: Outline) -> None:
    if tensor.data_location == EXTERNAL:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        name, size = entries.get("location", ""), int(entries.get("length", 0))
        end = int(entries.get("offset", 0)) + size
        outline.weight_bytes += size
        outline.weight_files[name] = max(end, outline.weight_files.get(name, 0))
