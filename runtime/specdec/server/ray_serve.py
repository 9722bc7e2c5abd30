"""The server as a Ray Serve application, one engine a replica. It needs the extra `ray`.

serve run specdec.server.ray_serve:build bundle=/models/smollm2 replicas=2 threads=4
"""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from ray import serve

from specdec.engine import Engine
from specdec.server.app import create_app
from specdec.server.settings import MAX_CONNECTIONS, ServerSettings, keys_from_environment
from specdec.settings import EngineSettings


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
    model_name: str | None = None
    max_body_bytes: PositiveInt = ServerSettings.max_body_bytes
    allowed_origins: str = ""
    """Separated by commas."""
    allow_no_key: bool = False
    single_user: bool = False
    load: dict[str, Any] = Field(default_factory=dict)
    """More arguments for `Engine.load`."""


class Replica:
    def __init__(self, arguments: Arguments) -> None:
        self._settings = ServerSettings(
            # From the node's environment: Ray shows an application's arguments to whoever asks for them.
            api_keys=keys_from_environment(),
            allowed_origins=tuple(arguments.allowed_origins.replace(",", " ").split()),
            **arguments.model_dump(include={"model_name", "max_body_bytes", "allow_no_key", "single_user"}),
        )
        # A replica cannot know on which addresses Ray's proxies listen.
        self._settings.require_key("Whoever can reach Ray's proxy", "the argument allow_no_key=true")
        sizes = arguments.model_dump(include={"threads", "max_sequences", "max_queue"})
        self._engine = Engine.load(arguments.bundle, **sizes | arguments.load)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._engine, self._settings)

    def __del__(self) -> None:
        """Ray calls this once the replica has drained."""
        if hasattr(self, "_engine"):
            self._engine.close()


def build(arguments: Mapping[str, Any]) -> Any:
    """The application, for `serve.run`, Ray's command line or a Serve config file."""
    checked = Arguments.model_validate(arguments)
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="specdec",
        num_replicas=checked.replicas,
        # Ray's proxy refuses in plain text. So it passes requests on, and a full engine refuses them.
        max_ongoing_requests=checked.max_sequences + checked.max_queue + MAX_CONNECTIONS,
        max_queued_requests=MAX_CONNECTIONS,
        ray_actor_options={"num_cpus": checked.threads, "num_gpus": checked.gpus},
    )
    return deployment.bind(checked)
