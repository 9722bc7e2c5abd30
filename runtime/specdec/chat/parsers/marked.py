"""Calls whose name stands in markup, with arguments in JSON or in tags, as DeepSeek's and Kimi's."""

from collections.abc import Mapping
from typing import Any

from specdec.chat import exact_json
from specdec.chat.parsers.cursor import Cursor, Malformed, Reading
from specdec.chat.parsers.form import CallForm, Calls, attempt, read_arguments
from specdec.chat.parsers.lark import Lark, literal
from specdec.chat.parsers.markup import ID, INDEX, TYPE, Markup, Tags, passes, pieces, rule
from specdec.chat.parsers.reply import Reply
from specdec.chat.parsers.tagged import TaggedArguments, as_written, unquoted
from specdec.chat.parsers.tools import Schema, Tool, json_type
from specdec.chat.parsers.values import ValueReader
from specdec.errors import InvalidRequest


class MarkedCalls(CallForm):
    """Any form that a `Markup` describes."""

    def __init__(self, markup: Markup) -> None:
        self.markup, self.opener = markup, markup.opener
        texts = [*vars(markup).values(), *(vars(markup.tags).values() if markup.tags else ())]
        tags = (piece for text in texts if isinstance(text, str) for piece in pieces(text))
        self.inner = tuple(dict.fromkeys(piece for piece in tags if piece[0] == "<" and len(piece) > 2))

    def read(self, cursor: Cursor, reply: Reply) -> Reading[None]:
        markup = self.markup
        yield from _expect(cursor, markup.before_first)
        yield from self._read_call(cursor, reply)
        while markup.before_next is not None:
            start = cursor.position
            if not (yield from passes(cursor, markup.before_next)):
                break
            passed = cursor.text[start : cursor.position]
            if not (yield from attempt(self._read_call(cursor, reply), cursor, reply, passed)):
                return
        yield from passes(cursor, markup.closer)

    def _read_call(self, cursor: Cursor, reply: Reply) -> Reading[None]:
        markup = self.markup
        tool = reply.tool((yield from cursor.expect(*reply.tools)))
        yield from _expect(cursor, markup.after_name)
        if markup.tags:
            yield from self._read_tags(cursor, reply, tool, markup.tags)
        else:
            yield from cursor.expect("{")
            yield from read_arguments(ValueReader(cursor), reply, tool)
            if not (yield from cursor.ends_turn()):  # the brace has shown that the call is whole
                yield from _expect(cursor, markup.after_arguments)
        reply.finish_call()

    def _read_tags(self, cursor: Cursor, reply: Reply, tool: Tool, tags: Tags) -> Reading[None]:
        closers = (tags.after_value, tags.after_value.lstrip("\n"))
        last_tags = (self.markup.after_arguments + self.markup.closer).split()
        arguments = TaggedArguments(reply, tool, closers, tags.before_key.strip(), last_tags)
        has_argument = yield from passes(cursor, tags.before_key)
        if not has_argument:  # only now is it known that the name was no part of a longer one
            yield from _expect(cursor, self.markup.after_arguments)
        reply.begin_call(tool)
        while has_argument:
            name = yield from cursor.before(pieces(tags.before_string)[0], keep=True)
            if not (is_string := (yield from passes(cursor, tags.before_string))):
                yield from _expect(cursor, tags.before_other)
            is_declared = tags.before_string != tags.before_other
            if (yield from arguments.read(cursor, name, is_string if is_declared else None)):
                return
            if not (has_argument := (yield from passes(cursor, tags.before_key))):
                yield from _expect(cursor, self.markup.after_arguments)

    def write(self, calls: Calls) -> str:
        markup, text = self.markup, ""
        for index, (name, values) in enumerate(calls):
            is_first = not index or markup.before_next is None
            before = markup.opener + markup.before_first if is_first else markup.before_next or ""
            before, after = (
                part.replace(INDEX, str(index)).replace(ID, f"call_{index}")
                for part in (before, markup.after_name)
            )
            text += before + name + after + self._written(values) + markup.after_arguments
        return text + markup.closer

    def _written(self, values: Mapping[str, Any]) -> str:
        if not (tags := self.markup.tags):
            return exact_json.dumps(values)
        text = ""
        for key, value in values.items():
            opening = tags.before_string if isinstance(value, str) else tags.before_other
            text += tags.before_key + key + opening.replace(TYPE, json_type(value))
            text += unquoted(value) + tags.after_value
        return text

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        markup = self.markup
        arguments = _tags_rule(lark, tool, markup.tags) if markup.tags else lark.json(lark.parameters(tool))
        head = f"{literal(tool.name)} {rule(lark, markup.after_name)}"
        return f"{head} {arguments} {rule(lark, markup.after_arguments)}"

    def calls_rule(self, lark: Lark, call: str, parallel: bool) -> str:
        """The closer may be an end token, so it is optional."""
        row = self._row_rule(lark, call, parallel)
        if self.markup.before_next is None:
            return super().calls_rule(lark, row, parallel)
        return f"{row} ({rule(lark, self.markup.closer)})?" if self.markup.closer else row

    def closed_rule(self, lark: Lark, call: str, parallel: bool) -> str:
        return f"{self._row_rule(lark, call, parallel)} {rule(lark, self.markup.closer)}"

    def _row_rule(self, lark: Lark, call: str, parallel: bool) -> str:
        """The calls after one opener."""
        first, before_next = f"{rule(lark, self.markup.before_first)} {call}", self.markup.before_next
        return (
            f"{first} ({rule(lark, before_next)} {call})*" if parallel and before_next is not None else first
        )


def _expect(cursor: Cursor, markup: str) -> Reading[None]:
    if not (yield from passes(cursor, markup)):
        raise Malformed


def _tags_rule(lark: Lark, tool: Tool, tags: Tags) -> str:
    def spell(name: str) -> str:
        if pieces(tags.before_string)[0] in name:
            raise InvalidRequest(
                f"this model writes a name in a tag, where {name!r:.80} cannot stand. Rename it."
            )
        return name

    def member(key: str, schema: Schema) -> str:
        padding = "\n" * (tags.before_string.endswith("\n") and tags.after_value.startswith("\n"))
        opening, closer = tags.before_string.removesuffix(padding), tags.after_value.removeprefix(padding)
        is_declared = tags.before_string != tags.before_other
        string = lark.unquoted(as_written(schema), opening, closer, padding, with_null=not is_declared)
        other = f"{rule(lark, tags.before_other)} {lark.json(schema)} {rule(lark, tags.after_value)}"
        if string and is_declared and schema.types() != {"string"}:
            string = lark.any_of([string, other])
        return f"{rule(lark, tags.before_key)} {key} {string or other}"

    return lark.arguments(tool, member, "", spell)
