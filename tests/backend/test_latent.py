"""Latent attention's small cache, on the kernel and without it. tests/export/trace has its families."""

import dataclasses
import json
import shutil

import numpy as np
import pytest

import exported
import families
import heads
import tiny
from backend.support import load
from backend.test_probe import assert_cuts_agree
from backend.test_recurrent import opened, wander
from kernel.test_bundles import ERRORS, assert_a_tree_is_as_plain_steps
from specdec import BundleError, Engine, ProviderError
from specdec.backend.padding import Padding
from specdec.bundle import Bundle
from specdec.bundle.manifest import parse_manifest
from specdec.kv_cache import Scorer
from specdec_export import export_bundle
from specdec_export.api import plan_jobs
from specdec_export.estimate import estimate
from specdec_export.plan.extras import has_transformers_5

NUMBERS_PER_TOKEN = 2 * (72 + 8)  # two layers of a latent vector and a rotary key


@pytest.fixture(scope="module")
def model():
    """Without experts, since rounding may make a router choose others."""
    return families.model("deepseek_v3", first_k_dense_replace=2)


@pytest.fixture(scope="module")
def source(model, tmp_path_factory):
    """Saved as Kimi K2 is, with code of its own that must not run."""
    folder = tiny.save(tmp_path_factory.mktemp("kimi"), model)
    code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "kimi_k2", "auto_map": code}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text("raise SystemExit('the code of the checkpoint ran')")
    return folder


@pytest.fixture(scope="module")
def bundles(source, tmp_path_factory):
    """Exports a precision once, and gives its folder."""
    folder = tmp_path_factory.mktemp("latent")

    def bundle(precision):
        if not (folder / precision).exists():
            export_bundle(source, folder / precision, providers="cpu", precision=precision)
        return folder / precision

    return bundle


@pytest.mark.parametrize(("precision", "width"), [("fp32", 4), ("int8", 2)])
def test_a_token_takes_one_latent_vector_and_one_rotary_key(source, bundles, precision, width):
    manifest = Bundle.open(bundles(precision)).manifest
    (job,) = plan_jobs(source, providers="cpu", precision=precision)
    stored = manifest.target.variants[0].cache.bytes_per_token
    assert stored == estimate(job).graphs[0].token_bytes == NUMBERS_PER_TOKEN * width
    assert manifest.format == 3


@pytest.mark.parametrize(
    ("kernel", "paged", "padding"),
    [("", True, Padding()), ("", False, Padding()), ("off", False, Padding(multiple=4))],
)
def test_any_passes_give_transformers_logits(model, bundles, monkeypatch, kernel, paged, padding):
    monkeypatch.setenv("SPECDEC_KERNEL", kernel)
    with opened(bundles("fp32"), paged_cache=paged) as decoder:
        decoder.set_padding(padding)
        for text, logits in wander(decoder, 15):
            np.testing.assert_allclose(logits, exported.expected(model, text)[-len(logits) :], atol=1e-3)


@pytest.mark.parametrize("precision", ["int8", pytest.param("int4", marks=pytest.mark.long)])
def test_quantised_logits_are_near_and_have_the_same_bits_in_any_pass(model, bundles, monkeypatch, precision):
    decoder = load(bundles(precision), slots=3, reproducible=True, threads=2)
    assert decoder.width_invariant and decoder.padding == Padding()
    assert_cuts_agree(decoder, 512)
    assert_a_tree_is_as_plain_steps(Scorer(load(bundles(precision), slots=3)))
    ids = exported.text_ids(70)
    wanted = exported.expected(model, ids)
    for kernel in ("", "off"):
        monkeypatch.setenv("SPECDEC_KERNEL", kernel)
        logits = exported.drive(Scorer(load(bundles(precision))), ids)
        assert np.std(logits - wanted) < ERRORS[precision] * np.std(wanted)


def test_a_prefix_comes_back_from_the_disk(model, bundles, tmp_path):
    prompt = np.random.default_rng(0).integers(3, 512, size=140).tolist()
    results = []
    for _ in range(2):
        with Engine.load(
            bundles("fp32"), threads=1, prefix_cache_dir=tmp_path, prefix_cache_size=1 << 24
        ) as engine:
            results.append(engine.generate(prompt, max_tokens=8, temperature=0))
    assert results[0].token_ids == results[1].token_ids == exported.generated(model, prompt, 8)
    assert results[0].stats.cached_tokens == 0 and results[1].stats.cached_tokens >= 128


def test_the_prediction_layer_becomes_a_head_with_a_latent_cache(tmp_path):
    model = families.model("deepseek_v3")
    folder = heads.with_mtp(tiny.save(tmp_path / "model", model))
    manifest = export_bundle(folder, tmp_path / "bundle", providers="cpu", precision="fp32")
    (variant,) = manifest.head.model.variants
    assert (manifest.head.kind, variant.check.status, variant.cache.latent_size) == ("mtp", "passed", 72)
    prompt = exported.text_ids(9)
    with Engine.load(tmp_path / "bundle", threads=1) as engine:
        result = engine.generate(prompt, max_tokens=8, temperature=0, speculate="head", draft_tokens=2)
    assert result.stats.drafted and result.token_ids == exported.generated(model, prompt, 8)


def test_a_tokenizer_of_its_own_is_named(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "model")
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"auto_map": {"AutoTokenizer": ["own.Own", None]}})
    )
    with pytest.raises(BundleError, match=r"code of its own.*tokenizer\.json"):
        export_bundle(folder, tmp_path / "bundle", providers="cpu")


def test_a_cache_in_8_bits_is_refused(bundles):
    with pytest.raises(ProviderError, match="one vector as both key and value"):
        Engine.load(bundles("int8"), kv_cache_dtype="int8")


def test_other_providers_are_refused_at_once(tmp_path, model):
    with pytest.raises(
        BundleError, match=r"latent attention has a fused form for cpu.*Take --provider cpu\."
    ):
        export_bundle(tiny.save(tmp_path / "model", model), tmp_path / "bundle", providers="cuda")


def test_a_manifest_with_a_latent_cache_of_several_heads_is_refused(bundles):
    tree = dataclasses.asdict(Bundle.open(bundles("fp32")).manifest)
    tree["target"]["variants"][0]["cache"]["heads"] = 2
    with pytest.raises(BundleError, match="latent cache"):
        parse_manifest(json.dumps(tree).encode())


def test_deepseek_v2_is_refused_where_transformers_leaves_out_its_mscale(tmp_path):
    case = "deepseek_v2 with a query of full rank"
    families.model(case, rope_scaling=families.DEEPSEEK_YARN).config.save_pretrained(tmp_path)
    if has_transformers_5():
        assert not plan_jobs(tmp_path, providers="cpu")[0].why_not_fused
    else:
        with pytest.raises(BundleError, match=r"mscale_all_dim.*export-latest"):
            plan_jobs(tmp_path, providers="cpu")
