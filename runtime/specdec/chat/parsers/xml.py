"""Calls in tags, `<function=NAME><parameter=KEY>VALUE</parameter></function>`: Qwen3-Coder, Qwen3.5."""

from specdec.chat.parsers.cursor import Cursor, Reading
from specdec.chat.parsers.form import NAME, CallForm, Calls
from specdec.chat.parsers.lark import Lark, literal
from specdec.chat.parsers.reply import Reply
from specdec.chat.parsers.tagged import TaggedArguments, as_written, unquoted
from specdec.chat.parsers.tools import Schema, Tool
from specdec.errors import InvalidRequest

_BEFORE_NAME = literal("\n<function=")
_VALUE_CLOSERS = ("\n</parameter>", "</parameter>")
_AFTER_ARGUMENT = ("<parameter=", "</function>", "</tool_call>")


class XmlCalls(CallForm):
    opener = "<tool_call>"
    inner = ("</tool_call>", "<function=", "</function>", "<parameter=", "</parameter>")

    @property
    def markers(self) -> tuple[str, ...]:
        """After a sentence, Qwen3-Coder often leaves the opener out."""
        return (self.opener, "<function=")

    def read(self, cursor: Cursor, reply: Reply) -> Reading[None]:
        yield from cursor.skip("<function=")
        tool = reply.tool((yield from cursor.run(NAME)))
        yield from cursor.expect(">")
        reply.begin_call(tool)
        arguments = TaggedArguments(reply, tool, _VALUE_CLOSERS, "<parameter=", _AFTER_ARGUMENT[1:])
        while (tag := (yield from cursor.expect(*_AFTER_ARGUMENT))) == "<parameter=":
            name = yield from cursor.before(">\n", ">")  # one line break on each side of a value is markup
            if (yield from arguments.read(cursor, name)):
                break
        if tag == "</function>":
            yield from self.end_call(cursor, reply, tool)
        else:
            reply.finish_call()
        yield from cursor.skip("</tool_call>")

    def goes_on(self, cursor: Cursor) -> Reading[bool]:
        """After a stray `</function>`, or one inside a value, a tag of an argument comes next."""
        tags = ("<parameter=", "</parameter>")
        ends = ("</tool_call>", "<function=", self.opener)
        return (yield from cursor.until(lambda text: None, *tags, *ends)) in tags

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
            value = lark.unquoted(as_written(schema), ">", "</parameter>", "\n") or (
                f'">" {line} {lark.python_or_json(schema)} {line} {lark.markup("</parameter>")}'
            )
            return f'"<parameter=" {key} {value} {line}'

        name, tail = literal(f"{tool.name}>\n"), lark.markup("</function>\n</tool_call>")
        return f"{name} {lark.arguments(tool, member, '', _as_tag)} {tail}"

    def calls_rule(self, lark: Lark, call: str, parallel: bool) -> str:
        return super().calls_rule(lark, f"{_BEFORE_NAME} {call}", parallel)

    def closed_rule(self, lark: Lark, call: str, parallel: bool) -> str:
        """Where the model is free to begin a call, its marker may have been the function's tag."""
        return f"{_BEFORE_NAME}? {call}"


def _as_tag(name: str) -> str:
    if ">" in name:
        raise InvalidRequest(
            f"this model writes a name in a tag, where {name!r:.80} cannot stand. Rename it."
        )
    return name
