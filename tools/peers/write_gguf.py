"""CHECKPOINT OUT.gguf: SmolLM2 in llama.cpp's format, at 16 bits. Runs in the peers' environment."""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors import safe_open


def describe_model(writer: Any, config: dict[str, Any]) -> None:
    keys = gguf.Keys
    whole_numbers = {
        keys.LLM.BLOCK_COUNT: config["num_hidden_layers"],
        keys.LLM.CONTEXT_LENGTH: config["max_position_embeddings"],
        keys.LLM.EMBEDDING_LENGTH: config["hidden_size"],
        keys.LLM.FEED_FORWARD_LENGTH: config["intermediate_size"],
        keys.Attention.HEAD_COUNT: config["num_attention_heads"],
        keys.Attention.HEAD_COUNT_KV: config["num_key_value_heads"],
        keys.Rope.DIMENSION_COUNT: head_size(config),
        keys.Tokenizer.BOS_ID: config["bos_token_id"],
        keys.Tokenizer.EOS_ID: config["eos_token_id"],
    }
    reals = {
        keys.Rope.FREQ_BASE: config["rope_theta"],
        keys.Attention.LAYERNORM_RMS_EPS: config["rms_norm_eps"],
    }
    for add, fields in ((writer.add_uint32, whole_numbers), (writer.add_float32, reals)):
        for key, value in fields.items():
            add(key.format(arch="llama"), value)


def describe_vocabulary(writer: Any, checkpoint: Path) -> None:
    """Prompts arrive as ids, but the server wants a vocabulary to load, and to match a draft against."""
    vocabulary = gguf.BpeVocab(checkpoint)
    tokens = [text for text, _, _ in vocabulary.all_tokens()]
    added = json.loads((checkpoint / "tokenizer.json").read_bytes())["added_tokens"]
    kinds = [gguf.TokenType.NORMAL] * len(tokens)
    for token in added:
        kinds[token["id"]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model(vocabulary.tokenizer_model)
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges(gguf.SpecialVocab(checkpoint, load_merges=True).merges)


def head_size(config: dict[str, Any]) -> int:
    return int(config["hidden_size"] // config["num_attention_heads"])


def pair_up(weight: torch.Tensor, size: int) -> torch.Tensor:
    """transformers rotates a head's row i with row i + size / 2; llama.cpp rotates row 2i with 2i + 1."""
    row = torch.arange(len(weight))
    within = row % size
    return weight[row - within + within // 2 + within % 2 * (size // 2)]


def convert(checkpoint: Path, out: Path) -> None:
    config = json.loads((checkpoint / "config.json").read_bytes())
    if config["model_type"] != "llama" or config.get("rope_scaling"):
        sys.exit(f"{checkpoint} is not a plain Llama. Convert it with llama.cpp's own converter.")
    writer = gguf.GGUFWriter(out, "llama")
    describe_model(writer, config)
    describe_vocabulary(writer, checkpoint)
    renamed = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for shard in sorted(checkpoint.glob("*.safetensors")):
        with safe_open(shard, "pt") as tensors:  # type: ignore[no-untyped-call]
            for name in tensors.offset_keys():
                tensor, new_name = tensors.get_tensor(name), renamed[name.removesuffix(".weight")]
                if new_name.endswith(("attn_q", "attn_k")):
                    tensor = pair_up(tensor, head_size(config))
                dtype = torch.float16 if tensor.dim() > 1 else torch.float32  # norms must be fp32
                writer.add_tensor(f"{new_name}.weight", tensor.to(dtype).numpy())
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        write()
    writer.close()


if __name__ == "__main__":
    convert(Path(sys.argv[1]), Path(sys.argv[2]))
