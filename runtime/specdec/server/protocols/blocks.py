"""A reply as a row of blocks, and a chat's past turns from such blocks: Responses and Anthropic use both."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from specdec.results import Chunk, Result, TextDelta
from specdec.server.protocols.fields import Json

Kind = Literal["reasoning", "text", "call"]
Content = str | Json
"""A text, or an `image_part`."""


@dataclass
class Block:
    index: int
    kind: Kind
    call_id: str | None = None
    name: str | None = None
    pieces: list[str] = field(default_factory=list)
    cut_short: bool = False
    """A limit ended it. A call never is."""

    @property
    def text(self) -> str:
        """Or a call's arguments."""
        return "".join(self.pieces)


class Step(NamedTuple):
    action: Literal["open", "add", "close"]
    block: Block
    text: str = ""


class Blocks:
    """Cuts a choice's chunks into blocks, of which one is open at a time."""

    def __init__(self) -> None:
        self.all: list[Block] = []

    def steps(self, event: Chunk | Result) -> Iterator[Step]:
        if isinstance(event, Result):
            if not self.all and event.token_ids:  # clients look for the answer in the first block
                yield from self._open("text")
            yield from self._close(cut_short=event.finish_reason != "stop")
            return
        for part in event.parts:
            if isinstance(part, TextDelta):
                yield from self._text(part)
            else:
                yield from self._open("call", part.id, part.name)
                yield from self._add(part.arguments)

    def _text(self, delta: TextDelta) -> Iterator[Step]:
        kind: Kind = "reasoning" if delta.kind == "reasoning" else "text"
        if not self.all or self.all[-1].kind != kind:
            yield from self._open(kind)
        yield from self._add(delta.text)

    def _open(self, kind: Kind, call_id: str | None = None, name: str | None = None) -> Iterator[Step]:
        yield from self._close()
        self.all.append(Block(len(self.all), kind, call_id, name))
        yield Step("open", self.all[-1])

    def _add(self, text: str) -> Iterator[Step]:
        if text:
            self.all[-1].pieces.append(text)
            yield Step("add", self.all[-1], text)

    def _close(self, cut_short: bool = False) -> Iterator[Step]:
        for block in self.all[-1:]:
            block.cut_short = cut_short and block.kind != "call"
            yield Step("close", block)


class Chat:
    """Builds chat messages. What one role says in a row is one message, as templates expect."""

    def __init__(self) -> None:
        self._messages: list[Json] = []

    def say(self, role: str, *parts: Content) -> None:
        """Many templates refuse or drop a second system message, so a developer's joins the first."""
        last = self._messages[-1]["role"] if self._messages else role
        joins = {last, role} == {"system", "developer"}
        self._turn(last if joins else role)["content"].extend(parts)

    def reason(self, text: str) -> None:
        self._turn("assistant").setdefault("reasoning_content", []).append(text)

    def call(self, call: Json) -> None:
        self._turn("assistant").setdefault("tool_calls", []).append(call)

    def answer(self, call_id: str, parts: list[Content]) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": parts})

    def messages(self) -> list[Json]:
        texts = ("content", "reasoning_content")
        return [
            message | {name: _joined(message[name]) for name in texts if name in message}
            for message in self._messages
        ]

    def _turn(self, role: str) -> Json:
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role, "content": []})
        return self._messages[-1]


def image_part(url: str, detail: str | None = None) -> Json:
    """In the library's form. The engine takes only a data URL."""
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def _joined(parts: list[Content]) -> str | list[Json]:
    parts = list(filter(None, parts))
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) == len(parts):
        return "\n".join(texts)
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
