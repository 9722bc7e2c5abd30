"""Gets every message to the model, whatever the template does with it.

A chat is first rendered as it is. If the template drops a text, or rejects the chat, the repairs below are
tried in turn, and those that help are kept. Each leaves a text at its place in the chat, so the prompt of one
turn stays a prefix of the next.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby, takewhile

from specdec.chat.history import Message, completed_tool, with_calls_in_content
from specdec.chat.messages import InvalidMessage, Messages
from specdec.chat.parsers.form import CallForm
from specdec.chat.tracing import (
    REASONING_TAG,
    TOOLS,
    Gap,
    LabelledChat,
    Text,
    Trace,
    absent_from,
    named_speakers,
    split_reasoning,
)
from specdec.errors import InvalidRequest

Render = Callable[[list[Message], Messages | None], str]

_SYSTEM = ("system", "developer")
_CLOSING_BRACKET = re.compile(rf"[<\[](?=/{REASONING_TAG})")
_CURE = "or give a chat_template that prints it."


class RejectedChat(InvalidRequest):
    """The template raised an error. It may take the same messages in another arrangement."""


@dataclass(frozen=True)
class Attempt:
    """One arrangement of a chat, and what the template makes of it."""

    messages: list[Message]
    tools: Messages | None
    prompt: str = ""
    gaps: tuple[Gap, ...] = ()
    lost: tuple[Text, ...] = ()
    error: RejectedChat | None = None

    def is_better_than(self, other: "Attempt") -> bool:
        if other.error:  # an error does not say which message caused it, so repairs add up until it goes
            return True
        if other.has_lost_tools and not self.has_lost_tools:
            return not self.error
        return not self.error and len(self.lost) < len(other.lost)

    @property
    def has_lost_tools(self) -> bool:
        return any(text.message == TOOLS for text in self.lost)

    def may_have_lost(self, *roles: str) -> bool:
        lost = (self.messages[text.message]["role"] for text in self.lost if text.message != TOOLS)
        return bool(self.error) or any(role in roles for role in lost)

    def lost_beside_calls(self) -> set[int]:
        """The messages that have calls, and whose text was dropped."""
        lost = (text.message for text in self.lost if text.part == "content")
        return {index for index in lost if "tool_calls" in self.messages[index]}


def deliver(
    render: Render, messages: list[Message], tools: Messages | None, form: CallForm, mark: str
) -> Attempt:
    """A rendering that shows all of the chat.

    `form` is the way in which the model writes calls. `mark` keeps a tag from the template: see control.py.
    """
    first = best = _attempt(render, messages, tools)
    if best.error and tools and (completed := list(map(completed_tool, tools))) != list(tools):
        best = _attempt(render, messages, completed)
    if best.has_lost_tools:
        described = _attempt(render, _with_tools_described(messages, tools or (), form), None)
        best = described if described.is_better_than(best) else best
    repairs: list[Callable[[Attempt], list[Message]]] = [
        lambda attempt: _closers_as_text(attempt, mark),
        _names_in_texts,
        _merge_opening_instructions,
        _later_instructions_as_user,
        _join_neighbours,
        _instructions_as_user,
        _results_as_user,
        _text_before_calls,
        _text_in_results,
        lambda attempt: _calls_as_text(attempt, form),
    ]
    for repair in repairs:
        if (best.error or best.lost) and (repaired := repair(best)) != best.messages:
            candidate = _attempt(render, repaired, best.tools)
            best = candidate if candidate.is_better_than(best) else best
    if first.error and (best.error or best.lost):
        raise first.error
    if best.lost:
        raise _refusal(best.lost[0], first)
    return best


def _attempt(render: Render, messages: list[Message], tools: Messages | None) -> Attempt:
    attempt = Attempt(messages, tools)
    try:
        prompt = render(messages, tools)
    except RejectedChat as error:
        return replace(attempt, error=error)
    labelled = LabelledChat(messages, tools)
    try:
        trace = Trace(prompt, labelled, render(labelled.messages, labelled.tools))
    except RejectedChat:  # the template checks a text, such as a tool's name, and the labels fail that check
        return replace(attempt, prompt=prompt, lost=tuple(absent_from(prompt, labelled.texts)))
    return replace(attempt, prompt=prompt, gaps=tuple(trace.gaps()), lost=tuple(trace.lost()))


def _refusal(lost: Text, first: Attempt) -> InvalidMessage:
    """Names the message by its index in the chat as it was given, before any repair."""
    index = next((text for text in first.lost if text.value in lost.value), first.lost[0]).message
    if index == TOOLS:
        return InvalidMessage(
            f"The chat template drops the list of tools. Describe them in a message, {_CURE}", "tools"
        )
    role = first.messages[index]["role"]
    return InvalidMessage(
        f"The chat template drops all or part of messages[{index}] (role {role!r:.40}), so the model would "
        f"not see it. Move its text to another message, {_CURE}",
        f"messages[{index}]",
    )


def _with_tools_described(messages: list[Message], tools: Messages, form: CallForm) -> list[Message]:
    listed = "\n".join(json.dumps(tool, ensure_ascii=False, default=str) for tool in tools)
    example = form.write([("tool_name", {"argument": "value"})])
    note = {
        "role": "system",
        "content": f"You may call these tools:\n{listed}\n\nWrite a call as:\n{example}",
    }
    if messages[0]["role"] in _SYSTEM:
        return [_joined([messages[0], note]), *messages[1:]]
    return [note, *messages]


def _closers_as_text(attempt: Attempt, mark: str) -> list[Message]:
    """For an answer that speaks of `</think>`: templates take all before that for reasoning, and cut it."""
    messages = list(attempt.messages)
    for index in {text.message for text in attempt.lost if text.part == "content"}:
        reasoning, closer, answer = split_reasoning(messages[index])
        answer = _CLOSING_BRACKET.sub(lambda bracket: bracket[0] + mark, answer)
        messages[index] = messages[index] | {"content": reasoning + closer + answer}
    return messages


def _names_in_texts(attempt: Attempt) -> list[Message]:
    """This comes early, since messages that are joined keep only one name."""
    lost = {text.message for text in attempt.lost if text.part == "name"}
    messages = list(attempt.messages)
    for index in named_speakers(messages) if attempt.error else lost:
        message = messages[index] = dict(messages[index])
        message["content"] = f"{message.pop('name')}: {message['content']}"
    return messages


def _opening(messages: list[Message]) -> list[Message]:
    return list(takewhile(lambda message: message["role"] in _SYSTEM, messages))


def _merge_opening_instructions(attempt: Attempt) -> list[Message]:
    opening = _opening(attempt.messages)
    if len(opening) < 2 or not attempt.may_have_lost(*_SYSTEM):
        return attempt.messages
    return [_joined(opening), *attempt.messages[len(opening) :]]


def _later_instructions_as_user(attempt: Attempt) -> list[Message]:
    """Not into the first system message: that would change the prompt from its start."""
    if not attempt.may_have_lost(*_SYSTEM):
        return attempt.messages
    opening = _opening(attempt.messages)
    return [*opening, *_as_user(attempt.messages[len(opening) :], _SYSTEM)]


def _instructions_as_user(attempt: Attempt) -> list[Message]:
    return list(_as_user(attempt.messages, _SYSTEM)) if attempt.may_have_lost(*_SYSTEM) else attempt.messages


def _join_neighbours(attempt: Attempt) -> list[Message]:
    """For templates that want the user and the assistant to speak in turn."""

    def speaker(message: Message) -> str | None:
        is_plain = message["role"] in ("user", "assistant") and "tool_calls" not in message
        return message["role"] if is_plain else None

    messages: list[Message] = []
    for role, group in groupby(attempt.messages, speaker):
        run = list(group)
        messages += [_joined(run)] if role and attempt.may_have_lost(role) else run
    return messages


def _text_before_calls(attempt: Attempt) -> list[Message]:
    """For templates that print either a message's text or its calls."""
    lost, messages = attempt.lost_beside_calls(), []
    for index, message in enumerate(attempt.messages):
        if index in lost:
            messages += [{"role": message["role"], "content": message["content"]}, message | {"content": ""}]
        else:
            messages.append(message)
    return messages


def _text_in_results(attempt: Attempt) -> list[Message]:
    """For such templates that also allow only one text of the assistant's in a turn."""
    messages = list(attempt.messages)
    for index in attempt.lost_beside_calls() - {len(messages) - 1}:
        call, result = messages[index : index + 2]
        if result["role"] == "tool":
            said = f"(With this call, the assistant said: {call['content']})"
            messages[index] = call | {"content": ""}
            messages[index + 1] = result | {"content": f"{said}\n\n{result['content']}"}
    return messages


def _calls_as_text(attempt: Attempt, form: CallForm) -> list[Message]:
    lost = attempt.lost_beside_calls() | {text.message for text in attempt.lost if text.part == "call"}
    return [
        with_calls_in_content(message, form) if index in lost or attempt.error else message
        for index, message in enumerate(attempt.messages)
    ]


def _results_as_user(attempt: Attempt) -> list[Message]:
    def introduced(result: Message) -> Message:
        return result | {"content": f"Result of {result.get('name', 'the tool')}:\n{result['content']}"}

    if not attempt.may_have_lost("tool"):
        return attempt.messages
    messages = [introduced(message) if message["role"] == "tool" else message for message in attempt.messages]
    return list(_as_user(messages, ("tool",)))


def _as_user(messages: list[Message], roles: tuple[str, ...]) -> Iterator[Message]:
    """Messages of these roles become part of the user's turn beside them, or a turn of their own."""
    for _, group in groupby(messages, lambda message: message["role"] in ("user", *roles)):
        run = list(group)
        if any(message["role"] in roles for message in run):
            yield _joined([{"role": "user", "content": ""}, *run])
        else:
            yield from run


def _joined(run: list[Message]) -> Message:
    """The first message, with the texts and the calls of all."""
    joined = run[0] | {"content": "\n\n".join(message["content"] for message in run if message["content"])}
    calls = [call for message in run for call in message.get("tool_calls", ())]
    return joined | {"tool_calls": calls} if calls else joined
