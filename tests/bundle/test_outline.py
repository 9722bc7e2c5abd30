"""Our excerpt of onnx.proto is true to it, and finds every file that a graph names."""

import onnx
import pytest
from onnx import TensorProto, helper

from specdec.bundle.onnx_proto import model_class
from specdec.bundle.outline import Port, parse_outline


def external(location):
    tensor = TensorProto(name=location, data_location=TensorProto.EXTERNAL)
    for key, value in (("location", location), ("offset", "8"), ("length", "4")):
        tensor.external_data.add(key=key, value=value)
    return tensor


def graph(nodes=(), weights=(), inputs=()):
    return helper.make_graph(nodes, "graph", inputs, [], weights)


@pytest.mark.parametrize("editable", [False, True])
def test_every_field_has_the_number_and_the_type_that_onnx_gives_it(editable):
    pairs, seen = [(model_class(editable).DESCRIPTOR, onnx.ModelProto.DESCRIPTOR)], set()
    for ours, theirs in pairs:
        for field in ours.fields:
            true = theirs.fields_by_name[field.name]
            true_type = true.TYPE_INT32 if true.enum_type else true.type
            assert (field.number, field.type, field.is_repeated) == (true.number, true_type, true.is_repeated)
            if field.message_type and field.message_type.name not in seen:
                seen.add(field.message_type.name)
                pairs.append((field.message_type, true.message_type))
    assert "Dimension" in seen


def test_weight_files_are_found_in_constants_branches_and_functions():
    branches = {"one": graph(weights=[external("a")]), "many": [graph(weights=[external("b")])]}
    node = helper.make_node("Any", [], [], value=external("c"), values=[external("d")], **branches)
    inner = helper.make_node("Constant", [], [], value=external("e"))
    default = helper.make_attribute("default", external("f"))
    function = helper.make_function("domain", "name", [], [], [inner], [], attribute_protos=[default])
    inputs = [helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", -1, 3]) for name in "xg"]
    model = helper.make_model(graph([node], [external("g")], inputs), functions=[function])
    outline = parse_outline(model.SerializeToString())
    assert outline.weight_files == dict.fromkeys("abcdefg", 12)
    assert outline.inputs == {"x": Port("int64", (None, None, 3))}
    assert outline.operators == {("", "Any")}


def test_weight_files_are_found_in_sparse_tensors():
    def sparse(values, indices):
        return helper.make_sparse_tensor(external(values), external(indices), [4])

    node = helper.make_node("Any", [], [], one=sparse("a", "b"), many=[sparse("c", "d")])
    model = helper.make_model(helper.make_graph([node], "g", [], [], sparse_initializer=[sparse("e", "f")]))
    assert parse_outline(model.SerializeToString()).weight_files.keys() == set("abcdef")


def test_endless_nesting_and_names_that_are_not_text_are_refused():
    model = onnx.ModelProto()
    innermost = model.graph
    for _ in range(400):
        innermost = innermost.node.add().attribute.add().g
    misspelt = helper.make_model(graph(weights=[external("name")])).SerializeToString()
    for data in (model.SerializeToString(), misspelt.replace(b"name", b"n\xffme")):
        with pytest.raises(ValueError, match="damaged"):
            parse_outline(data)
