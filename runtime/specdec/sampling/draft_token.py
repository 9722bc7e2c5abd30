"""A draft token, with what rejection sampling needs to know of it."""

from typing import NamedTuple

from specdec.sampling.distribution import Distribution


class DraftToken(NamedTuple):
    """A token that a drafter proposed and the target has yet to verify."""

    token: int
    origin: str
    """The name of its drafter."""
    q: Distribution | None = None
    """The exact distribution that the token was drawn from, or None if it was chosen without a draw."""
