"""Bytes to tokens, for text that passes from one tokenizer to another."""

import contextlib
from functools import cached_property

from specdec.errors import InvalidRequest
from specdec.tokenizer.tokenizer import Tokenizer


class Speller:
    """Unlike `Tokenizer.encode`, it takes a piece from the middle of a text, even half a character."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        # Where a letter has a token and a fallback byte too, the token comes later and wins.
        ordinary = (id_ for id_ in range(self.tokenizer.vocab_size) if id_ not in self.tokenizer.special_ids)
        return {self.tokenizer.token_bytes(id_): id_ for id_ in ordinary}

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self._ids), default=0)

    def first(self, data: bytes) -> tuple[int | None, int]:
        """The longest token that `data` begins with, and how many bytes that is. (None, 1) if it has none."""
        for size in range(min(len(data), self._longest), 0, -1):
            if (token := self._ids.get(data[:size])) is not None:
                return token, size
        return None, 1

    def spell(self, data: bytes) -> list[int]:
        """The tokenizer's own split where that gives `data` back, or else the longest token each time."""
        tokenizer = self.tokenizer
        with contextlib.suppress(UnicodeDecodeError, InvalidRequest):
            text = data.decode().removeprefix(" " if tokenizer.drops_first_space else "")
            ids = tokenizer.encode(text, add_special_tokens=False)
            if b"".join(map(tokenizer.token_bytes, ids)) == data:
                return ids
        ids, start = [], 0
        while start < len(data):
            token, size = self.first(data[start : start + self._longest])
            ids += [] if token is None else [token]
            start += size
        return ids
