"""What a graph stores in each precision, and its reduced outputs."""

import io
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import tiny
from exported import decoder, text_ids
from specdec.kv_cache import SequenceInput
from specdec_export import export_bundle
from specdec_export.graph.builder import GRAPH_FILE, Graph
from specdec_export.graph.operators import reduce_logits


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


def test_reduced_outputs_agree_with_the_logits(tiny_bundle: Path) -> None:
    with decoder(tiny_bundle) as scorer:
        result = scorer.forward([SequenceInput(0, 0, text_ids(9), 2, temperature=0.7)])
        logits = result.logits(1)
        assert list(result.top_ids[1]) == list(np.argsort(-logits)[:64])
        assert result.denominator[1] == pytest.approx(np.exp((logits - logits.max()) / 0.7).sum(), rel=1e-4)


@pytest.mark.parametrize("in_halves", [False, True])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("position", [0, 100, 1002])
def test_one_bad_logit_makes_the_softmax_denominator_nan(
    in_halves: bool, poison: float, position: int, tmp_path: Path
) -> None:
    graph = Graph(io.BytesIO(), "float32")
    x = graph.input("x", np.float32, ["wanted", 1003])
    inverse_temperature = graph.input("inverse_temperature", np.float32, ["wanted", 1])
    *_, mass = reduce_logits(graph, x, inverse_temperature, 1003, in_halves=in_halves)
    graph.output("mass", mass, np.float32, ["wanted", 1])
    graph.save(tmp_path)
    logits = np.random.default_rng(0).standard_normal((2, 1003), np.float32)
    logits[1, position] = poison
    feed = {"x": logits, "inverse_temperature": np.ones((2, 1), np.float32)}
    (mass,) = onnxruntime.InferenceSession(tmp_path / GRAPH_FILE).run(["mass"], feed)
    assert np.isnan(mass[:, 0]).tolist() == [False, True]
    assert mass[0, 0] == pytest.approx(np.exp(logits[0] - logits[0].max()).sum(), rel=1e-5)


@pytest.mark.parametrize(("stored", "activations"), [("bfloat16", "bfloat16"), ("float32", "float16")])
def test_a_quantised_gpu_graph_keeps_bf16_activations(stored: str, activations: str, tmp_path: Path) -> None:
    import torch

    source = tiny.save(tmp_path / "source", tiny.model().to(getattr(torch, stored)))
    precision = ["cuda=int8", "tensorrt=fp8"]
    manifest = export_bundle(
        source, tmp_path / "bundle", providers=["cuda", "tensorrt"], precision=precision, max_context=64
    )
    assert [variant.cache.dtype for variant in manifest.target.variants] == [activations] * 2


@pytest.mark.parametrize(("stored", "kept"), [("bfloat16", "BFLOAT16"), ("float32", "FLOAT16")])
def test_an_untied_embedding_has_16_bits_on_the_cpu(stored: str, kept: str, tmp_path: Path) -> None:
    import torch

    source = tiny.save(tmp_path / "source", tiny.model().to(getattr(torch, stored)))
    (variant,) = export_bundle(source, tmp_path / "bundle", providers="cpu", max_context=32).target.variants
    graph = onnx.load(tmp_path / "bundle" / variant.graph, load_external_data=False).graph
    (table,) = (tensor for tensor in graph.initializer if "embed_tokens" in tensor.name)
    assert onnx.TensorProto.DataType.Name(table.data_type) == kept and variant.check.kl < 0.02
