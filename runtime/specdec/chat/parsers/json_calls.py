"""Calls in JSON, `{"name": ..., "arguments": {...}}`, alone or in a list: Qwen3, SmolLM3, Granite, Llama."""

import json
from typing import NamedTuple

from specdec.chat import exact_json
from specdec.chat.parsers.cursor import Cursor, Malformed, Reading
from specdec.chat.parsers.expected import Expected
from specdec.chat.parsers.form import CallForm, Calls, attempt, read_arguments
from specdec.chat.parsers.lark import SPACE, Lark, literal
from specdec.chat.parsers.reply import Reply
from specdec.chat.parsers.tools import Tool
from specdec.chat.parsers.values import ValueReader, parse

_CLOSERS = {
    "<tool_call>": "</tool_call>",  # Hermes, Qwen, SmolLM3, Granite 4
    "<|tool_call|>": "<|/tool_call|>",  # Granite 3, Phi-4
    "[TOOL_CALLS]": "",  # Mistral, up to Nemo
    "functools[": "",  # Phi-4-mini: the bracket opens a list
    "<|python_tag|>": "",  # Llama 3, which mostly writes no marker
}
_KEYS = ("arguments", "parameters")
_LABELS = ("id", "type", "tool_call_id")
"""Keys that some models add to a call, and that say nothing about it."""


class JsonMarkers(NamedTuple):
    """One model's variant of the form."""

    opener: str
    closer: str
    in_list: bool
    name_key: str = "name"
    arguments_key: str = "arguments"


class JsonCalls(CallForm):
    bare = ("{", "[")
    inner: tuple[str, ...] = ("</tool_call>", "<|/tool_call|>")

    def __init__(self, template: str, own: JsonMarkers | None = None) -> None:
        """`own` is for a model with markers or keys of its own. The common ones count for it too."""
        self._variant = own or _common_variant(template)
        self._keys = tuple(dict.fromkeys((*_KEYS, self._variant.arguments_key)))
        self.opener = self._variant.opener
        self.inner = tuple(filter(None, dict.fromkeys((*self.inner, self._variant.closer))))

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, dict.fromkeys((*_CLOSERS, self.opener))))

    def bare_starts(self, name: str) -> tuple[str, ...]:
        key = literal(self._variant.name_key)
        return tuple(
            f"{bracket}{{{key}:{space}{literal(name)}" for bracket in ("", "[") for space in (" ", "")
        )

    def read(self, cursor: Cursor, reply: Reply) -> Reading[None]:
        yield from cursor.take("[")
        yield from self._read_call(cursor, reply)
        while (yield from cursor.comes(",", ";", "{")):
            if not (yield from attempt(self._read_next(cursor, reply), cursor, reply)):
                return
        yield from cursor.skip("]")
        yield from cursor.skip(*self.inner)

    def _read_next(self, cursor: Cursor, reply: Reply) -> Reading[None]:
        """The separator after a call, and the next call unless the row ends there."""
        yield from cursor.take(",", ";")
        yield from cursor.space()
        if (yield from cursor.ahead(1)) and not (yield from cursor.peek("]", *self.inner)):
            yield from self._read_call(cursor, reply)

    def _read_call(self, cursor: Cursor, reply: Reply) -> Reading[None]:
        yield from self.end_call(
            cursor, reply, (yield from _read_object(cursor, reply, self._variant.name_key, self._keys))
        )

    def write(self, calls: Calls) -> str:
        opener, closer, in_list, name_key, arguments_key = self._variant
        texts = [exact_json.dumps({name_key: name, arguments_key: values}) for name, values in calls]
        if in_list:
            return f"{opener}[{', '.join(texts)}]{closer}"
        return "\n".join(f"{opener}\n{text}\n{closer}".strip() for text in texts)

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        name, keys = literal(literal(tool.name)), " | ".join(literal(literal(key)) for key in self._keys)
        name_key = literal(f"{literal(self._variant.name_key)}:")
        if self._variant.name_key == "tool_name":  # Cohere's models number each call first
            name_key = f'("\\"tool_call_id\\":" {SPACE} /"[0-9]{{1,6}}"/ "," {SPACE})? {name_key}'
        head = f'"{{" {SPACE} {name_key} {SPACE} {name} "," {SPACE} ({keys}) ":" {SPACE}'
        return f'{head} {lark.json(lark.parameters(tool))} {SPACE} "}}"'

    def calls_rule(self, lark: Lark, call: str, parallel: bool) -> str:
        """A list or not, closed or not: small models stray from the variant that their template shows."""
        calls, in_list, closer = self._rules(lark, call, parallel)
        block = lark.rule(f"{SPACE} ({calls} | {in_list}) {closer}?")
        opener = lark.markup(self.opener or "<tool_call>")
        return f"{block} ({SPACE} {opener} {block})*" if parallel else block

    def closed_rule(self, lark: Lark, call: str, parallel: bool) -> str:
        calls, in_list, closer = self._rules(lark, call, parallel)
        return f"{SPACE} ({calls} {closer} | {in_list} {closer}?)"

    def _rules(self, lark: Lark, call: str, parallel: bool) -> tuple[str, str, str]:
        """The grammars of a row of calls, of that row in a list, and of the marker after either."""
        calls = lark.rule(f'{call} (("," | ";")? {SPACE} {call})*') if parallel else call
        closer = f"({SPACE} ({' | '.join(map(lark.markup, self.inner))}))"
        return calls, f'"[" {SPACE} {calls} {SPACE} "]"', closer


def _common_variant(template: str) -> JsonMarkers:
    opener = next((m for m in ("<tool_call>", "<|tool_call|>", "[TOOL_CALLS]") if m in template), "")
    closer = _CLOSERS.get(opener, "")
    key = "parameters" if '"parameters": ' in template and not opener else "arguments"
    return JsonMarkers(
        opener, closer * (closer in template), opener in ("<|tool_call|>", "[TOOL_CALLS]"), "name", key
    )


def _read_object(
    cursor: Cursor, reply: Reply, name_key: str, arguments_keys: tuple[str, ...]
) -> Reading[Tool]:
    """Read a call to its last brace. Arguments stream if the name came first, and else wait for it."""
    yield from cursor.expect("{")
    values = ValueReader(cursor)
    tool: Tool | None = None
    fields: dict[str, list[str]] = {}  # each key so far, with the JSON of a value that has not streamed
    while not (yield from cursor.take("}")):
        key = yield from values.key()
        key = "arguments" if key in arguments_keys else "name" if key == name_key else key
        if key in fields or key not in ("name", "arguments", *_LABELS):
            raise Malformed  # other JSON, or an argument that stands outside the arguments
        fields[key] = []
        if key == "name":
            tool = reply.tool((yield from values.string((yield from cursor.expect('"', "'")))))
        elif key == "arguments" and tool and (yield from cursor.take("{")):
            yield from read_arguments(values, reply, tool)
        else:
            yield from values.value(fields[key].append, Expected())
        yield from values.comma("}")
    if tool is None:
        raise Malformed
    if not reply.in_call:
        arguments = _held_arguments(tool, fields)
        reply.begin_call(tool)
        reply.arguments(arguments[1:-1])
    return tool


def _held_arguments(tool: Tool, fields: dict[str, list[str]]) -> str:
    """The JSON object of arguments that came before the name, or in a string, or not at all."""
    if "arguments" not in fields:
        if any(label in fields and label in tool.parameters.get("properties", dict) for label in _LABELS):
            raise Malformed  # the label may be meant as an argument
        return "{}"
    text = "".join(fields["arguments"])
    arguments = parse(json.loads(text) if text.startswith('"') else text, Expected.of(tool.parameters))
    if arguments is None or not arguments.startswith("{"):
        raise Malformed
    return arguments
