"""Adapters as PEFT saves them, against the model that was trained and against PEFT's own loader."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import tiny
from adapters import assert_reads_as, edit, train
from exported import decoder, drive, expected, text_ids
from specdec.errors import BundleError
from specdec.tokenizer import Tokenizer
from specdec_export import export_bundle
from specdec_export.checkpoint.adapter import Adapter
from specdec_export.checkpoint.adapter_config import lora_settings
from specdec_export.checkpoint.model import Checkpoint
from specdec_export.checkpoint.source import Source
from specdec_export.checkpoint.tokenizer import checkpoint_end_tokens, write_tokenizers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TIED = {"tie_word_embeddings": True}
TOKENS = sorted(set(text_ids(6)), reverse=True)
PATTERNS = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"up_proj": 3}}
CASES: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "patterns": ("llama", {}, {"target_modules": "all-linear", **PATTERNS}),
    "embedding": (
        "llama",
        {},
        {"target_modules": ["q_proj", "embed_tokens"], "use_rslora": True, "modules_to_save": ["lm_head"]},
    ),
    "some layers": ("llama", {}, {"layers_to_transform": [1], "exclude_modules": ["v_proj"]}),
    "dora": ("gpt2", {}, {"target_modules": ["c_attn", "lm_head", "wpe"], "use_dora": True}),
    "biases": ("gpt2", {}, {"target_modules": ["c_attn"], "lora_bias": True, "bias": "all"}),
    "tied embedding": ("llama", TIED, {"target_modules": ["embed_tokens"]}),
    "tied and saved": ("llama", TIED, {"modules_to_save": ["embed_tokens", "norm"]}),
    "kept tied": ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved tied": ("llama", TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tokens": ("llama", {}, {"trainable_token_indices": TOKENS}),
    "tokens, tied": ("gemma2", {"head_dim": 16}, {"trainable_token_indices": TOKENS}),
    "tokens of each": ("llama", TIED, {"trainable_token_indices": {"embed_tokens": TOKENS, "lm_head": [9]}}),
    "parameters": ("llama", {}, {"target_parameters": ["o_proj.weight", "embed_tokens.weight"]}),
    "pissa": ("llama", {}, {"target_modules": "all-linear", "init_lora_weights": "pissa", **PATTERNS}),
    "pissa, dora": ("gpt2", {}, {"init_lora_weights": "pissa", "use_dora": True}),
    "pissa, head": ("llama", {}, {"target_modules": ["lm_head"], "init_lora_weights": "pissa"}),
    "olora": ("llama", {}, {"target_modules": "all-linear", "init_lora_weights": "olora", **PATTERNS}),
    "olora, rslora": ("gpt2", {}, {"init_lora_weights": "olora", "use_rslora": True}),
} | {
    str(method): ("llama", {}, {"init_lora_weights": method})
    for method in (False, "gaussian", "eva", "orthogonal", "mica", "nora")
}


@pytest.mark.parametrize("case", CASES)
def test_an_adapter_is_the_model_that_was_trained(case: str, tmp_path: Path) -> None:
    model_type, fields, lora = CASES[case]
    trained = train(tmp_path, tiny.model(model_type, **fields), **lora)
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    np.testing.assert_allclose(expected(loaded, text_ids(24)), expected(trained, text_ids(24)), atol=5e-4)
    assert_reads_as(loaded, tmp_path / "adapter")


@pytest.mark.parametrize("model_type", ["llama", pytest.param("gptj", marks=tiny.needs_optimum)])
def test_the_self_check_notices_a_wrong_merge(
    model_type: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    fields = {"rotary_dim": 8} if model_type == "gptj" else {}
    trained = train(tmp_path, tiny.model(model_type, **fields), init_lora_weights="pissa")
    options: dict[str, Any] = {"providers": "cpu", "precision": "fp32", "max_context": 64}
    export_bundle(tmp_path / "adapter", tmp_path / "bundle", **options)
    with decoder(tmp_path / "bundle") as ours:
        np.testing.assert_allclose(drive(ours, text_ids(48)), expected(trained, text_ids(48)), atol=5e-4)
    files = [path for path in (tmp_path / "bundle").rglob("*") if path.is_file()]
    for local in (tmp_path, Path(torch.__file__).parents[1]):
        assert not [path.name for path in files if bytes(local) in path.read_bytes()]

    monkeypatch.setattr(Adapter, "_residual", lambda _, module, weight: weight)
    with pytest.raises(BundleError, match="fails its self-check"):
        export_bundle(tmp_path / "adapter", tmp_path / "other", **options)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "not LoRA"),
        ({"task_type": "SEQ_CLS"}, "task_type 'SEQ_CLS'"),
        ({"base_model_name_or_path": "./gone"}, "base_model_name_or_path"),
        ({"use_next_year": 0.5}, "sets 'use_next_year'"),
        ({"init_lora_weights": "next_year"}, "'next_year', which is not known"),
        *(
            ({"init_lora_weights": method}, f"'{method}'. That changed the base")
            for method in ("pissa_niter_4", "corda", "astra", "loftq", "lora_ga")
        ),
    ],
)
def test_a_setting_that_is_not_merged_is_refused_by_name(fields: dict, message: str, tmp_path: Path) -> None:
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | fields))
    with pytest.raises(BundleError, match=message):
        export_bundle(tmp_path, tmp_path / "bundle")


def test_every_variant_that_peft_declares_is_merged_or_refused() -> None:
    defaults = peft.LoraConfig().to_dict() | {"peft_type": "LORA", "switched_off_next_year": False}
    lora_settings("adapter", defaults)
    variants = {f.name for f in dataclasses.fields(peft.LoraConfig) if f.metadata.get("is_lora_variant")}
    assert "use_dora" in variants
    others = {"layer_replication", "use_qalora"}
    for setting in variants - {"use_dora"} | others:
        with pytest.raises(BundleError, match=f"sets '{setting}'"):
            lora_settings("adapter", defaults | {setting: [1]})


@pytest.mark.parametrize(
    ("fields", "renamed", "message"),
    [
        ({"target_modules": ["q_proj"]}, None, "v_proj.* no place for"),
        ({"use_dora": True}, None, "lacks 'lora_magnitude_vector"),
        ({"r": 2}, None, "rank r|does not load in PEFT"),
        ({"lora_alpha": "high"}, None, "lora_alpha"),
        ({"alpha_pattern": {"(": 2}}, None, "alpha_pattern"),
        ({"target_modules": ["q_proj", "k_proj", "v_proj"], "init_lora_weights": False}, None, "lacks"),
        ({"target_parameters": "weight"}, None, "list of names"),
        ({}, "elsewhere", "fits no weight"),
    ],
)
def test_tensors_at_odds_with_the_settings_are_refused(
    fields: dict, renamed: str | None, message: str, tmp_path: Path
) -> None:
    train(tmp_path, tiny.model())
    edit(tmp_path / "adapter", **fields)
    file = tmp_path / "adapter/adapter_model.safetensors"
    save_file({k.replace("q_proj", renamed or "q_proj"): v.clone() for k, v in load_file(file).items()}, file)
    with pytest.raises(BundleError, match=message):
        assert_reads_as(tiny.model(), tmp_path / "adapter")


def test_pissa_on_a_tied_head_is_refused(tmp_path: Path) -> None:
    train(tmp_path, tiny.model(**TIED), target_modules=["lm_head"], init_lora_weights="pissa")
    with pytest.raises(BundleError, match="tied to the embedding"):
        export_bundle(tmp_path / "adapter", tmp_path / "bundle", providers="cpu")


def tokenizer_with(tmp_path: Path, files: dict[str, Any]) -> tuple[Tokenizer, tuple[int, ...]]:
    """The tokenizer and the end tokens of an adapter with these files, whose base model ends at 2 and 7."""
    base, adapter = tiny.checkpoint(tmp_path / "base", eos_token_id=[2, 7]), tmp_path / "adapter"
    adapter.mkdir()
    config = {"peft_type": "LORA", "base_model_name_or_path": str(base)}
    for name, content in (files | {"adapter_config.json": config}).items():
        (adapter / name).write_text(content if isinstance(content, str) else json.dumps(content))
    checkpoint = Checkpoint(Source.find(adapter))
    write_tokenizers([checkpoint], tmp_path / "bundle", tmp_path)
    tokenizer = Tokenizer.load(tmp_path / "bundle/tokenizer")
    return tokenizer, checkpoint_end_tokens(checkpoint, tokenizer)


OWN_TEMPLATE = "### {{ messages[0].content }}{{ eos_token }}"
BASE_PROMPT = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
OWN_END = {"eos_token": "<|endoftext|>"}


@pytest.mark.parametrize(
    ("files", "prompt", "ends"),
    [
        ({}, BASE_PROMPT, (2, 7)),
        ({"chat_template.jinja": OWN_TEMPLATE}, "### Hi<|im_end|>", (2, 7)),
        ({"chat_template.json": {"chat_template": OWN_TEMPLATE}}, "### Hi<|im_end|>", (2, 7)),
        (
            {"tokenizer_config.json": {"chat_template": OWN_TEMPLATE} | OWN_END},
            "### Hi<|endoftext|>",
            (2, 7, 0),
        ),
        ({"special_tokens_map.json": OWN_END}, BASE_PROMPT, (2, 7, 0)),
        ({"tokenizer.json": tiny.tokenizer().backend_tokenizer.to_str()}, BASE_PROMPT, (2, 7)),
        ({"generation_config.json": {"temperature": 0.5}}, BASE_PROMPT, (2, 7)),
        ({"generation_config.json": {"eos_token_id": 9}}, BASE_PROMPT, (9,)),
    ],
)
def test_an_adapters_own_template_and_end_token_win(
    files: dict, prompt: str, ends: tuple, tmp_path: Path
) -> None:
    tokenizer, found = tokenizer_with(tmp_path, files)
    assert (tokenizer.chat_prompt([{"role": "user", "content": "Hi"}]).text.text, found) == (prompt, ends)


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"added_tokens_decoder": {"1": {"content": "<new>"}}}},
        {"tokenizer_config.json": {"eos_token": "<new>"}},
        {"added_tokens.json": {"<new>": 500}},
    ],
)
def test_an_adapters_token_that_the_vocabulary_lacks_is_refused(files: dict, tmp_path: Path) -> None:
    with pytest.raises(BundleError, match=r"'<new>', which does not fit .*save_pretrained"):
        tokenizer_with(tmp_path, files)
