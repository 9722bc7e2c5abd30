"""What an operator decides about a server, and the limits that are fixed."""

import os
import re
from dataclasses import dataclass, field

from specdec.declaration import check_number
from specdec.errors import InvalidRequest

KEYS_VARIABLE = "SPECDEC_API_KEY"

MAX_NESTING = 64
"""Levels of JSON in a body. Templates and schema compilers recurse on what they are given."""
MAX_CHOICES = 128
"""`n` times the number of prompts."""
MAX_TOOLS = 128
MAX_DETOKENIZED = 1 << 18
"""Ids in one request. Two bytes of a body can stand for a token of a hundred."""
HEADER_SECONDS = 10.0
"""For a request's headers to arrive, from the connection's start or the previous response."""
BODY_SECONDS = 60.0
"""For a body to arrive. A stalled upload holds memory, and would hold up a drain."""
READ_SECONDS = 60.0
"""For a client to take some more of a response that is waiting for it."""
MAX_UNREAD_BYTES = 2 << 20
"""Of a stream's events that wait for the client, besides those in the socket's buffers."""
MAX_UPLOAD_BYTES = 128 << 20
"""Of all the bodies that are still arriving, besides room for one of `max_body_bytes`."""
MAX_IMAGE_DATA = 36 << 20
"""The base64 that a chat may have beyond `max_body_bytes`, where a model takes images."""
MAX_CONNECTIONS = 4096
"""Fewer if the process may not open so many files."""


@dataclass(frozen=True)
class ServerSettings:
    model_name: str | None = None
    """The name that requests must give as `model`. By default, the target's own."""
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    """A request must bring one of them. Requests with different keys share nothing."""
    max_body_bytes: int = 4 << 20
    allowed_hosts: tuple[str, ...] | None = None
    """The names that a Host header may give. None allows any."""
    allowed_origins: tuple[str, ...] = ()
    """The web sites whose pages may call the server, as in "https://example.com". "*" allows any."""
    allow_no_key: bool = False
    """With no key, answer other machines and any web site too."""
    single_user: bool = False
    """All the requests of one API key that name no caller are one person's."""
    aliases: tuple[str, ...] = ()
    """Further names of the model."""
    max_tokens: int | None = None
    """The longest answer, whatever a request asks for."""
    store_bytes: int = 256 << 20
    store_seconds: float = 3600
    """The memory for stored responses, and how long each is kept. With either at 0, none is."""

    def __post_init__(self) -> None:
        check_number("max_body_bytes", self.max_body_bytes, 1, whole=True, required=True)
        check_number("max_tokens", self.max_tokens, 1, whole=True)
        check_number("store_bytes", self.store_bytes, 0, whole=True, required=True)
        check_number("store_seconds", self.store_seconds, 0, required=True)
        if isinstance(self.aliases, str):
            raise InvalidRequest("aliases is a string. Give a tuple of names.")
        if self.model_name == "":
            raise InvalidRequest("The model name is empty. Give a name, or leave the option out.")
        for origin in self.allowed_origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*A-Z]+", origin):
                raise InvalidRequest(
                    f"{origin!r:.80} is no origin that a browser would send. "
                    "Give one like https://example.com:8443, in lower case and with no path, or *."
                )
        if isinstance(self.api_keys, str):  # each of its letters would be a key
            raise InvalidRequest("api_keys is a string. Give a tuple of keys.")
        if not all(re.fullmatch("[!-~]+", key) for key in self.api_keys):
            raise InvalidRequest(
                "An API key is empty or cannot go in a header. Use visible ASCII characters, with no spaces."
            )
        if "*" in self.allowed_origins:
            self.require_key("Any web page that is opened here")

    def require_key(self, who: str, opt_out: str = "--allow-no-key") -> None:
        """Refuse to be open to `who` by accident."""
        if not (self.api_keys or self.allow_no_key):
            raise InvalidRequest(
                f"{who} could use the model, since the server has no API key. Set {KEYS_VARIABLE}. "
                f"If something else keeps strangers out, give {opt_out}."
            )


def keys_from_environment() -> tuple[str, ...]:
    """White space separates several. A variable that is set but blank gives a key that is then refused."""
    text = os.environ.get(KEYS_VARIABLE)
    return () if text is None else tuple(text.split() or [""])
