"""The server as a Ray Serve application: one engine a replica, behind a front. It needs the extra `ray`.

serve run specdec.server.ray_serve:build bundle=/models/smollm2 replicas=2 threads=4 port=8080
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Mapping
from typing import Annotated, Any

import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from starlette.types import Message, Scope

from specdec.engine import Engine
from specdec.errors import InvalidRequest
from specdec.installing import extra_hint
from specdec.server import front, run, tls
from specdec.server.app import create_app
from specdec.server.connections import Connections
from specdec.server.request import AFFINITY
from specdec.server.settings import MAX_CONNECTIONS, ServerSettings, keys_from_environment
from specdec.settings import EngineSettings

try:
    from ray import serve
    from ray.serve.config import RequestRouterConfig
except ModuleNotFoundError as error:
    error.add_note(extra_hint("ray"))
    raise

_BY_TAG = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_ON_THE_HEAD = {"node:__internal_head__": 0.001}


class Arguments(BaseModel):
    """Ray's command line gives every value as a string; pydantic converts them."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    bundle: str
    """A folder that every node has."""
    replicas: PositiveInt = 1
    threads: PositiveInt = 1
    """Also the CPUs that Ray sets aside for a replica."""
    gpus: NonNegativeFloat = 0
    max_sequences: PositiveInt = 8
    max_queue: NonNegativeInt = EngineSettings.max_queue
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """Where the front listens by itself, on the head node. Ray's proxy has no limits for its connections."""
    tls_cert: str | None = None
    tls_key: str | None = None
    model_name: str | None = None
    aliases: str = ""
    allowed_origins: str = ""
    """In these two, commas separate the items."""
    max_tokens: PositiveInt | None = None
    max_body_bytes: PositiveInt = ServerSettings.max_body_bytes
    store_bytes: NonNegativeInt = ServerSettings.store_bytes
    store_seconds: NonNegativeFloat = ServerSettings.store_seconds
    allow_no_key: bool = False
    single_user: bool = False
    load: dict[str, Any] = Field(default_factory=dict)
    """More arguments for `Engine.load`."""

    def settings(self) -> ServerSettings:
        same = {"model_name", "max_tokens", "max_body_bytes", "store_bytes", "store_seconds"}
        settings = ServerSettings(
            # From the node's environment: Ray shows an application's arguments to whoever asks for them.
            api_keys=keys_from_environment(),
            aliases=tuple(self.aliases.replace(",", " ").split()),
            allowed_origins=tuple(self.allowed_origins.replace(",", " ").split()),
            **self.model_dump(include={*same, "allow_no_key", "single_user"}),
        )
        # A replica cannot know on which addresses Ray's proxies listen.
        settings.require_key("Whoever can reach Ray's proxy", "the argument allow_no_key=true")
        return settings


class Replica:
    def __init__(self, arguments: Arguments) -> None:
        settings, sizes = (
            arguments.settings(),
            arguments.model_dump(include={"threads", "max_sequences", "max_queue"}),
        )
        self._engine = Engine.load(arguments.bundle, **sizes | arguments.load)
        self._app = create_app(self._engine, settings)
        self._lifespan: contextlib.AsyncExitStack | None = None
        _log_requests()

    async def answer(self, scope: Scope, body: bytes) -> AsyncGenerator[Message, None]:
        if self._lifespan is None:  # only now is there an event loop
            self._lifespan = contextlib.AsyncExitStack()
            await self._lifespan.enter_async_context(self._app.router.lifespan_context(self._app))
        async with contextlib.aclosing(front.answer(self._app, scope, body)) as messages:
            async for message in messages:
                yield message

    def __del__(self) -> None:
        """Ray calls this once the replica has drained."""
        if hasattr(self, "_engine"):
            self._engine.close()


class Ingress:
    async def __init__(self, arguments: Arguments, replicas: Any) -> None:  # type: ignore[misc]
        self._replicas = replicas
        self._front = front.Front(arguments.settings(), self._forward)
        _log_requests()
        if arguments.port is not None:
            secure = tls.load_context(arguments.tls_cert, arguments.tls_key) if arguments.tls_cert else None
            listener = run.bind(arguments.host, arguments.port)
            self._server = uvicorn.Server(run.limited_config(self._front, Connections(), secure))
            self._serving = asyncio.create_task(self._server.serve([listener]))

    def __serve_build_asgi_app__(self) -> FastAPI:
        app = FastAPI(openapi_url=None)
        app.router.default = self._front
        return app

    async def _forward(self, scope: Scope, body: bytes) -> AsyncGenerator[Message, None]:
        messages = self._replicas.options(stream=True, session_id=scope[AFFINITY]).answer.remote(scope, body)
        try:
            async for message in messages:
                yield message
        except BaseException:
            messages.cancel()
            raise

    async def __del__(self) -> None:  # type: ignore[misc]
        if hasattr(self, "_serving"):
            self._server.should_exit = True
            await self._serving


def _log_requests() -> None:
    """Ray keeps each replica's stderr."""
    logger = logging.getLogger("specdec")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler())


def build(arguments: Mapping[str, Any]) -> Any:
    """The application, for `serve.run`, Ray's command line or a Serve config file."""
    checked = Arguments.model_validate(arguments)
    if (checked.tls_cert or checked.tls_key) and not (checked.tls_cert and checked.port):
        raise InvalidRequest("TLS is for the front's own port. Give tls_cert and port.")
    replicas = serve.deployment(
        Replica,
        name="specdec",
        num_replicas=checked.replicas,
        # Ray refuses in plain text. So it passes requests on, and a full engine refuses them.
        max_ongoing_requests=MAX_CONNECTIONS,
        request_router_config=RequestRouterConfig(request_router_class=_BY_TAG),
        ray_actor_options={"num_cpus": checked.threads, "num_gpus": checked.gpus},
        logging_config={"enable_access_log": False},
    )
    ingress = serve.deployment(
        serve.ingress()(Ingress),
        name="front",
        max_ongoing_requests=MAX_CONNECTIONS,
        max_queued_requests=MAX_CONNECTIONS,
        ray_actor_options={"num_cpus": 0, "resources": _ON_THE_HEAD if checked.port else {}},
        logging_config={"enable_access_log": False},  # a path may hold the id of a stored response
    )
    return ingress.bind(checked, replicas.bind(checked))
