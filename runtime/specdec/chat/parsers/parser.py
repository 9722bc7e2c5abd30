"""One reply, taken apart as it streams."""

from collections.abc import Collection
from dataclasses import dataclass

from specdec.chat.parsers.cursor import Cursor, Reading
from specdec.chat.parsers.form import CallForm, attempt, read_answer
from specdec.chat.parsers.reasoning import BlockState, ReasoningForm
from specdec.chat.parsers.reply import Ended, Reply


@dataclass(frozen=True)
class Layout:
    """What a reply may hold."""

    reasoning: ReasoningForm | None = None
    state: BlockState = "free"
    """Of the reasoning block, as the prompt leaves it."""
    calls: CallForm | None = None
    markers: tuple[str, ...] = ()
    bare: tuple[str, ...] = ()
    """Those of the form's markers and bare beginnings that count in this reply."""
    after_prose: bool = True
    """Whether calls may follow content. Not where the content follows a grammar of its own."""

    @property
    def markup(self) -> str:
        """All markers in one string. A special token that is part of it must reach the reader."""
        texts = [*self.markers, *(self.calls.inner if self.calls else ())]
        if form := self.reasoning:
            texts += [form.opener, form.closer, *form.inner, *form.answer_closers]
        return "\0".join(texts)


class Parser:
    """Text goes in by `feed`, and its parts come out in `reply`."""

    def __init__(self, layout: Layout, reply: Reply) -> None:
        self.reply, self.markup = reply, layout.markup
        self.stopped = False
        """The reply has ended before the model did."""
        self._cursor = reply.cursor
        self._reading = _read(layout, self._cursor, reply)
        self._seeks_stops = False

    def stop_at(self, stop: Collection[str]) -> None:
        """End the reply at the first of these strings in its content."""
        self.reply.stop_at(stop)
        self._seeks_stops = bool(stop)

    @property
    def stop_string(self) -> str | None:
        return self.reply.stop_string

    @property
    def in_value(self) -> bool:
        return self._cursor.in_value

    @property
    def settled(self) -> int:
        """How many of the characters that were fed are certain to lie before any stop string."""
        is_open = self._seeks_stops and not self._cursor.ended
        return self.reply.settled if is_open or self.stop_string else len(self._cursor.text)

    def feed(self, text: str) -> None:
        """The text of one token."""
        self.reply.tokens += 1
        if text:
            self._read_on(text)

    def finish(self, text: str = "", ends_turn: bool = False) -> None:
        """`ends_turn` says that the model has written an end token."""
        if not self._cursor.ended:
            self._cursor.ended = True
            self._cursor.turn_ended = ends_turn
            self._read_on(text)

    def _read_on(self, text: str) -> None:
        self._cursor.text += text
        try:
            next(self._reading, None)
        except Ended:
            self.stopped = True


def _read(layout: Layout, cursor: Cursor, reply: Reply) -> Reading[None]:
    calls, markers = layout.calls, layout.markers
    if layout.reasoning:
        yield from layout.reasoning.read(cursor, reply, layout.state, calls)
    if calls:
        reply.content((yield from cursor.space()))
        first = yield from cursor.peek(*layout.bare, *markers)
        if first in layout.bare:
            yield from attempt(calls.read(cursor, reply), cursor, reply)
        if not (first or layout.after_prose):
            markers = ()
    skipped = layout.reasoning.answer_closers if layout.reasoning else ()
    yield from read_answer(cursor, reply, calls, markers, skipped)
    reply.end()
