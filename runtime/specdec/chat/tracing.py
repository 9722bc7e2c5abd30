"""Finds where a template puts each text of a chat, by rendering the chat once more with labels.

A label is a run of digits, which no trimming, escaping or change of case alters. One stands before each text
and one after it. A text whose labels are missing was dropped. Where the labelled rendering, less its labels,
equals the real one, the labels also give the text's place in the prompt.
"""

import json
import re
import secrets
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple

from specdec.chat.history import Message
from specdec.chat.images import LABEL as IMAGE_LABEL
from specdec.chat.messages import Messages

TOOLS = -1
"""Stands for the list of tools, in place of a message's index."""

Part = Literal["content", "name", "reasoning", "call", "tool"]

REASONING_TAG = r"(?i:[\w:]{0,32}(?:think|thought|reason)\w{0,32})"
"""The name of a tag around reasoning, such as think, THINK or seed:think."""
_OPENING_TAG = re.compile(rf"\s*([<\[])({REASONING_TAG}[>\]])")


class Text(NamedTuple):
    """One string of the caller's."""

    message: int
    part: Part
    value: str


class Gap(NamedTuple):
    """The template's own markup before a message, or at the end. No message lies on both sides of it."""

    start: int
    end: int


class _Label(NamedTuple):
    place: int
    """In the labelled rendering, counted without the labels."""
    text: int
    closes: bool


class LabelledChat:
    """Copies of a chat and its tools, in which every text stands between two labels."""

    def __init__(self, messages: list[Message], tools: Messages | None) -> None:
        self.texts: list[Text] = []
        self._secret = str(10**15 + secrets.randbelow(9 * 10**15))  # so that no text can spell a label
        self._named = named_speakers(messages)
        self.messages = [self._message(index, message) for index, message in enumerate(messages)]
        self.tools = tools and [self._tool(tool) for tool in tools]

    def _message(self, index: int, message: Message) -> Message:
        reasoning, closer, answer = split_reasoning(message)
        # The texts around an image are labelled one by one, since a template may move or trim each.
        pieces = IMAGE_LABEL.split(answer)
        content = self._label(index, "reasoning", reasoning) + closer
        pieces[::2] = self._label(index, "content", pieces[::2])
        message = message | {"content": content + "".join(pieces)}
        if index in self._named:
            message["name"] = self._label(index, "name", message["name"])
        for field in sorted(message.keys() & {"reasoning_content", "reasoning", "thinking"}):
            message[field] = self._label(index, "reasoning", message[field])
        if "tool_calls" in message:
            message["tool_calls"] = [self._call(index, call) for call in message["tool_calls"]]
        return message

    def _call(self, index: int, call: Mapping[str, Any]) -> Message:
        function = {key: self._label(index, "call", call["function"][key]) for key in ("name", "arguments")}
        flat = {key: value for key, value in function.items() if key in call}
        return {**call, **flat, "function": {**call["function"], **function}}

    def _tool(self, tool: Mapping[str, Any]) -> Message:
        if isinstance(function := tool.get("function"), Mapping):
            return {**tool, "function": self._tool(function)}
        return {
            key: self._label(TOOLS, "tool", value) if key in ("name", "description") else value
            for key, value in tool.items()
        }

    def _label(self, message: int, part: Part, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: self._label(message, part, item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._label(message, part, item) for item in value]
        if not isinstance(value, str) or not (core := value.strip()):
            return value
        label = f"{self._secret}{len(self.texts):08}"
        self.texts.append(Text(message, part, value))
        # The labels stand inside the white space at the ends, so a template can still trim that.
        return value.replace(core, f"{label}0{core}{label}1", 1)

    def split(self, rendering: str) -> tuple[str, list[_Label]]:
        """A rendering of this chat without its labels, and where they stood."""
        pieces = re.split(f"{self._secret}([0-9]{{8}}[01])", rendering)
        places = accumulate(map(len, pieces[::2]))
        labels = [
            _Label(place, int(code[:-1]), code[-1] == "1")
            for place, code in zip(places, pieces[1::2], strict=False)
            if int(code[:-1]) < len(self.texts)
        ]
        return "".join(pieces[::2]), labels


class Trace:
    """A prompt, compared with the rendering of its labelled chat.

    Labels can change what a template does, for instance if it tests how a text ends. So the two are matched
    from both ends, and nothing is known of the places in between.
    """

    def __init__(self, prompt: str, chat: LabelledChat, rendering: str) -> None:
        self._prompt, self._texts = prompt, chat.texts
        self._unlabelled, self._labels = chat.split(rendering)
        self._same_until = _common_length(prompt, self._unlabelled)
        rests = (text[self._same_until :][::-1] for text in (prompt, self._unlabelled))
        self._same_from = len(self._unlabelled) - _common_length(*rests)

    def lost(self) -> Iterator[Text]:
        """The texts that the prompt lacks, wholly or in part. A template may leave out past reasoning."""
        found = {(label.text, label.closes) for label in self._labels}
        only_labelled = self._shown_only_with_labels()
        for index, text in enumerate(self._texts):
            is_whole = (index, True) in found and (index, False) in found
            if text.part != "reasoning" and (not is_whole or index == only_labelled):
                yield text

    def _shown_only_with_labels(self) -> int | None:
        """The first text, where the two renderings differ, that is not in the real one."""
        if self._prompt == self._unlabelled:
            return None
        place = 0
        for start, end in pairwise(self._labels):
            text = self._texts[start.text]
            is_uncertain = end.place > self._same_until and start.place < self._same_from
            if is_uncertain and (end.text, end.closes) == (start.text, True) and text.part != "reasoning":
                shown = self._unlabelled[start.place : end.place].strip()
                place = self._prompt.find(shown, place or min(start.place, self._same_until))
                if place < 0:
                    return start.text
                place += len(shown)
        return None

    def gaps(self) -> Iterator[Gap]:
        """The markup before each message whose place is certain, and after the last."""
        last_labels = {self._texts[label.text].message: index for index, label in enumerate(self._labels)}
        open_until, start = -1, 0
        for index, label in enumerate(self._labels):
            text = self._texts[label.text]
            # A call's arguments may be printed before its name, and only their strings have labels.
            if index > open_until and not label.closes and text.part in ("content", "name", "reasoning"):
                indent = text.value[: len(text.value) - len(text.value.lstrip())]
                is_kept = self._unlabelled.endswith(indent, start, label.place)
                yield from self._gap(start, label.place - len(indent) * is_kept)
            open_until, start = max(open_until, last_labels[text.message]), label.place
        if self._labels:
            yield from self._gap(start, len(self._unlabelled))

    def _gap(self, start: int, end: int) -> Iterator[Gap]:
        if end <= self._same_until and (end < self._same_until or self._prompt == self._unlabelled):
            yield Gap(start, end)
        elif start >= self._same_from:
            shift = len(self._prompt) - len(self._unlabelled)
            yield Gap(start + shift, end + shift)


def split_reasoning(message: Message) -> tuple[str, str, str]:
    """The reasoning that opens an assistant's text, its closing tag, and the answer.

    Templates cut such reasoning by design. Any other closing tag is part of the answer.
    """
    content = message["content"]
    opener = _OPENING_TAG.match(content)
    reasoning, closer, answer = content.partition(f"{opener[1]}/{opener[2]}" if opener else "</think>")
    opened_by_template = "<think>" not in reasoning and answer.startswith("\n")
    if message["role"] == "assistant" and closer and (opener or opened_by_template):
        return reasoning, closer, answer
    return "", "", content


def named_speakers(messages: list[Message]) -> set[int]:
    """The messages whose `name` tells the model who speaks.

    A result's name only repeats its call's. An assistant's is the model's own, unless there are several.
    """
    named = {index: m for index, m in enumerate(messages) if m.get("name") and m["content"]}
    assistants = {str(m["name"]) for m in named.values() if m["role"] == "assistant"}
    roles = ["system", "developer", "user"] + ["assistant"] * (len(assistants) > 1)
    return {index for index, message in named.items() if message["role"] in roles}


def absent_from(prompt: str, texts: list[Text]) -> Iterator[Text]:
    """For a template that takes no labels: the texts that the prompt has neither plainly nor as JSON."""
    for text in texts:
        shown = text.value.strip()
        escaped = (json.dumps(shown, ensure_ascii=ascii_only)[1:-1] for ascii_only in (False, True))
        if text.part != "reasoning" and shown not in prompt and not any(form in prompt for form in escaped):
            yield text


def _common_length(first: str, second: str) -> int:
    """The length of the longest prefix that both have."""
    lengths = range(1, min(len(first), len(second)) + 1)
    if first == second:
        return len(lengths)
    return bisect_left(lengths, True, key=lambda length: not first.startswith(second[:length]))
