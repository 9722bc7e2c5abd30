"""Tokens in, text out: whole characters only, and nothing that may yet turn out to be a stop string."""

import bisect
import codecs
from collections.abc import Sequence
from typing import Protocol

from specdec.tokenizer.tokenizer import Tokenizer

_STAND_INS = range(0xD800, 0xE000)
"""Surrogates, which decoded text never holds."""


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


class Reader(Protocol):
    """Gets the text a token at a time, with the special tokens in it that are part of its `markup`."""

    markup: str

    def feed(self, text: str) -> None: ...

    def finish(self, text: str) -> None: ...


class TextStream:
    """The text that generated tokens add to a prompt. A token's cost does not grow with the text.

    A special token is no text. One that a stop string or the reader names passes the stop filter as a
    stand-in character, so that it keeps its place behind text that is held back.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        stop: Sequence[str] = (),
        reader: Reader | None = None,
    ) -> None:
        self._tokenizer, self._reader = tokenizer, reader
        markup = reader.markup if reader else ""
        wanted = "\0".join([markup, *stop])
        named = [
            (t, id_) for t, id_ in tokenizer.added_ids.items() if t in wanted and id_ in tokenizer.special_ids
        ]
        named.sort(key=lambda entry: -len(entry[0]))
        self._stand_ins: dict[int, str] = {}
        self._hidden: dict[int, str] = {}
        self._spelled: dict[int, str] = {}
        variants = list(stop)
        for code, (text, id_) in zip(_STAND_INS, named, strict=False):
            self._stand_ins[id_], self._hidden[code], self._spelled[code] = (
                chr(code),
                "",
                text * (text in markup),
            )
            variants = [variant.replace(text, chr(code)) for variant in variants]
        self._filter = StopFilter(list({*stop, *variants}))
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
        text = self._filter.push(self._characters.decode(data) + self._stand_ins.get(token, ""))
        if self._reader:
            self._reader.feed(text.translate(self._spelled))
        return text.translate(self._hidden)

    def flush(self) -> str:
        """At the end: what was held back. Half a character becomes U+FFFD."""
        text = self._filter.push(self._characters.decode(b"", final=True)) + self._filter.flush()
        if self._reader:
            self._reader.finish(text.translate(self._spelled))
        return text.translate(self._hidden)

    def _bytes(self, token: int) -> bytes:
        return b"" if token in self._tokenizer.special_ids else self._tokenizer.token_bytes(token)
