"""Tools, past calls and reasoning, put in the form that one chat template expects."""

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from specdec.chat import exact_json
from specdec.chat.parsers.form import CallForm
from specdec.errors import InvalidRequest

Message = dict[str, Any]

_PARAMETERS = {
    "type": "object",
    "properties": {"k": {"type": "string", "description": "k"}},
    "required": ["k"],
}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "p", "parameters": _PARAMETERS}}
_VALUE = "probed value"


@dataclass(frozen=True)
class Habits:
    """What a template does with past calls."""

    prints_calls: bool = True
    wants_text: bool = False
    """It takes arguments as JSON text."""
    short_ids: bool = False
    """It takes only ids of nine characters, as Mistral's do."""
    one_call: bool = False
    """It takes one call in a message, as Llama 3's does, or prints only the first."""
    text_or_thinking: bool = False
    """It takes a text or `thinking` beside a call, but not both, as gpt-oss's does."""

    @classmethod
    def of(cls, render: Callable[[list[Message], list[Message]], str]) -> "Habits":
        """Found by rendering a small chat in each way, until one shows the call."""

        def tried(habits: Habits, count: int, **fields: str) -> str:
            function = {"name": "probe", "arguments": {"k": _VALUE}}
            calls = [{"id": f"call_{i:024}", "type": "function", "function": function} for i in range(count)]
            chat: list[Message] = [
                {"role": "user", "content": "a"},
                {"role": "assistant", "content": "", "tool_calls": calls, **fields},
                *({"role": "tool", "tool_call_id": call["id"], "content": "b"} for call in calls),
            ]
            with contextlib.suppress(InvalidRequest):
                return render([habits._reshaped(message) for message in chat], [_TOOL])
            return ""

        for habits in (cls(True, text, short) for short in (False, True) for text in (False, True)):
            sample = tried(habits, 1)
            if _VALUE in sample and repr({"k": _VALUE}) not in sample:
                one_call = tried(habits, 2).count(_VALUE) <= sample.count(_VALUE)
                exclusive = not tried(habits, 1, content="c", thinking="d")
                return replace(habits, one_call=one_call, text_or_thinking=exclusive)
        return cls(prints_calls=False)

    def adapt(self, messages: list[Message], form: CallForm) -> list[Message]:
        if not self.prints_calls:
            return [with_calls_in_content(message, form) for message in messages]
        messages = _with_ids_of(form, messages)
        return [self._reshaped(message) for message in (_singly(messages) if self.one_call else messages)]

    def _reshaped(self, message: Message) -> Message:
        message = dict(message)
        if self.text_or_thinking and all(map(message.get, ("tool_calls", "thinking", "content"))):
            message |= {"thinking": f"{message['thinking']}\n\n{message['content']}", "content": ""}
        if self.short_ids and "tool_call_id" in message:
            message["tool_call_id"] = _short(message["tool_call_id"])
        if message.get("tool_calls"):
            message["tool_calls"] = [self._reshaped_call(call) for call in message["tool_calls"]]
        return message

    def _reshaped_call(self, call: Mapping[str, Any]) -> Message:
        function = dict(call["function"])
        if self.wants_text:
            function["arguments"] = exact_json.dumps(function["arguments"])
        return {**call, "function": function} | ({"id": _short(call.get("id"))} if self.short_ids else {})


def with_thinking(message: Message) -> Message:
    """Templates such as gpt-oss's read past reasoning from `thinking`."""
    if "reasoning_content" not in message or "thinking" in message:
        return message
    return message | {"thinking": message["reasoning_content"]}


def completed_tool(tool: Mapping[str, Any]) -> Message:
    """In OpenAI's shape, and with the optional fields that some templates take for granted."""
    function = tool.get("function", tool)
    if not isinstance(function, Mapping) or not isinstance(function.get("parameters") or {}, Mapping):
        return dict(tool)  # it is refused when the tools are read
    parameters = _with(function.get("parameters") or {}, type="object", properties={}, required=[])
    if isinstance(properties := parameters["properties"], Mapping):
        parameters["properties"] = {
            name: _with(schema, description="") if isinstance(schema, Mapping) else schema
            for name, schema in properties.items()
        }
    return {"type": "function", "function": _with(function, description="") | {"parameters": parameters}}


def _with(fields: Mapping[str, Any], **defaults: Any) -> Message:
    return {**fields, **{name: value for name, value in defaults.items() if fields.get(name) is None}}


def with_reasoning(message: Message) -> Message:
    return {"reasoning_content": ""} | message if message["role"] == "assistant" else message


def with_parts(message: Message) -> Message:
    """The templates of some multimodal models print a content only if it is a list of parts."""
    if not isinstance(message["content"], str):  # it has images
        return message
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _with_ids_of(form: CallForm, messages: list[Message]) -> list[Message]:
    """With the ids that the form demands, if it demands any."""
    ids: dict[str, str] = {}
    counter, renamed = itertools.count(), []
    for message in map(dict, messages):
        calls = []
        for call in message.get("tool_calls") or ():
            if not (id_ := form.call_id(call["function"]["name"], next(counter))):
                return messages
            ids[str(call.get("id"))] = id_
            calls.append({**call, "id": id_})
        if calls:
            message["tool_calls"] = calls
        if "tool_call_id" in message:
            message["tool_call_id"] = ids.get(str(message["tool_call_id"]), message["tool_call_id"])
        renamed.append(message)
    return renamed


def _short(id_: Any) -> str:
    text = str(id_)
    return text if len(text) == 9 else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]


def with_calls_in_content(message: Message, form: CallForm) -> Message:
    if not message.get("tool_calls"):
        return message
    written = form.write([(c["function"]["name"], c["function"]["arguments"]) for c in message["tool_calls"]])
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    return rest | {"content": f"{message['content']}\n{written}" if message["content"] else written}


def _singly(messages: list[Message]) -> Iterator[Message]:
    """Each call in a message of its own, with its result after it."""
    index = 0
    while index < len(messages):
        message, index = messages[index], index + 1
        if len(calls := message.get("tool_calls") or ()) < 2:
            yield message
            continue
        results = []
        while index < len(messages) and messages[index]["role"] == "tool":
            results.append(messages[index])
            index += 1
        places = {str(call.get("id")): place for place, call in enumerate(calls) if "id" in call}
        by_call: dict[int, list[Message]] = {}
        for place, result in enumerate(results):
            place = places.get(str(result.get("tool_call_id")), min(place, len(calls) - 1))
            by_call.setdefault(place, []).append(result)
        for place, call in enumerate(calls):
            yield ({"role": message["role"], "content": ""} if place else message) | {"tool_calls": [call]}
            yield from by_call.get(place, ())
