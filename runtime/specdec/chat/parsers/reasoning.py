"""Reasoning in a block between two markers, which stands before the answer."""

import re
from collections.abc import Mapping
from typing import ClassVar, Literal, Self

from specdec.chat.parsers.cursor import Cursor, Reading
from specdec.chat.parsers.form import CallForm, read_answer
from specdec.chat.parsers.reply import Reply

BlockState = Literal["open", "closed", "free"]
"""A prompt leaves the reasoning block open, has closed it, or leaves the model free to begin one."""
_MAX_TRIED_MARKERS = 16


class ReasoningForm:
    """`<think>` tags. Other families differ in their markers."""

    opener, closer = "<think>", "</think>"
    own_line = True
    """The closer begins a line. Forced in mid-sentence without that, it sets SmolLM3 thinking anew."""
    answer_opener = ""
    """What must stand before the answer."""
    answer_closers: tuple[str, ...] = ()
    """Markup after the answer, which is no content."""
    inner: tuple[str, ...] = ()
    levels: ClassVar[Mapping[str, str]] = {}
    """For each effort that the family was not trained on, the nearest that it was."""

    @classmethod
    def between(cls, opener: str, closer: str, own_line: bool) -> Self:
        """For a model with markers of its own."""
        form = cls()
        form.opener, form.closer, form.own_line = opener, closer, own_line
        return form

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
            marker = yield from cursor.until(reply.reasoning, self.closer, *(calls.markers if calls else ()))
            if calls and marker not in ("", self.closer):
                yield from self._read_from_call(cursor, reply, calls, marker)
            else:
                reply.end_reasoning()
        else:
            cursor.position = start

    def _read_from_call(self, cursor: Cursor, reply: Reply, calls: CallForm, marker: str) -> Reading[None]:
        """A call inside the reasoning is only thought of, unless the model ends its turn with it.

        Which it is shows at the closer or at the end, so the text waits until then.
        """
        start, tokens, held = cursor.position - len(marker), reply.tokens, [marker]
        is_closed = yield from cursor.value_until(held.append, self.closer)
        text = "".join(held)
        place = None if is_closed or not cursor.turn_ended else _start_of_last_calls(text, calls, reply)
        reply.reasoning(text[:place])
        reply.end_reasoning(None if place is None else tokens - 1)
        if place is not None:
            cursor.position = start + place


def _start_of_last_calls(text: str, calls: CallForm, reply: Reply) -> int | None:
    """The first place from which `text` is whole calls and nothing else."""
    markers = re.compile("|".join(map(re.escape, calls.markers)))
    for found in list(markers.finditer(text))[-_MAX_TRIED_MARKERS:]:
        trial = reply.blank()
        cursor = trial.cursor
        cursor.text, cursor.ended, cursor.turn_ended = text[found.start() :], True, True
        next(read_answer(cursor, trial, calls, calls.markers), None)
        if not trial.take().text("content"):
            return found.start()
    return None


class MistralReasoning(ReasoningForm):
    opener, closer = "[THINK]", "[/THINK]"
    own_line = False


class GemmaReasoning(ReasoningForm):
    opener, closer = "<|channel>thought", "<channel|>"
    own_line = False


class KimiReasoning(ReasoningForm):
    """Kimi K3's, in which the answer has a block too."""

    opener, closer = "<|open|>think<|sep|>", "<|close|>think<|sep|><|open|>response<|sep|>"
    own_line = False
    answer_closers = ("<|close|>response<|sep|>", "<|close|>message<|sep|>")
