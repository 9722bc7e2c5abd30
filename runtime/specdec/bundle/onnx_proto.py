"""The few fields of onnx.proto that the runtime reads or edits. The onnx package is too heavy for it."""

import functools
from collections.abc import Iterator
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import Message

EXTERNAL = 1
"""The `data_location` of a tensor that lies in another file."""

# For each message, its fields' names, numbers and types. A type in brackets is repeated.
_MESSAGES = {
    "Model": {"graph": (7, "Graph"), "functions": (25, "[Function]")},
    "Function": {"node": (7, "[Node]"), "attribute_proto": (11, "[Attribute]")},
    "Graph": {
        "node": (1, "[Node]"),
        "initializer": (5, "[Tensor]"),
        "input": (11, "[ValueInfo]"),
        "output": (12, "[ValueInfo]"),
        "sparse_initializer": (15, "[SparseTensor]"),
    },
    "Node": {
        "input": (1, "[string]"),
        "output": (2, "[string]"),
        "op_type": (4, "string"),
        "attribute": (5, "[Attribute]"),
        "domain": (7, "string"),
    },
    "Attribute": {
        "name": (1, "string"),
        "f": (2, "float"),
        "i": (3, "int64"),
        "t": (5, "Tensor"),
        "g": (6, "Graph"),
        "tensors": (10, "[Tensor]"),
        "graphs": (11, "[Graph]"),
        "sparse_tensor": (22, "SparseTensor"),
        "sparse_tensors": (23, "[SparseTensor]"),
    },
    "SparseTensor": {"values": (1, "Tensor"), "indices": (2, "Tensor")},
    "Tensor": {
        "dims": (1, "[int64]"),
        "name": (8, "string"),
        "external_data": (13, "[Entry]"),
        "data_location": (14, "int32"),
    },
    "Entry": {"key": (1, "string"), "value": (2, "string")},
    "ValueInfo": {"name": (1, "string"), "type": (2, "Type")},
    "Type": {"tensor_type": (1, "TensorType")},
    "TensorType": {"elem_type": (1, "int32"), "shape": (2, "Shape")},
    "Shape": {"dim": (1, "[Dimension]")},
    "Dimension": {"dim_value": (1, "int64")},
}
# Fields that only an editable model has. A reader skips them, and so takes notes that are not UTF-8.
_EDITED_FIELDS = {
    "Model": {"doc_string": (6, "string"), "metadata_props": (14, "[Entry]")},
    "Function": {
        "doc_string": (8, "string"),
        "value_info": (12, "[ValueInfo]"),
        "metadata_props": (14, "[Entry]"),
    },
    "Graph": {
        "doc_string": (10, "string"),
        "value_info": (13, "[ValueInfo]"),
        "metadata_props": (16, "[Entry]"),
    },
    "Node": {"doc_string": (6, "string"), "metadata_props": (9, "[Entry]")},
    "Attribute": {"doc_string": (13, "string")},
    "Tensor": {"raw_data": (9, "bytes"), "doc_string": (12, "string"), "metadata_props": (16, "[Entry]")},
    "ValueInfo": {"doc_string": (3, "string"), "metadata_props": (4, "[Entry]")},
}


@functools.cache
def model_class(editable: bool = False) -> Any:
    """Stands in for `onnx.ModelProto`.

    For reading it is proto3, whose parser refuses a name that is not UTF-8. An `editable` one is proto2, as
    ONNX is, and so writes back every field as it was read: one that is 0, and one that is not listed here.
    """
    file = descriptor_pb2.FileDescriptorProto(name="outline.proto", syntax="proto2" if editable else "proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        edited = _EDITED_FIELDS.get(message_name, {}) if editable else {}
        for name, (number, declared) in (fields | edited).items():
            field, kind = message.field.add(name=name, number=number), declared.strip("[]")
            field.label = field.LABEL_OPTIONAL if kind == declared else field.LABEL_REPEATED
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))


def messages_in(message: Any) -> Iterator[Any]:
    """A message and all those inside it. The parser limits their nesting."""
    yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type:
            value = getattr(message, field.name)
            if not isinstance(value, Message):
                for item in value:
                    yield from messages_in(item)
            elif message.HasField(field.name):
                yield from messages_in(value)
