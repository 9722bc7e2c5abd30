"""The last check of an answer or a call. One that breaks its schema is never finished, but fails."""

import queue
import threading
from collections.abc import Callable, Collection

from specdec.core.sequence import Event, for_caller
from specdec.engine.whole_calls import WholeCalls
from specdec.errors import InvalidAnswer
from specdec.grammar.validator import Validator
from specdec.results import Chunk, Result

_CURE = "Try again, describe the rule in the prompt, or simplify the schema."


def schema_name(tool: str | None) -> str:
    """Of a tool's parameters, or else of the answer."""
    return "json_schema" if tool is None else f"The schema of the tool {tool!r}"


class AnswerCheck:
    """A listener that holds back the end of each call, and the result, until that has been validated.

    A client may run a call as soon as its arguments are whole. Their last brace comes in the chunk that
    finishes the call, so holding that chunk is enough.

    The engine's thread calls this, and must not wait for a validator. So from the first check on, events pass
    through a thread of their own, which owes nothing to the engine and finishes even if that is closed.
    """

    def __init__(
        self,
        validator: Validator,
        names: Collection[str],
        needs_call: bool,
        listener: Callable[[Event], None],
    ) -> None:
        self._validator: Validator | None = validator
        """None once the listener has had its last event."""
        self._names, self._needs_call, self._listener = names, needs_call, listener
        self._backlog: queue.SimpleQueue[Event] | None = None
        self._text: list[str] = []
        self._calls = WholeCalls()

    def __call__(self, event: Event) -> None:
        if self._backlog is None and _may_need_check(event):
            self._start_thread()
        if self._validator is None:  # a call has failed, and the request has yet to be cancelled
            return
        if self._backlog is None:
            self._pass_on(event)
        else:
            self._backlog.put(event)

    def _start_thread(self) -> None:
        backlog: queue.SimpleQueue[Event] = queue.SimpleQueue()

        def work() -> None:
            while self._validator is not None:
                self._pass_on(backlog.get())

        try:
            threading.Thread(target=work, name="specdec-check", daemon=True).start()
        except RuntimeError:  # Python is exiting, or the system has no more threads to give
            return
        self._backlog = backlog

    def _pass_on(self, event: Event) -> None:
        try:
            if message := self._fault(event):
                event = InvalidAnswer(message)
                event.text = "".join(self._text)
        except BaseException as error:  # whatever it is, the caller is waiting
            event = for_caller(error)
        if not isinstance(event, Chunk):
            self._validator = None  # a stream that is kept must not keep a process
        self._listener(event)

    def _fault(self, event: Event) -> str | None:
        assert self._validator is not None
        if isinstance(event, Chunk):
            self._text.append(event.text)
            for call in self._calls.filter(event).tool_calls:
                name = schema_name(call.name)
                if name in self._names and (fault := self._validator.fault(name, call.arguments)):
                    return f"The model's call of {call.name!r:.80} does not meet its schema: {fault}. {_CURE}"
        if not isinstance(event, Result) or event.finish_reason != "stop":
            return None
        if event.broken_call and schema_name(event.broken_call.name) in self._names:
            return (
                f"The model's call of {event.broken_call.name!r:.80} repeats a name, has a value that holds "
                "the call's own tags, or was cut short by a stop string. Try again, or leave out stop."
            )
        if event.tool_calls:
            return None
        if self._needs_call:
            return "The answer ended without the call that tool_choice demands. Leave out stop, or try again."
        name = schema_name(None)
        if name in self._names and (fault := self._validator.fault(name, event.content)):
            is_cut = fault.startswith("it is not whole")
            cure = "If a stop string cut it short, leave that out." if is_cut else _CURE
            return f"The answer does not meet json_schema: {fault}. {cure}"
        return None


def _may_need_check(event: Event) -> bool:
    if isinstance(event, Chunk):
        return any(delta.status == "finished" for delta in event.tool_calls)
    return isinstance(event, Result) and event.finish_reason == "stop"
