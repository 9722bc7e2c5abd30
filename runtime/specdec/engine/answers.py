"""The last check of an answer: one that breaks its schema ends in an error, and never in a result."""

import threading
from collections.abc import Callable, Collection

from specdec.core.sequence import Event, for_caller
from specdec.errors import InvalidAnswer
from specdec.grammar.validator import Validator
from specdec.results import Chunk, Result

_CURE = "Try again, describe the rule in the prompt, or simplify the schema."


def schema_name(tool: str | None) -> str:
    """Of a tool's parameters, or else of the answer."""
    return "json_schema" if tool is None else f"The schema of the tool {tool!r}"


class AnswerCheck:
    """A listener that passes chunks on at once, and the result once it has been validated.

    The engine's thread calls it, and must not wait for a validator. So each check has a thread of its own,
    which owes nothing to the engine and finishes even if that is closed.
    """

    def __init__(
        self,
        validator: Validator,
        names: Collection[str],
        needs_call: bool,
        listener: Callable[[Event], None],
    ) -> None:
        self._validator: Validator | None = validator
        self._names, self._needs_call, self._listener = names, needs_call, listener

    def __call__(self, event: Event) -> None:
        if isinstance(event, Chunk):
            return self._listener(event)
        validator = self._validator
        self._validator = None  # a stream that is kept must not keep a process
        if not (
            validator and isinstance(event, Result) and (event.finish_reason == "stop" or event.tool_calls)
        ):
            return self._listener(event)
        thread = threading.Thread(
            target=self._conclude, args=(validator, event), name="specdec-check", daemon=True
        )
        try:
            thread.start()
        except RuntimeError:  # Python is exiting, or the system has no more threads to give
            self._conclude(validator, event)

    def _conclude(self, validator: Validator, result: Result) -> None:
        outcome: Event = result
        try:
            if message := self._fault(validator, result):
                outcome = InvalidAnswer(message)
                outcome.text = result.text
        except Exception as error:  # whatever it is, the caller is waiting
            outcome = for_caller(error)
        self._listener(outcome)

    def _fault(self, validator: Validator, result: Result) -> str | None:
        is_finished = result.finish_reason == "stop"
        for call in result.tool_calls:
            name = schema_name(call.name)
            if name in self._names and (fault := validator.fault(name, call.arguments, not is_finished)):
                return (
                    f"The model's call of {call.name!r:.80} does not meet its schema: {fault}. {_cure(fault)}"
                )
        if result.tool_calls:
            return None
        if self._needs_call:
            return "The answer ended without the call that tool_choice demands. Leave out stop, or try again."
        if schema_name(None) in self._names and (fault := validator.fault(schema_name(None), result.content)):
            return f"The answer does not meet json_schema: {fault}. {_cure(fault)}"
        return None


def _cure(fault: str) -> str:
    return "If a stop string cut it short, leave that out." if fault.startswith("it is not whole") else _CURE
