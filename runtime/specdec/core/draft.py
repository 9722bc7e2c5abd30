"""What passes between the steps of a round."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from specdec.core.sequence import Sequence
from specdec.errors import SpecdecError
from specdec.kv_cache import SequenceInput
from specdec.model import Alternative
from specdec.results import TokenLogprobs
from specdec.sampling.draft_token import DraftToken


class Batch(NamedTuple):
    """The sequences of one pass."""

    decoding: list[Sequence]
    prefills: dict[Sequence, SequenceInput]
    """A chunk for each sequence that is still reading its prompt."""
    room: int
    """How many draft tokens the pass could score, for all sequences together."""
    alone: bool
    """Only one sequence is running, so nobody waits on what is done for it."""
    has_mask: Callable[[Sequence], bool]
    """Ask before each position but a sequence's first. False if its grammar is late there: see masks.py."""


@dataclass(slots=True)
class Draft:
    """The tokens that may follow one sequence."""

    tokens: list[DraftToken] = field(default_factory=list)
    alternatives: dict[Alternative, str] = field(default_factory=dict)
    """Second draft tokens for some positions, with their origins. Nothing is drafted after one."""


class Choice(NamedTuple):
    """The target's token at one position."""

    token: int
    probability: float
    origin: str
    logprobs: TokenLogprobs | None


@dataclass(slots=True)
class Outcome:
    """What a pass made of one sequence's input."""

    sequence: Sequence
    draft: Draft
    input: SequenceInput
    choices: list[Choice] = field(default_factory=list)
    """The new tokens. None come of a chunk in the middle of a prefill."""
    accepted: int = 0
    """How many of the first choices are the draft's tokens."""
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    """Of the prompt's tokens that follow those of the input, if the request wants them."""
    error: SpecdecError | None = None
    """What ends the request after these tokens."""


class Proposer(Protocol):
    """Speculation, as the round sees it."""

    def propose(self, batch: Batch) -> dict[Sequence, Draft]:
        """A draft for each decoding sequence. Its sampler may be left anywhere past its tokens."""

    def plans_to_draft_ahead(self, batch: Batch) -> bool:
        """Whether it is worth drafting on while the target verifies. It is asked once in a round."""

    def draft_ahead(self, batch: Batch) -> dict[Sequence, Draft]:
        """New drafts, which go on from the proposed ones as if the target were going to accept those."""

    def on_pass(self, batch: Batch, seconds: float, overlapped: bool) -> None:
        """The target's pass took this long."""

    def on_verified(self, outcomes: list[Outcome]) -> None:
        """These have been committed."""

    def release(self, sequence: Sequence) -> None:
        """The sequence has ended, or has been preempted."""
