"""The outline of an ONNX file: its inputs, its outputs, and the files that hold its weights.

ONNX Runtime does not tell which files a graph needs, so the graph is parsed here too.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from specdec.bundle.onnx_proto import EXTERNAL, model_class
from specdec.errors import BundleError

_DTYPES = {1: "float32", 6: "int32", 7: "int64", 9: "bool", 10: "float16", 16: "bfloat16"}
_HOST_INPUTS = {
    "Range": (0, 1, 2),
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "Reshape": (1,),
    "Slice": (1, 2, 3, 4),
    "Tile": (1,),
    "GroupQueryAttention": (6,),
}
"""For some operators, the inputs that decide a shape. ONNX Runtime reads those on the host."""
_AFTER_A_CAP = {"Add", "Cast", "Clip", "Concat", "Div", "Identity", "Max", "Mul", "Reshape", "Sub", "Where"}
"""The operators that may scale, mask or arrange scores between a soft cap's Tanh and their use."""
_MAX_GRAPH_BYTES = 1 << 31  # the limit of protobuf
FP8_MATMUL = "MatMulBlockQuantizedFp8Weight"


@dataclass(frozen=True)
class Port:
    """An input or an output."""

    dtype: str
    shape: tuple[int | None, ...]
    """None for a dimension that is free."""


@dataclass(frozen=True)
class AttentionShape:
    """A GroupQueryAttention or a PagedAttention node."""

    heads: int
    kv_heads: int
    head_size: int
    has_bias: bool
    has_contiguous_sinks: bool = False
    """It is a GroupQueryAttention with attention sinks, as gpt-oss has them."""


@dataclass(frozen=True)
class ExpertsShape:
    """An MoE or a QMoE node."""

    count: int
    top_k: int
    hidden_size: int
    intermediate_size: int
    bits: int | None
    """Of quantised weights. None for floats."""


@dataclass
class Outline:
    inputs: dict[str, Port] = field(default_factory=dict)
    outputs: dict[str, Port] = field(default_factory=dict)
    weight_files: dict[str, int] = field(default_factory=dict)
    """Each file of external data, as the graph names it, and the size that it must have at least."""
    weight_bytes: int = 0
    """Of all the tensors in those files."""
    has_nested_weights: bool = False
    """Some of those tensors belong to a branch or a function."""
    largest_quantised: int = 0
    """The number of weights in its largest quantised matrix product."""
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
    caps_attention: bool = False
    """Its attention scores pass through a soft cap, as Gemma 2's must."""
    caps_logits: bool = False
    attention: set[AttentionShape] = field(default_factory=set)
    experts: set[ExpertsShape] = field(default_factory=set)
    waits_for_device: bool = False
    """A shape depends on a value that the device computes from an input. Every pass then copies that value
    to the host and waits for it, so the graph cannot be captured. Older exports of Llama 4 do that."""

    def updates_in_place(self, past: str, present: str) -> bool:
        """Whether one oversized buffer can be both. Any other reader would take its size for the length."""
        return self.attended.get(past) == present and self.readers[past] == 1


def read_outline(path: Path) -> Outline:
    try:
        if path.stat().st_size > _MAX_GRAPH_BYTES:
            raise ValueError("it is over 2 GB, which no graph is")
        data = path.read_bytes()  # not mapped, since a cut of the file would then end the process
        if data.startswith(b"version https://git-lfs"):
            raise BundleError(f"{str(path)!r} is only a Git LFS pointer. Fetch it with `git lfs pull`.")
        return parse_outline(data)
    except (OSError, ValueError) as error:
        raise BundleError(f"Cannot read {str(path)!r} as ONNX: {error}. Copy or export it again.") from error


def parse_outline(data: bytes) -> Outline:
    """Raises ValueError on what is not an ONNX model.

    The parser holds one copy of any weights that lie inside the file, until this returns.
    """
    model = model_class()()
    try:
        model.ParseFromString(data)
    except DecodeError as error:
        raise ValueError("it is cut short, damaged or of another format") from error
    if not model.HasField("graph"):
        raise ValueError("it holds no graph")
    graph, outline = model.graph, Outline()
    weights = {tensor.name for tensor in graph.initializer}  # old files list initializers as inputs too
    outline.inputs = {info.name: _port(info) for info in graph.input if info.name not in weights}
    outline.outputs = {info.name: _port(info) for info in graph.output}
    _survey_graph(graph, outline)
    _survey_shapes(graph, outline)
    _survey_caps(graph.node, outline)
    outline.waits_for_device = _waits_for_device(graph.node, outline.inputs)
    inside = Outline(weight_files=outline.weight_files)  # of a function, only the files and caps count
    for function in model.functions:
        _survey_nodes(function.node, inside)
        _survey_caps(function.node, outline)
        _survey_attributes(function.attribute_proto, inside)
    outline.has_nested_weights |= inside.weight_bytes > 0
    return outline


def _port(info: Any) -> Port:
    tensor = info.type.tensor_type
    shape = tuple(dim.dim_value if 0 < dim.dim_value < 1 << 31 else None for dim in tensor.shape.dim)
    return Port(_DTYPES.get(tensor.elem_type, "another type"), shape)


def _survey_graph(graph: Any, outline: Outline) -> None:
    for tensor in (*graph.initializer, *_parts(graph.sparse_initializer)):
        _note_file(tensor, outline)
    _survey_nodes(graph.node, outline)


def _survey_nodes(nodes: Iterable[Any], outline: Outline) -> None:
    for node in nodes:
        operator = node.op_type
        integers = _integers(node)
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


def _survey_shapes(graph: Any, outline: Outline) -> None:
    """Note the sizes of the nodes that take much scratch memory, which their weights and caches tell."""
    shapes: dict[str | None, tuple[int, ...]] = {
        tensor.name: tuple(tensor.dims) for tensor in graph.initializer
    }
    shapes |= {name: tuple(size or 0 for size in port.shape) for name, port in outline.inputs.items()}
    for node in graph.node:
        integers = _integers(node)
        inputs = dict(enumerate(node.input))
        if node.op_type in ("GroupQueryAttention", "PagedAttention"):
            *_, head_size = shapes.get(inputs.get(3)) or (0,)
            is_contiguous = node.op_type == "GroupQueryAttention"
            has_bias, has_sinks = (is_contiguous and bool(inputs.get(index)) for index in (10, 11))
            heads, kv_heads = (max(0, integers.get(name, 0)) for name in ("num_heads", "kv_num_heads"))
            outline.attention.add(AttentionShape(heads, kv_heads, head_size, has_bias, has_sinks))
        elif node.op_type in ("MoE", "QMoE"):
            bits = integers.get("expert_weight_bits", 4) if node.op_type == "QMoE" else None
            up, down = (shapes.get(inputs.get(index), ()) for index in (2, 5 if bits else 4))
            if len(up) == len(down) == 3:  # [experts, outputs, inputs], and a gate doubles the outputs
                outline.experts.add(ExpertsShape(up[0], integers.get("k", 1), down[1], up[1] // 2, bits))
        elif node.op_type == FP8_MATMUL:
            weights = math.prod(shapes.get(inputs.get(1), ()))
            outline.largest_quantised = max(outline.largest_quantised, weights)
            outline.quantised_bits[8] += 1


def _survey_caps(nodes: Iterable[Any], outline: Outline) -> None:
    """A cap is an attribute of fused attention, or a Tanh. GELU's Tanh ends at the next matrix product."""
    capped: set[str] = set()
    for node in nodes:
        reads_capped = not capped.isdisjoint(node.input)
        if node.op_type == "Tanh" or (reads_capped and node.op_type in _AFTER_A_CAP):
            capped.update(node.output)
        is_fused = any(attribute.name == "softcap" and attribute.f > 0 for attribute in node.attribute)
        outline.caps_attention |= is_fused or (reads_capped and node.op_type == "Softmax")
    outline.caps_logits |= "logits" in capped


def _waits_for_device(nodes: Iterable[Any], inputs: Mapping[str, Port]) -> bool:
    computed: set[str] = set()  # from the values of inputs, and not merely from their shapes
    for node in nodes:
        on_host = _HOST_INPUTS.get(node.op_type, ())
        if any(name in computed for index, name in enumerate(node.input) if index in on_host):
            return True
        if node.op_type not in ("Shape", "Size") and any(n in computed or n in inputs for n in node.input):
            computed.update(filter(None, node.output))
    return False


def _integers(node: Any) -> dict[str, int]:
    return {attribute.name: attribute.i for attribute in node.attribute}


def _survey_attributes(attributes: Iterable[Any], outline: Outline) -> None:
    """Constants and the branches of an If can name weight files too. The parser limits their nesting."""
    for attribute in attributes:
        sparse = _parts((attribute.sparse_tensor, *attribute.sparse_tensors))
        for tensor in (attribute.t, *attribute.tensors, *sparse):
            _note_file(tensor, outline)
        for branch in (attribute.g, *attribute.graphs):
            before = outline.weight_bytes
            _survey_graph(branch, outline)
            outline.has_nested_weights |= outline.weight_bytes > before


def _parts(sparse_tensors: Iterable[Any]) -> list[Any]:
    return [part for tensor in sparse_tensors for part in (tensor.values, tensor.indices)]


def _note_file(tensor: Any, outline: Outline) -> None:
    if tensor.data_location == EXTERNAL:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        name, size = entries.get("location", ""), int(entries.get("length", 0))
        end = int(entries.get("offset", 0)) + size
        outline.weight_bytes += size
        outline.weight_files[name] = max(end, outline.weight_files.get(name, 0))
