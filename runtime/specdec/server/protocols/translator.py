"""What a protocol implements."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import ClassVar

from specdec.options import RequestOptions
from specdec.server.body import parse_object
from specdec.server.errors import ApiError
from specdec.server.protocols.fields import Json
from specdec.server.request import GenerationRequest
from specdec.server.service import Generation, Service


class Translator(ABC):
    """Reads one request of its protocol, and writes the reply, whole or as a stream of events."""

    named_events: ClassVar[bool]
    """Events are sent under the name of their `type`. Otherwise they have none, and [DONE] ends them."""

    def __init__(self, service: Service, fields: Json, caller: RequestOptions) -> None:
        """`caller` has the options that say whose request it is."""
        self._engine, self._model = service.engine, service.model_name
        self._created = int(time.time())
        self.request = self._read(fields)
        self.request.options.update(caller)

    @staticmethod
    def parse_body(data: bytes) -> Json:
        return parse_object(data)

    @abstractmethod
    def _read(self, fields: Json) -> GenerationRequest: ...

    async def settle(self) -> None:  # noqa: B027
        """Finish `request` with what takes compiling a grammar, for which no body's thread may wait."""

    @abstractmethod
    async def whole(self, generation: Generation) -> Json:
        """Return the reply, for `encoding.encode`. This runs on the event loop, so it does no long work."""

    @abstractmethod
    def events(self, generation: Generation) -> AsyncIterator[Json | None]:
        """None is sent as a comment, which keeps the connection alive and which clients skip."""

    @abstractmethod
    def failure(self, error: ApiError) -> list[Json]:
        """The events that end a stream which has failed."""
