"""TensorRT's graph, profiles and engine cache. None of it needs TensorRT."""

import contextlib
import dataclasses
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import filelock
import pytest

from backend.host_cuda import HostEngine, HostStream, pretend_a_gpu
from backend.support import altered
from specdec import Engine
from specdec.backend import PROVIDERS, LoadSettings, pick_variant, session
from specdec.backend.devices import tensorrt as engine_module
from specdec.backend.providers import engine_cache as cache_module
from specdec.backend.providers import nvidia
from specdec.bundle import Bundle
from specdec.errors import BundleError, ProviderError


def texts(folder, **load):
    with Engine.load(folder, threads=1, max_sequences=3, **load) as engine:
        prompts = ["The sea is salty because rivers carry minerals into it, and", "Hi", "The sea"]
        options = {"max_tokens": 20, "speculate": "draft", "draft_tokens": 4}
        results = engine.generate_batch(prompts, **options) + engine.generate_batch(
            prompts[:1] * 2, **options
        )
        return [result.token_ids for result in results]


def test_both_graphs_give_the_fused_tokens_on_the_cpu(full_bundle, in_place_bundle, tmp_path):
    def keep_standard(_, entry):
        return dataclasses.replace(entry, variants=(pick_variant(entry, PROVIDERS["tensorrt"]),))

    standard = altered(full_bundle, tmp_path / "standard", keep_standard)
    assert [Bundle.open(folder).manifest.format for folder in (standard, in_place_bundle)] == [1, 2]
    assert (
        texts(standard, provider="cpu")
        == texts(in_place_bundle, provider="cpu")
        == texts(full_bundle, provider="cpu")
    )


def test_an_engine_is_built_once_and_serves_batches_within_its_profile(
    in_place_bundle, tmp_path, monkeypatch
):
    built = []

    def build(graph, path, profile, *_):
        path.write_text(str(len(built)))
        built.append(HostEngine(graph, profile))

    runtime = SimpleNamespace(deserialize_cuda_engine=lambda content: built[int(content[:])])
    strategy = SimpleNamespace(USER_MANAGED=2)
    trt = SimpleNamespace(
        ILogger=object, Runtime=lambda _: runtime, ExecutionContextAllocationStrategy=strategy
    )
    pretend_a_gpu(monkeypatch)
    monkeypatch.setattr(engine_module, "library", lambda: trt)
    monkeypatch.setattr(session, "build_engine", build)
    load = {"provider": "tensorrt", "cache_dir": tmp_path, "reproducible": False}
    assert texts(in_place_bundle, **load) == texts(in_place_bundle, provider="cpu")
    with Engine.load(in_place_bundle, max_sequences=3, **load) as engine:
        captures = HostStream.captures
        engine.generate_batch(["The sea", "Hi"], max_tokens=20, speculate="draft", draft_tokens=2)
        engine.generate("The sea", max_tokens=20, speculate="draft", draft_tokens=2)
    assert (len(built), HostStream.captures) == (2, captures)


@pytest.fixture
def engine_cache(monkeypatch, tmp_path, full_bundle):
    monkeypatch.setattr(nvidia, "gpus", lambda: (nvidia.Gpu("GPU/../1", "9.0", 1),))
    monkeypatch.setattr(nvidia, "tensorrt_version", lambda: 101401)

    def enter(folder=full_bundle, role="target", graph="tensorrt", **settings):
        bundle = Bundle.open(folder)
        entry = bundle.manifest.target
        chosen = LoadSettings(**{"cache_dir": tmp_path / "cache"} | settings)
        return cache_module.engine_cache(bundle, entry, pick_variant(entry, PROVIDERS[graph]), chosen, role)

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
        "import pathlib, sys; from specdec.backend.providers.engine_cache import built_once\n"
        "with built_once(pathlib.Path(sys.argv[1]), 'target'): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path / "engine"], **pipes) as builder:
        builder.stdout.readline()
        lock = filelock.FileLock(tmp_path / "engine.lock", blocking=False)
        with pytest.raises(filelock.Timeout):
            lock.acquire()
        builder.kill()
        builder.wait()
        with lock:
            assert lock.is_locked


def test_a_cache_that_cannot_be_written_serves_a_built_engine_only(engine_cache, monkeypatch):
    def read_only(path):
        raise PermissionError(13, "Read-only file system")

    built = folder_of(engine_cache())
    monkeypatch.setattr(cache_module, "FileLock", read_only)
    assert folder_of(engine_cache()) == built
    with pytest.raises(ProviderError, match="specdec warmup"):
        folder_of(engine_cache(context_length=64))


def test_a_second_engines_error_reaches_the_logger_that_tensorrt_kept(tmp_path, monkeypatch):
    loggers, errors = [], iter(["the target's is damaged", "the draft's is damaged", None])

    def deserialize(_):
        if error := next(errors):
            loggers[0].log(1, error)  # TensorRT ignores any later logger

    def runtime(logger):
        loggers.append(logger)
        return SimpleNamespace(deserialize_cuda_engine=deserialize)

    interface = type("ILogger", (), {"Severity": SimpleNamespace(ERROR=1)})
    monkeypatch.setattr(engine_module, "library", lambda: SimpleNamespace(ILogger=interface, Runtime=runtime))
    (tmp_path / "engine").write_text("damaged")
    for reason in ("the target's is damaged", "the draft's is damaged", "it gave no reason"):
        with pytest.raises(ProviderError, match=reason):
            engine_module.EngineSession(tmp_path / "engine", None, None)
