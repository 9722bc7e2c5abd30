"""The models of a server. They load on demand, make room for one another, and are replaced while they serve.

All of it runs on the event loop. Only loading and closing an engine go to a thread.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

from specdec.engine import Engine
from specdec.errors import SpecdecError
from specdec.server.catalog import Catalog, Source, check_names
from specdec.server.errors import ApiError

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Instance:
    """One load of a source. A request that waits for it is a user too, so it cannot leave unused."""

    source: Source
    engine: Engine | None = None
    loading: asyncio.Task[None] | None = None
    users: int = 0
    last_used: float = field(default_factory=time.monotonic)
    unused: asyncio.Event = field(default_factory=asyncio.Event)
    closing: asyncio.Task[None] | None = None


class Models:
    """Gives each request the engine of the model that it names."""

    def __init__(
        self, catalog: Catalog, reread: Callable[[], Catalog] | None = None, idle_seconds: float = math.inf
    ) -> None:
        """`reread` gives the catalog as it is now. A model leaves after `idle_seconds` with no request."""
        self.sources = {source.name: source for source in catalog.sources}
        self.memory = catalog.memory
        self._reread, self._idle_seconds = reread, idle_seconds
        self._current: dict[str, _Instance] = {}
        """Where new requests go, by the model's name. An instance here may still be loading."""
        self._resident: list[_Instance] = []
        """Those that take memory. One that is not current closes once its last request has ended."""
        self._one_load_at_a_time = asyncio.Lock()
        self._one_reload_at_a_time = asyncio.Lock()

    @classmethod
    def of(cls, engine: Engine, name: str | None, aliases: tuple[str, ...]) -> "Models":
        """One engine, which stays loaded."""
        source = Source(name or engine.manifest.target.source, "", {}, engine.manifest, aliases)
        check_names([source.name, *aliases])
        models = cls(Catalog([source], 0))
        models._current[source.name] = _Instance(source, engine)
        return models

    @property
    def engines(self) -> dict[str, Engine]:
        """The loaded ones that take new requests, by name."""
        return {name: instance.engine for name, instance in self._current.items() if instance.engine}

    @property
    def memory_taken(self) -> int:
        return sum(instance.source.memory for instance in self._resident)

    def find(self, name: object) -> Source:
        for source in self.sources.values():
            if name in (None, source.name, *source.aliases):
                return source
        names = " or ".join(map(repr, self.sources))
        message = f"There is no model {name!r:.80} here. Ask for {names}."
        raise ApiError(404, message, param="model", code="model_not_found")

    def load_first(self) -> None:
        """Before the event loop runs, so that a bundle which cannot load stops the server's start."""
        source = self.find(None)
        instance = self._current[source.name] = _Instance(source, source.open())
        self._resident.append(instance)

    def close(self) -> None:
        """After the event loop has ended."""
        for instance in self._resident:
            if instance.engine:
                instance.engine.close()

    @contextlib.asynccontextmanager
    async def use(self, source: Source) -> AsyncIterator[Engine]:
        """The model's engine, which stays open until the block ends."""
        instance = self._current.get(source.name) or self._start(source)
        self._current[source.name] = instance
        instance.users += 1
        instance.unused.clear()
        try:
            if instance.loading:
                await asyncio.shield(instance.loading)  # other requests may wait for it too
            if not instance.engine:
                message = f"The model {source.name!r} could not be loaded. The server's log has the cause."
                raise ApiError(503, message, param="model", code="model_not_loaded")
            yield instance.engine
        finally:
            instance.users -= 1
            instance.last_used = time.monotonic()
            if not instance.users:
                instance.unused.set()

    def unload_idle(self) -> None:
        for instance in list(self._current.values()):
            is_idle = not instance.users and time.monotonic() - instance.last_used >= self._idle_seconds
            if instance.engine and is_idle:
                self._retire(instance)

    async def reload(self) -> dict[str, str]:
        """Follow the catalog as it is now. Returns what became of each model."""
        if self._reread is None:
            raise ApiError(400, "This server was given a loaded engine, so it cannot load another.")
        async with self._one_reload_at_a_time:
            sources = {source.name: source for source in (await asyncio.to_thread(self._reread)).sources}
            outcomes = {name: await self._follow(source) for name, source in sources.items()}
            for name in self.sources.keys() - sources.keys():
                outcomes[name] = "removed"
                if instance := await self._settled(name):
                    self._retire(instance)
            self.sources = {name: self.sources[name] for name in sources}
            return outcomes

    async def _follow(self, source: Source) -> str:
        name, old = source.name, await self._settled(source.name)
        if name not in self.sources:
            self.sources[name] = source
            return "added"
        if not old or old.source == source:  # there is no engine to replace
            before, self.sources[name] = self.sources[name], source
            return "unchanged" if before == source else "replaced"
        if self.memory_taken + source.memory <= self.memory:  # the old one serves until the new one can
            new = self._start(source)
        else:  # requests wait for the new one, and get the old one again if that fails
            self._retire(old)
            new = self._current[name] = self._start(source, fallback=old.source)
        assert new.loading
        await asyncio.shield(new.loading)
        if not new.engine or new.source != source:
            return "failed"
        self.sources[name] = source
        while (serving := await self._settled(name)) and serving is not new:
            self._retire(serving)
        if not new.closing:
            self._current[name] = new
        return "replaced"

    async def _settled(self, name: str) -> _Instance | None:
        """The model's current instance, once that has loaded."""
        while (instance := self._current.get(name)) and instance.loading:
            await asyncio.shield(instance.loading)
        return instance

    def _start(self, source: Source, fallback: Source | None = None) -> _Instance:
        instance = _Instance(source)
        instance.loading = asyncio.create_task(self._load(instance, [source, *filter(None, [fallback])]))
        return instance

    async def _load(self, instance: _Instance, sources: list[Source]) -> None:
        """Load the first of `sources` that loads."""
        async with self._one_load_at_a_time:
            for instance.source in sources:
                await self._make_room(instance.source.memory)
                try:
                    instance.engine = await asyncio.to_thread(instance.source.open)
                except Exception as error:
                    is_bug = not isinstance(error, SpecdecError)
                    logger.error("%s could not be loaded: %s", instance.source.name, error, exc_info=is_bug)
                    continue
                logger.info("Loaded %s.", instance.source.name)
                self._resident.append(instance)
                break
        instance.loading = None
        instance.last_used = time.monotonic()
        if not instance.engine and self._current.get(instance.source.name) is instance:
            del self._current[instance.source.name]  # so that the next request tries again

    async def _make_room(self, memory: int) -> None:
        """Those that are leaving go first, then idle ones. Of each kind, the least recently used goes."""
        while self._resident and self.memory_taken + memory > self.memory:
            leaving = min(
                self._resident, key=lambda each: (not each.closing, bool(each.users), each.last_used)
            )
            await asyncio.shield(self._retire(leaving))

    def _retire(self, instance: _Instance) -> asyncio.Task[None]:
        """It gets no new request, and closes when those that it has have ended."""
        if self._current.get(instance.source.name) is instance:
            del self._current[instance.source.name]
        instance.closing = instance.closing or asyncio.create_task(self._close(instance))
        return instance.closing

    async def _close(self, instance: _Instance) -> None:
        if instance.users:
            await instance.unused.wait()
        assert instance.engine
        await asyncio.to_thread(instance.engine.close)
        self._resident.remove(instance)
        logger.info("Unloaded %s.", instance.source.name)
