"""A drafted token, with what rejection sampling needs to know of it."""

from typing import NamedTuple

from specdec.sampling.distribution import Distribution


class DraftToken(NamedTuple):
    token: int
    origin: str
    """The name of its drafter."""
    q: Distribution | None = None
    """The very distribution that the token was drawn from. None for a point mass."""
