"""Token healing: a prompt that ends inside a word goes on with that word.

"retu" is read as the tokens "ret" and "u", after which a model has never seen "rn". So the prompt's last
tokens are taken back, and the answer is held to begin with their text. The model can then write "return".
"""

import numpy as np

from specdec.grammar.constraints import Free, Mask, Masked, Vocabulary

_MOST_TAKEN_BACK = 8


def tokens_to_take_back(vocabulary: Vocabulary, ids: list[int], keep: int) -> int:
    """The most tokens at the end of `ids` that a token could span, and go on past. The first `keep` stay."""
    count, tail = 0, b""
    for taken, token in enumerate(reversed(ids[max(keep, len(ids) - _MOST_TAKEN_BACK) :]), 1):
        if vocabulary.is_markup[token]:
            break
        data = vocabulary.token_bytes(token)
        tail = data + tail
        # With more text, the cut between two tokens may also come to lie inside this one.
        if any(len(vocabulary.longer_tokens(tail[start:])) for start in range(len(data))):
            count = taken
    return count


class Beginning(Masked):
    """Any text that begins with given bytes."""

    def __init__(self, vocabulary: Vocabulary, data: bytes) -> None:
        self._vocabulary = vocabulary
        self._rests = [data]
        """What is still to be written, at the start and after each token."""
        self._masks = {b"": Free(vocabulary).mask()}

    def mask(self) -> Mask:
        rest = self._rests[-1]
        if rest not in self._masks:
            mask = self._masks[rest] = np.zeros(self._vocabulary.size, np.bool_)
            mask[self._vocabulary.longer_tokens(rest)] = True
            for size in range(1, len(rest) + 1):
                mask[self._vocabulary.tokens_spelling(rest[:size])] = True
        return self._masks[rest]

    def is_ready(self, patience: float) -> bool:
        return True

    def advance(self, token: int) -> None:
        self._rests.append(self._rests[-1][len(self._vocabulary.token_bytes(token)) :])

    def rewind(self, length: int) -> None:
        del self._rests[length + 1 :]

    def close(self) -> None:
        """It holds no process."""
