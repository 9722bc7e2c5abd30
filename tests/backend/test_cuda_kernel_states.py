"""Heads and hybrids in the layout of our CUDA kernel: NumPy operators in float32, on a stream that lags."""

import numpy as np
import pytest

import heads
import hybrids
import tiny
from backend.host_cuda import HostStream, LateStream, pretend_a_gpu
from backend.test_paged import SMALL, SYSTEM, chunks, for_cuda
from exported import expected
from specdec import Engine
from specdec.backend import graph_choice
from specdec.backend import load as loading
from specdec.backend.devices.cuda import CudaDevice
from specdec.backend.kernels.cuda import compiler, support
from specdec.kv_cache import ModelCache
from twins import KernelSession


class BoundSession(KernelSession):
    def __init__(self, path, stream):
        super().__init__(path)
        self._stream = stream

    def run_with_iobinding(self, binding, _):
        self._stream.catch_up()
        for output, result in zip(
            binding.outputs.values(), self.run(list(binding.outputs), binding.inputs), strict=True
        ):
            output[...] = result


def pretend_the_kernel(monkeypatch):
    """After an export, whose own check would otherwise take this for a GPU."""

    def open_session(bundle, *arguments, graph, stream, real=loading.open_session, **more):
        return BoundSession(bundle.path(graph), stream) if stream else real(bundle, *arguments, **more)

    pretend_a_gpu(monkeypatch)
    monkeypatch.setattr(loading, "Stream", LateStream)
    monkeypatch.setattr(loading, "open_session", open_session)
    monkeypatch.setattr(graph_choice, "FLOAT_TYPES", {"float32"})
    monkeypatch.setattr(compiler, "why_unavailable", lambda: None)
    monkeypatch.setattr(support, "Launcher", lambda *_: None)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_a_head_drafts_what_it_drafts_on_the_cpu_in_a_batch(tmp_path, monkeypatch, kind):
    bundle = for_cuda(heads.target(tmp_path / "target"), tmp_path, getattr(heads, kind)(tmp_path / "head"))
    pretend_the_kernel(monkeypatch)
    prompts = [SYSTEM[:253], SYSTEM[9:30]]  # the first runs into a new block
    options = {"max_tokens": 7, "speculate": "head", "draft_tokens": 3}
    rounds = {}
    for provider in ("cpu", "cuda"):
        with Engine.load(bundle, provider=provider, **SMALL) as engine:
            chunks(engine, prompts, **options)  # in a batch, a head takes some rounds to read the prompts
            rounds[provider] = chunks(engine, prompts, **options)[0]
    assert engine.kernel == "cuda" and rounds["cuda"] == rounds["cpu"] and rounds["cpu"][0][2][1]


def test_after_a_branch_is_accepted_a_head_reads_its_hidden_state(tmp_path, monkeypatch):
    bundle = for_cuda(heads.target(tmp_path / "target"), tmp_path, heads.eagle3(tmp_path / "head"))
    pretend_the_kernel(monkeypatch)
    chosen = []
    keep = ModelCache.keep

    def keeping(cache, item, path):
        chosen.extend([item.start + len(path)] * (path[-1] >= item.trunk_length))
        keep(cache, item, path)

    monkeypatch.setattr(ModelCache, "keep", keeping)
    monkeypatch.setattr(CudaDevice, "max_chained_passes", 1)  # so that every step's logits can be heard
    heard = heads.listen(monkeypatch)
    logits = {}
    for provider in ("cpu", "cuda"):  # on the CPU, this graph takes only chains
        heard.clear()
        with Engine.load(bundle, provider=provider, **SMALL) as engine:
            chunks(engine, [SYSTEM[9:30]], max_tokens=16, speculate="head", **heads.FEW_TOKENS)
        logits[provider] = {tuple(step.text): step.logits for step in heard if not step.drafted}
    both = logits["cpu"].keys() & logits["cuda"].keys()
    assert {len(text) for text in both} & {position + 2 for position in chosen}
    for text in both:
        np.testing.assert_allclose(logits["cuda"][text], logits["cpu"][text], atol=1e-3)


@pytest.mark.parametrize("family", [pytest.param("qwen3_next", marks=pytest.mark.long), "lfm2"])
def test_a_hybrid_batches_and_takes_draft_tokens_back(tmp_path, monkeypatch, family):
    bundle = for_cuda(tiny.save(tmp_path / "target", hybrids.model(family)), tmp_path)
    pretend_the_kernel(monkeypatch)
    prompts = [[*SYSTEM[:40], *[token] * 20] for token in (3, 4, 5)]
    options = {"max_tokens": 10, "temperature": 0, "ignore_eos": True, "speculate": "lookup"}
    with Engine.load(bundle, provider="cuda", **SMALL) as engine:
        captures = HostStream.captures
        results = engine.generate_batch(prompts, draft_tokens=3, **options)
    assert engine.kernel == "cuda" and HostStream.captures == captures
    assert any(result.stats.drafted > result.stats.accepted for result in results)
    for prompt, result in zip(prompts, results, strict=True):
        logits = expected(hybrids.model(family), prompt + result.token_ids)
        assert result.token_ids == logits[len(prompt) - 1 : -1].argmax(1).tolist()
