"""transformers' `response_template`, in which a checkpoint says how its model writes reasoning and calls.

Its regular expressions are translated into markup, and never run: they come with the checkpoint, and a reply
is read while it streams. One that is more than fixed text, white space and named parts gives no form.
"""

import re
from collections.abc import Mapping
from typing import Any

from specdec.chat.parsers.form import CallForm
from specdec.chat.parsers.json_calls import JsonCalls, JsonMarkers
from specdec.chat.parsers.marked import MarkedCalls
from specdec.chat.parsers.markup import ID, Markup, Tags
from specdec.chat.parsers.pythonic import PythonicCalls
from specdec.chat.parsers.reasoning import ReasoningForm
from specdec.chat.parsers.tools import Schema

_PART = re.compile(
    r"""\(\?P<(?P<group>\w+)>(?:\\.|\[(?:\\.|[^\]\\])*\]|[^()\\\[])*\)
    | (?P<space>(?:\\s|\\n|\ )[*+?]|\\n)
    | (?P<word>\\[dw]\+)
    | \\(?P<escaped>\W)
    | (?P<plain>[^\\()\[\]{}|*+?^$.])""",
    re.VERBOSE,
)
_MAX_PATTERN = 1024


class _Untranslatable(Exception):
    """The field asks for something that no form of ours has."""


def has_calls(specification: Any) -> bool:
    return bool(_field(specification, "tool_calls").node)


def reasoning_of(specification: Any) -> ReasoningForm | None:
    field = _field(specification, "reasoning_content", "thinking", "reasoning")
    try:
        opener, closer = (_fixed(_anchor(field, end)) for end in ("open", "close"))
    except _Untranslatable:
        return None
    return ReasoningForm.between(opener, closer, own_line=False) if opener and closer else None


def calls_of(specification: Any) -> CallForm | None:
    try:
        return _calls(_field(specification, "tool_calls"))
    except _Untranslatable:
        return None


def _field(specification: Any, *names: str) -> Schema:
    """`Schema` gives lookups that never fail, whatever the file holds."""
    fields = Schema(specification).get("fields", dict)
    return Schema(next((fields[name] for name in names if isinstance(fields.get(name), Mapping)), {}))


def _calls(field: Schema) -> CallForm:
    content, closer = field.get("content", str), _fixed(_anchor(field, "close"))
    start, has_name, after_name = _anchor(field, "open").lstrip().partition("{name}")
    opener = re.split(r"\n|\{id\}", start)[0].rstrip()
    if not opener:
        raise _Untranslatable
    if content == "python-call-list" and not has_name:
        return PythonicCalls("", (_fixed(start), closer))
    if content == "json" and not has_name:
        function = Schema(Schema(field.get("transform", dict)).get("function", dict))
        name, arguments = (
            function.get(key, str).strip("{}").rpartition(".")[2] or key for key in ("name", "arguments")
        )
        return JsonCalls(
            "", JsonMarkers(_fixed(start), closer, field.get("transform_each", bool), name, arguments)
        )
    if content not in ("json", "xml-inline") or not (has_name and closer):
        raise _Untranslatable
    tags = _tags(Schema(field.get("content_args", dict))) if content == "xml-inline" else None
    return MarkedCalls(Markup(opener, start.removeprefix(opener), after_name, closer, tags=tags))


def _tags(arguments: Schema) -> Tags:
    parts = re.fullmatch(
        r"(.+)\{key\}(.+)\{value\}(.+)", _translated(arguments.get("tag_pattern", str)), re.DOTALL
    )
    if (
        not parts
        or ID in parts[0]
        or arguments.get("merge_duplicates", bool)
        or not all(map(str.strip, parts.groups()))
    ):
        raise _Untranslatable
    return Tags(parts[1], parts[2], parts[2], parts[3].rstrip())


def _anchor(field: Schema, end: str) -> str:
    """The text that opens or closes a field. Of several, the first."""
    listed = [text for text in field.get(end, list) if isinstance(text, str)]
    return field.get(end, str) or next(iter(listed), "") or _translated(field.get(f"{end}_pattern", str))


def _fixed(markup: str) -> str:
    if re.search(r"\{(?:name|key|value|id)\}", markup):
        raise _Untranslatable
    return markup.strip()


def _translated(pattern: str) -> str:
    """A pattern as markup, with {name}, {key} and {value} for those groups."""
    markup, place = "", 0
    while place < len(pattern):
        if len(pattern) > _MAX_PATTERN or not (part := _PART.match(pattern, place)):
            raise _Untranslatable
        if part["group"] in ("name", "key", "value"):
            markup += f"{{{part['group']}}}"
        elif part["group"] or part["word"]:
            markup += ID
        elif part["space"]:
            markup += " " if part["space"][0] == " " else "\n"
        else:
            markup += part["escaped"] or part["plain"]
        place = part.end()
    return markup
