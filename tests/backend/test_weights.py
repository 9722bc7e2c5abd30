"""An engine reads only the files that its manifest lists, and depends on none of them once it has loaded."""

import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import stock_models
from backend.support import altered, load
from specdec import Engine, backend
from specdec.backend import LoadSettings, session, weights
from specdec.backend.providers import CPU
from specdec.bundle import Bundle
from specdec.bundle.outline import read_outline
from specdec.bundle.pack import pack
from specdec.engine import loading
from specdec.engine.sizing import size_caches
from specdec.errors import BundleError, ProviderError
from specdec.settings import EngineSettings

WEIGHTS = "target/cpu-fp32/model.onnx.data"


@pytest.fixture
def folder(tiny_bundle, tmp_path):
    return shutil.copytree(tiny_bundle, tmp_path / "bundle")


def zero(path):
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))


def text_of(engine):
    return engine.generate("The sea", max_tokens=8, temperature=0).text


@pytest.mark.parametrize("kind", ["kernel", "built-in", "too large to read twice", "packed"])
def test_files_that_are_overwritten_change_no_text(folder, tmp_path, monkeypatch, kind):
    if kind == "packed":
        source = stock_models.save(tmp_path / "source")
        (graph,) = source.glob("*.onnx")
        onnx.save(onnx.load(graph), graph, save_as_external_data=True, location="weights.bin")
        pack(source, folder := tmp_path / "packed")
    elif kind != "kernel":
        monkeypatch.setenv("SPECDEC_KERNEL", "off")
    if kind == "too large to read twice":
        monkeypatch.setattr(weights, "available_memory", lambda: 0)
    with Engine.load(folder, threads=1, prefix_cache=False, reproducible=False) as engine:
        before = text_of(engine)
        for name in engine.manifest.files:
            zero(folder / name)
        assert text_of(engine) == before


CUT_IN_MID_REQUEST = """
import pathlib, sys
from specdec import Engine

folder, options = pathlib.Path(sys.argv[1]), {"max_tokens": 60, "temperature": 0}
with Engine.load(folder, threads=1, prefix_cache=False) as engine:
    before = engine.generate("The sea", **options).text
    pieces = []
    for chunk in engine.stream("The sea", **options):
        pieces.append(chunk.text)
        for name in engine.manifest.files:
            (folder / name).write_bytes(b"")
    assert "".join(pieces) == before == engine.generate("The sea", **options).text
"""


def test_files_that_are_cut_end_no_process(folder):
    subprocess.run([sys.executable, "-c", CUT_IN_MID_REQUEST, folder], check=True)


def test_the_weights_of_a_branch_do_not_depend_on_their_file(tiny_bundle, tmp_path):
    values = np.arange(4096, dtype=np.float32)

    def replace_graph(copy, entry):
        def branch(name):
            output = helper.make_tensor_value_info(f"{name}_sum", onnx.TensorProto.FLOAT, None)
            node = helper.make_node("Add", ["x", name], [output.name])
            return helper.make_graph([node], name, [], [output], [numpy_helper.from_array(values, name)])

        node = helper.make_node("If", ["which"], ["y"], then_branch=branch("a"), else_branch=branch("b"))
        types = {"x": onnx.TensorProto.FLOAT, "which": onnx.TensorProto.BOOL, "y": onnx.TensorProto.FLOAT}
        *inputs, output = (helper.make_tensor_value_info(name, kind, None) for name, kind in types.items())
        graph = helper.make_graph([node], "graph", inputs, [output])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
        onnx.save(model, copy / entry.variants[0].graph, save_as_external_data=True, location="branches")

    bundle = Bundle.open(altered(tiny_bundle, tmp_path / "copy", replace_graph))
    entry = bundle.manifest.target
    path = bundle.path(entry.variants[0].graph)
    settings = LoadSettings(threads=1)
    opened = session.open_session(
        bundle, entry, entry.variants[0], read_outline(path), CPU, settings, "target"
    )
    zero(path.with_name("branches"))
    assert np.array_equal(opened.run(None, {"x": values, "which": np.array(False)})[0], 2 * values)


@pytest.mark.parametrize("damage", [zero, lambda path: path.write_bytes(b"cut")], ids=["zeroed", "cut"])
def test_a_write_between_the_hash_and_the_reading_is_refused(folder, monkeypatch, damage):
    read = weights._read

    def damage_and_read(path):
        damage(path)
        return read(path)

    monkeypatch.setattr(weights, "_read", damage_and_read)
    with pytest.raises(BundleError, match=f"'{WEIGHTS}' changed while"):
        load(folder)


def test_a_write_between_the_hash_and_the_reading_of_a_tokenizer_is_refused(folder):
    settings = EngineSettings(threads=1)
    bundle = loading.open_bundle(folder, settings)
    zero(folder / "tokenizer/tokenizer_config.json")
    with pytest.raises(BundleError, match="was altered"):
        loading.load_models(bundle, settings)


def test_two_models_of_one_file_share_its_memory_until_both_are_closed(folder):
    first, second = load(folder), load(folder)
    assert first.session.lent_weights[0] is second.session.lent_weights[0]
    first.close()
    second.close()
    assert folder / WEIGHTS not in [path for path, _ in weights._in_memory]


def test_the_default_cache_fits_beside_the_weights(tiny_bundle, monkeypatch):
    bundle = Bundle.open(tiny_bundle)
    target = bundle.manifest.target
    size = read_outline(tiny_bundle / target.variants[0].graph).weight_bytes

    def cache_bytes(memory):
        monkeypatch.setattr(backend, "available_memory", lambda: memory)
        tokens = size_caches(bundle, [(target, CPU)], EngineSettings(), LoadSettings()).tokens
        return tokens * target.variants[0].cache.bytes_per_token

    assert 0 < cache_bytes(size + size // 4) <= size // 4
    with pytest.raises(ProviderError, match="The weights take"):
        cache_bytes(size)


@pytest.mark.parametrize(
    "name", ["chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja"]
)
def test_a_tokenizer_file_that_is_not_listed_is_refused(tiny_bundle, tmp_path, name):
    def remove(copy, _):
        (copy / "tokenizer" / name).unlink(missing_ok=True)

    stray = altered(tiny_bundle, tmp_path / "copy", remove) / "tokenizer" / name
    stray.parent.mkdir(exist_ok=True)
    stray.write_text("{}")
    with pytest.raises(BundleError, match=f"{stray.name}' would change the prompts"):
        Engine.load(tmp_path / "copy", threads=1)


def test_strays_that_nothing_reads_stop_no_load(folder):
    names = [".git/HEAD", "tokenizer/.DS_Store", "tokenizer/README.md", "tokenizer/vocab.json", f"{WEIGHTS}~"]
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(b"\0")
    Engine.load(folder, threads=1).close()


def test_a_graph_that_names_a_compiled_engine_is_refused(tiny_bundle, tmp_path):
    def add_engine(copy, entry):
        path = copy / entry.variants[0].graph
        model = onnx.load(path, load_external_data=False)
        attributes = {"domain": "com.microsoft", "embed_mode": 0, "ep_cache_context": "model.engine"}
        model.graph.node.append(helper.make_node("EPContext", ["input_ids"], ["compiled"], **attributes))
        path.write_bytes(model.SerializeToString())

    with pytest.raises(BundleError, match="compiled engine"):
        load(altered(tiny_bundle, tmp_path / "copy", add_engine))
