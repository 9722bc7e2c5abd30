"""An engine in a process of its own, so that its peak memory is its own too."""

import contextlib
import multiprocessing
import signal
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar

from specdec.bundle import Manifest
from specdec.errors import ContextOverflow, ProviderError, SpecdecError
from specdec.results import Result

if TYPE_CHECKING:
    from specdec.engine import Engine

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Loaded:
    manifest: Manifest
    provider: str
    reproducible: bool
    kernel: str | None
    drafters: tuple[str, ...]
    """The drafters that can draft for any prompt."""


class Worker:
    def __init__(self, bundle: str, load: dict[str, Any]) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        # With the prefix cache, whoever ran second on a prompt would skip its prefill and know its answer.
        arguments = (far_end, bundle, load | {"prefix_cache": False})
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        far_end.close()
        try:
            self.loaded: Loaded = self._receive()
        except BaseException:
            self.close()
            raise

    def tokenize(self, text: str, room: int) -> list[int] | None:
        """The ids of a user's turn, or None if they leave less than `room` of the context."""
        return self._call(_tokenize, text, room)

    def generate(self, prompt: list[int], options: dict[str, Any]) -> tuple[Result, int | None]:
        """The result, and the most bytes that the process has held so far."""
        return self._call(_generate, prompt, options)

    def close(self) -> None:
        self._process.terminate()
        self._process.join()
        self._pipe.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, function: Callable[Concatenate["Engine", P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        with contextlib.suppress(ConnectionError):  # the process is gone, which receiving will report
            self._pipe.send((function, args, kwargs))
        reply: T = self._receive()
        return reply

    def _receive(self) -> Any:
        try:
            reply = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise ProviderError(
                "An engine's process died, perhaps out of memory. Measure fewer modes or bundles at once."
            ) from None
        if isinstance(reply, SpecdecError):
            raise reply
        return reply


def _serve(pipe: Connection, bundle: str, load: dict[str, Any]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    from specdec.engine import Engine
    from specdec.speculation.drafters import FROM_REQUEST

    with contextlib.suppress(EOFError, ConnectionError):  # the parent has gone
        try:
            with Engine.load(bundle, **load) as engine:
                drafters = tuple(name for name in engine.drafters if name not in FROM_REQUEST)
                pipe.send(
                    Loaded(engine.manifest, engine.provider, engine.reproducible, engine.kernel, drafters)
                )
                while True:
                    function, args, kwargs = pipe.recv()
                    pipe.send(function(engine, *args, **kwargs))
        except SpecdecError as error:
            pipe.send(error)


def _tokenize(engine: "Engine", text: str, room: int) -> list[int] | None:
    try:
        ids = engine.tokenize(
            [{"role": "user", "content": text}] if engine.tokenizer.has_chat_template else text
        )
    except ContextOverflow:
        return None
    return ids if len(ids) + room <= engine.context_length else None


def _generate(engine: "Engine", prompt: list[int], options: dict[str, Any]) -> tuple[Result, int | None]:
    from specdec.backend.machine import peak_memory

    return engine.generate(prompt, **options), peak_memory()
