"""A request in the engine's terms, whichever protocol brought it."""

import secrets
from dataclasses import dataclass, field

from specdec.options import Prompt, RequestOptions


@dataclass(frozen=True)
class GenerationRequest:
    """`n` choices for each prompt. Chat messages and tools are in the shapes that the library takes."""

    model: str | None
    prompts: list[Prompt]
    options: RequestOptions
    stream: bool = False
    n: int = 1
    id: str = field(default_factory=lambda: secrets.token_hex(12))

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n
