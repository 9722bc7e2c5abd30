"""`specdec serve`."""

import contextlib
import logging
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from specdec.cli.common import find_bundle
from specdec.cli.config_file import ConfigFile
from specdec.cli.flags import ENGINE_FLAGS, Decorator, Size, gather
from specdec.cli.log import servers_log
from specdec.cli.terminal import note
from specdec.declaration import check_number
from specdec.errors import SpecdecError
from specdec.installing import extra_hint

if TYPE_CHECKING:
    from specdec.server.catalog import Listing

LOCAL_NAMES = ("localhost", "127.0.0.1", "::1")
IDLE_SECONDS = 900.0


class _Port(click.Option):
    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        """For a service named specdec, Kubernetes sets SPECDEC_PORT to the service's address."""
        value = super().resolve_envvar_value(ctx)
        return None if value and value.startswith("tcp://") else value


def _flag(name: str, help: str, **more: Any) -> Decorator:
    variable = f"SPECDEC_{name.upper().replace('-', '_')}"
    return click.option(f"--{name}", help=help, envvar=variable, show_envvar=True, **more)


def _read_config(context: click.Context, _: click.Parameter, path: Path | None) -> Path | None:
    if path is not None:
        context.default_map = ConfigFile(path, context).flags()
    return path


@click.command()
@click.argument("bundles", metavar="[BUNDLE]...", nargs=-1)
@_flag(
    "config",
    "A TOML file of flags and models.",
    type=Path,
    metavar="FILE",
    is_eager=True,
    callback=_read_config,
)
@_flag("host", "The address to listen on. Default: 127.0.0.1.", default="127.0.0.1")
@_flag("port", "Default: 8000. 0 takes a free one.", type=click.IntRange(0, 65535), default=8000, cls=_Port)
@_flag("tls-cert", "Speak HTTPS, with this certificate in PEM.", metavar="FILE")
@_flag("tls-key", "Its private key, unless the certificate's file holds that too.", metavar="FILE")
@click.option(
    "--api-key", multiple=True, help="A key that clients may send. Repeatable. Default: $SPECDEC_API_KEY."
)
@_flag("allow-no-key", "With no key, serve other machines and any web site too.", is_flag=True)
@_flag(
    "single-user",
    "Requests that name no caller are one person's, and share all that is cached.",
    is_flag=True,
)
@_flag(
    "model-name",
    "What clients give as `model`, for each BUNDLE in turn. Default: the target's name.",
    multiple=True,
)
@_flag("alias", "A further name: ALIAS for the first model, or ALIAS=MODEL. Repeatable.", multiple=True)
@_flag("total-memory", "The budget for all loaded models. Default: 90% of what is free.", type=Size())
@_flag(
    "idle-seconds",
    f"Unload a model after this long. Default: {IDLE_SECONDS:g}, and never for a lone one.",
    type=float,
)
@_flag("allow-host", "A Host header to accept besides localhost. Repeatable.", multiple=True)
@_flag("allow-origin", "A web site whose pages may call the server. Repeatable.", multiple=True)
@_flag("max-tokens", "The longest answer, whatever a request asks for.", type=int)
@_flag("max-body-bytes", "The largest request. Default: 4MiB.", type=Size())
@_flag("store-bytes", "Memory for stored responses. Default: 256MiB. 0 stores none.", type=Size())
@_flag("store-seconds", "How long a response is stored. Default: 3600.", type=float)
@_flag("drain-seconds", "Time to finish requests at SIGTERM. Default: 25.", default=25.0)
@_flag("log-format", "Default: text.", type=click.Choice(["text", "json"]), default="text")
@_flag("log-level", "As `specdec --log-level`.", type=click.Choice(["debug", "info", "warning", "error"]))
@gather("load", ENGINE_FLAGS)
def serve(bundles: tuple[str, ...], load: dict[str, Any], **flags: Any) -> None:
    """Serve each BUNDLE through OpenAI's and Anthropic's APIs, with a page to try the first at /.

    A flag overrules its variable, and that overrules the file.
    """
    try:
        from specdec.server import ServerSettings, app, run, tls
        from specdec.server.catalog import read_catalog
        from specdec.server.models import Models
    except ModuleNotFoundError as error:
        raise SpecdecError(f"The server needs {error.name}. {extra_hint('serve')}") from error

    context, (host, port) = click.get_current_context(), (flags["host"], flags["port"])
    if (
        flags["log_level"]
        and context.find_root().get_parameter_source("log_level") is not ParameterSource.COMMANDLINE
    ):
        logging.getLogger("specdec").setLevel(flags["log_level"].upper())
    context.with_resource(servers_log(as_json=flags["log_format"] == "json"))
    check_number("--drain-seconds", flags["drain_seconds"], 0)
    check_number("--idle-seconds", flags["idle_seconds"], 0)
    check_number("--total-memory", flags["total_memory"], 1)
    if flags["tls_key"] and not flags["tls_cert"]:
        raise click.UsageError("--tls-key needs --tls-cert.")
    secure = tls.load_context(flags["tls_cert"], flags["tls_key"]) if flags["tls_cert"] else None
    keys, limits = _api_keys(context), ("max_tokens", "max_body_bytes", "store_bytes", "store_seconds")
    with run.bind(host, port) as listener:
        local, url = run.is_loopback(listener), run.url_of(listener, "https" if secure else "http")
        # Any web site can point its own name at 127.0.0.1. With no key, only the Host header shows that.
        hosts = (*LOCAL_NAMES, listener.getsockname()[0], *map(str.lower, (host, *flags["allow_host"])))
        settings = ServerSettings(
            api_keys=keys,
            allowed_hosts=hosts if flags["allow_host"] or (local and not keys) else None,
            allowed_origins=flags["allow_origin"],
            allow_no_key=flags["allow_no_key"],
            single_user=flags["single_user"],
            **{name: flags[name] for name in limits if flags[name] is not None},
        )
        if not local:
            settings.require_key(f"Whoever can reach {url}", "--allow-no-key, or set SPECDEC_ALLOW_NO_KEY=1")

        budget = flags["total_memory"]
        catalog = read_catalog(_listings(context, bundles, load), flags["alias"], budget, bool(budget))
        idle_seconds = flags["idle_seconds"]
        models = Models(
            catalog,
            lambda: read_catalog(
                _listings(context, bundles, load), flags["alias"], catalog.memory, bool(budget)
            ),
            (IDLE_SECONDS if len(catalog.sources) > 1 else math.inf)
            if idle_seconds is None
            else idle_seconds,
        )
        with contextlib.closing(models):
            models.load_first()
            ready = f"Serving {', '.join(models.sources)} at {url}"
            announce = logging.getLogger(__name__).info if flags["log_format"] == "json" else note
            run.serve(
                app.app_for(models, settings),
                listener,
                flags["drain_seconds"],
                lambda: announce(ready),
                secure,
            )


def _api_keys(context: click.Context) -> tuple[str, ...]:
    """click does not read their variable, since to it an empty key would silently mean none."""
    from specdec.server.settings import keys_from_environment

    keys: tuple[str, ...] = context.params["api_key"]
    is_typed = context.get_parameter_source("api_key") is ParameterSource.COMMANDLINE
    return keys if is_typed else keys_from_environment() or keys


def _listings(context: click.Context, bundles: tuple[str, ...], load: dict[str, Any]) -> "list[Listing]":
    """The models of the command line, and then those that the file has now."""
    from specdec.server.catalog import Listing

    path, names = context.params["config"], list(context.params["model_name"])
    found: list[Any] = [(bundle, None, (), {}) for bundle in bundles]
    found += ConfigFile(path, context).models() if path else []
    if not found:
        raise click.UsageError("Give a BUNDLE, or a --config file that names one.")
    if len(names) > (unnamed := sum(name is None for _, name, *_ in found)):
        raise click.UsageError(f"--model-name is given {len(names)} times, for {unnamed} bundle(s).")
    listings = []
    for bundle, name, aliases, own in found:
        name = names.pop(0) if name is None and names else name
        listings.append(Listing(find_bundle(bundle, load | own), name, aliases, load | own))
    return listings
