"""`train-head` on a tiny target: what it records, what it learns, what it writes and what it refuses."""

import json
import logging
import shutil

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load, load_file

import tiny
from specdec import Engine
from specdec.errors import SpecdecError
from specdec.tokenizer import Tokenizer
from specdec_export import export_bundle, train_head
from specdec_export.checkpoint.configuration import load_config
from specdec_export.checkpoint.source import Source
from specdec_export.cli import main
from specdec_export.train import folder, loop, objective
from specdec_export.train.dspark import BLOCK, DSpark
from specdec_export.train.head import Head
from specdec_export.train.kinds import find_kind
from specdec_export.train.muon import Muon, orthogonalised
from specdec_export.train.prompts import FilePrompts
from specdec_export.train.store import Store
from specdec_export.train.target import Target, likeliest


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny.checkpoint(tmp_path_factory.mktemp("target"), num_hidden_layers=3, max_position_embeddings=64)


@pytest.fixture
def target(checkpoint, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)  # fp32, for a close comparison
    monkeypatch.setattr(torch.cuda, "is_available", bool)
    source = Source.find(checkpoint)
    return Target(source, load_config(source), [2])


@pytest.fixture
def records(target):
    prompts = [[5, 6, 7], [5, 6, 9, 10, 11, 12], [5, 6, 20, 21]]
    return target.answer(prompts, [0.0] * 3, 8, lambda _: True)


def test_batched_records_are_those_of_each_text_alone(records):
    model = tiny.model(num_hidden_layers=3)
    assert [len(record) for record in records] == [11, 14, 12]
    for record in records:
        output = model(record.tokens[None], output_hidden_states=True)
        taps = torch.cat(output.hidden_states[:3], -1)[0]
        torch.testing.assert_close(record.taps.float(), taps, rtol=0.01, atol=0.01)
        start = record.prompt_length
        assert record.tokens[start:].tolist() == output.logits[0, start - 1 : -1].argmax(-1).tolist()


def test_the_store_keeps_to_its_limit(records, tmp_path):
    store = Store(tmp_path, 70_000, {})
    store.add(records)
    assert not store.is_full
    for _ in range(5):
        store.add(records)
    assert store.is_full
    assert 0 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 70_000
    assert Store(tmp_path, 70_000, {}).batches_made == 6


def test_likeliest_is_topk():
    logits = torch.randn(3, 2, 4096, generator=torch.Generator().manual_seed(0))
    assert torch.equal(likeliest(logits, 24)[1], logits.topk(24).indices)


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_muon_evens_out_singular_values_and_keeps_their_directions(shape):
    left, _, right = torch.linalg.svd(torch.randn(shape, generator=torch.Generator().manual_seed(0)), False)
    values = left.T @ orthogonalised(left * torch.logspace(-4, -2.5, 16) @ right, torch.float32) @ right.T
    torch.testing.assert_close(values, values.diag().diag(), rtol=0, atol=1e-4)
    assert 0.6 < values.diag().min() < values.diag().max() < 1.3


@pytest.mark.parametrize("name", ["eagle3", pytest.param("dspark", marks=pytest.mark.long)])
def test_a_head_learns_the_answers_that_it_is_shown(target, records, name):
    torch.manual_seed(0)
    kind = find_kind(name)
    head, ids = kind.network(target.embedding.shape[1], 2), torch.arange(len(target.output_weight))
    kind.initialise(head, records, target.embedding, target.output_weight)
    task = (head, records, target.embedding, ids, head.output_rows(target.output_weight))
    optimizer = Muon(head.parameters(), torch.float32)
    assert kind.acceptance(*task)[0] < 0.3
    for step in range(200):
        kind.loss(*task).backward()
        optimizer.step(0.02 * (1 - step / 200))
    assert kind.acceptance(*task)[0] > 0.7


@pytest.mark.parametrize("size", [128, tiny.VOCAB_SIZE])
def test_speculators_computes_the_same_logits_from_the_files(checkpoint, target, records, tmp_path, size):
    speculators = pytest.importorskip("speculators")
    torch.manual_seed(0)
    head, record = Head(target.embedding.shape[1], 2), records[1]
    # Random maps: whitening from so few tokens would magnify the rounding to bf16 a hundredfold.
    for weight in (*head.parameters(), *head.buffers()):
        torch.nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
    ids = torch.randperm(tiny.VOCAB_SIZE)[:size].sort().values
    config = folder.describe(
        head, str(checkpoint), load_config(Source.find(checkpoint)), target.taps, 64, size
    )
    folder.write_head(tmp_path, head, config, target, ids)

    config = speculators.SpeculatorModelConfig.from_pretrained(tmp_path)
    config.transformer_layer_config._attn_implementation = "eager"
    model = speculators.SpeculatorModel.from_pretrained(tmp_path, config=config, dtype=torch.float32)
    theirs = []
    model.lm_head.register_forward_hook(lambda _layer, _input, logits: theirs.append(logits[0]))
    taps, following = record.taps[:-1].float(), record.tokens[1:]
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        model(taps[None], following[None], torch.zeros_like(following)[None], ttt_steps=3)
        embeddings = [target.embedding[following.roll(-step)] for step in range(3)]
        outputs = list(head(taps, embeddings, torch.arange(len(taps)), [len(taps)]))

    assert model.target_layer_ids == target.taps
    assert size == tiny.VOCAB_SIZE or torch.equal(model.d2t + torch.arange(size), ids)
    for output, logits in zip(outputs, theirs, strict=True):
        ours = (output @ head.output_rows(target.output_weight[ids]).T)[:-2]  # the rest reads past the text
        assert (logits[:-2] - ours).norm() < 0.02 * ours.norm()  # the files hold bf16


@torch.no_grad()
def test_speculators_computes_the_same_block_from_the_files(checkpoint, target, records, tmp_path):
    speculators = pytest.importorskip("speculators")
    torch.manual_seed(0)
    head, record, anchor = DSpark(target.embedding.shape[1], 2), records[1], 5
    for weight in (*head.parameters(), *head.buffers()):
        torch.nn.init.normal_(weight, std=weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.5)
    ids = torch.randperm(tiny.VOCAB_SIZE)[:128].sort().values
    config = folder.describe_dspark(
        head, str(checkpoint), load_config(Source.find(checkpoint)), target.taps, 64, 128
    )
    folder.write_head(tmp_path, head, config, target, ids)

    config = speculators.SpeculatorModelConfig.from_pretrained(tmp_path)
    config.transformer_layer_config._attn_implementation = "eager"
    model = speculators.SpeculatorModel.from_pretrained(tmp_path, config=config, dtype=torch.float32)
    taps, tokens, positions = record.taps.float(), record.tokens, torch.arange(len(record))
    arguments = (taps, tokens, positions == anchor, record.features.float(), 0 * tokens)
    hidden, logits, *_ = model._backbone_forward(*(x[None] for x in arguments), max_anchors=1)
    logits += model.markov_head.block_bias(
        prev_token_ids=tokens[None, anchor : anchor + BLOCK], hidden_states=hidden
    )

    # Another text and another block share the batch, and must make no difference.
    anchors = [torch.tensor([2]), len(record) + torch.tensor([3, anchor])]
    both = (torch.cat([x.flip(0), x]) for x in (tokens, positions))
    outputs = head(torch.cat([taps.flip(0), taps]), target.embedding, *both, 2 * [len(record)], anchors)
    ours = outputs[-1] @ head.output_rows(target.output_weight[ids]).T
    assert (logits[0] - ours).norm() < 0.02 * ours.norm()  # the files hold bf16


def test_a_dspark_head_is_trained_resumed_exported_and_run(checkpoint, tmp_path):
    data, head = tmp_path / "prompts.txt", tmp_path / "head"
    data.write_text("".join(f"Count to {n}\n" for n in range(20)))
    command = ["train-head", str(checkpoint), "-o", str(head), "--data", str(data), "--minutes", "1e-6"]
    result = CliRunner().invoke(main, [*command, "--kind", "dspark", "--keep-state"])
    assert result.exit_code == 0, result.output
    with pytest.raises(SpecdecError, match="holds a run with"):
        train_head(checkpoint, head, data=data, minutes=1e-6)
    with pytest.raises(SpecdecError, match="Give 'eagle3' or 'dspark'"):
        train_head(checkpoint, head, kind="medusa")
    curve = train_head(checkpoint, head, kind="dspark", data=data, minutes=1e-6)
    assert [(point["steps"], len(point["acceptance"])) for point in curve] == [(1, BLOCK), (2, BLOCK)]

    entry = export_bundle(checkpoint, tmp_path / "bundle", draft=head, providers="cpu", precision="fp32").head
    assert (entry.kind, entry.guesses, entry.model.variants[0].check.status) == ("dspark", BLOCK, "passed")
    with Engine.load(tmp_path / "bundle", threads=1) as engine:
        assert engine.generate([5, 6, 7], max_tokens=9, speculate="head", draft_tokens=4).stats.drafted


def test_an_interrupted_run_keeps_its_answers(checkpoint, tmp_path, monkeypatch, caplog):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(objective, "loss", interrupt)
        train_head(checkpoint, tmp_path, minutes=1e-6)
    monkeypatch.setattr(Target, "answer", lambda *_: pytest.fail("answered again"))
    monkeypatch.setattr(loop, "_SILENCE_SECONDS", 0)
    with caplog.at_level(logging.INFO, "specdec"):
        assert train_head(checkpoint, tmp_path, minutes=1e-6)[-1]["tokens_made"] > 128
    assert sum("step 1, loss" in message for message in caplog.messages) == 2  # progress, then the result


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["a.TXT", "a.jsonl"])
def test_a_file_gives_its_distinct_prompts_however_it_was_saved(checkpoint, tmp_path, name, encoding):
    texts, tokenizer = ["Grüße", "Why?", "Why?", "1,5; 2"], Tokenizer.load(checkpoint)
    lines = texts if name == "a.TXT" else [json.dumps({"prompt": text}, ensure_ascii=False) for text in texts]
    (tmp_path / name).write_bytes(" \r\n\r\n".join(lines).encode(encoding))
    prompts = FilePrompts(tmp_path / name, tokenizer, 64, tiny.VOCAB_SIZE)
    expected = [tokenizer.encode_chat([{"role": "user", "content": text}]) for text in set(texts)]
    assert sorted(prompts.held_out([]) + prompts.batch(0, 8, [])) == sorted(expected)


def test_a_run_writes_a_head_and_resumes(checkpoint, tmp_path):
    data, head = tmp_path / "prompts.txt", tmp_path / "head"
    data.write_text("".join(f"Count to {n}\r\n" for n in range(20)), encoding="utf-8-sig")
    command = ["train-head", str(checkpoint), "-o", str(head), "--data", str(data), "--minutes", "1e-6"]
    result = CliRunner().invoke(main, [*command, "--draft-vocab", "128", "--keep-state"])
    assert result.exit_code == 0, result.output
    weights = load((head / "model.safetensors").read_bytes())  # Windows cannot replace a mapped file
    embedding = load_file(checkpoint / "model.safetensors")["model.embed_tokens.weight"]
    assert torch.equal(weights["embed_tokens.weight"], embedding.bfloat16())
    assert torch.equal(weights["d2t"] + torch.arange(128), weights["t2d"].nonzero()[:, 0])
    assert json.loads((head / "config.json").read_text())["eagle_aux_hidden_state_layer_ids"] == [0, 1, 2]
    files = [path for path in head.rglob("*") if path.is_file()]
    assert not [path.name for path in files if bytes(tmp_path.parent) in path.read_bytes()]

    namesake = shutil.copytree(checkpoint, tmp_path / checkpoint.name)
    with pytest.raises(SpecdecError, match="holds a run with"):
        train_head(namesake, head, data=data, minutes=1e-6, draft_vocab=128)
    with pytest.raises(SpecdecError, match="holds a run with"):
        train_head(checkpoint, head, minutes=1e-6)
    earlier_release = {"target": str(checkpoint), "revision": None, "draft_vocab": 128, "data": data.name}
    train_head(checkpoint, head, data=data, minutes=1e-6, draft_vocab=128, keep_state=True)
    (head / "training/run.json").write_text(json.dumps(earlier_release))
    curve = train_head(checkpoint, head, data=data, minutes=1e-6, draft_vocab=128)
    assert [point["steps"] for point in curve] == [1, 2, 3]
    assert {path.name for path in head.iterdir()} == {"config.json", "curve.jsonl", "model.safetensors"}
    with pytest.raises(SpecdecError, match="no run to resume"):
        train_head(checkpoint, head)


@pytest.mark.parametrize("line", ["{", '{"text": "a"}', '{"prompt": [99999]}', '{"messages": "a"}'])
def test_a_bad_line_is_named(checkpoint, tmp_path, line):
    (tmp_path / "a.jsonl").write_text('{"prompt": "Hello"}\n' + line)
    with pytest.raises(SpecdecError, match="Line 2"):
        train_head(checkpoint, tmp_path / "head", data=tmp_path / "a.jsonl")
    assert not (tmp_path / "head").exists()
