"""`specdec serve`."""

from typing import Any

import click

from specdec.cli.common import load_engine
from specdec.cli.flags import ENGINE_FLAGS, Size, gather
from specdec.cli.terminal import note
from specdec.declaration import check_number
from specdec.errors import SpecdecError

LOCAL_NAMES = ("localhost", "127.0.0.1", "::1")


@click.command()
@click.argument("bundle")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, help="Default: 8000. 0 takes a free one."
)
@click.option(
    "--api-key", multiple=True, help="A key that clients may send. Repeatable. Default: $SPECDEC_API_KEY."
)
@click.option(
    "--allow-no-key",
    is_flag=True,
    envvar="SPECDEC_ALLOW_NO_KEY",
    show_envvar=True,
    help="With no key, serve other machines and any web site too.",
)
@click.option(
    "--single-user",
    is_flag=True,
    envvar="SPECDEC_SINGLE_USER",
    show_envvar=True,
    help="Requests that name no caller are one person's, and share all that is cached.",
)
@click.option("--model-name", help="What clients give as `model`. Default: the target's name.")
@click.option("--allow-host", multiple=True, help="A Host header to accept besides localhost. Repeatable.")
@click.option("--allow-origin", multiple=True, help="A web site whose pages may call the server. Repeatable.")
@click.option("--max-body-bytes", type=Size(), default="4MiB", show_default=True, help="The largest request.")
@click.option("--drain-seconds", default=25.0, show_default=True, help="Time to finish requests at SIGTERM.")
@gather("load", ENGINE_FLAGS)
def serve(
    bundle: str,
    host: str,
    port: int,
    api_key: tuple[str, ...],
    allow_no_key: bool,
    single_user: bool,
    model_name: str | None,
    allow_host: tuple[str, ...],
    allow_origin: tuple[str, ...],
    max_body_bytes: int,
    drain_seconds: float,
    load: dict[str, Any],
) -> None:
    """Serve BUNDLE through OpenAI's and Anthropic's APIs, with a page to try it at /."""
    try:
        from specdec.server import ServerSettings, create_app, run
        from specdec.server.settings import keys_from_environment
    except ModuleNotFoundError as error:
        raise SpecdecError(
            f"The server needs {error.name}. Install specdec with the extra `serve`."
        ) from error

    check_number("--drain-seconds", drain_seconds, 0)
    keys = api_key or keys_from_environment()  # to click's `envvar`, an empty key would silently mean none
    with run.bind(host, port) as listener:
        local = run.is_loopback(listener)
        # Any web site can point its own name at 127.0.0.1. With no key, only the Host header shows that.
        hosts = (*LOCAL_NAMES, listener.getsockname()[0], *map(str.lower, (host, *allow_host)))
        check_hosts = allow_host or (local and not keys)
        settings = ServerSettings(
            model_name=model_name,
            api_keys=keys,
            max_body_bytes=max_body_bytes,
            allowed_hosts=hosts if check_hosts else None,
            allowed_origins=allow_origin,
            allow_no_key=allow_no_key,
            single_user=single_user,
        )
        if not local:
            opt_out = "--allow-no-key, or set SPECDEC_ALLOW_NO_KEY=1"
            settings.require_key(f"Whoever can reach {run.url_of(listener)}", opt_out)
        with load_engine(bundle, load) as engine:
            app = create_app(engine, settings)
            ready = f"Serving {app.state.service.model_name} at {run.url_of(listener)}"
            run.serve(app, listener, drain_seconds, on_ready=lambda: note(ready))
