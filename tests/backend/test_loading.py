"""Choosing a provider, and everything that can stop a graph from loading."""

import dataclasses
import logging
import shutil
from pathlib import Path

import onnx
import pytest

from backend.support import altered, load
from specdec import Engine
from specdec.backend import (
    PROVIDERS,
    LoadSettings,
    choose_provider,
    load_decoder,
    pick_variant,
    session,
    weights,
)
from specdec.backend.library import ort
from specdec.backend.providers import nvidia
from specdec.bundle import Bundle
from specdec.errors import BundleError, ProviderError


@pytest.fixture
def machine(monkeypatch):
    """Pretend that only the named providers can load."""
    from specdec.backend import providers

    def has(*names, gpu=False):
        monkeypatch.setattr(nvidia, "gpus", lambda: (nvidia.Gpu("Big GPU", "9.0", 1),) * gpu)
        for name in ("cuda", "tensorrt", "webgpu"):
            answer = None if name in names else "it is broken.\nMend it."
            pretended = dataclasses.replace(PROVIDERS[name], why_unavailable=lambda answer=answer: answer)
            monkeypatch.setattr(providers, name.upper(), pretended)

    return has


@pytest.mark.parametrize(
    ("usable", "graphs", "taken", "level", "words"),
    [
        (["cuda", "tensorrt"], ["cpu", "tensorrt", "cuda"], "cuda", "INFO", "took cuda"),
        (["cuda", "tensorrt"], ["cpu", "tensorrt"], "tensorrt", "INFO", "took tensorrt"),
        (["cuda"], ["cpu"], "cpu", "WARNING", "no graph for the Big GPU"),
        ([], ["cpu", "cuda"], "cpu", "WARNING", "cuda cannot load: it is broken. Mend it."),
        (["webgpu"], ["cpu", "webgpu"], "cpu", "INFO", "took cpu"),
        (["webgpu"], ["webgpu"], "webgpu", "INFO", "took webgpu"),
    ],
)
def test_auto_says_what_it_took(machine, caplog, usable, graphs, taken, level, words):
    machine(*usable, gpu="cuda" in usable)
    with caplog.at_level(logging.INFO, "specdec"):
        assert choose_provider("auto", graphs).name == taken
    assert [(record.levelname, words in record.message) for record in caplog.records] == [(level, True)]


@pytest.mark.parametrize("name", ["gpu", "", None, ["cpu"]])
def test_an_unknown_provider_is_refused(name):
    with pytest.raises(ProviderError, match="Choose auto, cpu, cuda"):
        choose_provider(name)


def test_a_missing_graph_names_the_export_flag(tiny_bundle):
    with pytest.raises(BundleError, match="--provider cuda"):
        pick_variant(Bundle.open(tiny_bundle).manifest.target, PROVIDERS["cuda"])


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_onnx_runtimes_own_fallback_is_caught(full_bundle):
    absent = dataclasses.replace(PROVIDERS["cpu"], runtime_names=("CoreMLExecutionProvider",))
    if absent.runtime_names[0] in ort().get_available_providers():
        pytest.skip("this build has it")
    bundle = Bundle.open(full_bundle)
    with pytest.raises(ProviderError, match="could not start"):
        load_decoder(bundle, bundle.manifest.target, absent, LoadSettings(), "target")


@pytest.mark.parametrize(("kernel", "left"), [("", "Attention, Linear"), ("off", ".*GroupQueryAttention")])
def test_a_provider_that_leaves_the_work_to_the_cpu_is_caught(full_bundle, monkeypatch, kernel, left):
    monkeypatch.setenv("SPECDEC_KERNEL", kernel)
    idle = dataclasses.replace(PROVIDERS["cpu"], runtime_names=("AzureExecutionProvider",))  # takes no node
    if idle.runtime_names[0] not in ort().get_available_providers():
        pytest.skip("this build lacks it")
    bundle = Bundle.open(full_bundle)
    with pytest.raises(ProviderError, match=f"would leave {left}"):
        load_decoder(bundle, bundle.manifest.target, idle, LoadSettings(), "target")


def test_onnx_runtime_knows_every_session_option():
    """It passes over a name that it does not know, so look for each in its library."""
    (library,) = Path(ort().__file__).parent.glob("capi/onnxruntime_pybind11_state*")
    content = library.read_bytes()
    names = [*session.SESSION_CONFIG, weights.USE_IN_PLACE]
    assert [name for name in names if name.encode() + b"\0" not in content] == []


@pytest.mark.parametrize(
    ("field", "value"),
    [("layers", 1), ("layers", 2**30), ("heads", 1), ("head_size", 8), ("dtype", "float16")],
)
def test_cache_shapes_are_checked_against_the_graph(tiny_bundle, tmp_path, field, value):
    def change(_, entry):
        (variant,) = entry.variants
        cache = dataclasses.replace(variant.cache, **{field: value})
        return dataclasses.replace(entry, variants=(dataclasses.replace(variant, cache=cache),))

    with pytest.raises(BundleError, match="does not fit its manifest"):
        load(altered(tiny_bundle, tmp_path / "copy", change))


def test_the_vocabulary_is_checked_against_the_graph(tiny_bundle, tmp_path):
    copy = altered(
        tiny_bundle, tmp_path / "copy", lambda _, entry: dataclasses.replace(entry, vocab_size=100)
    )
    with pytest.raises(BundleError, match="'logits'"):
        load(copy)


def rewritten(folder, destination, change):
    def rewrite(copy, entry):
        path = copy / entry.variants[0].graph
        model = onnx.load(path, load_external_data=False)
        path.write_bytes(change(model) or model.SerializeToString())

    return altered(folder, destination, rewrite)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.SerializeToString()[:500],
        lambda model: setattr(model.graph.node[0], "op_type", "\x1b[2JNothing"),
        lambda model: model.graph.node.remove(model.graph.node[3]),
    ],
    ids=["cut", "unknown operator", "missing node"],
)
def test_a_damaged_graph_is_a_short_bundle_error(tiny_bundle, tmp_path, capfd, change):
    with pytest.raises(BundleError) as caught:
        load(rewritten(tiny_bundle, tmp_path / "copy", change))
    assert str(caught.value).count("\n") <= 1
    assert "\x1b" not in str(caught.value)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "location", ["../../../outside", "{tmp}/outside", "../../draft/cpu-fp32/model.onnx.data"]
)
def test_weights_come_only_from_the_graphs_own_files(tiny_bundle, tmp_path, location):
    (tmp_path / "outside").write_bytes(bytes(1 << 20))

    def redirect(model):
        tensor = next(tensor for tensor in model.graph.initializer if tensor.external_data)
        tensor.external_data[0].value = location.format(tmp=tmp_path)

    with pytest.raises(BundleError, match="not one of its files"):
        load(rewritten(tiny_bundle, tmp_path / "copy", redirect))


def test_only_the_weights_that_are_loaded_are_hashed(full_bundle, tmp_path):
    copy = shutil.copytree(full_bundle, tmp_path / "copy")
    weights = copy / "target/cuda-fp16/model.onnx.data"
    weights.write_bytes(bytes(weights.stat().st_size))
    Engine.load(copy, provider="cpu", threads=1, reproducible=False).close()
    with pytest.raises(BundleError, match="was altered"):
        load(copy, graph="cuda")


@pytest.mark.parametrize(
    ("on_the_path", "preloads"),
    [
        ((), [True]),
        (nvidia.CUDA_LIBRARIES, [False]),
        ((*nvidia.CUDA_LIBRARIES, nvidia.CUDNN), []),
    ],
)
def test_cudnn_comes_from_its_wheel_even_beside_a_cuda_toolkit(monkeypatch, on_the_path, preloads):
    """Each preload takes cuDNN. It takes CUDA's libraries too only if the system lacks them."""
    calls = []
    monkeypatch.setattr(nvidia, "_load", lambda name: name in on_the_path)
    monkeypatch.setattr(ort(), "preload_dlls", lambda cuda: calls.append(cuda))
    nvidia._cuda_faults(nvidia.CUDA_LIBRARIES, "gpu")
    assert calls == preloads
