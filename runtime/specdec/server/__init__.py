"""An HTTP server with OpenAI's and Anthropic's APIs: a thin user of `Engine`. It needs the extra `serve`."""

from specdec.installing import extra_hint

try:
    from specdec.server.app import create_app
    from specdec.server.settings import ServerSettings
except ModuleNotFoundError as error:
    error.add_note(extra_hint("serve"))
    raise

__all__ = ["ServerSettings", "create_app"]
