"""A scripted model that reasons, calls the tool `tide` and reports its results, in a real engine.

It reads its prompt as a trained model would, so its answer shows what the chat template was given.
"""

import json
import re

import numpy as np
import tokenizers

from scripted_engine import scripted_engine

TEMPLATE = (
    "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
QUESTION = "When is high tide in Cork and in Brest?"
THOUGHT, PREAMBLE, GUESS = "A table has this.", "Let me look.", "About noon, I guess."
TIDES = {"Cork": "09:10", "Brest": "11:45"}
ANSWER = "High tide is at 09:10 and 11:45."
PARAMETERS = {
    "type": "object",
    "properties": {"port": {"type": "string"}},
    "required": ["port"],
    "additionalProperties": False,
}
_VOCAB, _END = 512, 2


def tide(port: str) -> str:
    """The next high tide in a port."""
    return TIDES[port]


def _answer(prompt):
    if results := re.findall(r"<\|im_start\|>tool\n(.*?)<\|im_end\|>", prompt):
        answer = f"High tide is at {' and '.join(results)}."
    elif '"name": "tide"' in prompt:
        calls = (json.dumps({"name": "tide", "arguments": {"port": port}}) for port in TIDES)
        at_once = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)
        return at_once if "Just call" in prompt else f"{PREAMBLE}\n{at_once}"
    else:
        answer = GUESS
    return json.dumps({"answer": answer}, separators=(",", ":")) if "JSON" in prompt else answer


def _rest(text, answer):
    """What the model has yet to say after `text`."""
    prompt, _, said = text.rpartition("<|im_start|>assistant\n")
    script = answer(prompt)
    if "</think>" in said:
        said = said.partition("</think>")[2].lstrip()
    elif said[:1] in ("", "<"):
        script = f"<think>{THOUGHT}</think>{script}"
    return script[len(said) :]


def engine(folder, answer=None, **limits):
    """A token is a byte. The rest of the vocabulary is padding. `answer` gives another script."""
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    vocab = {piece: id_ for id_, piece in enumerate([*special, *sorted(level.alphabet())])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    backend.pre_tokenizer, backend.decoder = level, tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(special)

    def logits(history):
        rest = _rest(backend.decode(history, skip_special_tokens=False), answer or _answer)
        return 30.0 * (np.arange(_VOCAB) == (backend.encode(rest[0]).ids[0] if rest else _END))

    return scripted_engine(folder, backend, TEMPLATE, logits, _VOCAB, **limits)
