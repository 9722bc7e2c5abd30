"""A request in the engine's terms, whichever protocol brought it."""

import secrets
from dataclasses import dataclass, field

from specdec.options import Prompt, RequestOptions
from specdec.server.schema import RequestBody
from specdec.server.tool_calls import Toolbox


@dataclass(frozen=True)
class GenerationRequest:
    """A parsed request: `body.n` choices for each prompt."""

    body: RequestBody
    prompts: list[Prompt]
    options: RequestOptions
    toolbox: Toolbox | None = None
    """The tools whose calls to look for in the text."""
    id: str = field(default_factory=lambda: secrets.token_hex(12))

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.body.n
