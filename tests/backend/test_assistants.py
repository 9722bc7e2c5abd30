"""Gemma 4's assistants, against transformers' own. .ci/export-latest.sh runs these."""

import numpy as np
import pytest
import torch
import transformers

import heads
import tiny
from backend import emulated_jobs
from backend.support import exporting, needs_gpu_wheel
from backend.test_emulated_models import TEXT, assert_near, assert_same_text, batches, emulated, exported
from backend.test_gpu_heads import assert_runs_whole_on_the_gpu
from exported import text_ids
from specdec import BundleError, Engine
from specdec.bundle import KERNEL_HEAD_GRAPH, PAGED_HEAD_GRAPH
from specdec_export import export_bundle
from specdec_export.checkpoint.assistant_model import EXCLUDED
from twins import assert_twins

pytestmark = pytest.mark.skipif(
    not hasattr(transformers, "Gemma4AssistantConfig"), reason="needs the export-latest extra"
)

LAYERS = {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 12,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
}
KINDS = ["sliding_attention", "full_attention"]
CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 16, "centroid_intermediate_top_k": 12}
KEYS_FOR_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}


def pair(folder, family="gemma4", layers=(), **fields):
    """A target whose last two layers share keys and values, and an assistant of another width."""
    layers = LAYERS | dict(layers)
    model = tiny.model(
        f"{family}_text", num_hidden_layers=6, layer_types=3 * KINDS, num_kv_shared_layers=2, **layers
    )
    tiny.save(folder / "target", model)
    own = {"hidden_size": 128, "num_hidden_layers": 3, "layer_types": [KINDS[0], *KINDS]}
    text = heads.LAYERS | layers | own | {"model_type": f"{family}_text"}
    del text["rope_theta"]
    config = transformers.AutoConfig.for_model(
        f"{family}_assistant", text_config=text, **{"backbone_hidden_size": heads.SIZE} | fields
    )
    assistant = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    generator = torch.Generator().manual_seed(2)
    for name, tensor in assistant.state_dict().items():
        if name.endswith("token_ordering"):
            tensor.copy_(torch.randperm(len(tensor), generator=generator))
        else:
            tensor.copy_((tensor.ndim == 1) + 0.15 * torch.randn(tensor.shape, generator=generator))
    assistant.save_pretrained(folder / "head")
    return model, assistant


@torch.no_grad()
def their_logits(model, assistant, text, drafted):
    """The steps of transformers' candidate generator, with our draft tokens in place of its own."""
    output = model(
        torch.tensor([text[:-1]]), output_hidden_states=True, return_shared_kv_states=True, use_cache=False
    )
    state = output.hidden_states[-1][:, -1:]
    for token in [text[-1], *drafted]:
        step = assistant(
            inputs_embeds=torch.cat([model.get_input_embeddings()(torch.tensor([[token]])), state], dim=-1),
            position_ids=torch.tensor([[len(text) - 1]]),
            shared_kv_states=output.shared_kv_states,
        )
        state = step.last_hidden_state
    return step.logits[0].numpy()


@pytest.mark.parametrize(
    ("family", "layers", "fields"), [("gemma4", {}, CLUSTERS), ("gemma4_unified", KEYS_FOR_VALUES, {})]
)
def test_logits_in_the_engine_are_those_of_transformers(tmp_path, monkeypatch, family, layers, fields):
    model, assistant = pair(tmp_path, family, layers, **fields)
    bundle = tmp_path / "bundle"
    manifest = export_bundle(
        tmp_path / "target", bundle, draft=tmp_path / "head", providers="cpu", precision="fp32"
    )
    assert (manifest.format, manifest.head.model.variants[0].check.status) == (3, "passed")
    heard, prompt = heads.listen(monkeypatch), (2 * text_ids(40))[:60]  # the answer runs into a second block
    options = {"max_tokens": 10, "temperature": 0} | heads.FEW_TOKENS
    with Engine.load(bundle, threads=1) as engine:
        first = engine.generate(prompt, speculate="head", **options)
        prompts = [prompt[:5], [*prompt, *first.token_ids, 9]]
        results = engine.generate_batch(prompts, speculate="head", **options)
        plain = engine.generate_batch([prompt, *prompts], speculate="off", **options)
    assert [result.token_ids for result in (first, *results)] == [result.token_ids for result in plain]
    assert len(heard) > 20 and {len(row.drafted) for row in heard} >= {0, 1, 2}
    for row in heard:
        theirs = their_logits(model, assistant, row.text, row.drafted)
        kept = theirs > theirs.min() if fields else np.isfinite(theirs)
        assert (kept == (row.logits != EXCLUDED)).all()
        np.testing.assert_allclose(row.logits[kept], theirs[kept], atol=2e-3)


def test_cuda_has_paged_twins(tmp_path):
    pair(tmp_path, **CLUSTERS)
    with exporting("cuda", precisions=("fp32",)):
        manifest = export_bundle(
            tmp_path / "target", tmp_path / "bundle", draft=tmp_path / "head", providers="cuda"
        )
    folder, (variant,) = tmp_path / "bundle/target/cuda-fp32", manifest.head.model.variants
    assert variant.check.status == "passed"
    for file in (PAGED_HEAD_GRAPH, KERNEL_HEAD_GRAPH):
        assert "hidden_states" in assert_twins(
            folder / "head.onnx", folder / file, variant.cache, tiny.VOCAB_SIZE
        )


@pytest.mark.long
def test_quantised_graphs_pass_their_check(tmp_path):
    pair(tmp_path, **CLUSTERS)
    options = {"draft": tmp_path / "head", "providers": ["cpu", "cuda"], "precision": "int8"}
    manifest = export_bundle(tmp_path / "target", tmp_path / "bundle", **options)
    assert all(variant.check.top_agreement > 0.5 for variant in manifest.head.model.variants)


@pytest.mark.long
@needs_gpu_wheel
def test_the_emulated_cuda_kernel_scores_as_the_cpu_does(tmp_path, null_driver):
    pair(tmp_path, **CLUSTERS)
    options = {"draft": tmp_path / "head", "precision": ["fp32", "cuda=fp16"]}
    bundle, texts = (
        exported(tmp_path, tmp_path / "target", ["cpu", "cuda"], **options),
        [TEXT[:52], TEXT[70:75]],
    )
    requests = batches(texts, "head", **heads.FEW_TOKENS | {"temperature": 20})
    logits, report = emulated(
        null_driver,
        {"job": "head_logits", "bundle": bundle, "texts": texts},
        {"job": "requests", "bundle": bundle, "batches": requests},
    )
    logits, wanted = np.array(logits), np.array(emulated_jobs.head_logits(bundle, texts, "cpu"))
    # Where two clusters nearly tie, fp16 may take the other. That may happen once in all these positions.
    assert ((logits == EXCLUDED) != (wanted == EXCLUDED)).sum() <= 2 * tiny.VOCAB_SIZE // CLUSTERS[
        "num_centroids"
    ]
    kept = (logits != EXCLUDED) & (wanted != EXCLUDED)
    assert_near(logits[kept], wanted[kept], "fp16")
    assert_same_text(report, has_chains=False)


@pytest.mark.long
@needs_gpu_wheel
def test_it_runs_whole_on_the_gpu(tmp_path, null_driver):
    pair(tmp_path, **CLUSTERS)
    export_bundle(tmp_path / "target", tmp_path / "bundle", draft=tmp_path / "head", providers="cuda")
    assert_runs_whole_on_the_gpu(null_driver, tmp_path / "bundle")


def test_an_assistant_of_another_model_is_refused(tmp_path):
    pair(tmp_path, backbone_hidden_size=96)
    with pytest.raises(BundleError, match="hidden size is 96, not 64"):
        export_bundle(tmp_path / "target", tmp_path / "bundle", draft=tmp_path / "head")
    with pytest.raises(BundleError, match="made for another model"):
        export_bundle(
            heads.target(tmp_path / "llama", hidden_size=96), tmp_path / "bundle", draft=tmp_path / "head"
        )
