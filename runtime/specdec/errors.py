"""Every error that specdec raises. A message names the cause and the cure."""

from collections.abc import Sequence
from typing import Any


class SpecdecError(Exception):
    """The base of all errors below."""

    results: Sequence[Any] = ()
    """From `generate_batch`, once its prompts have run: each one's `Result`, or else its own error."""


class InvalidRequest(SpecdecError):
    """A prompt or an option that cannot be served as given."""


class ContextOverflow(InvalidRequest):
    """The prompt leaves no room to generate."""

    prompt_tokens: int = 0
    """How many it has, or has at least."""
    context_length: int = 0


class InvalidAnswer(SpecdecError):
    """The model finished an answer or a tool call that does not meet its schema."""

    text: str = ""
    """All that the model wrote."""


class Overloaded(SpecdecError):
    """The queue or the cache's memory budget is full."""


class BundleError(SpecdecError):
    """A bundle is missing or damaged, or cannot be made."""


class ProviderError(SpecdecError):
    """An execution provider cannot load or run a model."""
