"""TensorRT's graph, profiles and engine cache. None of it needs TensorRT."""

import contextlib
import dataclasses
import subprocess
import sys
import threading
from pathlib import Path

import onnx
import pytest

from backend.support import altered
from specdec import Engine
from specdec.backend import PROVIDERS, LoadSettings, nvidia, pick_variant, tensorrt
from specdec.bundle import Bundle
from specdec.errors import BundleError, ProviderError

# Of the operators that TensorRT 10.0's ONNX parser supports (docs/operators.md in onnx/onnx-tensorrt), those
# that a decoder could use, by the types that they take. Later releases of 10 support more.
FLOATS = {"FLOAT", "FLOAT16", "BFLOAT16"}
NUMBERS = FLOATS | {"INT32", "INT64"}
PARSER = {
    **dict.fromkeys(["Erf", "Exp", "Gemm", "LayerNormalization", "MatMul", "Pow", "Reciprocal"], FLOATS),
    **dict.fromkeys(["Sigmoid", "Softmax", "Sqrt", "Tanh"], FLOATS),
    **dict.fromkeys(
        ["Add", "Div", "Equal", "Gelu", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"], NUMBERS
    ),
    **dict.fromkeys(["Max", "Min", "Mul", "Neg", "Range", "ReduceMax", "ReduceMean", "ReduceSum"], NUMBERS),
    **dict.fromkeys(["Relu", "ScatterElements", "ScatterND", "Sub", "TopK"], NUMBERS),
    **dict.fromkeys(
        ["Cast", "Concat", "Expand", "Gather", "Identity", "Reshape", "Shape"], NUMBERS | {"BOOL"}
    ),
    **dict.fromkeys(["Slice", "Split", "Squeeze", "Transpose", "Unsqueeze", "Where"], NUMBERS | {"BOOL"}),
    **dict.fromkeys(["And", "Not", "Or"], frozenset({"BOOL"})),
}
CONSTANT_SECOND_INPUT = {"ReduceMax", "ReduceMean", "ReduceSum", "Squeeze", "Unsqueeze", "TopK"}
NEWEST_OPSET = 20


def test_the_parser_knows_every_node(gpu_bundles):
    bundles = [Bundle.open(folder) for name, folder in gpu_bundles.items() if name.endswith("16")]
    for bundle in bundles:
        path = bundle.path(pick_variant(bundle.manifest.target, PROVIDERS["tensorrt"]).graph)
        model = onnx.shape_inference.infer_shapes(onnx.load(path), strict_mode=True)
        assert [(o.domain, o.version <= NEWEST_OPSET) for o in model.opset_import] == [("", True)]
        graph = model.graph
        constants = {tensor.name: tensor.data_type for tensor in graph.initializer}
        values = [*graph.input, *graph.output, *graph.value_info]
        types = constants | {value.name: value.type.tensor_type.elem_type for value in values}
        for node in graph.node:
            kind = onnx.TensorProto.DataType.Name(types[node.input[0]])
            assert kind in PARSER.get(node.op_type, ()), f"{path}: {node.name} on {kind}"
            assert node.op_type not in CONSTANT_SECOND_INPUT or node.input[1] in constants, node.name
    assert len(bundles) > 12


def test_a_tensorrt_bundle_gives_the_fused_tokens_on_the_cpu(full_bundle, tmp_path):
    def keep_standard(_, entry):
        return dataclasses.replace(entry, variants=(pick_variant(entry, PROVIDERS["tensorrt"]),))

    def tokens(folder):
        with Engine.load(folder, provider="cpu", threads=1) as engine:
            return engine.generate("The sea", max_tokens=40, speculate="draft", draft_tokens=4).token_ids

    assert tokens(altered(full_bundle, tmp_path / "standard", keep_standard)) == tokens(full_bundle)


@pytest.fixture
def engine_cache(monkeypatch, tmp_path, full_bundle):
    monkeypatch.setattr(nvidia, "gpus", lambda: (nvidia.Gpu("GPU/../1", "9.0", 1),))
    monkeypatch.setattr(nvidia, "tensorrt_version", lambda: 101401)

    def enter(folder=full_bundle, role="target", graph="tensorrt", **settings):
        bundle = Bundle.open(folder)
        entry = bundle.manifest.target
        chosen = LoadSettings(**{"cache_dir": tmp_path / "cache"} | settings)
        return tensorrt.engine_cache(bundle, entry, pick_variant(entry, PROVIDERS[graph]), chosen, role)

    return enter


def folder_of(context):
    with context as options:
        return Path(options["trt_engine_cache_path"])


def test_the_profile_spans_every_pass_of_every_free_input(engine_cache):
    def profile(role, bound):
        with engine_cache(role=role, context_length=100) as options:
            return dict(part.split(":") for part in options[f"trt_profile_{bound}_shapes"].split(","))

    caches = {
        f"past_key_values.{layer}.{part}": "1x2x356x16" for layer in (0, 1) for part in ("key", "value")
    }
    for role, bound, width, wanted in [
        ("target", "min", 1, 1),
        ("target", "opt", 8, 8),
        ("draft", "opt", 1, 1),
        ("target", "max", 256, 64),
    ]:
        tokens = dict.fromkeys(["input_ids", "position_ids"], f"1x{width}")
        positions = {"logit_index": f"{wanted}", "inverse_temperature": f"{wanted}x1"}
        assert profile(role, bound) == caches | tokens | positions


def test_a_fused_graph_is_refused(engine_cache):
    with pytest.raises(BundleError, match="--provider tensorrt"):
        folder_of(engine_cache(graph="cuda"))


def test_engines_are_kept_by_weights_shapes_gpu_and_version(engine_cache, full_bundle, tmp_path, monkeypatch):
    def fine_tune(copy, entry):
        weights = (copy / pick_variant(entry, PROVIDERS["tensorrt"]).graph).with_name("model.onnx.data")
        weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")

    first = folder_of(engine_cache())
    assert first.parent.parent == tmp_path / "cache" / "tensorrt"
    assert (
        folder_of(engine_cache(altered(full_bundle, tmp_path / "moved", lambda *_: None), slots=3)) == first
    )
    others = [folder_of(engine_cache(altered(full_bundle, tmp_path / "tuned", fine_tune)))]
    others.append(folder_of(engine_cache(context_length=64)))
    monkeypatch.setattr(nvidia, "tensorrt_version", lambda: 101500)
    others.append(folder_of(engine_cache()))
    monkeypatch.setattr(nvidia, "gpus", lambda: (nvidia.Gpu("Another", "9.0", 1),))
    assert len({first, *others, folder_of(engine_cache())}) == 5


def test_half_an_engine_is_never_used(engine_cache):
    with contextlib.suppress(KeyboardInterrupt), engine_cache() as options:
        engine = Path(options["trt_engine_cache_path"], "model.engine")
        engine.write_text("half")
        raise KeyboardInterrupt
    with engine_cache():
        assert not engine.exists()
        engine.write_text("whole")
    with engine_cache():
        assert engine.read_text() == "whole"


def test_the_second_starter_waits_and_builds_nothing(engine_cache):
    seen = []

    def second():
        with engine_cache() as options:
            seen.append(Path(options["trt_engine_cache_path"], "model.engine").exists())

    thread = threading.Thread(target=second)
    with engine_cache() as options:
        thread.start()
        thread.join(0.3)
        Path(options["trt_engine_cache_path"], "model.engine").touch()
    thread.join()
    assert seen == [True]


def test_a_killed_builder_leaves_no_lock(tmp_path):
    code = (
        "import sys; from specdec.backend.tensorrt import locked\n"
        "with locked(sys.argv[1]): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path / "lock"], **pipes) as holder:
        holder.stdout.readline()
        with (tmp_path / "lock").open("r+") as file:
            assert not tensorrt._try_lock(file.fileno())
            holder.kill()
            holder.wait()
            assert tensorrt._try_lock(file.fileno())


def test_a_cache_that_cannot_be_written_serves_a_built_engine_only(engine_cache, monkeypatch):
    def read_only(path):
        raise PermissionError(13, "Read-only file system")

    built = folder_of(engine_cache())
    monkeypatch.setattr(tensorrt, "locked", read_only)
    assert folder_of(engine_cache()) == built
    with pytest.raises(ProviderError, match="specdec warmup"):
        folder_of(engine_cache(context_length=64))
