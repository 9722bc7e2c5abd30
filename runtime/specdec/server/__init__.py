"""An HTTP server with OpenAI's and Anthropic's APIs: a thin user of `Engine`. It needs the extra `serve`."""

from specdec.server.app import create_app
from specdec.server.settings import ServerSettings

__all__ = ["ServerSettings", "create_app"]
