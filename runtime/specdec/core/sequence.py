"""One request in flight."""

import enum
import logging
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import replace
from typing import Protocol

from specdec.errors import ProviderError, SpecdecError
from specdec.kv_cache import Anonymous, Boundaries, Owner
from specdec.results import Chunk, Result, Stats, TokenLogprobs
from specdec.sampling.sampler import Sampler
from specdec.vision.prompt import PromptImages

log = logging.getLogger("specdec.scheduler")

Event = Chunk | Result | SpecdecError
"""A listener gets chunks, and then one result or one error."""


class State(enum.Enum):
    WAITING = enum.auto()
    """It has no blocks: it is in the queue, or has been preempted, or has ended."""
    PREFILLING = enum.auto()
    """It reads its prompt in chunks. After a preemption it reads its answer so far too."""
    DECODING = enum.auto()
    """Each round gives it at least one token."""


class TextSink(Protocol):
    """Turns tokens into text, and watches for stop strings."""

    @property
    def stopped(self) -> bool: ...

    def push(self, token: int) -> str: ...

    def flush(self, ends_turn: bool = False) -> str: ...


class Sequence:
    """A prompt, the tokens generated so far, and the listener that gets them.

    Whatever its text sink or its listener raises ends this request, and no other.
    """

    def __init__(
        self,
        prompt: Iterable[int],
        sampler: Sampler,
        text: TextSink,
        end_tokens: Collection[int],
        context_length: int,
        listener: Callable[[Event], None],
        arrival: float,
        message_ends: Iterable[int] = (),
        between_messages: Collection[int] | None = None,
        images: PromptImages | None = None,
        draft_images: PromptImages | None = None,
    ) -> None:
        self.tokens = list(prompt)
        """The prompt and what has been committed."""
        self.images = images
        self.draft_images = draft_images
        """The same images for a draft model that has an encoder of its own."""
        self.cache_tokens = images.keyed(self.tokens) if images else self.tokens
        """The same tokens as a cache knows them, where those of two images differ."""
        self.num_computed_tokens = 0
        """How many of them the target's cache holds."""
        self.state = State.WAITING
        self.sampler = sampler
        self.options = sampler.options
        key = self.options.cache_key
        self.owner: Owner = Anonymous(key) if self.options.anonymous else key
        """Whose cached blocks it may use, beside the public ones, and whose its own become."""
        self._boundaries = (
            Boundaries(list(self.cache_tokens), message_ends, between_messages)
            if self.options.anonymous
            else None
        )
        self.pins_prompt = False
        """Its prompt stays in the cache after it has ended."""
        self.end_tokens = () if self.options.ignore_eos else end_tokens
        self.prompt_length = len(self.tokens)
        most = context_length if self.options.max_tokens is None else self.options.max_tokens
        self.max_length = min(context_length, self.prompt_length + most)
        self.prompt_logprobs: list[TokenLogprobs] | None = (
            None if self.options.prompt_logprobs is None else []
        )
        """Those found so far, from the prompt's second token on."""
        self.arrival = arrival
        self.group: Hashable = object() if self.options.group is None else self.options.group
        """Slots are shared out fairly between groups."""
        self.stats = Stats(prompt_tokens=self.prompt_length)
        self.cancelled = False
        """Any thread may set this."""
        self.finish_reason: str | None = None
        self._text = text
        self._listener = listener
        self._error: SpecdecError | None = None
        self._pieces: list[str] = []
        self._origins: list[str] = []
        self._logprobs: list[TokenLogprobs] = []
        self._published = 0

    @property
    def boundaries(self) -> Boundaries | None:
        """If its owner is anonymous: how much of its prompt it may share."""
        return self._boundaries if isinstance(self.owner, Anonymous) else None

    @property
    def scoring(self) -> bool:
        """It still needs logits inside its prompt, for `prompt_logprobs`."""
        return self.prompt_logprobs is not None and len(self.prompt_logprobs) < self.prompt_length - 1

    @property
    def max_draft_depth(self) -> int:
        """After a longer draft, the target's own token could not be committed."""
        return self.max_length - len(self.tokens) - 1

    @property
    def reusable_tokens(self) -> list[int]:
        """The tokens to look up in the prefix cache, up to the first whose logits are needed."""
        tokens = self.cache_tokens
        return tokens[: len(self.prompt_logprobs or ()) + 1] if self.scoring else tokens

    def awaits_images(self) -> bool:
        """Whether an image that the cache lacks is still being encoded. If that fails, the request does."""
        if self.images is None:
            return False
        try:
            is_ready = self.images.is_ready(self.num_computed_tokens)
        except Exception as error:
            self.fail(for_caller(error))
            return True
        self.stats.image_seconds = self.images.seconds
        return not is_ready

    def append(self, token: int, origin: str, logprobs: TokenLogprobs | None) -> None:
        """Append one token, and check every way to stop."""
        self.tokens.append(token)
        if self.images:
            self.cache_tokens.append(token)
        self._origins.append(origin)
        if logprobs is not None:
            self._logprobs.append(logprobs)
        ended = token in self.end_tokens
        try:
            piece = "" if ended else self._text.push(token)
            if ended or self._text.stopped or len(self.tokens) >= self.max_length:
                piece += self._text.flush(ends_turn=ended)
                self.finish_reason = "stop" if ended or self._text.stopped else "length"
            self._pieces.append(piece)
        except BaseException as error:
            self.fail(for_caller(error))

    def publish(self, now: float, rejected: list[int]) -> None:
        """Hand the listener the tokens of this round."""
        start = self._published
        self._published = len(self._pieces)
        if not start:
            self.stats.time_to_first_token = now - self.arrival
        elif (elapsed := now - self.arrival - self.stats.time_to_first_token) > 0:
            self.stats.tokens_per_second = (self._published - 1) / elapsed
        pieces = self._pieces[start:]
        token_ids = self.tokens[self.prompt_length + start :]
        logprobs = None if self.options.logprobs is None else self._logprobs[start:]
        chunk = Chunk("".join(pieces), token_ids, self._origins[start:], pieces, rejected, logprobs)
        try:
            self._listener(chunk if start else replace(chunk, prompt_logprobs=self.prompt_logprobs))
        except BaseException as error:
            self.fail(for_caller(error))

    def has_ended(self, now: float) -> bool:
        """This is where a cancellation or a timeout takes effect."""
        timeout = self.options.timeout
        if self.finish_reason is None and self.cancelled:
            self.finish_reason = "cancelled"
        if self.finish_reason is None and timeout is not None and now - self.arrival >= timeout:
            self.finish_reason = "timeout"
        return self.finish_reason is not None

    def fail(self, error: SpecdecError) -> None:
        self.finish_reason = "error"
        self._error = self._error or error

    def conclude(self) -> None:
        """Hand the listener its last event: the result, or else an error."""
        try:
            for images in filter(None, (self.images, self.draft_images)):
                images.close()
            if self.sampler.grammar is not None:
                self.sampler.grammar.close()
            if self._error is None:
                return self._publish_result()
        except BaseException as error:
            self.fail(for_caller(error))
        assert self._error is not None
        try:
            self._listener(self._error)
        except BaseException:
            log.exception("A request could not be told of its error")

    def _publish_result(self) -> None:
        assert self.finish_reason is not None
        if self.finish_reason in ("cancelled", "timeout") and (held := self._text.flush()):
            self._pieces.append(held)
            self._listener(Chunk(held, []))
        logprobs = None if self.options.logprobs is None else self._logprobs
        token_ids = self.tokens[self.prompt_length :]
        result = Result("".join(self._pieces), token_ids, self.finish_reason, self.stats, logprobs)
        self._listener(replace(result, prompt_logprobs=self.prompt_logprobs))


def for_caller(error: BaseException) -> SpecdecError:
    """An error of its own for each caller, since raising one changes its traceback.

    It takes more than an `Exception` because a panic in a Rust library, such as the tokenizer, is none.
    """
    if isinstance(error, SpecdecError):
        copy = type(error)(*error.args)
    else:
        copy = ProviderError(f"Decoding failed with {type(error).__name__}: {error}. Please report this.")
    copy.__cause__ = error
    return copy
