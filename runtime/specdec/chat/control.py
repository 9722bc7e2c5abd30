"""Keeps the text of a chat from becoming the template's control tokens.

Before rendering, a mark is put after every character of the caller's text that could begin a control token.
So the control tokens that stand whole in the rendered text are the template's own, however it cuts and
joins the caller's strings. The marks come out again before encoding.
"""

import json
import re
import secrets
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import tokenizers

from specdec.errors import InvalidRequest

_PUNCTUATION = re.compile(r"[^\w\s]")
_MARKS = range(0x3400, 0x2A6E0)
"""Mostly ideographs, which `repr`, `upper` and `trim` leave as they are."""
_HTML = ("<code>", "</code>")
"""SmolLM3's template names these tokens, but they are ordinary text."""


class Marked(NamedTuple):
    text: str
    mark: str

    @property
    def plain(self) -> str:
        return self.text.replace(self.mark, "").replace(_escaped(self.mark), "") if self.mark else self.text


class ControlTokens:
    """The special tokens, and those added tokens that the template uses as tags."""

    def __init__(
        self, backend: tokenizers.Tokenizer, template: str, unknown: str | None, markers: Collection[str] = ()
    ) -> None:
        """`unknown` is the token for characters that the vocabulary lacks, which any text may yield.

        `markers` are further added tokens that count as tags.
        """
        self._backend, self._added = backend, backend.get_added_tokens_decoder()
        special = {token.content for token in self._added.values() if token.special} - {unknown}
        tags = {token.content for token in self._added.values() if _is_tag(token.content, template)}
        tags.update(markers)
        self._ids: dict[str, int] = {
            token.content: id_
            for id_, token in self._added.items()
            if (token.content in special or token.content in tags) and token.content.strip()
        }
        self._writable = (tags - special) | {"<think>", "</think>"}
        self._id_set = frozenset(self._ids.values())
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._tokens = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._initials = {"<", "["} | {text[0] for text in self._ids if _PUNCTUATION.match(text)}
        self._words = [text for text in self._ids if text[0] not in self._initials]
        self._insides = {text[1:-1].lstrip("/") for text in self._ids if text[0] in "<["}
        self._secret = secrets.token_hex(16)

    def choose_mark(self, *inputs: Any) -> str:
        """A character that is nowhere in `inputs`, neither as itself nor as an escape."""
        text = repr(inputs)
        if (first := chr(_MARKS[0])) not in text and _escaped(first) not in text:
            return first
        used, escapes = set(text), set(re.findall(r"\\u[0-9a-f]{4}", text))
        for mark in map(chr, _MARKS):
            if (
                mark.isalpha()
                and mark == mark.upper()
                and mark not in used
                and _escaped(mark)[-6:] not in escapes
            ):
                return mark
        raise InvalidRequest("The chat holds nearly every character of Unicode. Leave some of them out.")

    def marked_message(self, message: Mapping[str, Any], mark: str) -> dict[str, Any]:
        """The system and the assistant may write tags such as `<think>`, which a reply's text holds too."""
        marked = {name: self.marked(value, mark) for name, value in message.items()} | {
            "role": message["role"]
        }
        if message["role"] in ("system", "developer", "assistant"):
            for tag in self._writable:
                marked["content"] = marked["content"].replace(self.marked(tag, mark), tag)
        return marked

    def marked(self, value: Any, mark: str) -> Any:
        """A copy of `value` in whose strings no control token stands whole."""
        if isinstance(value, str):
            for initial in self._initials:
                value = value.replace(initial, initial + mark)
            for word in self._words:
                value = value.replace(word, word[0] + mark + word[1:])
            return value
        if isinstance(value, Mapping):
            return {self._marked_key(key, mark): self.marked(item, mark) for key, item in value.items()}
        return [self.marked(item, mark) for item in value] if isinstance(value, list | tuple) else value

    def _marked_key(self, key: Any, mark: str) -> Any:
        """Some templates write a key as a tag, and so supply the brackets themselves."""
        if isinstance(key, str) and key.partition(">")[0].lstrip("/") in self._insides:
            key = key[:1] + mark + key[1:]
        return self.marked(key, mark)

    def places(self, ids: list[int]) -> list[int]:
        """The index of each control token."""
        return [index for index, id_ in enumerate(ids) if id_ in self._id_set]

    def are_the_templates(self, ids: Collection[int], prompt: Marked) -> bool:
        """Whether `ids` hold no control token beyond those that the template wrote."""
        return sum(id_ in self._id_set for id_ in ids) <= len(self._tokens.findall(prompt.text))

    def encode(self, prompt: Marked) -> tuple[list[int], list[int]]:
        """The ids of a prompt whose caller's text spells a control token, and their ends in `aliased`."""
        backend, original = self._renamed
        encoding = backend.encode_batch([self.aliased(prompt)], add_special_tokens=False)[0]
        ids: list[int] = []
        ends: list[int] = []
        for id_, (_, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if id_ in self._id_set and id_ not in original:  # some vocabularies reach it from plain text too
                ids += [
                    part.id for letter in self._added[id_].content for part in backend.model.tokenize(letter)
                ]
            else:
                ids.append(original.get(id_, id_))
            ends += [end] * (len(ids) - len(ends))
        return ids, ends

    def aliased(self, prompt: Marked) -> str:
        """The plain text, with secret names for the control tokens that the template wrote."""
        return Marked(self._tokens.sub(lambda match: self._alias(match[0]), prompt.text), prompt.mark).plain

    def _alias(self, text: str) -> str:
        return f"<{self._secret}{self._ids[text]}>"

    @cached_property
    def _renamed(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """The same tokenizer, with names for the control tokens that no caller knows, and their real ids."""
        backend, original = tokenizers.Tokenizer(self._backend.model), {}
        if self._backend.normalizer:
            backend.normalizer = self._backend.normalizer
        if self._backend.pre_tokenizer:
            backend.pre_tokenizer = self._backend.pre_tokenizer
        tokens = {
            id_: tokenizers.AddedToken(
                self._alias(token.content) if id_ in self._id_set else token.content,
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for id_, token in self._added.items()
        }
        backend.add_tokens(list(tokens.values()))
        for id_, token in tokens.items():
            original[backend.token_to_id(token.content)] = id_
        return backend, original


def _is_tag(text: str, template: str) -> bool:
    return (
        text[:1] in ("<", "[")
        and text not in _HTML
        and (text in template or text.replace("/", "") in template)
    )


def _escaped(mark: str) -> str:
    """The mark as a template writes it in JSON with `ensure_ascii`."""
    return json.dumps(mark)[1:-1]
