"""A scripted code model that knows one file, and fills in any middle of it."""

import numpy as np
import tokenizers

from scripted_engine import scripted_engine

FILE = """def depth(port):
    table = read(port)
    if not table:
        return 0
    return table[0]
print(depth(1))
"""
MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]
_VOCAB = 512


def engine(folder):
    """It has seen only whole words, so after a word in pieces it goes astray, as a real model does."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet, special = tokenizers.pre_tokenizers.ByteLevel.alphabet(), ["<|endoftext|>", "<s>", "<|im_end|>"]
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(
        [FILE, *FILE.splitlines()], trainer
    )  # an indent is a token, as in code models
    backend.add_tokens(MARKERS)  # not special, as Qwen's are not
    prefix, suffix, middle, _ = map(backend.token_to_id, MARKERS)

    def next_token(history):
        wanted, written = FILE, history
        if middle in history:
            first, second, third = map(history.index, (prefix, suffix, middle))
            before, after = (
                backend.decode(history[first + 1 : second]),
                backend.decode(history[second + 1 : third]),
            )
            wanted, written = FILE.removeprefix(before).removesuffix(after), history[third + 1 :]
        ids = backend.encode(wanted).ids
        if written != ids[: len(written)]:
            return backend.token_to_id("?")
        return ids[len(written)] if len(written) < len(ids) else 0

    return scripted_engine(
        folder, backend, "{{ messages }}", lambda ids: 30.0 * (np.arange(_VOCAB) == next_token(ids)), _VOCAB
    )
