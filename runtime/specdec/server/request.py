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

    @property
    def may_reuse_a_guess(self) -> bool:
        """An anonymous raw prompt takes over any earlier one that it begins with, even a stranger's guess."""
        prompt = self.prompts[0]
        is_chat = isinstance(prompt, list) and any(isinstance(item, dict) for item in prompt[:1])
        return bool(self.options.get("anonymous")) and not is_chat
