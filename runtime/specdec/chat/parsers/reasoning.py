"""Reasoning in a block between two markers, which stands before the answer."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from specdec.chat.parsers.cursor import Cursor, Reading
from specdec.chat.parsers.form import CallForm
from specdec.chat.parsers.reply import Reply

BlockState = Literal["open", "closed", "free"]
"""A prompt leaves the reasoning block open, has closed it, or leaves the model free to begin one."""


class ReasoningForm:
    """`<think>` tags. Other families differ in their markers."""

    opener, closer = "<think>", "</think>"
    own_line = True
    """The closer begins a line. Forced in mid-sentence without that, it sets SmolLM3 thinking anew."""
    answer_opener = ""
    """What must stand before the answer."""
    inner: tuple[str, ...] = ()
    levels: ClassVar[Mapping[str, str]] = {}
    """For each effort that the family was not trained on, the nearest that it was."""

    def state_after(self, prompt: str, begun: str) -> BlockState:
        """`begun` is the text of a last message that the model goes on with."""
        if begun.strip():
            return "open" if begun.rfind(self.opener) > begun.rfind(self.closer) else "closed"
        tail = prompt.rstrip()
        if tail.endswith(self.opener):
            return "open"
        return "closed" if tail.endswith(self.answer_opener or self.closer) else "free"

    def read(self, cursor: Cursor, reply: Reply, state: BlockState, calls: CallForm | None) -> Reading[None]:
        """Read the reasoning, and leave the cursor at the answer."""
        start = cursor.position
        if state != "closed" and ((yield from cursor.take(self.opener)) or state == "open"):
            yield from cursor.until(reply.reasoning, self.closer)
            reply.end_reasoning()
        else:
            cursor.position = start


class MistralReasoning(ReasoningForm):
    opener, closer = "[THINK]", "[/THINK]"
    own_line = False


class GemmaReasoning(ReasoningForm):
    opener, closer = "<|channel>thought", "<channel|>"
    own_line = False
