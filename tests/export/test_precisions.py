"""Precisions and providers, what is stored, and the self-check's verdicts."""

import dataclasses
import io
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import tiny
from exported import decoder, expected, text_ids
from specdec.backend import PROVIDERS
from specdec.bundle import Bundle
from specdec.errors import BundleError
from specdec.model import Model, Row, Scores
from specdec_export import check, export_bundle, survey
from specdec_export.checkpoint import Checkpoint
from specdec_export.graph import GRAPH_FILE, Graph
from specdec_export.operators import reduce_logits
from specdec_export.parts import products_of
from specdec_export.plan import plan_builds
from specdec_export.reference import reference_logits
from specdec_export.source import Source

without_gpu = pytest.mark.skipif(not PROVIDERS["cuda"].obstacle(), reason="about a machine with no GPU")


@pytest.fixture(scope="module")
def tied(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return tiny.checkpoint(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True, vocab_size=4096)


@pytest.mark.parametrize(
    ("precision", "bytes_a_weight", "cache"),
    [("fp32", 4, "float32"), ("fp16", 2, "float16"), ("int8", 1, "float16"), ("int4", 1, "float16")],
)
def test_tied_weights_are_stored_once(
    tied: Path, precision: str, bytes_a_weight: float, cache: str, tmp_path: Path
) -> None:
    """In int4 too the head has 8 bits."""
    manifest = export_bundle(tied, tmp_path / "bundle", providers="cpu", precision=precision, max_context=64)
    (variant,) = manifest.target.variants
    assert (variant.precision, variant.cache.dtype) == (precision, cache)
    graph = onnx.load(tmp_path / "bundle" / variant.graph, load_external_data=False).graph
    sizes = [int(e.value) for t in graph.initializer for e in t.external_data if e.key == "length"]
    table = 4096 * 64 * bytes_a_weight
    assert len([size for size in sizes if size >= table]) == 1


@pytest.mark.parametrize(
    ("family", "parameter", "value", "context", "cache"),
    [
        ("qwen2", "k_proj.bias", 1, 64, "float16"),
        ("qwen2", "k_proj.bias", 300, 64, "float32"),
        ("qwen3", "k_norm.weight", 30, 64, "float32"),
        ("qwen2", "k_proj.bias", 1, 70_000, "float16"),
    ],
)
def test_only_large_keys_keep_an_fp32_cache(family, parameter, value, context, cache, tmp_path):
    built = tiny.model(family, max_position_embeddings=context)
    built.get_parameter(f"model.layers.1.self_attn.{parameter}").data[0] = value
    source = tiny.save(tmp_path / "model", built)
    manifest = export_bundle(source, tmp_path / "bundle", providers="cpu", precision="int8")
    assert manifest.target.variants[0].cache.dtype == cache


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


@without_gpu
def test_precisions_default_by_provider_and_the_draft_has_its_own() -> None:
    assert [[b.name for b in builds] for builds in plan_builds((), (), ())] == [["cpu-int8"], ["cpu-int4"]]
    target, draft = plan_builds(["cpu", "cuda", "webgpu"], ["fp32", "cuda=int4"], "webgpu=int8")
    assert [build.name for build in target] == ["cpu-fp32", "cuda-int4", "webgpu-fp32"]
    assert [build.name for build in draft] == ["cpu-int4", "cuda-fp16", "webgpu-int8"]


@pytest.mark.parametrize(
    ("providers", "precision", "message"),
    [
        ("cpu", "bf16", "cpu provider does not run bf16"),
        ("cuda", "fp32", "--precision cuda=fp16"),
        ("tensorrt", "int8", "tensorrt provider does not run int8"),
        ("cpu", "cuda=fp16", "Add --provider cuda"),
        ("cpu", ["int8", "int4"], "Both int8 and int4"),
        ("cpu", "int3", "not a precision"),
        ("cpu", "=int8", "not a provider"),
        ("metal", (), "not a provider"),
    ],
)
def test_an_impossible_precision_is_refused(providers: str, precision: str, message: str) -> None:
    with pytest.raises(BundleError, match=message):
        plan_builds(providers, precision, ())


def test_a_lossy_graph_warns(
    tied: Path, tmp_path: Path, caplog: pytest.LogCaptureFixture, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setitem(check.MAX_KL, "int4", 1e-4)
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
    monkeypatch.setattr(survey._Surveyor, "_scale", lambda *_: 0.25 if precision == "fp32" else 2.0)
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


class NoRollback:
    """A decoder that appends to its cache, wherever a row says that it starts."""

    def __init__(self, inner: Model) -> None:
        self.inner, self.length = inner, 0

    def __getattr__(self, name: str) -> object:
        return getattr(self.inner, name)

    def forward(self, rows: Sequence[Row]) -> Scores:
        start, self.length = self.length, self.length + len(rows[0].tokens)
        return self.inner.forward([rows[0]._replace(start=start)])


def test_the_check_notices_a_failed_rollback(tiny_bundle: Path) -> None:
    reference = check.Reference(text_ids(60), expected(tiny.model(), text_ids(60)))
    with decoder(tiny_bundle) as model:
        assert check.judge(model, reference, "fp32").status == "passed"
        with pytest.raises(BundleError, match="after a rollback"):
            check.judge(NoRollback(model), reference, "fp32")
        shifted = dataclasses.replace(reference, logits=reference.logits + 0.01)
        assert check.judge(model, shifted, "fp32").status == "lossy"


def test_reduced_outputs_agree_with_the_logits(tiny_bundle: Path) -> None:
    with decoder(tiny_bundle) as model:
        result = model.forward([Row(0, 0, text_ids(9), 2, temperature=0.7)])
        logits = result.logits(1)
        assert list(result.top_ids[1]) == list(np.argsort(-logits)[:64])
        assert result.mass[1] == pytest.approx(np.exp((logits - logits.max()) / 0.7).sum(), rel=1e-4)


def test_the_stored_reference_is_transformers(tiny_bundle: Path) -> None:
    bundle = Bundle.open(tiny_bundle)
    stored = np.load(bundle.path(bundle.manifest.target.reference))
    logits = expected(tiny.model(), stored["token_ids"].tolist())
    logprobs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    assert stored["top_ids"].shape == (tiny.CONTEXT, 64)
    np.testing.assert_allclose(stored["top_logprobs"], -np.sort(-logprobs)[:, :64], atol=1e-4)


def test_calibration_shows_each_product_its_own_inputs(tiny_bundle: Path) -> None:
    checkpoint = Checkpoint(Source.find(tiny_bundle.parent / "target"))
    products = [product for part in survey.survey(checkpoint).values() for product in products_of(part)]
    seen = []
    logits = reference_logits(
        checkpoint,
        text_ids(20),
        calibration_ids=text_ids(50)[5:],
        products=products,
        observe=lambda product, weight, inputs: seen.append((product, weight, inputs)),
    )
    np.testing.assert_allclose(logits, expected(tiny.model(), text_ids(20)), atol=1e-4)
    assert [product.role for product, _, _ in seen] == ["qkv", "o", "gate_up", "down"] * 2 + ["head"]
    assert all(weight.shape == p.shape and inputs.shape == (45, p.shape[1]) for p, weight, inputs in seen)
    _, head, hidden = seen[-1]
    np.testing.assert_allclose(hidden[:20] @ head.T, expected(tiny.model(), text_ids(25)[5:]), atol=1e-4)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("position", [0, 100, 1002])
def test_one_bad_logit_makes_the_mass_nan(poison: float, position: int, tmp_path: Path) -> None:
    graph = Graph(io.BytesIO(), "float32")
    x = graph.input("x", np.float32, ["wanted", 1003])
    *_, mass = reduce_logits(graph, x, graph.input("inverse_temperature", np.float32, ["wanted", 1]), 64)
    graph.output("mass", mass, np.float32, ["wanted", 1])
    graph.save(tmp_path)
    logits = np.random.default_rng(0).standard_normal((2, 1003), np.float32)
    logits[1, position] = poison
    feed = {"x": logits, "inverse_temperature": np.ones((2, 1), np.float32)}
    (mass,) = onnxruntime.InferenceSession(tmp_path / GRAPH_FILE).run(["mass"], feed)
    assert np.isnan(mass[:, 0]).tolist() == [False, True]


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

    monkeypatch.setitem(check.MAX_KL, "int4", 10)
    assert draft().precision == "int4"
    monkeypatch.setitem(getattr(check, limits), "int4", 1e-6)
    assert draft().precision == "int8"
    if status == "lossy":
        assert draft(draft_precision="int4").check.status == "lossy"
    else:
        with pytest.raises(BundleError, match="fails its self-check"):
            draft(draft_precision="int4")


@pytest.mark.parametrize(("stored", "activations"), [("bfloat16", "bfloat16"), ("float32", "float16")])
def test_a_quantised_gpu_graph_keeps_bf16_activations(stored: str, activations: str, tmp_path: Path) -> None:
    import torch

    source = tiny.save(tmp_path / "source", tiny.model().to(getattr(torch, stored)))
    precision = ["cuda=int8", "tensorrt=fp8"]
    manifest = export_bundle(
        source, tmp_path / "bundle", providers=["cuda", "tensorrt"], precision=precision, max_context=64
    )
    assert [variant.cache.dtype for variant in manifest.target.variants] == [activations] * 2
