"""What an operator decides about a server, and the limits that are fixed."""

import re
from dataclasses import dataclass, field

from specdec.declaration import check_number
from specdec.errors import InvalidRequest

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
MAX_CONNECTIONS = 4096
"""Fewer if the process may not open so many files."""


@dataclass(frozen=True)
class ServerSettings:
    model_name: str | None = None
    """The name that requests must give as `model`. By default, the target's own."""
    api_key: str | None = field(default=None, repr=False)
    max_body_bytes: int = 4 << 20
    allowed_hosts: tuple[str, ...] | None = None
    """The names that a Host header may give. None allows any."""
    allowed_origins: tuple[str, ...] = ()
    """The web sites whose pages may call the server, as in "https://example.com". "*" allows any."""

    def __post_init__(self) -> None:
        check_number("max_body_bytes", self.max_body_bytes, 1, whole=True, required=True)
        if self.model_name == "":
            raise InvalidRequest("The model name is empty. Give a name, or leave the option out.")
        for origin in self.allowed_origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*A-Z]+", origin):
                raise InvalidRequest(
                    f"{origin!r:.80} is no origin that a browser would send. "
                    "Give one like https://example.com:8443, in lower case and with no path, or *."
                )
        key = self.api_key
        if key is not None and not (key and all("!" <= character <= "~" for character in key)):
            raise InvalidRequest(
                "The API key is empty or cannot go in a header. Use visible ASCII characters, with no spaces."
            )
