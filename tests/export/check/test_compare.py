"""The self-check's verdicts, and what the export does about each."""

import dataclasses
import logging
import shutil
from array import array
from pathlib import Path

import numpy as np
import onnx
import pytest

import tiny
from exported import decoder, expected, text_ids
from specdec.backend import PROVIDERS
from specdec.errors import BundleError
from specdec.model import ForwardBatch, Model, PendingScores
from specdec_export import export_bundle, pipeline
from specdec_export.check import compare
from specdec_export.check.reference import Reference
from specdec_export.trace.modules import find_parts
from specdec_export.trace.parts import Attention

without_gpu = pytest.mark.skipif(
    not PROVIDERS["cuda"].why_unavailable(), reason="about a machine with no GPU"
)


@pytest.fixture(scope="module")
def tied(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return tiny.checkpoint(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True, vocab_size=4096)


@without_gpu
def test_a_gpu_graph_is_checked_on_the_cpu_or_recorded_as_not_run(tied: Path, tmp_path: Path) -> None:
    manifest = export_bundle(
        tied, tmp_path / "bundle", providers=["cuda", "tensorrt"], precision=["cuda=bf16"], max_context=64
    )
    cuda, tensorrt = manifest.target.variants
    assert (cuda.cache.dtype, cuda.check.status, cuda.check.kl) == ("bfloat16", "not run", None)
    assert (tensorrt.precision, tensorrt.check.status) == ("fp16", "passed")
    assert tensorrt.check.note == "run on the cpu provider"
    onnx.checker.check_model(tmp_path / "bundle" / tensorrt.graph, full_check=True)  # standard operators only


def test_a_lossy_graph_warns(
    tied: Path, tmp_path: Path, caplog: pytest.LogCaptureFixture, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setitem(compare.MAX_KL, "int4", 1e-4)
    with caplog.at_level(logging.WARNING):
        manifest = export_bundle(tied, tmp_path / "bundle", providers="cpu", precision="int4", max_context=64)
    result = manifest.target.variants[0].check
    assert result.status == "lossy" and result.kl > 1e-4 and 0 < result.top_agreement < 1
    assert "is lossy" in caplog.text


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_broken_graph_fails_the_export(
    precision: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    source = tiny.checkpoint(tmp_path / "model", "gpt2", scale_attn_by_inverse_layer_idx=True)
    scale = 0.25 if precision == "fp32" else 2.0

    def with_a_wrong_scale(checkpoint):
        return {
            name: dataclasses.replace(part, scale=scale) if isinstance(part, Attention) else part
            for name, part in find_parts(checkpoint).items()
        }

    monkeypatch.setattr(pipeline, "find_parts", with_a_wrong_scale)
    with pytest.raises(BundleError, match="fails its self-check: in prefill"):
        export_bundle(source, tmp_path / "bundle", providers="cpu", precision=precision)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_an_fp16_overflow_names_the_cure(tmp_path: Path) -> None:
    model = tiny.model()
    model.model.layers[0].mlp.down_proj.weight.data *= 1e6
    with pytest.raises(BundleError, match=r"NaN or infinite .* bf16 or fp32"), np.errstate(over="ignore"):
        export_bundle(
            tiny.save(tmp_path / "model", model), tmp_path / "bundle", providers="cpu", precision="fp16"
        )


@pytest.mark.parametrize(
    ("model_type", "limits", "lossy", "precision"),
    [
        ("llama", "MAX_KL", ["int8"], "fp16"),
        ("llama", "MAX_ERROR", ["int8", "fp16"], "fp32"),
        pytest.param("gptj", "MAX_KL", ["int8"], "fp32", marks=tiny.needs_optimum),
    ],
)
def test_a_default_precision_that_loses_too_much_gives_way(
    model_type, limits, lossy, precision, tmp_path, monkeypatch, caplog
):
    for coarse in lossy:
        monkeypatch.setitem(getattr(compare, limits), coarse, 1e-12)
    source = tiny.checkpoint(
        tmp_path / "model", model_type, **({"rotary_dim": 8} if model_type == "gptj" else {})
    )
    manifest = export_bundle(source, tmp_path / "bundle", providers="cpu", max_context=32)
    (variant,) = manifest.target.variants
    assert (variant.precision, variant.check.status) == (precision, "passed")
    assert len(list((tmp_path / "bundle/target").glob("*/"))) == 1
    assert not [r for r in caplog.records if r.levelname == "WARNING" and "lossy" in r.message]


def test_a_default_with_no_finer_precision_is_refused(tied, tmp_path, monkeypatch):
    monkeypatch.setitem(compare.MAX_KL, "fp16", 1e-12)
    monkeypatch.setattr(compare, "MAX_DEFAULT_KL", 1e-12)
    with pytest.raises(BundleError, match=r"no finer precision.*--precision cuda=fp16"):
        export_bundle(tied, tmp_path / "bundle", providers="cuda", max_context=32)
    manifest = export_bundle(tied, tmp_path / "bundle", providers="cuda", precision="fp16", max_context=32)
    assert manifest.target.variants[0].check.status == "lossy"


def test_a_default_that_cannot_be_checked_is_refused_before_any_weight_is_read(tied, tmp_path, monkeypatch):
    monkeypatch.setattr(compare, "available_memory", lambda: 1000)
    no_weights = shutil.copytree(tied, tmp_path / "config", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(BundleError, match=r"cannot be checked here: running it .*--precision cpu=int8"):
        export_bundle(no_weights, tmp_path / "bundle", providers="cpu")
    manifest = export_bundle(tied, tmp_path / "bundle", draft=tied, providers="cpu", precision="int8")
    assert [model.variants[0].check.status for model in manifest.models] == ["not run", "not run"]


def test_a_default_in_floats_needs_no_check(tied, tmp_path, monkeypatch):
    monkeypatch.setitem(compare.MAX_KL, "int8", 1e-12)
    monkeypatch.setattr(compare, "checking_bytes", lambda _, precision, size: (precision == "fp16") << 60)
    (variant,) = export_bundle(tied, tmp_path / "bundle", providers="cpu", max_context=32).target.variants
    assert (variant.precision, variant.check.status) == ("fp16", "not run")


@without_gpu
def test_an_fp16_overflow_is_found_though_the_graph_cannot_run(tied, tmp_path, monkeypatch):
    def export(source, provider):
        manifest = export_bundle(source, tmp_path / "bundle", providers=provider, max_context=32, force=True)
        return [(variant.precision, variant.check.status) for variant in manifest.target.variants]

    monkeypatch.setattr(compare, "available_memory", lambda: 1000)
    model = tiny.model()
    model.model.layers[0].mlp.down_proj.weight.data *= 3e4
    overflowing = tiny.save(tmp_path / "model", model)
    with pytest.raises(BundleError, match=r"activations reach .*--precision cuda=bf16"):
        export(overflowing, "cuda")
    assert export(overflowing, "tensorrt") == [("fp32", "not run")]
    assert export(tied, "cuda") == [("fp16", "not run")]


class NoRollback:
    """A model that appends to its cache, wherever a batch says that it starts."""

    def __init__(self, inner: Model) -> None:
        self.inner, self.length = inner, 0

    def __getattr__(self, name: str) -> object:
        return getattr(self.inner, name)

    def forward(self, batch: ForwardBatch, background: bool = False) -> PendingScores:
        positions = array("i", range(self.length, self.length + len(batch.tokens)))
        self.length += len(batch.tokens)
        blocks = array("i", range(1, self.inner.storage.num_blocks + 1))
        return self.inner.forward(batch._replace(positions=positions, block_tables=[blocks]))


def test_the_check_notices_a_failed_rollback(tiny_bundle: Path) -> None:
    reference = Reference(text_ids(60), expected(tiny.model(), text_ids(60)))
    with decoder(tiny_bundle) as scorer:
        model = scorer.model
        assert compare.compare_logits(model, reference, "fp32").status == "passed"
        with pytest.raises(BundleError, match="after a rollback"):
            compare.compare_logits(NoRollback(model), reference, "fp32")
        shifted = dataclasses.replace(reference, logits=reference.logits + 0.01)
        assert compare.compare_logits(model, shifted, "fp32").status == "lossy"


@pytest.mark.parametrize(("limits", "status"), [("MAX_KL", "lossy"), ("MAX_ERROR", "broken")])
def test_a_draft_that_int4_harms_is_int8_unless_int4_was_asked_for(limits, status, tmp_path, monkeypatch):
    source = tiny.checkpoint(tmp_path / "model")

    def draft(**options):
        manifest = export_bundle(
            source, tmp_path / "out", draft=source, providers="cpu", force=True, **options
        )
        (variant,) = manifest.draft.variants
        assert [path.name for path in (tmp_path / "out" / "draft").glob("cpu-*")] == [
            f"cpu-{variant.precision}"
        ]
        return variant

    monkeypatch.setitem(compare.MAX_KL, "int4", 10)
    assert draft().precision == "int4"
    monkeypatch.setitem(getattr(compare, limits), "int4", 1e-6)
    assert draft().precision == "int8"
    if status == "lossy":
        assert draft(draft_precision="int4").check.status == "lossy"
    else:
        with pytest.raises(BundleError, match="fails its self-check"):
            draft(draft_precision="int4")
