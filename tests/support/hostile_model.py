"""A scripted model that tries to break its schema, in a real engine.

If its prompt has `say:TEXT;;`, it writes TEXT wherever the grammar lets it. Otherwise it picks at random
among tokens that JSON grammars are known to get wrong, seeded by its prompt.
"""

import zlib

import numpy as np
import tokenizers

from scripted_engine import scripted_engine

TEMPLATE = (
    "{% for t in tools or () %}{{ (t.function or t).name }} {# <tool_call></tool_call> #}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TRICKS = [
    *('"a"', '"b"', '"ab"', '"é"', r'"\u0061"', r'"\u00e9"', ',"a":', '","a":', '"a":1,"a"', '":', '""'),
    *(r"\"", r"\\", r"\n", r"\r", r"\u0000", r"\u001f", "\x0b", "\u2028", "\x85", "\ufeff", "é"),
    *("-0", "0.0", ".0", "0" * 18, "9" * 18, "e999", "e-999", "1,1", "[1,1", "6768", "6789", "6790"),
    *('"2023-02-29', '"1900-02-29', '"2024-04-31', '"0000', "T12:00:60Z", '"12:00:60', "xn--", "@"),
    *"ab01-.,:[{",
]
_CLOSERS = '"]}'
_VOCAB, _END = 512, 2


def engine(folder):
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tricks = [level.pre_tokenize_str(trick)[0][0] for trick in TRICKS]
    vocab = {p: id_ for id_, p in enumerate(dict.fromkeys([*special, *sorted(level.alphabet()), *tricks]))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    backend.pre_tokenizer, backend.decoder = level, tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(special)

    def logits(history):
        text = backend.decode(history, skip_special_tokens=False)
        prompt, _, said = text.rpartition("assistant\n")
        if "say:" in prompt:
            rest = prompt.partition("say:")[2].partition(";;")[0][len(said) :]
            return 30.0 * (np.arange(_VOCAB) == (backend.encode(rest[0]).ids[0] if rest else _END))
        scores = np.random.default_rng(zlib.crc32(text.encode())).gumbel(size=_VOCAB)
        scores[[vocab[trick] for trick in tricks]] += 6
        scores[[*map(vocab.get, _CLOSERS), _END]] += 6 + len(said) / 8
        scores[len(vocab) :] = -99
        return scores

    return scripted_engine(folder, backend, TEMPLATE, logits, _VOCAB)
