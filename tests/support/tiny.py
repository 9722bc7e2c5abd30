"""Small random checkpoints and their bundles, made on the spot. torch is imported only when one is built."""

from functools import cache, partial
from importlib import resources
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pytest

from once import made_once
from specdec_export.plan.extras import has_transformers_5

needs_optimum = pytest.mark.skipif(
    not find_spec("transformers") or has_transformers_5(), reason="needs the export extra"
)

VOCAB_SIZE = 512
CONTEXT = 512
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
END_TOKEN = 2

CHAT_TEMPLATE = (
    "{% if tools %}<|im_start|>system\nTools:\n{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}"
    "Call one as <tool_call>JSON</tool_call>.<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_SIZES = {
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": CONTEXT,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "bos_token_id": 1,
    "eos_token_id": END_TOKEN,
    "pad_token_id": 0,
}
_LLAMA_SIZES = {"intermediate_size": 128, "num_key_value_heads": 2}


@cache
def tokenizer(vocab_size: int = VOCAB_SIZE) -> Any:
    """Byte-level BPE with a ChatML template. Another size gives a tokenizer that disagrees with this one."""
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = resources.files("specdec_export.check").joinpath("sample.txt").read_text(encoding="utf-8")
    backend.train_from_iterator([text], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        chat_template=CHAT_TEMPLATE,
    )


def model(model_type: str = "llama", *, seed: int = 0, noise: float = 0.0, **fields: Any) -> Any:
    """A random model of transformers' class. `noise` moves it a little off the one with the same seed.

    Its weights are large enough for attention to matter and for some tokens to be far likelier than others.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = _SIZES | ({} if model_type in ("gpt2", "gpt_neox", "opt", "gptj", "bloom") else _LLAMA_SIZES)
    config = AutoConfig.for_model(model_type, **(sizes | fields))
    built = AutoModelForCausalLM.from_config(config, attn_implementation="eager").float().eval()
    return randomise(built, config.vocab_size, seed, noise)


def randomise(built: Any, vocab_size: int, seed: int, noise: float) -> Any:
    import torch

    base, extra = torch.Generator().manual_seed(seed), torch.Generator().manual_seed(seed + 1)
    with torch.no_grad():
        for name, parameter in built.named_parameters():
            values = torch.randn(parameter.shape, generator=base)
            values += noise * torch.randn(parameter.shape, generator=extra)
            if name.endswith(("A_log", "sinks", "_proj_bias", "router.bias")):  # these may start unset
                parameter.copy_(0.5 * values)
            elif parameter.ndim == 1:  # norms and biases, which start at a constant that would hide mistakes
                parameter += 0.1 * values
            else:
                is_end = vocab_size in parameter.shape or "wpe" in name
                parameter.copy_(values * (0.4 if is_end else 0.15))
        for name, buffer in built.named_buffers():
            if name.endswith(("layer_scalar", "e_score_correction_bias")):
                buffer += 0.1 * torch.randn(buffer.shape, generator=base)
        # A random model must not stop by chance, or a test could not count on `max_tokens` tokens.
        built.get_output_embeddings().weight[: len(SPECIAL_TOKENS)] *= 0.01
    return built


def save(folder: Path, built: Any, *, tokenizer_size: int = VOCAB_SIZE, **options: Any) -> Path:
    built.save_pretrained(folder, **options)
    tokenizer(tokenizer_size).save_pretrained(folder)
    return folder


def checkpoint(
    folder: Path, model_type: str = "llama", *, tokenizer_size: int = VOCAB_SIZE, **fields: Any
) -> Path:
    """Save `model(model_type, **fields)` with a tokenizer."""
    return save(folder, model(model_type, **fields), tokenizer_size=tokenizer_size)


def bundle(folder: Path, *, draft: bool | dict[str, Any] = True, **options: Any) -> Path:
    """Export a tiny Llama to `folder`/bundle. The checkpoints stay in `folder`/target and `folder`/draft.

    `draft` may hold arguments of `checkpoint`. `options` are those of `export_bundle`, but default to fp32 on
    the CPU.
    """
    from specdec_export import export_bundle

    options = {"providers": "cpu", "precision": "fp32"} | options
    if draft:
        fields = {"noise": 0.05} | (draft if isinstance(draft, dict) else {})
        options = {
            "draft": checkpoint(folder / "draft", **fields),
            "draft_precision": options["precision"],
        } | options
    export_bundle(checkpoint(folder / "target"), folder / "bundle", **options)
    return folder / "bundle"


def shared_bundle(tmp_path_factory: pytest.TempPathFactory, **options: str) -> Path:
    """`bundle` with these options, exported once in a test run."""
    name = "-".join(["tiny", *options.values()])
    return made_once(tmp_path_factory, name, partial(bundle, **options)) / "bundle"
