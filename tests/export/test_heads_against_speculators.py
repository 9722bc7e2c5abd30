"""A wrong head only lowers acceptance, so its logits are compared with those of vLLM's `speculators`.

They are taken inside the engine: after rejections and accepted branches, in a batch, and on a reused prefix.
.ci/speculators.sh installs the library, which needs a transformers of its own.
"""

import functools
import importlib
import os

import numpy as np
import pytest

import heads
import hybrids
import tiny
from exported import text_ids
from specdec import Engine
from specdec_export import export_bundle

speculators = (
    importlib.import_module if os.environ.get("SPECDEC_TEST_SPECULATORS") else pytest.importorskip
)("speculators")
torch = pytest.importorskip("torch")

WINDOW_FIRST = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}


def build(kind, target, layers, **options):
    from speculators.proposals.greedy import GreedyTokenProposalConfig

    layers._attn_implementation = "eager"
    common = speculators.SpeculatorsConfig(
        algorithm=kind,
        proposal_methods=[GreedyTokenProposalConfig()],
        default_proposal_method="greedy",
        verifier=speculators.VerifierConfig(name_or_path=str(target), architectures=[]),
    )
    model_class = speculators.SpeculatorModel.registry[kind]
    head = model_class(
        model_class.config_class(transformer_layer_config=layers, speculators_config=common, **options)
    )
    generator = torch.Generator().manual_seed(5)
    for parameter in head.parameters():
        parameter.data.copy_((parameter.ndim == 1) + 0.15 * torch.randn(parameter.shape, generator=generator))
    if head.use_draft_vocab:
        ids = torch.from_numpy(heads.TARGET_IDS)
        head.load_vocab_mappings(torch.isin(torch.arange(tiny.VOCAB_SIZE), ids), ids - torch.arange(len(ids)))
    return head.eval()


def layers_config(model_type, **fields):
    from transformers import AutoConfig

    return AutoConfig.for_model(model_type, **(heads.LAYERS | {"num_hidden_layers": 1} | fields))


def taps(model, ids, layers):
    states = model(torch.tensor([ids]), output_hidden_states=True).hidden_states
    return torch.cat([states[layer] for layer in layers], dim=-1)


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=2e-3)


def check_in_engine(monkeypatch, bundle, expected):
    heard, prompt = heads.listen(monkeypatch), text_ids(40)
    options = {"max_tokens": 16, "speculate": "head", "temperature": 0} | heads.FEW_TOKENS
    with Engine.load(bundle, threads=1) as engine, torch.no_grad():
        first = engine.generate(prompt, **options)
        streams = [engine.stream(ids, **options) for ids in (prompt[:30], [*prompt, 9, 9], prompt[5:12])]
        texts = [[token for chunk in stream for token in chunk.token_ids] for stream in streams]
        assert all(len(text) == 16 for text in texts) and first.stats.accepted < first.stats.drafted
        assert len(heard) > 20
        for row in heard:
            logits, tokens = expected(row)
            assert_close(row.logits, logits)
            assert row.best == tokens.tolist()
    return heard


def drafted(head, logits):
    best = logits.argmax(-1)
    return logits, best + head.d2t[best] if head.use_draft_vocab else best


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"draft_vocab_size": heads.DRAFT_VOCAB, "norm_before_residual": True}),
        ("qwen3", {"draft_vocab_size": tiny.VOCAB_SIZE, "norm_before_fc": True, "norm_output": True}),
        ("llama", {"draft_vocab_size": heads.DRAFT_VOCAB, "fc_norm": True}),
    ],
)
def test_eagle3(tmp_path, monkeypatch, model_type, options):
    model, layers = tiny.model(num_hidden_layers=heads.DEPTH), [1, 2, 3]
    target = tiny.save(tmp_path / "target", model)
    head = build(
        "eagle3", target, layers_config(model_type), eagle_aux_hidden_state_layer_ids=layers, **options
    )
    head.save_pretrained(tmp_path / "head")
    export_bundle(target, tmp_path / "bundle", draft=tmp_path / "head", providers="cpu", precision="fp32")
    steps = []
    head.lm_head.register_forward_hook(lambda _, __, logits: steps.append(logits))

    def expected(row):
        ids = row.text + row.drafted
        next_ids = torch.tensor([ids[1:]])
        head(
            taps(model, ids[:-1], layers),
            next_ids,
            torch.zeros_like(next_ids),
            ttt_steps=1 + len(row.drafted),
        )
        return drafted(head, steps[-1][0, len(row.text) - 2][None])

    heard = check_in_engine(monkeypatch, tmp_path / "bundle", expected)
    assert {len(row.drafted) for row in heard} >= {0, 1, 2}


def block_head(tmp_path, kind, layer_fields, **options):
    """A bundle with a head of DFlash's family, that head, and a function that runs its block after a text."""
    model, layers, block = tiny.model(num_hidden_layers=heads.DEPTH), [1, 3], 5
    target = tiny.save(tmp_path / "target", model)
    config = layers_config("qwen3", num_hidden_layers=2, sliding_window=64, **layer_fields)
    options |= {"aux_hidden_state_layer_ids": layers, "block_size": block, "mask_token_id": heads.MASK}
    head = build(kind, target, config, **options)
    head.load_verifier_weights()
    head.save_pretrained(tmp_path / "head")
    export_bundle(target, tmp_path / "bundle", draft=tmp_path / "head", providers="cpu", precision="fp32")

    @functools.cache
    def run(*text):
        """The final hidden states and the logits of the positions that draft."""
        ids = torch.tensor([[*text, *[0] * block]])
        states, anchor = taps(model, ids[0].tolist(), layers), torch.arange(ids.shape[1]) == len(text) - 1
        arguments = (states, ids, anchor[None], states[..., : heads.SIZE], torch.zeros_like(ids))
        first = 0 if head.config.sample_from_anchor else 1
        return [result[0, first:] for result in head._backbone_forward(*arguments, max_anchors=1)[:2]]

    return tmp_path / "bundle", head, run


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({}, {"draft_vocab_size": tiny.VOCAB_SIZE}),
        (
            WINDOW_FIRST,
            {"draft_vocab_size": heads.DRAFT_VOCAB, "sample_from_anchor": True},
        ),
    ],
)
def test_dflash(tmp_path, monkeypatch, fields, options):
    bundle, head, run = block_head(tmp_path, "dflash", fields, **options)
    check_in_engine(monkeypatch, bundle, lambda row: drafted(head, run(*row.text)[1]))


@pytest.mark.parametrize(
    "options",
    [
        {"draft_vocab_size": tiny.VOCAB_SIZE},
        {"draft_vocab_size": heads.DRAFT_VOCAB, "markov_head_type": "gated", "sample_from_anchor": False},
        {"draft_vocab_size": heads.DRAFT_VOCAB, "markov_head_type": "rnn"},
    ],
    ids=["vanilla", "gated", "rnn"],
)
@torch.no_grad()
def test_dspark(tmp_path, monkeypatch, options):
    bundle, head, run = block_head(tmp_path, "dspark", {}, markov_rank=heads.RANK, **options)
    rescored = heads.listen_to_transitions(monkeypatch)
    check_in_engine(monkeypatch, bundle, lambda row: drafted(head, run(*row.text)[1]))
    assert {len(row.drafted) for row in rescored} >= {0, 1, 2}
    for row in rescored:
        (hidden, logits), path = run(*row.text), torch.tensor([row.text[-1:] + row.drafted])
        bias = head.markov_head.block_bias(prev_token_ids=path, hidden_states=hidden[None, : path.shape[1]])
        wanted, best = drafted(head, logits[len(row.drafted)] + bias[0, -1])
        assert_close(row.logits, wanted)
        assert row.best == [best]


@torch.no_grad()
def test_dflash2(tmp_path, monkeypatch):
    options = {"draft_vocab_size": tiny.VOCAB_SIZE, "selector_rank": heads.RANK, "conv_kernel_size": 3}
    bundle, head, run = block_head(tmp_path, "dflash2", WINDOW_FIRST, **options)
    rescored = heads.listen_to_transitions(monkeypatch)
    check_in_engine(monkeypatch, bundle, lambda row: drafted(head, run(*row.text)[1]))
    assert {len(row.drafted) for row in rescored} >= {0, 1, 2}
    for row in rescored:
        hidden, logits = (result[len(row.drafted)] for result in run(*row.text))
        ids, wanted = head.candidate_selector.select(
            logits, hidden, torch.tensor((row.text + row.drafted)[-1])
        )
        assert np.isfinite(row.logits).nonzero()[0].tolist() == sorted(ids.tolist())
        assert_close(row.logits[ids], wanted)
        assert row.best == [ids[wanted.argmax()]]


def test_peagle(tmp_path, monkeypatch):
    model, layers = tiny.model(num_hidden_layers=heads.DEPTH), [1, 2, 3]
    target = tiny.save(tmp_path / "target", model)
    config = layers_config("llama", num_hidden_layers=2, **WINDOW_FIRST | {"sliding_window": 12})
    options = {"draft_vocab_size": heads.DRAFT_VOCAB, "mask_token_id": heads.MASK, "fc_norm": True}
    head = build("peagle", target, config, eagle_aux_hidden_state_layer_ids=layers, **options)
    head.save_pretrained(tmp_path / "head")
    manifest = export_bundle(
        target, tmp_path / "bundle", draft=tmp_path / "head", providers="cpu", precision="fp32"
    )
    masks, core = manifest.head.block - 1, importlib.import_module("speculators.models.peagle.core")
    assert masks == head.config.speculators_config.proposal_methods[0].speculative_tokens - 1
    monkeypatch.setattr(core, "compute_metrics", lambda logits, **_: (logits, None))

    def expected(row):
        """Training draws the positions that get masks. Here the text's last gets them all."""
        length, ids = len(row.text) - 1, torch.tensor([row.text[1:] + [0] * masks])
        anchors = torch.arange(length + masks).clamp(max=length - 1)
        depths = torch.arange(length + masks) - anchors
        monkeypatch.setattr(core, "generate_cod_sample_indices", lambda **_: (anchors, depths))
        states = taps(model, row.text[:-1] + [0] * masks, layers)
        logits = head(
            states, ids, torch.zeros_like(ids), verifier_last_hidden_states=states[..., : heads.SIZE]
        )[1]
        return drafted(head, logits[0, length - 1 :])

    check_in_engine(monkeypatch, tmp_path / "bundle", expected)


QWEN_NAMES = {
    "input_proj": "fc",
    "hidden_layernorm": "pre_fc_norm_hidden",
    "token_layernorm": "pre_fc_norm_embedding",
    "final_layernorm": "norm",
}


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5_text"])
def test_multi_token_prediction_inside_a_hybrid(tmp_path, monkeypatch, family):
    experts = {"mlp_only_layers": [], "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    fields = {"head_dim": 64} | (
        experts | {"shared_expert_intermediate_size": 64} if family == "qwen3_next" else {}
    )
    model = tiny.model(family, **(hybrids.FIELDS[family] | fields))
    target = tiny.save(tmp_path / "target", model)
    head = build("mtp", target, model.config)
    layer, tensors = head.mtp_layers[0], {}
    for name, tensor in layer.state_dict().items():
        first, _, rest = name.partition(".")
        tensors[f"mtp.{QWEN_NAMES.get(first, f'layers.0.{first}')}.{rest}"] = tensor.numpy()
    heads.add_tensors(target, tensors)
    assert export_bundle(target, tmp_path / "bundle", providers="cpu", precision="fp32").head.kind == "mtp"

    def expected(row):
        """The library's forward pass is for training, so its layer is stepped here as vLLM steps it."""
        ids = torch.tensor([row.text + row.drafted])
        states = model.model(ids[:, : len(row.text) - 1]).last_hidden_state
        for end in range(len(row.text), ids.shape[1] + 1):
            positions = torch.arange(end - 1)[None]
            mask = torch.full((end - 1, end - 1), -torch.inf).triu(1)[None, None]
            angles = head.rotary_emb(states, positions.expand(3, 1, -1) if "3_5" in family else positions)
            output = layer(states, model.model.embed_tokens(ids[:, 1:end]), mask, positions, angles)
            states = torch.cat([states, output[:, -1:]], dim=1)
        return drafted(head, model.lm_head(states[0, -1:]))

    check_in_engine(monkeypatch, tmp_path / "bundle", expected)
