"""Tokens in, text out: whole characters only, and nothing that may yet turn out to be a stop string."""

import bisect
import codecs
from collections.abc import Sequence

from specdec.text.tokenizer import Tokenizer


class StopFilter:
    """Passes text on up to the first stop string to be completed, however the text is cut into pieces."""

    def __init__(self, stop: Sequence[str]) -> None:
        self._stop = sorted(stop)
        self._initials = frozenset(text[0] for text in stop)
        self._held = ""
        self.stopped = False

    def push(self, piece: str) -> str:
        if self.stopped:
            return ""
        if not self._held and self._initials.isdisjoint(piece):
            return piece
        text = self._held + piece
        matches = [(start + len(stop), start) for stop in self._stop if (start := text.find(stop)) >= 0]
        if matches:
            self.stopped, self._held = True, ""
            return text[: min(matches)[1]]
        cut = next((start for start in range(len(text)) if self._begins_a_stop(text, start)), len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, text: str, start: int) -> bool:
        if text[start] not in self._initials:
            return False
        tail = text[start:]
        index = bisect.bisect_left(self._stop, tail)  # the strings that begin with `tail` sort right after it
        return index < len(self._stop) and self._stop[index].startswith(tail)


class TextStream:
    """The text that generated tokens add to a prompt. A token's cost does not grow with the text."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], stop: Sequence[str] = ()) -> None:
        self._tokenizer = tokenizer
        self._filter = StopFilter(stop)
        self._characters = codecs.getincrementaldecoder("utf-8")(errors="replace")
        tail = b""
        for token in reversed(prompt_ids):
            tail = self._bytes(token) + tail
            if len(tail) >= 3:
                break
        self._characters.decode(tail)  # a prompt given as ids may end inside a character
        self._drop_space = tokenizer.drops_first_space and not tail

    @property
    def stopped(self) -> bool:
        return self._filter.stopped

    def push(self, token: int) -> str:
        """The text that `token` releases, which may be none."""
        data = self._bytes(token)
        if self._drop_space and data:
            data, self._drop_space = data.removeprefix(b" "), False
        return self._filter.push(self._characters.decode(data))

    def flush(self) -> str:
        """At the end: what was held back. Half a character becomes U+FFFD."""
        return self._filter.push(self._characters.decode(b"", final=True)) + self._filter.flush()

    def _bytes(self, token: int) -> bytes:
        return b"" if token in self._tokenizer.special_ids else self._tokenizer.token_bytes(token)
