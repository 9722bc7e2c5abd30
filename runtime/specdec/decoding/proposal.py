"""Now `specdec.speculation.proposal`."""

from specdec.sampling.guess import Guess
from specdec.speculation.proposal import Drafter, Offer

__all__ = ["Drafter", "Guess", "Offer"]
