"""What passes between the steps of a round."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from specdec.core.sequence import Sequence
from specdec.errors import SpecdecError
from specdec.kv_cache import SequenceInput
from specdec.model import Model, fitting
from specdec.results import TokenLogprobs
from specdec.sampling.distribution import Distribution
from specdec.sampling.draft_token import DraftToken

ROOT = -1
"""The parent of a draft's first tokens, which stands for the last token of the text."""


class Batch(NamedTuple):
    """The sequences of one pass."""

    target: Model
    decoding: list[Sequence]
    prefills: dict[Sequence, SequenceInput]
    """A chunk for each sequence that is still reading its prompt."""
    room: int
    """How many draft tokens the pass could score, for all sequences together."""
    token_room: int
    """How many more tokens it could hold, padding included."""
    alone: bool
    """Only one sequence is running, so nobody waits on what is done for it."""
    has_mask: Callable[[Sequence], bool]
    """Ask before each position but a sequence's first. False if its grammar is late there: see masks.py."""

    def share_out(self, wanted: dict[Sequence, int]) -> dict[Sequence, int]:
        """Cut these lengths of chains to what the pass and each sequence have room for."""
        target = self.target
        room = self.room
        token_room = self.token_room
        lengths = {}
        for served, (sequence, length) in enumerate(wanted.items()):
            fair_share = -(-room // (len(wanted) - served))
            length = min(length, fair_share, sequence.max_draft_depth, target.max_rollback)
            token_room += target.padded(1)
            lengths[sequence] = fitting(target, 1 + length, token_room) - 1
            room -= lengths[sequence]
            token_room -= target.padded(1 + lengths[sequence])
        return lengths


@dataclass(slots=True)
class Draft:
    """A tree of tokens that may follow one sequence. A chain has `parents[i] = i - 1`.

    A parent comes before its children. Siblings differ, and at most one of them was drawn at random.
    """

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    q: list[Distribution | None] = field(default_factory=list)
    """The exact distribution that each token was drawn from, or None for a point mass."""
    origins: list[str] = field(default_factory=list)

    @classmethod
    def chain(cls, line: list[DraftToken]) -> "Draft":
        return cls().extended(ROOT, line)

    def add(self, token: int, parent: int, origin: str, q: Distribution | None) -> int:
        """Add a node, and return its index."""
        self.tokens.append(token)
        self.parents.append(parent)
        self.q.append(q)
        self.origins.append(origin)
        return len(self.tokens) - 1

    def extended(self, leaf: int, line: list[DraftToken]) -> "Draft":
        """A copy in which a chain follows this leaf."""
        draft = Draft(list(self.tokens), list(self.parents), list(self.q), list(self.origins))
        for token, origin, q in line:
            leaf = draft.add(token, leaf, origin, q)
        return draft

    def children(self, node: int) -> dict[int, int]:
        """The node's children, by token."""
        return {self.tokens[child]: child for child, parent in enumerate(self.parents) if parent == node}

    def drawn(self, siblings: dict[int, int]) -> tuple[int, Distribution] | None:
        """The one of these that was drawn at random, and its q."""
        for token, node in siblings.items():
            if (q := self.q[node]) is not None:
                return token, q
        return None

    def line_after(self, node: int) -> list[DraftToken]:
        """The chain of first children that follows a node."""
        line = []
        for child in range(node + 1, len(self.tokens)):
            if self.parents[child] == node:
                line.append(DraftToken(self.tokens[child], self.origins[child], self.q[child]))
                node = child
        return line

    def trunk(self) -> list[DraftToken]:
        """The path that the draft starts with, which is its likeliest."""
        return self.line_after(ROOT)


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
    path: list[int] = field(default_factory=list)
    """The draft's nodes that were accepted. They are the first choices."""
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    """Of the prompt's tokens that follow those of the input, if the request wants them."""
    error: SpecdecError | None = None
    """What ends the request after these tokens."""

    @property
    def accepted(self) -> int:
        return len(self.path)


class Proposer(Protocol):
    """Speculation, as the round sees it."""

    def propose(self, batch: Batch) -> dict[Sequence, Draft]:
        """A draft for each decoding sequence. Its sampler may be left anywhere past its tokens."""

    def plans_to_draft_ahead(self, batch: Batch) -> bool:
        """Whether it is worth drafting on while the target verifies. It is asked once in a round."""

    def draft_ahead(self, batch: Batch) -> dict[Sequence, Draft]:
        """New drafts, which go on from the proposed ones as if the target would accept their trunks."""

    def on_pass(self, batch: Batch, seconds: float, overlapped: bool) -> None:
        """The target's pass took this long."""

    def on_verified(self, outcomes: list[Outcome]) -> None:
        """These have been committed."""

    def release(self, sequence: Sequence) -> None:
        """The sequence has ended, or has been preempted."""
