"""Prefixes that an operator keeps in the cache."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from specdec.errors import InvalidRequest
from specdec.files import read_jsonl
from specdec.options import Prompt

_CURE = 'Write one object a line, such as {"messages": [{"role": "system", "content": "Be brief."}]}.'


class Pin:
    """A prefix that is never evicted, until `release`. `Engine.pin_prefix` makes one."""

    def __init__(self, tokens: int, public: bool, release: Callable[[], None]) -> None:
        self.tokens = tokens
        """The length of the prefix."""
        self.public = public
        self._release = release

    def release(self) -> None:
        """Its memory may be used again. A public prefix is no longer found by any caller."""
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Prefix(NamedTuple):
    """One line of the file `public_prefixes`."""

    place: str
    """For messages: its line and its file."""
    prompt: Prompt
    options: dict[str, Any]


def read_prefixes(path: str | os.PathLike[str]) -> list[Prefix]:
    prefixes = []
    for number, entry in read_jsonl(path):
        place = f"Line {number} of {os.fspath(path)!r}"
        if isinstance(entry, InvalidRequest):
            raise InvalidRequest(f"In {os.fspath(path)!r}: {entry} {_CURE}")
        if not isinstance(entry, dict) or ("prompt" in entry) == ("messages" in entry):
            raise InvalidRequest(f'{place} needs either "prompt" or "messages". {_CURE}')
        if not isinstance(entry.get("messages", []), list):
            raise InvalidRequest(f'{place}: "messages" must be a list. {_CURE}')
        prefixes.append(Prefix(place, entry.pop("prompt" if "prompt" in entry else "messages"), entry))
    if not prefixes:
        raise InvalidRequest(f"{os.fspath(path)!r} is empty. {_CURE}")
    return prefixes


def as_opening(prompt: Prompt) -> Prompt:
    """A chat of system messages alone gets an empty user message, since many templates need one."""
    is_chat = isinstance(prompt, Sequence) and all(isinstance(message, Mapping) for message in prompt)
    messages: list[Any] = list(prompt) if is_chat else []
    if messages and all(message.get("role") in ("system", "developer") for message in messages):
        return [*messages, {"role": "user", "content": ""}]
    return prompt
