"""The logits processors that only a model's generation config asks for. Each does what transformers' does."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from specdec.model import Floats, Ids


class SuppressTokens:
    """Bars some tokens at every position, and others at the answer's first position."""

    only_lowers = True

    def __init__(self, always: Sequence[int], at_first: Sequence[int], vocab_size: int) -> None:
        self._length = 0
        self._barred = np.zeros(vocab_size, np.bool_)
        self._barred[[token for token in always if token < vocab_size]] = True
        self._barred_at_first = self._barred.copy()
        self._barred_at_first[[token for token in at_first if token < vocab_size]] = True

    def apply(self, ids: Ids | slice, logits: Floats) -> Floats:
        barred = self._barred if self._length else self._barred_at_first
        return np.where(barred[ids], -np.inf, logits)

    def advance(self, token: int) -> None:
        self._length += 1

    def rewind(self, length: int) -> None:
        self._length = length


class SequenceBias:
    """Adds a bias to the last token of a sequence wherever the text ends in the tokens before that one.

    The text includes the prompt. A bad word is a sequence whose bias is minus infinity.
    """

    def __init__(self, biases: Iterable[tuple[tuple[int, ...], float]], prompt: Sequence[int]) -> None:
        self._following: dict[tuple[int, ...], list[tuple[int, float]]] = {}
        self.only_lowers = True
        for sequence, bias in biases:
            self._following.setdefault(sequence[:-1], []).append((sequence[-1], bias))
            self.only_lowers &= bias <= 0
        self._prefix_lengths = sorted({len(prefix) for prefix in self._following})
        self._text = list(prompt)
        self._prompt_length = len(prompt)

    def apply(self, ids: Ids | slice, logits: Floats) -> Floats:
        end = len(self._text)
        biases: dict[int, float] = {}
        for length in self._prefix_lengths:
            if length > end:
                break
            for token, bias in self._following.get(tuple(self._text[end - length :]), ()):
                biases[token] = biases.get(token, 0.0) + bias
        return _biased(ids, logits, biases)

    def advance(self, token: int) -> None:
        self._text.append(token)

    def rewind(self, length: int) -> None:
        del self._text[self._prompt_length + length :]


class NoRepeatNGram:
    """Bars each token that would complete an n-gram which the prompt and the answer already hold."""

    only_lowers = True

    def __init__(self, size: int, prompt: Sequence[int]) -> None:
        self._size = size
        self._prompt_length = len(prompt)
        self._length = len(prompt)
        self._text = np.array([*prompt, 0], np.int32)
        """The text is its first `_length` tokens. The rest is room to grow."""

    def apply(self, ids: Ids | slice, logits: Floats) -> Floats:
        text = self._text[: self._length]
        if len(text) < self._size:
            return logits
        # Where each n-gram ends. Keep those whose other tokens equal the last n - 1 of the text.
        ends = np.arange(self._size - 1, len(text))
        for back in range(1, self._size):
            ends = ends[text[ends - back] == text[-back]]
            if not len(ends):
                break
        return _biased(ids, logits, dict.fromkeys(text[ends].tolist(), -math.inf))

    def advance(self, token: int) -> None:
        if self._length == len(self._text):
            self._text = np.pad(self._text, (0, len(self._text)))
        self._text[self._length] = token
        self._length += 1

    def rewind(self, length: int) -> None:
        self._length = self._prompt_length + length


def _biased(ids: Ids | slice, logits: Floats, biases: Mapping[int, float]) -> Floats:
    """Add each token's bias to its logit. A slice stands for the whole vocabulary."""
    if not biases:
        return logits
    if not isinstance(ids, slice):
        return logits + np.array([biases.get(token, 0.0) for token in ids.tolist()], logits.dtype)
    tokens = [token for token in biases if token < len(logits)]
    logits = logits.copy()
    logits[tokens] += np.array([biases[token] for token in tokens], logits.dtype)
    return logits
