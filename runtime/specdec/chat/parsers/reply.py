"""Where readers put what they find: reasoning, content and tool calls, in the order that they are written."""

import re
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from specdec.chat.parsers.cursor import Cursor, Malformed
from specdec.chat.parsers.stops import StopFilter
from specdec.chat.parsers.tools import Tool
from specdec.results import TextDelta, ToolCall, ToolCallDelta

OWN_CALL_ID = re.compile("call_[0-9a-f]{24}")
"""The ids that `Reply` gives its calls."""


class Ended(Exception):
    """The reply is over, though the model would go on: at a stop string, or at a call too many."""


@dataclass(frozen=True)
class Found:
    """Parts of a reply in their order, and the same sorted by kind."""

    parts: list[TextDelta | ToolCallDelta]

    @property
    def tool_calls(self) -> list[ToolCallDelta]:
        return [part for part in self.parts if isinstance(part, ToolCallDelta)]

    def text(self, kind: str) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, TextDelta) and part.kind == kind)

    def calls(self, status: str) -> list[ToolCall]:
        """The calls that ended with this status."""
        by_index: dict[int, list[ToolCallDelta]] = {}
        for delta in self.tool_calls:
            by_index.setdefault(delta.index, []).append(delta)
        return [
            ToolCall(deltas[0].id or "", deltas[0].name or "", "".join(delta.arguments for delta in deltas))
            for deltas in by_index.values()
            if deltas[-1].status == status
        ]


class Reply:
    """One reply so far.

    White space around reasoning and calls belongs to their markup, so it waits for what follows. Stop strings
    are sought in the content that is left. A call's last brace waits until the call is known to be whole,
    so the arguments of a broken call are never JSON.
    """

    def __init__(self, tools: Mapping[str, Tool], parallel: bool, demanded: bool = False) -> None:
        """`demanded` says that tool_choice demands a call."""
        self.tools, self._parallel, self._demanded = tools, parallel, demanded
        self.cursor = Cursor()
        self.tokens = 0
        """How many have been read."""
        self.reasoning_tokens = 0
        self.in_call = False
        self.settled = 0
        """How many characters of the cursor's text lie before any stop string."""
        self._calls_begun = 0
        self._new: list[TextDelta | ToolCallDelta] = []
        self._taken: list[TextDelta | ToolCallDelta] = []
        self._stops = StopFilter()
        self._withheld = 0  # characters of content that the stop filter has not passed
        self._content_space = self._reasoning_space = self._space_before_call = ""
        self._has_content = self._has_reasoning = self._after_markup = self._space_is_markup = False

    def blank(self) -> "Reply":
        """An empty reply with the same tools, on which to try a reading."""
        return Reply(self.tools, parallel=True, demanded=self._demanded)

    def stop_at(self, stop: Iterable[str]) -> None:
        self._stops = StopFilter(stop)

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    def reasoning(self, text: str) -> None:
        text = self._reasoning_space + text if self._has_reasoning else text.lstrip()
        shown = text.rstrip()
        self._reasoning_space = text[len(shown) :]
        self._has_reasoning |= bool(shown)
        self._add_text("reasoning", shown)
        self.settled = self.cursor.position

    def end_reasoning(self, tokens: int | None = None) -> None:
        """It took so many `tokens`: by default, all so far."""
        self.reasoning_tokens = self.tokens if tokens is None else max(tokens, 0)
        self._after_markup = True

    def content(self, text: str) -> None:
        """`text` ends at the cursor."""
        text = self._content_space + text
        if self._after_markup and not self._has_content:
            text = text.lstrip("\n")
        shown = text.rstrip() if self.tools else text
        self._content_space = text[len(shown) :]
        self._has_content |= bool(shown)
        self._show(shown)

    def end_content(self) -> None:
        """Markup follows, so what may have begun a stop string is none."""
        self._add_text("content", self._stops.flush())
        self._withheld = 0

    def tool(self, name: str) -> Tool:
        if name not in self.tools:
            raise Malformed
        return self.tools[name]

    def is_held(self, tool: Tool) -> bool:
        """Whether a grammar holds the tool's arguments to its schema."""
        return tool.strict or self._demanded

    def begin_call(self, tool: Tool) -> None:
        """The readers then give the arguments without the braces around them."""
        self.end_content()
        if self._calls_begun and not self._parallel:
            raise Ended
        self._space_before_call, self._content_space = self._content_space, ""
        self.in_call = self._after_markup = self._space_is_markup = True
        self._new.append(ToolCallDelta(self._calls_begun, f"call_{secrets.token_hex(12)}", tool.name, "{"))
        self._calls_begun += 1

    def arguments(self, text: str) -> None:
        if text:
            self._add_to_call(text, "open")

    def finish_call(self) -> None:
        self._add_to_call("}", "finished")

    def break_call(self, written: str) -> None:
        """Withdraw the call. What the model has `written` of it is content."""
        self._add_to_call("", "broken")
        self._add_text("content", self._space_before_call * self._has_content + written)
        self._has_content, self._space_is_markup = True, False

    def end(self) -> None:
        space, self._content_space = self._content_space, ""
        if not self._space_is_markup:
            self._show(space)
        self.end_content()

    def take(self) -> Found:
        """What has been found since the last time."""
        parts, self._new = self._new, []
        self._taken += parts
        return Found(parts)

    def whole(self) -> tuple[str, str, list[ToolCall]]:
        """The content, the reasoning and the finished calls of all that was taken."""
        found = Found(self._taken)
        return found.text("content"), found.text("reasoning"), found.calls("finished")

    def broken_call(self) -> ToolCall | None:
        """No call is read after one that broke, so there is one at most."""
        return next(iter(Found(self._taken).calls("broken")), None)

    def _show(self, text: str) -> None:
        passed = self._stops.push(text)
        self._add_text("content", passed)
        self._withheld += len(text) - len(passed)
        self.settled = max(self.settled, self.cursor.position - len(self._content_space) - self._withheld)
        if self._stops.stopped:
            raise Ended

    def _add_text(self, kind: Literal["reasoning", "content"], text: str) -> None:
        last = self._new[-1] if self._new else None
        if isinstance(last, TextDelta) and last.kind == kind:
            self._new[-1] = TextDelta(kind, last.text + text)
        elif text:
            self._new.append(TextDelta(kind, text))

    def _add_to_call(self, text: str, status: Literal["open", "finished", "broken"]) -> None:
        if self._new and isinstance(last := self._new[-1], ToolCallDelta):
            self._new[-1] = replace(last, arguments=last.arguments + text, status=status)
        else:
            self._new.append(ToolCallDelta(self._calls_begun - 1, arguments=text, status=status))
        self.in_call = status == "open"
        self.settled = self.cursor.position
