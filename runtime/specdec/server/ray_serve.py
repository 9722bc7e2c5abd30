"""The server as a Ray Serve application, one engine a replica. It needs the extra `ray`.

serve run specdec.server.ray_serve:build bundle=/models/smollm2 replicas=2 threads=4
"""

import os
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from ray import serve

from specdec.engine import Engine
from specdec.server.app import create_app
from specdec.server.settings import MAX_CONNECTIONS, ServerSettings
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
    load: dict[str, Any] = Field(default_factory=dict)
    """More arguments for `Engine.load`."""


class Replica:
    def __init__(self, arguments: Arguments) -> None:
        # From the node's environment: Ray shows an application's arguments to whoever asks for its status.
        key = os.environ.get("SPECDEC_API_KEY")
        origins = tuple(arguments.allowed_origins.replace(",", " ").split())
        self._settings = ServerSettings(arguments.model_name, key, arguments.max_body_bytes, None, origins)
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
