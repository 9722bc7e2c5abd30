"""A request in the engine's terms, whichever protocol brought it."""

import secrets
from dataclasses import dataclass

from specdec.options import Prompt, RequestOptions

AFFINITY = "specdec.affinity"
"""Where a request's ASGI scope holds the tag by which it was sent to this replica, if there are several."""
TAG_LENGTH = 8
ID_LENGTH = 32


def new_id(tag: str | None = None) -> str:
    """For a reply. It begins with the `tag`, so that a request that names it finds the same replica."""
    return (tag or secrets.token_hex(TAG_LENGTH // 2)) + secrets.token_hex((ID_LENGTH - TAG_LENGTH) // 2)


@dataclass(frozen=True)
class GenerationRequest:
    """`n` choices for each prompt. Chat messages and tools are in the shapes that the library takes."""

    prompts: list[Prompt]
    options: RequestOptions
    stream: bool = False
    n: int = 1

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n

    @property
    def may_reuse_a_guess(self) -> bool:
        """An anonymous raw prompt takes over any earlier one that it begins with, even a stranger's guess."""
        prompt = self.prompts[0]
        is_chat = isinstance(prompt, list) and any(isinstance(item, dict) for item in prompt[:1])
        has_parts = is_chat or self.options.get("suffix") is not None
        return bool(self.options.get("anonymous")) and not has_parts
