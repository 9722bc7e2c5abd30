"""What a request gives back."""

import struct
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

_PAIR = struct.Struct("=id")


@dataclass(frozen=True)
class TokenLogprobs:
    """The target's own log probabilities at one position, before penalties, masks and temperature."""

    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...]
    """(token id, log probability) of the likeliest tokens, as many as `logprobs` asked for."""

    def __post_init__(self) -> None:
        """Store `top` packed, in a ninth of the memory.

        Its name there is not private, or a serialiser that reads __dict__ would skip it without a word.
        """
        stored = vars(self)
        stored["packed_top"] = b"".join(_PAIR.pack(*pair) for pair in stored.pop("top"))

    if not TYPE_CHECKING:  # a type checker would then accept any attribute

        def __getattr__(self, name: str) -> tuple[tuple[int, float], ...]:
            if name != "top":
                raise AttributeError(f"TokenLogprobs has no attribute {name!r}")
            return tuple(_PAIR.iter_unpack(self.packed_top))


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """A JSON object, as text."""


@dataclass(frozen=True)
class ToolCallDelta:
    """A piece of the call at `index`. Only a call's first piece has its `id` and `name`."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""
    status: Literal["open", "finished", "broken"] = "open"
    """A call's last piece says how it ended. The arguments of a broken one never add up to JSON."""


@dataclass(frozen=True)
class TextDelta:
    """A piece of the reasoning or of the content."""

    kind: Literal["reasoning", "content"]
    text: str


@dataclass
class Stats:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """Prompt tokens that were in the target's cache already."""
    rounds: int = 0
    """Passes of the target that gave tokens. The last pass of the prefill is the first."""
    drafted: int = 0
    """Draft tokens verified, on all branches of the trees."""
    accepted: int = 0
    time_to_first_token: float = 0.0
    """Seconds, the wait in the queue included."""
    tokens_per_second: float = 0.0
    """From the first token to the last, so a draft model's prefill counts and the target's does not."""
    drafted_by: dict[str, int] = field(default_factory=dict)
    """Draft tokens by drafter: "draft", "head", "lookup", "prediction", "grammar"."""
    accepted_by: dict[str, int] = field(default_factory=dict)
    draft_lengths: dict[int, int] = field(default_factory=dict)
    """How many rounds verified each number of draft tokens."""
    overlapped_rounds: int = 0
    """Rounds in which the draft model ran beside the target."""
    preemptions: int = 0
    """How often the request gave way to others, for memory or for a fair share of the slots."""
    first_drafted_by: dict[str, int] = field(default_factory=dict)
    """By drafter: the rounds whose first draft token was its own."""
    first_accepted_by: dict[str, int] = field(default_factory=dict)
    accepted_prediction_tokens: int = 0
    """Tokens of the request's `prediction` that appear in the answer. Set when the request ends."""
    rejected_prediction_tokens: int = 0
    """The rest of its tokens."""
    image_seconds: float = 0.0
    """Of `time_to_first_token`, what the target's vision encoder took. 0 if the cache had every image."""


@dataclass(frozen=True)
class CacheMemory:
    """The bytes of an engine's KV caches, counted in the target's blocks."""

    capacity: int
    in_use: int
    """Held by running requests and by pins."""
    idle: int
    """Prefixes that are kept until their memory is needed."""


@dataclass(frozen=True)
class Chunk:
    """One round's share of a stream. `text` may lag behind `token_ids`, and may be empty."""

    text: str
    token_ids: list[int]
    origins: list[str] = field(default_factory=list)
    """For each token, the drafter that proposed it (such as "draft" or "lookup"), or why the target made it.

    That is "corrected" (in place of a rejected draft token), "bonus" (after the whole draft was accepted) or
    "target" (there was no draft).
    """
    pieces: list[str] = field(default_factory=list)
    """For each token, the text that it released. They join to `text`."""
    rejected: list[int] = field(default_factory=list)
    """The draft tokens that the round threw away, if they stood where its last token stands."""
    logprobs: list[TokenLogprobs] | None = None
    content: str = ""
    """What the chunk adds to `Result.content`."""
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprobs] | None = None
    """`Result.prompt_logprobs`, in the first chunk alone."""
    parts: list[TextDelta | ToolCallDelta] = field(default_factory=list)
    """`content`, `reasoning` and `tool_calls` once more, in the order that the model wrote them."""


@dataclass(frozen=True)
class Result:
    text: str
    token_ids: list[int]
    finish_reason: str
    """One of "stop", "length", "cancelled" or "timeout". More may come."""
    stats: Stats
    logprobs: list[TokenLogprobs] | None = None
    content: str = ""
    """The answer without reasoning and tool calls. For a prompt that is no chat, all of `text`."""
    reasoning: str = ""
    reasoning_tokens: int = 0
    """How many of `token_ids` went into reasoning, its markers included."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    """The calls that the model finished."""
    prompt_logprobs: list[TokenLogprobs] | None = None
    """For each token of the prompt but the first, which nothing predicts."""
    broken_call: ToolCall | None = None
    """A call that was malformed or cut short, with the start of its arguments. Its text is in `content`."""
    stop_string: str | None = None
    """The entry of `stop` that ended the text."""

    def as_message(self) -> dict[str, Any]:
        """The assistant's turn, to append to the chat."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {k: v for k, v in optional.items() if v}
