"""Finds the forms in which a model writes reasoning and calls, and makes sure that we can read them.

The evidence is the checkpoint's response template, the signs in its chat template's source, and the text
that the chat template makes of known calls. A form counts only if it reads that text back.
"""

import contextlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from specdec.chat.history import Habits, Message
from specdec.chat.parsers import ParserNames, derive, response_template
from specdec.chat.parsers.form import CallForm, Calls
from specdec.chat.parsers.parser import Layout, Parser
from specdec.chat.parsers.reasoning import ReasoningForm
from specdec.chat.parsers.reply import Reply
from specdec.chat.parsers.tools import read_tools
from specdec.errors import InvalidRequest
from specdec.results import ToolCallDelta

Render = Callable[[list[Message], list[Message]], str]
"""From messages and tools to their text, with no prompt for a further turn."""

_QUESTION, _ANSWER = "probequestion", "probeanswer"
_TYPES: dict[str, Message] = {
    "akey": {"type": "string"},
    "bkey": {"type": "integer"},
    "ckey": {"type": "array", "items": {"type": "integer"}},
    "dkey": {"type": "object", "properties": {}},
    "ekey": {"type": "boolean"},
}
_PARAMETERS = {
    "type": "object",
    "properties": {key: schema | {"description": "k"} for key, schema in _TYPES.items()},
    "required": [],
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "p", "parameters": _PARAMETERS}}
    for name, _ in derive.SAMPLE_CALLS
]
_HARD_CALLS: Calls = (
    ("probeone", {"akey": 'if a < b:\n    print("c\\d & é")', "dkey": {"k": [1, "2", None]}, "ekey": True}),
    ("probetwo", {}),
)
"""A derived form must read these too. A template may escape such text, or nest tags for such a value."""


@dataclass(frozen=True)
class Evidence:
    """What one template, and its checkpoint, show of their model."""

    source: str
    response_template: Any
    render: Render

    def reasoning_form(self, names: ParserNames) -> tuple[ReasoningForm | None, bool]:
        """The form, and whether the model is known to reason."""
        form, is_known = names.reasoning_form(self.source)
        if is_known or names.reasoning != "auto":
            return form, is_known
        shown = response_template.reasoning_of(self.response_template)
        if not shown and "think" in self.source.lower():
            thought = dict.fromkeys(("reasoning_content", "thinking", "tool_plan"), derive.THOUGHT)
            turns = {"content": _ANSWER} | thought, _turn(derive.SAMPLE_CALLS[:1]) | thought
            shown = derive.derive_reasoning("".join(self._text([_assistant(turn)]) for turn in turns))
        return (shown, True) if shown else (form, False)

    def call_form(self, signed: CallForm, habits: Habits, reasoning: ReasoningForm | None) -> CallForm | None:
        """`signed` is the form whose signs the source has. None if the model's calls cannot be read."""
        stated = response_template.calls_of(self.response_template)
        count = 1 if habits.one_call else 2
        sample, hard = derive.SAMPLE_CALLS[:count], _HARD_CALLS[:count]
        if not (reply := self._reply(sample, signed, habits, reasoning)):
            if signed.opener or stated:
                return signed if signed.opener else stated
            if habits.prints_calls or response_template.has_calls(self.response_template):
                return None
            return derive.derive_from_example(self.source) or signed
        # A form of our own comes first, since it also knows its family's slips.
        if _is_read(reply, sample, signed, reasoning):
            return signed
        hard_reply = self._reply(hard, signed, habits, reasoning)
        for form in filter(None, (stated, derive.derive_calls(reply))):
            if _is_read(reply, sample, form, reasoning) and _is_read(hard_reply, hard, form, reasoning):
                return form
        return signed if signed.opener and _is_read(reply, sample, signed, reasoning, alone=False) else None

    def _reply(self, calls: Calls, signed: CallForm, habits: Habits, reasoning: ReasoningForm | None) -> str:
        """These calls as the template prints them, less what it also prints around an answer."""
        if not habits.prints_calls:
            return ""
        before, _, after = self._text([_assistant({"content": _ANSWER})]).partition(_ANSWER)
        turn = _assistant(_turn(calls))
        results = [{"role": "tool", "tool_call_id": id_, "content": "r"} for id_ in derive.SAMPLE_IDS]
        text = self._text(habits.adapt([turn], signed))
        if "probeone" not in text:  # some templates print a call only once it has a result
            text = self._text(habits.adapt([turn, *results[: len(calls)]], signed))
        text = text.removeprefix(derive.common_start(before, text))
        text = text.removesuffix(derive.common_end(after, text))
        if reasoning and reasoning.closer in text.partition("probeone")[0]:
            text = text.partition(reasoning.closer)[2]
        return text if "probeone" in text else ""

    def _text(self, turns: list[Message]) -> str:
        """The text after the question that these turns answer. Empty if the template refuses them."""
        with contextlib.suppress(InvalidRequest):
            return self.render([{"role": "user", "content": _QUESTION}, *turns], _TOOLS).rpartition(
                _QUESTION
            )[2]
        return ""


def _assistant(fields: Message) -> Message:
    return {"role": "assistant"} | fields


def _turn(calls: Calls) -> Message:
    listed = [
        {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
        for id_, (name, arguments) in zip(derive.SAMPLE_IDS, calls, strict=False)
    ]
    return {"content": "", "tool_calls": listed}


def _is_read(
    text: str, calls: Sequence[Any], form: CallForm, reasoning: ReasoningForm | None, alone: bool = True
) -> bool:
    """Whether `form` finds just these calls in `text`. With `alone`, no content may come before them."""
    layout = Layout(reasoning, calls=form, markers=form.markers, bare=form.bare)
    parser = Parser(layout, Reply(read_tools(_TOOLS), parallel=True))
    parser.finish(text, ends_turn=True)
    found = parser.reply.take()
    if [(call.name, json.loads(call.arguments)) for call in found.calls("finished")] != list(calls):
        return False
    return not alone or isinstance(found.parts[0], ToolCallDelta)
