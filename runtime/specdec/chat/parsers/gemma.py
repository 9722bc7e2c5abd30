"""Gemma 4's calls: `<|tool_call>call:name{key:<|"|>value<|"|>}<tool_call|>`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from specdec.chat import exact_json
from specdec.chat.parsers.cursor import Cursor, Reading
from specdec.chat.parsers.form import NAME, CallForm, Calls, read_arguments
from specdec.chat.parsers.lark import Lark, is_plain_object, literal
from specdec.chat.parsers.reply import Reply
from specdec.chat.parsers.strings import GEMMA_QUOTE
from specdec.chat.parsers.tools import Schema, Tool
from specdec.chat.parsers.values import ValueReader, as_key

_OWN_LEVELS = 3
"""The grammar spells values this deep in Gemma's way. Deeper ones are JSON, which the reader takes too."""


class GemmaCalls(CallForm):
    opener = "<|tool_call>"
    inner = ("<tool_call|>", GEMMA_QUOTE)

    @property
    def closers(self) -> tuple[str, ...]:
        return ("<tool_call|>",)

    def read(self, cursor: Cursor, reply: Reply) -> Reading[None]:
        yield from cursor.expect("call:")
        tool = reply.tool((yield from cursor.run(NAME)))
        yield from cursor.expect("{")
        yield from read_arguments(ValueReader(cursor), reply, tool)
        yield from self.end_call(cursor, reply, tool)
        yield from cursor.skip("<tool_call|>")

    def write(self, calls: Calls) -> str:
        return "".join(f"<|tool_call>call:{name}{_write(values)}<tool_call|>" for name, values in calls)

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        arguments = lark.arguments(tool, partial(_member_rule, lark, 0), '","', sort=True, spell=as_key)
        return f"{literal(f'call:{tool.name}{{')} {arguments} {lark.markup('}<tool_call|>')}"


def _write(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_write(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_write, value)) + "]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else exact_json.dumps(value)


def _member_rule(lark: Lark, depth: int, key: str, schema: Schema) -> str:
    return f'{key} ":" {_value_rule(lark, depth, schema)}'


def _value_rule(lark: Lark, depth: int, schema: Schema) -> str:
    if depth < _OWN_LEVELS:
        if schema.keywords == {"$ref"} and (target := schema.resolve(schema.get("$ref", str))).node:
            return _value_rule(lark, depth + 1, target)
        if is_plain_object(schema):
            member = partial(_member_rule, lark, depth + 1)
            members = lark.members(schema, member, '","', sort=True, spell=as_key)
            return lark.rule(f'"{{" {members} "}}"')
        if schema.get("type", str) == "array" and schema.keywords <= {"type", "items"}:
            item = _value_rule(lark, depth + 1, schema.item())
            return lark.rule(f'"[" ({item} ("," {item})*)? "]"')
    quoted = lark.unquoted(
        schema if schema.keywords else Schema({"type": "string"}), GEMMA_QUOTE, GEMMA_QUOTE, with_null=False
    )
    if quoted and schema.types() == {"string"}:
        return lark.rule(quoted)
    return lark.any_of([quoted, lark.json(schema)]) if quoted else lark.json(schema)
