"""A reply as a row of blocks, and a chat's past turns from such blocks: Responses and Anthropic use both."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from specdec.results import Chunk, Result
from specdec.server.protocols.fields import Json

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    call_id: str | None = None
    name: str | None = None
    pieces: list[str] = field(default_factory=list)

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
            yield from (Step("close", block) for block in self.all[-1:])
            return
        texts: tuple[tuple[Kind, str], ...] = (("reasoning", event.reasoning), ("text", event.content))
        for kind, text in texts:
            if text and not (self.all and self.all[-1].kind == kind):
                yield from self._open(kind)
            yield from self._add(text)
        for call in event.tool_calls:
            if call.id is not None:
                yield from self._open("call", call.id, call.name)
            yield from self._add(call.arguments)

    def _open(self, kind: Kind, call_id: str | None = None, name: str | None = None) -> Iterator[Step]:
        yield from (Step("close", block) for block in self.all[-1:])
        self.all.append(Block(len(self.all), kind, call_id, name))
        yield Step("open", self.all[-1])

    def _add(self, text: str) -> Iterator[Step]:
        if text:
            self.all[-1].pieces.append(text)
            yield Step("add", self.all[-1], text)


class Chat:
    """Builds chat messages. What one role says in a row is one message, as templates expect."""

    def __init__(self) -> None:
        self._messages: list[Json] = []

    def say(self, role: str, text: str) -> None:
        """Many templates refuse or drop a second system message, so a developer's joins the first."""
        last = self._messages[-1]["role"] if self._messages else role
        joins = {last, role} == {"system", "developer"}
        self._turn(last if joins else role)["content"].append(text)

    def reason(self, text: str) -> None:
        self._turn("assistant").setdefault("reasoning_content", []).append(text)

    def call(self, call: Json) -> None:
        self._turn("assistant").setdefault("tool_calls", []).append(call)

    def answer(self, call_id: str, text: str) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": [text]})

    def messages(self) -> list[Json]:
        texts = ("content", "reasoning_content")
        return [
            message | {name: "\n".join(filter(None, message[name])) for name in texts if name in message}
            for message in self._messages
        ]

    def _turn(self, role: str) -> Json:
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role, "content": []})
        return self._messages[-1]
