"""What a protocol implements."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import ClassVar

from specdec.server.body import parse_object
from specdec.server.callers import Caller
from specdec.server.context import Context
from specdec.server.errors import ApiError, unsupported
from specdec.server.generation import Generation
from specdec.server.protocols.fields import Json
from specdec.server.request import GenerationRequest
from specdec.server.store import Recalled, ResponseStore


class Translator(ABC):
    """Reads one request of its protocol, and writes the reply, whole or as a stream of events."""

    named_events: ClassVar[bool] = False
    """Events are sent under the name of their `type`."""
    has_messages: ClassVar[bool] = False
    """Its requests are chats, and so may hold images."""
    ends_with_done: ClassVar[bool] = False
    """The line [DONE] follows the last event."""

    def __init__(self, context: Context, fields: Json) -> None:
        self.context, self._engine = context, context.engine
        self._created = int(time.time())
        self.request = self._read(fields)
        self.request.options.update(context.caller.options())
        if self.request.options.get("tools") and not self._engine.tokenizer.takes_tools:
            raise unsupported("tools", self._engine.tokenizer.why_no_tools())

    @staticmethod
    def parse_body(data: bytes) -> Json:
        return parse_object(data)

    @staticmethod
    def recall(fields: Json, caller: Caller, store: ResponseStore) -> Recalled:
        """What a body that is not checked yet refers to in the store."""
        return Recalled()

    def tokenize(self) -> list[int]:
        """The ids of the first prompt, as the model would read it."""
        return self._engine.tokenize(self.request.prompts[0], **self.request.options)

    @abstractmethod
    def _read(self, fields: Json) -> GenerationRequest: ...

    async def settle(self) -> None:  # noqa: B027
        """Finish `request` with what takes asking the engine, for which no body's thread may wait."""

    @abstractmethod
    async def whole(self, generation: Generation) -> Json:
        """Return the reply, for `encoding.encode`. This runs on the event loop, so it does no long work."""

    @abstractmethod
    def events(self, generation: Generation) -> AsyncIterator[Json | None]:
        """None is sent as a comment, which keeps the connection alive and which clients skip."""

    def failure(self, error: ApiError) -> list[Json]:
        """The events that end a stream which has failed."""
        return [error.body()]
