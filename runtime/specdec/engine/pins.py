"""Prefixes that an operator keeps in the cache."""

from collections.abc import Callable
from typing import Self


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
