"""Operators written in Python as ONNX Runtime sees them. Here they are declared for its CPU provider."""

import ctypes
import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper

from specdec.backend import PROVIDERS
from specdec.backend.kernels import find_kernel
from specdec.backend.kernels.cuda import custom_ops
from specdec.backend.kernels.cuda.call import Card, Operator, require
from specdec.backend.library import ort
from specdec.backend.session import translate
from specdec.errors import BundleError, ProviderError

ON_THE_CPU = ctypes.create_string_buffer(b"CPUExecutionProvider")
X = np.arange(6, dtype=np.float16).reshape(2, 3)


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(custom_ops, "_PROVIDER", ON_THE_CPU)


class Recorder:
    card = Card((9, 0), 132, 1 << 16)

    def __init__(self):
        self.launches = []

    def launch(self, launch, stream):
        self.launches.append(launch)


def copy(call):
    """Copies x, and answers with its own call in place of a launch, with its scratch as the `output`."""
    x = call.inputs[0]
    require(call.attributes["count"] >= 0, "the count is negative")
    assert call.attributes["label"] != "fault", "a fault of ours"
    ctypes.memmove(call.output(0, x.shape).address, x.address, X.nbytes)
    return [call._replace(output=call.output(1, (call.attributes["count"],)))]


COPY = Operator(
    "Copy",
    inputs={"x": "T", "first": "T", "second": "weights", "third": "int32"},
    required_inputs=1,
    outputs={"y": "T", "scratch": "uint8"},
    attributes={"count": 7, "scale": 0.5, "label": ""},
    plan=copy,
)


def opened(allocate=lambda size: 256, **attributes):
    """A session of two nodes, of which the first leaves out an input between two others, and its last."""
    nodes = [
        helper.make_node("Copy", ["x", "", "w"], ["middle", "a"], domain="specdec", **attributes),
        helper.make_node("Copy", ["middle"], ["y", "b"], domain="specdec"),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT16, ["rows", 3]) for name in "xy")
    graph = helper.make_graph(nodes, "g", [x], [y], [helper.make_tensor("w", TensorProto.UINT8, [2], [1, 2])])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("specdec", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    operators = custom_ops.CustomOps([COPY], "float16", Recorder(), custom_ops.Scratch(allocate))
    options = ort().SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    operators.register(options)
    return ort().InferenceSession(model.SerializeToString(), options), operators


def failure(session):
    with pytest.raises(Exception) as caught:
        session.run(None, {"x": X})
    return translate(caught.value, "target model", PROVIDERS["cuda"])


def test_an_operator_gets_its_tensors_and_attributes():
    session, operators = opened(count=1 << 40, scale=2.0, label="a label of more than sixteen letters")
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], X)
    first, second = operators.launcher.launches
    assert [t and (t.shape, t.dtype) for t in first.inputs] == [
        ((2, 3), "float16"),
        None,
        ((2,), "uint8"),
        None,
    ]
    assert first.attributes == {
        "count": 1 << 40,
        "scale": 2.0,
        "label": "a label of more than sixteen letters",
    }
    assert second.attributes == COPY.attributes and second.card == Recorder.card


@pytest.mark.parametrize(("first", "allocated", "addresses"), [(9, [9], [9] * 4), (5, [5, 7], [5, 7, 7, 7])])
def test_nodes_share_one_scratch_that_only_grows(first, allocated, addresses):
    sizes = []
    session, operators = opened(lambda size: sizes.append(size) or size, count=first)
    for _ in range(2):
        session.run(None, {"x": X})
    assert sizes == allocated and [call.output.address for call in operators.launcher.launches] == addresses


def test_a_refusal_blames_the_graph():
    session, _operators = opened(count=-1)
    error = failure(session)
    assert isinstance(error, BundleError) and "specdec.Copy: the count is negative" in str(error)


def test_any_other_exception_blames_the_kernel_and_names_the_way_round():
    session, _operators = opened(label="fault")
    error = failure(session)
    assert isinstance(error, ProviderError) and "in Copy: AssertionError: a fault of ours" in str(error)
    assert "--no-cuda-kernel" in str(error)


def test_a_session_that_outlives_its_operators_keeps_no_launcher_and_fails_cleanly():
    session, operators = opened()
    launcher = weakref.ref(operators.launcher)
    del operators
    gc.collect()
    assert launcher() is None and "whose operators are gone" in str(failure(session))


def test_sessions_on_several_threads_keep_their_own_launchers():
    def counts(count):
        session, operators = opened(count=count)
        for _ in range(5):
            session.run(None, {"x": X})
        return [call.attributes["count"] for call in operators.launcher.launches]

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(counts, range(8))) == [[count, 7] * 5 for count in range(8)]


def test_the_cpus_operators_are_registered_afterwards_as_before(tiny_int8_bundle):
    opened()
    options = ort().SessionOptions()
    find_kernel().register(options)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = ort().InferenceSession(next(tiny_int8_bundle.glob("target/cpu*/model.onnx")), options)
    parts = session.get_provider_graph_assignment_info()
    assert "Linear" in {node.op_type for part in parts for node in part.get_nodes()}


def test_a_session_may_last_until_the_interpreter_ends():
    program = (
        "import sys; from backend import test_custom_ops as t; t.custom_ops._PROVIDER = t.ON_THE_CPU;"
        "sys.kept = t.opened(); sys.kept[0].run(None, {'x': t.X})"
    )
    done = subprocess.run(
        [sys.executable, "-X", "dev", "-c", program], cwd=Path(__file__).parents[1], capture_output=True
    )
    assert done.returncode == 0, done.stderr
