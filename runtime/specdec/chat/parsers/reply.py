"""Where readers put what they find: reasoning, content and tool calls."""

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from specdec.chat.parsers.cursor import Malformed
from specdec.chat.parsers.tools import Tool
from specdec.results import ToolCall, ToolCallDelta

OWN_CALL_ID = re.compile("call_[0-9a-f]{24}")
"""The ids that `Reply` gives its calls."""


@dataclass
class Parts:
    """What has been found since the last chunk."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)


class Reply:
    """White space around reasoning and calls belongs to their markup, so it waits for what follows."""

    def __init__(self, tools: Mapping[str, Tool], parallel: bool) -> None:
        self.tools, self._parallel = tools, parallel
        self.tokens = 0
        """How many have been read."""
        self.reasoning_tokens = 0
        self.calls_begun = 0
        self._new, self._taken = Parts(), list[Parts]()
        self._content_space = self._reasoning_space = ""
        self._has_content = self._has_reasoning = self._after_markup = False

    def reasoning(self, text: str) -> None:
        text = self._reasoning_space + text if self._has_reasoning else text.lstrip()
        shown = text.rstrip()
        self._reasoning_space = text[len(shown) :]
        self._has_reasoning |= bool(shown)
        self._new.reasoning += shown

    def end_reasoning(self) -> None:
        self.reasoning_tokens, self._after_markup = self.tokens, True

    def content(self, text: str) -> None:
        text = self._content_space + text
        if self._after_markup and not self._has_content:
            text = text.lstrip("\n")
        shown = text.rstrip() if self.tools else text
        self._content_space = text[len(shown) :]
        self._has_content |= bool(shown)
        self._new.content += shown

    def tool(self, name: str) -> Tool:
        if name not in self.tools:
            raise Malformed
        return self.tools[name]

    def begin_call(self, tool: Tool) -> None:
        self.calls_begun += 1
        self._content_space, self._after_markup = "", True
        if self._parallel or self.calls_begun == 1:
            id_ = f"call_{secrets.token_hex(12)}"
            self._new.tool_calls.append(ToolCallDelta(self.calls_begun - 1, id_, tool.name))

    def arguments(self, text: str) -> None:
        """More of the latest call's arguments."""
        if self._parallel or self.calls_begun == 1:
            deltas = self._new.tool_calls
            last = deltas.pop() if deltas else ToolCallDelta(self.calls_begun - 1)
            deltas.append(replace(last, arguments=last.arguments + text))

    def end(self) -> None:
        if not self.calls_begun:
            self._new.content += self._content_space

    def take(self) -> Parts:
        parts, self._new = self._new, Parts()
        self._taken.append(parts)
        return parts

    def whole(self) -> tuple[str, str, list[ToolCall]]:
        """The content, the reasoning and the calls of all that was taken."""
        calls: dict[int, list[ToolCallDelta]] = {}
        for parts in self._taken:
            for delta in parts.tool_calls:
                calls.setdefault(delta.index, []).append(delta)
        return (
            "".join(parts.content for parts in self._taken),
            "".join(parts.reasoning for parts in self._taken),
            [
                ToolCall(d[0].id or "", d[0].name or "", "".join(p.arguments for p in d))
                for d in calls.values()
            ],
        )
