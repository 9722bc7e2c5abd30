"""The export measures how often the target accepts a head's draft, and stops at a useless head."""

import pytest
import torch
from safetensors.numpy import load_file

import heads
import tiny
from specdec import BundleError
from specdec.bundle import Acceptance, Bundle
from specdec.tokenizer import Tokenizer
from specdec_export import export_bundle
from specdec_export.check.acceptance import agreement, beats_chance
from specdec_export.check.reference import sample_token_ids
from specdec_export.checkpoint.model import Checkpoint
from specdec_export.checkpoint.source import Source

FP32 = {"providers": "cpu", "precision": "fp32"}


def reading_the_sample(folder):
    """Makes a model predict, from each token alone, one that follows it in the self-check's text."""
    ids = torch.tensor(sample_token_ids(Checkpoint(Source.find(folder)), Tokenizer.load(folder)))
    table = torch.from_numpy(load_file(folder / "model.safetensors")["model.embed_tokens.weight"])
    following = torch.nn.functional.one_hot(ids[1:], tiny.VOCAB_SIZE).float()
    lm_head = torch.linalg.lstsq(table[ids[:-1]], following).solution.T
    lm_head += 1e-3 * torch.randn(lm_head.shape, generator=torch.Generator().manual_seed(0))  # breaks ties
    heads.add_tensors(folder, {"lm_head.weight": lm_head.contiguous().numpy()})
    return heads.silence_layers(folder)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return reading_the_sample(heads.target(tmp_path_factory.mktemp("acceptance") / "target"))


def test_a_head_that_computes_what_its_target_does_is_always_accepted(target, tmp_path):
    head = heads.silence_layers(heads.dflash(tmp_path / "head", sample_from_anchor=True))
    export_bundle(target, tmp_path / "bundle", draft=head, **FP32)
    measured = Bundle.open(tmp_path / "bundle").manifest.head.acceptance
    assert measured.rate == 1 and measured.chance < 0.1 and measured.positions > 100


def test_the_same_head_read_one_position_off_stops_the_export(target, tmp_path):
    head = heads.silence_layers(heads.dflash(tmp_path / "head"))
    with pytest.raises(BundleError, match="no better than chance"):
        export_bundle(target, tmp_path / "bundle", draft=head, **FP32)
    assert not (tmp_path / "bundle").exists()


def test_a_useless_layer_that_nobody_asked_for_is_left_out(tmp_path, caplog):
    folder = reading_the_sample(heads.glm_with_mtp(tmp_path / "target"))
    manifest = export_bundle(folder, tmp_path / "bundle", **FP32)
    assert manifest.head is None and not any("head.onnx" in name for name in manifest.files)
    assert "no better than chance, and is left out" in caplog.text


def test_always_drafting_the_commonest_token_is_chance():
    wanted = [7, 7, 7, 8] * 50
    assert agreement([7] * 200, wanted) == Acceptance(0.75, 0.75, 200)
    assert not beats_chance(agreement([7] * 200, wanted))
    assert beats_chance(agreement(wanted, wanted))


def test_a_markov_head_counts_in_the_measured_acceptance(target, tmp_path):
    export_bundle(target, tmp_path / "bundle", draft=heads.markov_twin(tmp_path / "head", target), **FP32)
    assert Bundle.open(tmp_path / "bundle").manifest.head.acceptance.rate == 1
