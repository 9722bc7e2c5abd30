"""GLM's calls in tags: `<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>`."""

from specdec.chat.parsers.cursor import Cursor, Reading
from specdec.chat.parsers.form import NAME, CallForm, Calls
from specdec.chat.parsers.lark import SPACE, Lark, literal
from specdec.chat.parsers.reply import Reply
from specdec.chat.parsers.tagged import TaggedArguments, as_written, unquoted
from specdec.chat.parsers.tools import Schema, Tool


class GlmCalls(CallForm):
    opener = "<tool_call>"
    inner = ("</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")

    def read(self, cursor: Cursor, reply: Reply) -> Reading[None]:
        yield from cursor.space()
        tool = reply.tool((yield from cursor.run(NAME)))
        tag = yield from cursor.expect("<arg_key>", "</tool_call>")
        reply.begin_call(tool)
        arguments = TaggedArguments(reply, tool, ("</arg_value>",), "<arg_key>", ["</tool_call>"])
        while tag == "<arg_key>":
            name = yield from cursor.before("</arg_key>")
            yield from cursor.expect("<arg_value>")
            if (yield from arguments.read(cursor, name)):
                break
            tag = yield from cursor.expect("<arg_key>", "</tool_call>")
        reply.finish_call()

    def write(self, calls: Calls) -> str:
        return "".join(
            f"<tool_call>{name}"
            + "".join(
                f"<arg_key>{k}</arg_key><arg_value>{unquoted(v)}</arg_value>" for k, v in values.items()
            )
            + "</tool_call>"
            for name, values in calls
        )

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        def member(key: str, schema: Schema) -> str:
            value = lark.unquoted(as_written(schema), "<arg_value>", "</arg_value>") or (
                f"{lark.markup('<arg_value>')} {lark.json(schema)} {lark.markup('</arg_value>')}"
            )
            return f"{lark.markup('<arg_key>')} {key} {lark.markup('</arg_key>')} {SPACE} {value} {SPACE}"

        return (
            f"{literal(tool.name)} {SPACE} {lark.arguments(tool, member, '')} {lark.markup('</tool_call>')}"
        )
