"""Calls in JSON, `{"name": ..., "arguments": {...}}`, alone or in a list: Qwen3, SmolLM3, Granite, Llama."""

import json

from specdec.chat.parsers.cursor import Cursor, Malformed, Reading
from specdec.chat.parsers.form import CallForm, Calls, attempt
from specdec.chat.parsers.lark import SPACE, Lark, literal
from specdec.chat.parsers.reply import Reply
from specdec.chat.parsers.tools import Schema, Tool
from specdec.chat.parsers.values import read_key, read_members, read_string, read_value, typed

_CLOSERS = {
    "<tool_call>": "</tool_call>",  # Hermes, Qwen, SmolLM3, Granite 4
    "<|tool_call|>": "<|/tool_call|>",  # Granite 3, Phi-4
    "[TOOL_CALLS]": "",  # Mistral, up to Nemo
    "functools[": "",  # Phi-4-mini: the bracket opens a list
    "<|python_tag|>": "",  # Llama 3, which mostly writes no marker
}
_KEYS = ("arguments", "parameters")


class JsonCalls(CallForm):
    bare = ("{", "[")
    inner = ("</tool_call>", "<|/tool_call|>")

    def __init__(self, template: str) -> None:
        self.opener = next((m for m in ("<tool_call>", "<|tool_call|>", "[TOOL_CALLS]") if m in template), "")
        self._closer = closer if (closer := _CLOSERS.get(self.opener, "")) in template else ""
        self._in_list = self.opener in ("<|tool_call|>", "[TOOL_CALLS]")
        self._key = "parameters" if '"parameters": ' in template and not self.opener else "arguments"

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(_CLOSERS)

    def bare_starts(self, name: str) -> tuple[str, ...]:
        return tuple(
            f'{bracket}{{"name":{space}{literal(name)}' for bracket in ("", "[") for space in (" ", "")
        )

    def read(self, cursor: Cursor, reply: Reply) -> Reading[None]:
        yield from cursor.take("[")
        yield from _read_call(cursor, reply)
        while (yield from cursor.take(",", ";")) or (yield from cursor.peek("{")):
            if not (yield from attempt(_read_call(cursor, reply), cursor, reply)):
                return
        yield from cursor.take("]")
        yield from cursor.take(*self.inner)

    def write(self, calls: Calls) -> str:
        texts = [json.dumps({"name": name, self._key: values}, ensure_ascii=False) for name, values in calls]
        if self._in_list:
            return f"{self.opener}[{', '.join(texts)}]{self._closer}"
        return "\n".join(f"{self.opener}\n{text}\n{self._closer}".strip() for text in texts)

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        name, keys = literal(literal(tool.name)), " | ".join(literal(literal(key)) for key in _KEYS)
        head = f'"{{" {SPACE} "\\"name\\":" {SPACE} {name} "," {SPACE} ({keys}) ":" {SPACE}'
        return f'{head} {lark.json(lark.parameters(tool))} {SPACE} "}}"'

    def calls_rule(self, lark: Lark, call: str, parallel: bool) -> str:
        """A list or not, closed or not: small models stray from the variant that their template shows."""
        calls = lark.rule(f'{call} (("," | ";") {SPACE} {call})*') if parallel else call
        closer = f"({SPACE} ({' | '.join(map(lark.markup, self.inner))}))?"
        block = lark.rule(f'{SPACE} ({calls} | "[" {SPACE} {calls} {SPACE} "]") {closer}')
        opener = lark.markup(self.opener or "<tool_call>")
        return f"{block} ({SPACE} {opener} {block})*" if parallel else block


def _read_call(cursor: Cursor, reply: Reply) -> Reading[None]:
    """Arguments stream if the name came first. Otherwise they wait for it."""
    yield from cursor.expect("{")
    tool, held, streamed = None, None, False
    while not (yield from cursor.take("}")):
        key = yield from read_key(cursor)
        if key == "name" and tool is None:
            tool = reply.tool((yield from read_string(cursor, (yield from cursor.expect('"', "'")))))
        elif key in _KEYS and tool and not streamed and (yield from cursor.take("{")):
            reply.begin_call(tool)
            streamed = True
            yield from read_members(cursor, reply.arguments, tool.parameters, "}")
        elif tool or key in (*_KEYS, "id", "type"):
            pieces: list[str] = []
            yield from read_value(cursor, pieces.append, Schema({"type": "object"}))
            held = "".join(pieces) if key in _KEYS else held
        else:  # other JSON, which should stream as content
            raise Malformed
        yield from cursor.take(",")
    if not streamed:
        held = held or "{}"
        if tool is None or not held.startswith("{"):
            raise Malformed
        reply.begin_call(tool)
        reply.arguments(typed(held, tool.parameters))
