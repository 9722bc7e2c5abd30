"""Calls as Python writes them, `[name(key="value"), ...]`: LFM2, OLMo 3, and Llama if its template asks."""

import re

from specdec.chat.parsers.cursor import Cursor, Reading
from specdec.chat.parsers.form import NAME, CallForm, Calls, attempt, has_unopened, read_arguments
from specdec.chat.parsers.lark import SPACE, Lark, literal
from specdec.chat.parsers.reply import Reply
from specdec.chat.parsers.tools import Schema, Tool
from specdec.chat.parsers.values import ValueReader, as_key

LFM_SIGNS = ("<|tool_call_start|>", "<|tool_list_start|>", "List of tools: [")
OLMO_OPENER = "<function_calls>"
_FUNCTION = re.compile(r"[^\s<>(){}\[\]=\"']*")


class PythonicCalls(CallForm):
    bare = ("[",)
    inner: tuple[str, ...] = ("<|tool_call_end|>", "<|python_end|>", "</function_calls>")

    def __init__(self, template: str, markers: tuple[str, str] | None = None) -> None:
        """`markers` are a model's own opener and closer."""
        self.opener, self._closer = "", ""
        if markers:
            self.opener, self._closer = markers
            self.inner = (*self.inner, self._closer) if self._closer else self.inner
        elif any(sign in template for sign in LFM_SIGNS):
            self.opener, self._closer = "<|tool_call_start|>", "<|tool_call_end|>"
        elif OLMO_OPENER in template:  # a call on each line, and no brackets
            self.opener, self._closer = OLMO_OPENER, "</function_calls>"

    @property
    def markers(self) -> tuple[str, ...]:
        usual = ("<|tool_call_start|>", "<|python_start|>", OLMO_OPENER)
        return usual if self.opener in ("", *usual) else (self.opener, *usual)

    def bare_starts(self, name: str) -> tuple[str, ...]:
        return () if self.opener == OLMO_OPENER else (f"[{name}(",)

    def read(self, cursor: Cursor, reply: Reply) -> Reading[None]:
        yield from cursor.take("[")
        yield from self._read_call(cursor, reply)
        while not (yield from cursor.comes("]", *self.inner)):
            if not (yield from attempt(self._read_call(cursor, reply), cursor, reply)):
                return
        yield from cursor.skip("]")
        yield from cursor.skip(*self.inner)

    def _read_call(self, cursor: Cursor, reply: Reply) -> Reading[None]:
        yield from cursor.space()
        tool = reply.tool((yield from cursor.run(NAME)))
        yield from cursor.expect("(")
        values = ValueReader(cursor, python=not reply.is_held(tool))  # a grammar writes JSON's escapes
        yield from read_arguments(values, reply, tool, ")")
        yield from self.end_call(cursor, reply, tool)
        yield from cursor.skip(",")

    def goes_on(self, cursor: Cursor) -> Reading[bool]:
        """Only another call, or the end of the list or of the text, may follow a call."""
        yield from cursor.take(",")
        if end := (yield from cursor.take("]", *self.closers)):
            return end == "]" and has_unopened((yield from self.text_after(cursor)).lstrip("]"), "[", "]")
        name = yield from cursor.run(_FUNCTION)
        following = yield from cursor.ahead(1)
        return bool(following) and not (name and following == "(")

    def write(self, calls: Calls) -> str:
        texts = (f"{name}({', '.join(f'{k}={v!r}' for k, v in values.items())})" for name, values in calls)
        body = "\n".join(texts) if self.opener == OLMO_OPENER else f"[{', '.join(texts)}]"
        return self.opener + body + self._closer

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        def member(key: str, schema: Schema) -> str:
            single_quoted = r" | /'([^'\\\n]|\\[^\n])*'/" if schema.is_text() else ""
            return f'{key} "=" ({lark.python_or_json(schema)}{single_quoted})'

        arguments = lark.arguments(tool, member, f'"," {SPACE}', spell=as_key)
        return f'{literal(tool.name + "(")} {arguments} ")"'

    def calls_rule(self, lark: Lark, call: str, parallel: bool) -> str:
        if self.opener == OLMO_OPENER:
            return f"{call} {f'({SPACE} {call})*' if parallel else ''} {lark.markup(self._closer)}"
        more = f'("," {SPACE} {call})*' if parallel else ""
        closer = lark.markup(self._closer) if self._closer else f"({lark.markup('<|python_end|>')})?"
        return f'"[" {call} {more} "]" {closer}'

    def closed_rule(self, lark: Lark, call: str, parallel: bool) -> str:
        return self.calls_rule(lark, call, parallel)
