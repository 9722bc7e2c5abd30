"""Mistral's calls since Small 3.2, `[TOOL_CALLS]name[ARGS]{...}`. Its older models write a JSON list."""

from specdec.chat import exact_json
from specdec.chat.parsers.cursor import Cursor, Reading
from specdec.chat.parsers.form import NAME, CallForm, Calls, read_arguments
from specdec.chat.parsers.lark import Lark, literal
from specdec.chat.parsers.reply import Reply
from specdec.chat.parsers.tools import Tool
from specdec.chat.parsers.values import ValueReader


class MistralCalls(CallForm):
    opener = "[TOOL_CALLS]"
    inner = ("[CALL_ID]", "[ARGS]")

    def read(self, cursor: Cursor, reply: Reply) -> Reading[None]:
        yield from cursor.space()
        tool = reply.tool((yield from cursor.run(NAME)))
        if (yield from cursor.take("[CALL_ID]")):
            yield from cursor.run(NAME)
        yield from cursor.take("[ARGS]")
        yield from cursor.expect("{")
        yield from read_arguments(ValueReader(cursor), reply, tool)
        yield from self.end_call(cursor, reply, tool)

    def write(self, calls: Calls) -> str:
        return "".join(f"[TOOL_CALLS]{name}[ARGS]{exact_json.dumps(v)}" for name, v in calls)

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        id_ = f"({lark.markup('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)?"
        return f"{literal(tool.name)} {id_} {lark.markup('[ARGS]')} {lark.json(lark.parameters(tool))}"
