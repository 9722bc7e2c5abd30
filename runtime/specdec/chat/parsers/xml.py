"""Calls in tags, `<function=NAME><parameter=KEY>VALUE</parameter></function>`: Qwen3-Coder, Qwen3.5."""

import json
from typing import Any

from specdec.chat.parsers.cursor import Cursor, Reading
from specdec.chat.parsers.form import NAME, CallForm, Calls
from specdec.chat.parsers.lark import Lark, literal
from specdec.chat.parsers.reply import Reply
from specdec.chat.parsers.tools import Schema, Tool
from specdec.chat.parsers.values import read_unquoted


class XmlCalls(CallForm):
    opener = "<tool_call>"
    inner = ("</tool_call>", "<function=", "</function>", "<parameter=", "</parameter>")

    def read(self, cursor: Cursor, reply: Reply) -> Reading[None]:
        yield from cursor.expect("<function=")
        tool = reply.tool((yield from cursor.run(NAME)))
        yield from cursor.expect(">")
        reply.begin_call(tool)
        reply.arguments("{")
        separator = ""
        while (yield from cursor.expect("<parameter=", "</function>", "</tool_call>")) == "<parameter=":
            name = yield from cursor.before(">\n", ">")  # one line break on each side of a value is markup
            reply.arguments(separator)
            schema = tool.parameters.member(name)
            yield from read_unquoted(cursor, reply.arguments, name, schema, "\n</parameter>", "</parameter>")
            separator = ", "
        reply.arguments("}")
        yield from cursor.take("</tool_call>")

    def write(self, calls: Calls) -> str:
        return "\n".join(
            f"<tool_call>\n<function={name}>\n"
            + "".join(
                f"<parameter={key}>\n{unquoted(value)}\n</parameter>\n" for key, value in values.items()
            )
            + "</function>\n</tool_call>"
            for name, values in calls
        )

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        def member(key: str, schema: Schema) -> str:
            line = literal("\n")
            value = lark.unquoted(schema, ">", "</parameter>", "\n") or (
                f'">" {line} {lark.python_or_json(schema)} {line} {lark.markup("</parameter>")}'
            )
            return f'"<parameter=" {key} {value} {line}'

        head, tail = literal(f"\n<function={tool.name}>\n"), lark.markup("</function>\n</tool_call>")
        return f"{head} {lark.arguments(tool, member, '')} {tail}"


def unquoted(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
