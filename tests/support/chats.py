"""Small chats, and a tokenizer with control tokens for any template."""

import tokenizers

import vocabularies
from specdec.chat.templates import ChatTemplates
from specdec.tokenizer import Tokenizer

TURNS = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|done|>{% endfor %}"
TEMPLATE = "{{ tools | tojson }}{{ documents }}{# <tool_call> #}" + TURNS
CONTROL = ["<|turn|>", "<|done|>", "[INST]", "END_OF_TURN", "<s>", "</s>", "<tool_call>", "</tool_call>"]


def tokenizer(template=TEMPLATE, family="byte-level"):
    backend = tokenizers.Tokenizer.from_str(vocabularies.tokenizer(family).backend.to_str())
    backend.add_special_tokens(CONTROL[:4])
    backend.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in CONTROL[-2:]])
    return Tokenizer(backend, ChatTemplates({"default": template}, {}), "</s>")


def say(text, role="user"):
    return [{"role": role, "content": text}]


def past(*arguments, **more):
    calls = [
        {"id": f"call_{i:024}", "type": "function", "function": {"name": "f", "arguments": text}}
        for i, text in enumerate(arguments)
    ]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"r{i}"} for i, call in enumerate(calls)
    ]
    return [{"role": "assistant", "content": None, "tool_calls": calls, **more}, *results]
