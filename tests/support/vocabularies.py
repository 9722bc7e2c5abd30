"""Small tokenizers of both families, made with the tokenizers library alone."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from specdec.chat.templates import ChatTemplates
from specdec.tokenizer import Tokenizer

TEXT = """The harbour opens at six, and the first ferry leaves at seven. Tickets cost 12 or 240 crowns.
A café by the pier sells naïve paintings of the ferry, the pier and the harbour. THE END.
{"name": "ferry", "open": true, "seats": [12, 240]}"""
SPECIAL = ["<unk>", "<s>", "</s>"]
BOS, EOS = 1, 2
FAMILIES = ["byte-level", "sentencepiece", "metaspace"]


@cache
def _json(family: str, size: int) -> str:
    if family == "byte-level":
        backend = tokenizers.Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet, special = pre_tokenizers.ByteLevel.alphabet(), SPECIAL
    else:
        backend = tokenizers.Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        backend.decoder = decoders.Sequence(steps)
        alphabet, special = [], SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([TEXT], trainer)
    if family == "sentencepiece":  # Llama 2's way to put a space first; "metaspace" is Mistral's
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.pre_tokenizer = None
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tree = json.loads(backend.to_str())
    tree["added_tokens"] = tree["added_tokens"][: len(SPECIAL)]  # fallback bytes are ordinary tokens
    return json.dumps(tree)


@cache
def tokenizer(family: str = "byte-level", size: int = 380) -> Tokenizer:
    return Tokenizer(tokenizers.Tokenizer.from_str(_json(family, size)), ChatTemplates({}, {}), "</s>")


def save(folder: Path, family: str = "byte-level", size: int = 380, **config: Any) -> Path:
    """A folder as `save_pretrained` writes it, with `config` in its tokenizer_config.json."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(_json(family, size), encoding="utf-8")
    usual = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | config), encoding="utf-8")
    return folder
