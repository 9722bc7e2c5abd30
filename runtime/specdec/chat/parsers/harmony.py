"""gpt-oss's harmony format: a row of messages, each with a header that names its channel or a tool."""

import re
from collections.abc import Mapping
from typing import ClassVar

from specdec.chat import exact_json
from specdec.chat.parsers.cursor import Cursor, Reading
from specdec.chat.parsers.form import NAME, CallForm, Calls, attempt, read_arguments
from specdec.chat.parsers.lark import Lark, literal
from specdec.chat.parsers.reasoning import BlockState, ReasoningForm
from specdec.chat.parsers.reply import Reply
from specdec.chat.parsers.tools import Tool
from specdec.chat.parsers.values import ValueReader

_RECIPIENT = "to=functions."
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_CHANNEL = re.compile(r"<\|channel\|>(analysis|commentary|final|\w*$)? ?")
"""A channel's name may be cut short by the end of the text."""
_FORMAT = re.compile(r"[\w ]*")


class HarmonyReasoning(ReasoningForm):
    opener, closer = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
    own_line = False
    answer_opener = "<|channel|>final<|message|>"
    inner = ("<|constrain|>", *_ENDS)
    levels: ClassVar[Mapping[str, str]] = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}

    def read(self, cursor: Cursor, reply: Reply, state: BlockState, calls: CallForm | None) -> Reading[None]:
        """Reads the whole reply, since every part of it has a header."""
        is_reasoning = (yield from _read_header(cursor, reply, calls)) if state == "free" else state == "open"
        while True:
            end = yield from cursor.until(reply.reasoning if is_reasoning else reply.content, *_ENDS)
            if is_reasoning:
                reply.end_reasoning()
            if not end:
                return
            reply.end_content()
            is_reasoning = yield from _read_header(cursor, reply, calls)


def _read_header(cursor: Cursor, reply: Reply, calls: CallForm | None) -> Reading[bool]:
    """Whether the message is reasoning. One to a tool is read with its header."""
    yield from cursor.take("<|start|>assistant")
    yield from cursor.space()
    header: list[str] = []
    if not (yield from cursor.peek("<|channel|>", "to=")):
        return False
    start = cursor.position
    end = yield from cursor.until(header.append, "<|message|>", _RECIPIENT, *_ENDS)
    if end == "<|message|>":
        return "analysis" in "".join(header)
    if end != _RECIPIENT:  # the model left the marker out, so what follows the channel is the message
        channel = _CHANNEL.match(cursor.text, start)
        cursor.position = channel.end() if channel else start
        return bool(channel and channel[1] == "analysis")
    if calls is None:
        reply.content(_RECIPIENT)
    else:
        yield from attempt(calls.read(cursor, reply), cursor, reply, _RECIPIENT)
    return False


class HarmonyCalls(CallForm):
    opener = "<|channel|>commentary " + _RECIPIENT
    inner = ("<|constrain|>", "<|message|>")

    @property
    def markers(self) -> tuple[str, ...]:
        return (_RECIPIENT,)

    @property
    def closers(self) -> tuple[str, ...]:
        return _ENDS

    def read(self, cursor: Cursor, reply: Reply) -> Reading[None]:
        tool = reply.tool((yield from cursor.run(NAME)))
        yield from cursor.run(_FORMAT)
        while (yield from cursor.expect("<|channel|>", *self.inner)) != "<|message|>":
            yield from cursor.run(_FORMAT)
        yield from cursor.expect("{")
        yield from read_arguments(ValueReader(cursor), reply, tool)
        yield from self.end_call(cursor, reply, tool)

    def write(self, calls: Calls) -> str:
        return "<|call|><|start|>assistant".join(
            f"{self.opener}{name}<|message|>{exact_json.dumps(values)}" for name, values in calls
        )

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        channel, kind = lark.markup("<|channel|>commentary"), lark.markup("<|constrain|>")
        header = f'({channel})? (" json" | " "? {kind} "json")? {lark.markup("<|message|>")}'
        return f"{literal(tool.name)} {header} {lark.json(lark.parameters(tool))}"

    def calls_rule(self, lark: Lark, call: str, parallel: bool) -> str:
        return call  # the token that ends a call ends the turn

    def calls_and_text_rule(self, lark: Lark, call: str, parallel: bool) -> str:
        return call
