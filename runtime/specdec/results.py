"""What a request gives back."""

from dataclasses import dataclass, field
from typing import NamedTuple


class TokenLogprobs(NamedTuple):
    """The target's own log probabilities at one position, before penalties, masks and temperature."""

    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...]
    """(token id, log probability) of the likeliest tokens, as many as `logprobs` asked for."""


@dataclass
class Stats:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """Prompt tokens that were in the target's cache already."""
    rounds: int = 0
    """Passes of the target that gave tokens. The last pass of the prefill is the first."""
    drafted: int = 0
    """Guesses verified, alternatives included."""
    accepted: int = 0
    time_to_first_token: float = 0.0
    """Seconds, the wait in the queue included."""
    tokens_per_second: float = 0.0
    """From the first token to the last, so a draft model's prefill counts and the target's does not."""
    drafted_by: dict[str, int] = field(default_factory=dict)
    """Guesses by drafter: "draft", "lookup", "grammar"."""
    accepted_by: dict[str, int] = field(default_factory=dict)
    draft_lengths: dict[int, int] = field(default_factory=dict)
    """How many rounds verified each number of guesses."""
    overlapped_rounds: int = 0
    """Rounds in which the draft model ran beside the target."""
    preemptions: int = 0
    """How often the request gave way to others, for memory or for a fair share of the slots."""


@dataclass(frozen=True)
class Chunk:
    """One round's share of a stream. `text` may lag behind `token_ids`, and may be empty."""

    text: str
    token_ids: list[int]
    origins: list[str] = field(default_factory=list)
    """For each token: the drafter whose guess was accepted ("draft", "lookup", "grammar"), or
    "corrected" (in place of a rejected guess), "bonus" (after a full acceptance), "target" (no guesses)."""
    pieces: list[str] = field(default_factory=list)
    """For each token, the text that it released. They join to `text`."""
    rejected: list[int] = field(default_factory=list)
    """The guesses that the round threw away, if they stood where its last token stands."""
    logprobs: list[TokenLogprobs] | None = None


@dataclass(frozen=True)
class Result:
    text: str
    token_ids: list[int]
    finish_reason: str
    """One of "stop", "length", "cancelled" or "timeout". More may come."""
    stats: Stats
    logprobs: list[TokenLogprobs] | None = None
