"""`specdec-export distill`, and the export of what it writes."""

import json
import logging
import shutil

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load, load_file, save_file
from transformers import AutoModelForCausalLM

import families
import tiny
from specdec import Engine, SpecdecError
from specdec.bundle import Bundle
from specdec.bundle.licenses import read_credits
from specdec_export import distill, export_bundle
from specdec_export.checkpoint.configuration import load_config
from specdec_export.checkpoint.model import Checkpoint
from specdec_export.checkpoint.source import Source
from specdec_export.cli import main
from specdec_export.train.bundle_target import open_bundle
from specdec_export.train.draft_learner import DraftLearner
from specdec_export.train.packing import Pack
from specdec_export.train.target import Target

CPU = torch.device("cpu")
PROMPTS = [[5, 6, 7], [5, 6, 9, 10, 11, 12], [5, 6, 20, 21]]
LICENCE = "MIT License\n\nPermission is hereby granted, free of charge, to any person obtaining a copy.\n"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A folder with the checkpoints `target` and `draft`, and the file `prompts.txt`."""
    folder = tmp_path_factory.mktemp("pair")
    tiny.checkpoint(folder / "target", max_position_embeddings=64)
    draft = tiny.checkpoint(folder / "draft", noise=0.3, tie_word_embeddings=True)
    (draft / "LICENSE").write_text(LICENCE)
    (draft / "README.md").write_text("---\nlicense: mit\n---\n")
    (folder / "prompts.txt").write_text("".join(f"Count to {n}\n" for n in range(20)))
    return folder


@pytest.fixture(scope="module")
def records(pair):
    source = Source.find(pair / "target")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cpu, "get_capabilities", dict)  # fp32, for a close comparison
        patch.setattr(torch.cuda, "is_available", bool)
        target = Target(source, load_config(source), [2], hidden_states=False)
    return target.answer(PROMPTS, [0.0] * 3, 24, lambda _: True)


@pytest.fixture(scope="module")
def distilled(pair):
    arguments = ["distill", str(pair / "target"), "--draft", str(pair / "draft"), "-o", str(pair / "tuned")]
    options = ["--data", str(pair / "prompts.txt"), "--minutes", "1e-6", "--keep-state"]
    result = CliRunner().invoke(main, arguments + options)
    assert result.exit_code == 0, result.output
    return pair / "tuned"


def started(draft, output, records):
    learner = DraftLearner(Checkpoint(Source.find(draft)), output, "target", CPU)
    learner.start(records)
    return learner


def draft_kl(pair, draft, output):
    manifest = export_bundle(pair / "target", output, draft=draft, providers="cpu", draft_precision="int4")
    return manifest.draft.variants[0].check.kl


def test_a_bundle_gives_the_answers_and_labels_that_torch_gives(tiny_bundle, records):
    with open_bundle(tiny_bundle, 64) as teacher:
        theirs = teacher.answer(PROMPTS, [0.0] * 3, 25, lambda _: True)
        cut_short = teacher.answer(PROMPTS * 20, [0.8] * 60, 50, lambda _: False)
    for record, expected in zip(theirs, records, strict=True):
        assert torch.equal(record.tokens, expected.tokens)
        answer = slice(record.shared, None)
        assert torch.equal(record.label_ids[answer, 0], expected.label_ids[answer, 0])
        logits = expected.label_logits[answer, :20]
        torch.testing.assert_close(
            record.label_logits[answer].softmax(1), logits.softmax(1), atol=1e-3, rtol=0
        )
    assert cut_short and all(len(record) == len(record.label_ids) for record in cut_short)


@pytest.mark.parametrize(("family", "attention"), [("llama", "sdpa"), ("llama", "eager"), ("gpt2", "eager")])
@torch.no_grad()
def test_a_pack_gives_each_text_the_logits_that_it_has_alone(records, family, attention):
    model = tiny.model(family)
    model.set_attn_implementation(attention)
    alone = torch.cat([model(record.tokens[None]).logits[0, record.shared :] for record in records])
    torch.testing.assert_close(Pack(records, CPU).logits(model), alone, atol=1e-3, rtol=0)


def test_a_draft_learns_the_answers_that_it_is_shown(pair, records, tmp_path):
    learner = started(pair / "draft", tmp_path, records)
    assert learner.acceptance(records)[0] < 0.3
    for _ in range(60):
        learner.backward(records)
        learner.update(5.0)
    assert learner.acceptance(records)[0] > 0.8


@pytest.mark.parametrize(
    "case",
    ["gpt2", "gpt_neox parallel", "glm", "gemma2", "lfm2", pytest.param("mixtral", marks=pytest.mark.long)],
)
def test_the_checkpoint_is_the_model_that_was_trained(records, tmp_path, case):
    """Their projections are transposed, reordered, merged, or not a multiple of 64 wide."""
    original = families.model(case, **({"intermediate_size": 200} if case == "glm" else {}))
    learner = started(tiny.save(tmp_path / "draft", original), tmp_path, records)
    learner.backward(records)
    learner.update(10.0)
    learner.publish()
    tokens = records[0].tokens[None]
    with torch.no_grad():
        trained = learner._model(tokens).logits
        saved = AutoModelForCausalLM.from_pretrained(
            tmp_path, dtype=torch.float32, attn_implementation="eager"
        )
        error, change = ((model(tokens).logits - trained).std() for model in (saved, original))
    assert error < 0.1 * change  # the files hold bf16


def test_the_export_keeps_the_trained_rounding_and_the_licence(pair, distilled, tmp_path):
    assert (
        draft_kl(pair, distilled, tmp_path / "kept") < draft_kl(pair, pair / "draft", tmp_path / "anew") / 20
    )
    bundle = Bundle.open(tmp_path / "kept")
    assert read_credits(bundle)[1].license == "mit"
    assert bundle.path("licenses/draft/LICENSE").read_text() == LICENCE
    with Engine.load(bundle.folder, threads=1) as engine:
        plain = engine.generate(PROMPTS[0], max_tokens=20, speculate="off")
        assert engine.generate(PROMPTS[0], max_tokens=20, draft_tokens=3).token_ids == plain.token_ids
    files = [path for path in distilled.rglob("*") if path.is_file()]
    assert not [path.name for path in files if bytes(pair) in path.read_bytes()]


def test_a_weight_that_was_changed_since_is_rounded_anew(pair, distilled, tmp_path, caplog):
    changed = shutil.copytree(distilled, tmp_path / "changed")
    weights = load((changed / "model.safetensors").read_bytes())  # Windows cannot replace a mapped file
    weights["model.layers.1.self_attn.o_proj.weight"] *= -1
    save_file(weights, changed / "model.safetensors", {"format": "pt"})
    with caplog.at_level(logging.WARNING, "specdec"):
        assert draft_kl(pair, changed, tmp_path / "bundle") < 0.3
    assert "model.layers.1.self_attn.o_proj has changed since it was distilled" in caplog.text

    (changed / "rounding.safetensors").write_bytes(b"cut")
    with pytest.raises(SpecdecError, match="is damaged"):
        draft_kl(pair, changed, tmp_path / "other")


def test_a_run_resumes_with_its_own_settings_alone(pair, distilled, tmp_path):
    output = shutil.copytree(distilled, tmp_path / "tuned")
    options = {"data": pair / "prompts.txt", "minutes": 1e-6}
    with pytest.raises(SpecdecError, match="holds a run with"):
        distill(pair / "target", output, draft=pair / "target", **options)
    curve = distill(pair / "target", output, draft=pair / "draft", **options)
    assert [point["steps"] for point in curve] == [1, 2]
    assert [json.loads(line) for line in (output / "curve.jsonl").read_text().splitlines()] == curve
    assert not (output / "training").exists()
    before, after = (load_file(folder / "rounding.safetensors") for folder in (distilled, output))
    assert torch.equal(before["lm_head.codes"], after["lm_head.codes"])
    assert not torch.equal(before["lm_head.scales"], after["lm_head.scales"])


def test_a_bundle_teaches_with_no_prompts(pair, tiny_bundle, tmp_path):
    curve = distill(tiny_bundle, tmp_path / "tuned", draft=pair / "draft", minutes=1e-6)
    assert curve[-1]["tokens_trained"] > 0 and (tmp_path / "tuned/config.json").is_file()


def test_what_cannot_be_distilled_is_refused_before_anything_is_written(pair, tiny_bundle, tmp_path):
    foreign = tiny.checkpoint(tmp_path / "foreign", tokenizer_size=400)
    unfused = tiny.checkpoint(tmp_path / "unfused", "bloom")
    for target, options, cause in [
        (pair / "target", {}, "Name the model to tune with --draft"),
        (tiny_bundle, {}, "Name the model to tune with --draft"),
        (tiny_bundle, {"draft": pair / "draft", "revision": "main"}, "is a bundle, which has no revisions"),
        (tiny_bundle, {"draft": pair / "draft", "minutes": 0}, "minutes is 0"),
        (pair / "target", {"draft": foreign}, "another tokenizer"),
        (pair / "target", {"draft": unfused}, "cannot be distilled.*BloomMLP"),
    ]:
        with pytest.raises(SpecdecError, match=cause):
            distill(target, tmp_path / "tuned", **options)
    assert not (tmp_path / "tuned").exists()
