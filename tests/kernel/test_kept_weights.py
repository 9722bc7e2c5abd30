"""A quantised checkpoint's own integers in the CPU's graph, on the kernel and on built-in operators."""

from functools import partial

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import families
import quantized as q
import tiny
from exported import decoder, drive, expected, text_ids
from specdec_export import export_bundle
from specdec_export.check import compare
from specdec_export.checkpoint.integers import Integers
from specdec_export.graph.kernel.inputs import ExpertsInputs, LinearInputs
from specdec_export.graph.kernel.panels import kept_panels
from specdec_export.plan.extras import has_transformers_5


def export(source, bundle, **options):
    manifest = export_bundle(source, bundle, providers="cpu", max_context=64, **options)
    (variant,) = manifest.target.variants
    return variant, onnx.load(bundle / variant.graph).graph


def kept_layers(graph):
    return [bool(LinearInputs(*node.input).zeros) for node in graph.node if node.op_type == "Linear"]


def errors(bundle, model, monkeypatch):
    """Relative to the logits' size: on the kernel, and then on built-in operators."""
    wanted, found = expected(model, text_ids(48)), []
    for _ in range(2):
        with decoder(bundle) as ours:
            found.append(np.std(drive(ours, text_ids(48)) - wanted) / np.std(wanted))
        monkeypatch.setenv("SPECDEC_KERNEL", "off")
    return found


@pytest.mark.parametrize(
    ("save", "precision"),
    [
        (partial(q.save_gptq, group_size=32, desc_act=True), "int4"),
        pytest.param(partial(q.save_awq, group_size=128), "int4", marks=pytest.mark.long),
        (partial(q.save_gptq, bits=8, group_size=-1), "int8"),
    ],
)
def test_the_cpu_keeps_the_integers_by_default(save, precision, tmp_path, monkeypatch):
    model = tiny.model(hidden_size=128, intermediate_size=96, tie_word_embeddings=True)
    model.model.norm.weight.data /= 4  # or the logits are so sharp that no quantised default passes
    variant, graph = export(save(tmp_path / "model", model), tmp_path / "bundle")
    assert (variant.precision, variant.format, kept_layers(graph)) == (precision, 3, [True] * 8 + [False])
    assert (
        max(errors(tmp_path / "bundle", model, monkeypatch)) < 0.08
    )  # what activations in 8 bits cost so small a model


def test_a_kept_default_that_loses_more_than_int8_may_is_rounded_again(tmp_path, monkeypatch):
    monkeypatch.setattr(compare, "MAX_DEFAULT_KL", 0.0)
    monkeypatch.setitem(compare.MAX_KL, "int8", 1.0)
    variant, graph = export(
        q.save_awq(tmp_path / "model", tiny.model(num_hidden_layers=1)), tmp_path / "bundle"
    )
    assert (variant.precision, variant.format, any(kept_layers(graph))) == ("int8", 1, False)


def test_bf16_scales_far_below_the_range_of_fp16_are_kept_exactly():
    scales = np.float32(255 * 2.0**-27) * np.ones((32, 1), np.float32)
    integers = Integers(np.ones((32, 64), np.uint8), scales, np.zeros((32, 1), np.uint8), 8)
    panels = kept_panels(integers, np.zeros(0, np.int32), gated=False)
    np.testing.assert_array_equal(panels.scales[0].T * panels.factors, integers.floats())


@pytest.mark.skipif(has_transformers_5(), reason="the writer needs a module for each expert")
@pytest.mark.parametrize("act_order", [False, pytest.param(True, marks=pytest.mark.long)])
def test_experts_are_kept_unless_they_have_an_order_of_their_own(act_order, tmp_path, monkeypatch):
    model = families.model("mixtral", num_local_experts=2, intermediate_size=96)
    source = q.save_gptq(tmp_path / "model", model, group_size=32, desc_act=act_order)
    _, graph = export(source, tmp_path / "bundle", precision="int4")
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for inputs in (ExpertsInputs(*node.input) for node in graph.node if node.op_type == "Experts"):
        assert bool(inputs.up_zeros) == bool(inputs.down_zeros) == (not act_order)
        assert stored[inputs.up_values].shape[1] == 64 * (8 if act_order else 4) // 32
    assert (
        max(errors(tmp_path / "bundle", model, monkeypatch)) < 0.08
    )  # what activations in 8 bits cost so small a model
