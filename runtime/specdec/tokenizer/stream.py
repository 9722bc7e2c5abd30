"""Tokens in, text out: whole characters only, and nothing that may yet turn out to be a stop string."""

import codecs
from collections.abc import Collection, Sequence
from typing import Protocol

from specdec.chat.parsers.stops import StopFilter
from specdec.tokenizer.tokenizer import Tokenizer

_STAND_INS = range(0xD800, 0xE000)
"""Surrogates, which decoded text never holds."""


class Reader(Protocol):
    """Gets the text a token at a time, with the special tokens in it that are part of its `markup`.

    It knows which part of the text is the answer, so it seeks the stop strings. `chat.parsers` has one.
    """

    markup: str
    stopped: bool

    @property
    def stop_string(self) -> str | None: ...

    @property
    def in_value(self) -> bool:
        """Whether the next token would be part of a value in a tool call."""

    @property
    def settled(self) -> int: ...

    def stop_at(self, stop: Collection[str]) -> None: ...

    def feed(self, text: str) -> None: ...

    def finish(self, text: str, ends_turn: bool) -> None: ...


class TextStream:
    """The text that generated tokens add to a prompt. A token's cost does not grow with the text.

    With a reader, a stop string counts only in the answer's content. One that spells a special token or a
    marker can never be content, so it ends the text wherever it stands.

    A special token is no text. One that a stop string or the reader names passes the stop filter as a
    stand-in character, so that it keeps its place behind text that is held back. Inside a value of a tool
    call any other is spelled out, since to drop it would change the value.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        stop: Sequence[str] = (),
        reader: Reader | None = None,
        repeated: bytes = b"",
    ) -> None:
        """The tokens begin with the `repeated` bytes, which are the end of the caller's prompt."""
        self._tokenizer, self._reader = tokenizer, reader
        self._to_skip = len(repeated)
        markup = reader.markup if reader else ""
        wanted = "\0".join([markup, *stop])
        named = [
            (t, id_) for t, id_ in tokenizer.added_ids.items() if t in wanted and id_ in tokenizer.special_ids
        ]
        named.sort(key=lambda entry: -len(entry[0]))
        self._stand_ins: dict[int, str] = {}
        self._hidden: dict[int, str] = {}
        self._spelled: dict[int, str] = {}
        if reader:
            markers = [*filter(None, markup.split("\0")), *(text for text, _ in named)]
            in_content = {text for text in stop if not any(marker in text for marker in markers)}
            reader.stop_at(in_content)
            stop = [text for text in stop if text not in in_content]
        variants = list(stop)
        for code, (text, id_) in zip(_STAND_INS, named, strict=False):
            self._stand_ins[id_], self._hidden[code], self._spelled[code] = (
                chr(code),
                "",
                text * (text in markup),
            )
            variants = [variant.replace(text, chr(code)) for variant in variants]
        self._stop_strings = dict(zip([*stop, *variants], [*stop, *stop], strict=True))
        self._filter = StopFilter(self._stop_strings)
        self._unsettled = ""  # what the reader has had, and may yet find a stop string in
        self._released = 0  # how many of the reader's characters lie before that
        self._characters = codecs.getincrementaldecoder("utf-8")(errors="replace")
        tail = repeated
        for token in reversed(prompt_ids):
            tail = self._bytes(token) + tail
            if len(tail) >= 3:
                break
        self._characters.decode(tail)  # a prompt given as ids may end inside a character
        self._drop_space = tokenizer.drops_first_space and not tail

    @property
    def stopped(self) -> bool:
        return self._filter.stopped or bool(self._reader and self._reader.stopped)

    @property
    def stop_string(self) -> str | None:
        """The one that ended the text."""
        if self._reader and self._reader.stop_string:
            return self._reader.stop_string
        return self._stop_strings.get(self._filter.found or "")

    def push(self, token: int) -> str:
        """The text that `token` releases, which may be none."""
        is_spelled = self._reader and self._reader.in_value and token not in self._stand_ins
        data = self._tokenizer.token_bytes(token) if is_spelled else self._bytes(token)
        if self._to_skip:
            data, self._to_skip = data[self._to_skip :], max(0, self._to_skip - len(data))
        if self._drop_space and data:
            data, self._drop_space = data.removeprefix(b" "), False
        text = self._filter.push(self._characters.decode(data) + self._stand_ins.get(token, ""))
        if self._reader:
            self._reader.feed(text.translate(self._spelled))
            text = self._release(text, self._reader.settled)
        return text.translate(self._hidden)

    def flush(self, ends_turn: bool = False) -> str:
        """At the end: what was held back. Half a character becomes U+FFFD. `ends_turn`: at an end token."""
        text = self._filter.push(self._characters.decode(b"", final=True)) + self._filter.flush()
        if self._reader:
            self._reader.finish(text.translate(self._spelled), ends_turn)
            text = self._release(text, self._reader.settled)
        return text.translate(self._hidden)

    def _release(self, text: str, settled: int) -> str:
        """Add `text`, and give out what lies in the reader's first `settled` characters."""
        text, count = self._unsettled + text, 0
        while count < len(text) and self._released < settled:
            self._released += len(self._spelled.get(ord(text[count]), text[count]))
            count += 1
        self._unsettled = text[count:]
        return text[:count]

    def _bytes(self, token: int) -> bytes:
        return b"" if token in self._tokenizer.special_ids else self._tokenizer.token_bytes(token)
