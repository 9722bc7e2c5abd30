"""Each family with its quirks, against unmodified transformers. CI runs this file under both extras."""

import logging
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pytest

import families
import tiny
from exported import decoder, drive, expected, generated, text_ids
from specdec import Engine
from specdec.bundle import Bundle
from specdec.kv_cache import ModelCache
from specdec.speculation.drafters import DRAFTERS
from specdec.speculation.proposal import Drafter, Offer
from specdec_export import export_bundle
from specdec_export.checkpoint.model import Checkpoint
from specdec_export.checkpoint.source import Source
from specdec_export.trace.modules import why_not_fused

CONTEXT = 96
_ONLY_CPU_AND_CUDA = (
    "moe",
    "experts",
    "mixtral",
    "gpt_oss",
    "llama4",
    "gemma4",
    "qwen3_next",
    "qwen3_5",
    "lfm2",
    "mamba",
    "falcon_h1",
    "nemotron_h",
    "deepseek",
    "minicpm3",
)


class Exported(NamedTuple):
    model: Any
    source: Path
    bundle: Path


@pytest.fixture(scope="module", params=[case for case in families.CASES if case not in families.MORE_CASES])
def exported(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Exported:
    return export(request.param, tmp_path_factory.mktemp("family"))


@pytest.fixture(scope="module", params=families.MORE_CASES)
def further(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Exported:
    return export(request.param, tmp_path_factory.mktemp("family"))


def export(case: str, folder: Path) -> Exported:
    """In fp32, which CUDA's attention lacks: tests/backend has that provider's graphs."""
    model = families.model(case)
    source = tiny.save(folder / "model", model)
    checkpoint = Checkpoint(Source.find(source))
    providers = [name for name in ("cpu", "tensorrt", "webgpu") if not why_not_fused(checkpoint, [name])]
    is_plain = not any(word in case for word in _ONLY_CPU_AND_CUDA)
    assert len(providers) == (3 if is_plain else 1)
    export_bundle(source, folder / "bundle", providers=providers, precision="fp32", max_context=CONTEXT)
    return Exported(model, source, folder / "bundle")


def test_logits_equal_transformers(exported: Exported, monkeypatch: pytest.MonkeyPatch) -> None:
    check_logits(exported, monkeypatch)


def check_logits(exported: Exported, monkeypatch: pytest.MonkeyPatch) -> None:
    capped = exported.model.config.model_type == "gemma2"
    kinds = {"cpu": "fused", "tensorrt": "in-place", "webgpu": "standard" if capped else "fused"}
    variants = Bundle.open(exported.bundle).manifest.target.variants
    assert all((v.kind, v.check.status) == (kinds[v.provider], "passed") for v in variants), variants
    ids = text_ids(64)  # five windows
    wanted = expected(exported.model, ids)
    for graph, kernel in (("cpu", ""), *((variant.provider, "off") for variant in variants)):
        monkeypatch.setenv("SPECDEC_KERNEL", kernel)
        with decoder(exported.bundle, graph) as ours:
            assert (ours.model.kernel is None) == (kernel == "off")
            np.testing.assert_allclose(drive(ours, ids), wanted, atol=5e-4)


@pytest.mark.parametrize(("case", "format"), [("glm4_moe", 1), ("glm4_moe with groups", 3), ("phimoe", 3)])
def test_a_router_that_an_older_kernel_would_misread_raises_the_format(case, format, tmp_path) -> None:
    assert Bundle.open(export(case, tmp_path).bundle).manifest.format == format


def test_every_stored_tensor_is_used(exported: Exported, caplog: pytest.LogCaptureFixture) -> None:
    caplog.set_level(logging.INFO, "specdec.export")
    Checkpoint(Source.find(exported.source)).check_weights()
    assert not caplog.records


class FlawedDrafter(Drafter):
    """Knows each whole text by its first token, and is wrong at every third position."""

    def __init__(self, texts: list[list[int]]) -> None:
        self.texts = {text[0]: text for text in texts}

    def propose(self, sequences: Any, budgets: Any) -> Any:
        drafts = []
        for sequence, budget in zip(sequences, budgets, strict=True):
            text, start = self.texts[sequence.tokens[0]], len(sequence.tokens) + len(budget.guesses)
            tokens = [text[i] ^ (i % 3 == 0) for i in range(start, min(start + budget.length, len(text)))]
            drafts.append([Offer("flawed", token, evidence="any", prior=0.6) for token in tokens])
        return drafts


def test_greedy_tokens_equal_generate(exported: Exported, monkeypatch: pytest.MonkeyPatch) -> None:
    check_greedy_tokens(exported, monkeypatch)


def test_further_families_logits(further: Exported, monkeypatch: pytest.MonkeyPatch) -> None:
    check_logits(further, monkeypatch)


@pytest.mark.long
def test_further_families_greedy_tokens(further: Exported, monkeypatch: pytest.MonkeyPatch) -> None:
    check_greedy_tokens(further, monkeypatch)


def check_greedy_tokens(exported: Exported, monkeypatch: pytest.MonkeyPatch) -> None:
    """After rejections, in a batch, and from a cached prefix. The shorter text grows past the window."""
    # Past the window, transformers 4's cache for Phi-MoE departs from its own pass over the whole text.
    exported.model.generation_config.use_cache = exported.model.config.model_type != "phimoe"
    prompts, count = [text_ids(40)[9:], text_ids(5)], 14
    answers = [generated(exported.model, prompts[0], 2 * count), generated(exported.model, prompts[1], count)]
    drafter = FlawedDrafter([prompt + answer for prompt, answer in zip(prompts, answers, strict=True)])
    monkeypatch.setitem(DRAFTERS, "flawed", lambda _: drafter)
    options = {"max_tokens": count, "temperature": 0, "speculate": "flawed", "draft_tokens": 3}
    with (
        Engine.load(exported.bundle, provider="cpu", threads=1, max_sequences=3) as engine,
        mock.patch.object(ModelCache, "forward", autospec=True, side_effect=ModelCache.forward) as passes,
    ):
        results = engine.generate_batch(prompts, **options)
        results.append(engine.generate(prompts[0] + answers[0][:count], **options))
    assert [result.token_ids for result in results] == [answers[0][:count], answers[1], answers[0][count:]]
    assert all(0 < r.stats.accepted_by["flawed"] < r.stats.drafted_by["flawed"] for r in results)
    assert any(len(call.args[1]) == 2 for call in passes.call_args_list)
    assert results[2].stats.cached_tokens >= len(prompts[0])
