"""From a caller's prompt and options to a sequence that is ready to run. All bad input stops here."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from specdec.bundle import Manifest
from specdec.chat.templates import ChatPrompt
from specdec.core.sequence import Event, Sequence
from specdec.engine.instructions import with_instruction_apart, with_schema
from specdec.engine.parts import with_parts
from specdec.engine.replies import ReplyPlanner
from specdec.errors import ContextOverflow, InvalidRequest
from specdec.grammar.compiler import Grammars
from specdec.grammar.constraints import Vocabulary
from specdec.options import Options, Prompt, RequestOptions
from specdec.results import Chunk, Result
from specdec.sampling.sampler import Sampler
from specdec.speculation.drafters import DRAFTERS
from specdec.tokenizer import TextStream, Tokenizer
from specdec.tokenizer.prediction import Overlap, Prediction
from specdec.tokenizer.spelling import Speller

MAX_PROMPT_CHARACTERS = 8 << 20
"""Whatever the context, so that tokenising never takes long."""


class Tokenized(NamedTuple):
    ids: list[int]
    chat: ChatPrompt | None = None
    message_ends: Collection[int] = ()
    between_messages: Collection[int] | None = None
    """This and `message_ends` are found only for an anonymous caller's chat."""


class RequestValidator:
    """Checks a request and turns it into a `Sequence`, on the caller's thread."""

    def __init__(
        self, manifest: Manifest, tokenizer: Tokenizer, context_length: int, drafters: Collection[str]
    ) -> None:
        self._manifest, self._tokenizer, self._context_length = manifest, tokenizer, context_length
        self._drafters, self._speller = drafters, Speller(tokenizer)
        self._vocab_size = manifest.target.vocab_size
        self._end_tokens = frozenset(manifest.end_tokens)
        self._grammars = Grammars(tokenizer, self._vocab_size, manifest.end_tokens)
        self._replies = ReplyPlanner(
            self._grammars, Vocabulary(self._speller, self._vocab_size, self._end_tokens)
        )

    def options(self, given: RequestOptions) -> Options:
        options = Options.resolve(given, self._manifest.sampling)
        if options.speculate not in ("auto", "off", *DRAFTERS):
            known = ", ".join(sorted(DRAFTERS))
            raise InvalidRequest(f"speculate must be auto, off, {known}, not {options.speculate!r:.40}.")
        if options.speculate not in ("auto", "off", *self._drafters):
            missing = "draft model" if options.speculate == "draft" else options.speculate
            raise InvalidRequest(
                f'The bundle has no {missing}. Use speculate="auto", or export with --draft.'
            )
        if options.speculate == "prediction" and options.prediction is None:
            raise InvalidRequest('speculate="prediction" needs a prediction. Give one, or use "auto".')
        state = self._manifest.target.variants[0].cache.state
        if state and (options.draft_tokens or 0) > state.window:
            raise InvalidRequest(
                f"draft_tokens is {options.draft_tokens}, but this model's recurrent layers can take back "
                f"only {state.window} draft tokens. Lower it, or leave it out."
            )
        self._check_ids(list(options.logit_bias or ()), "logit_bias")
        return options

    def tokenize(self, prompt: Prompt, options: Options, bounded: bool = False) -> Tokenized:
        """With `bounded` the prompt is to run. One that cannot fit is then refused before it is read."""
        items: Any = prompt.tolist() if isinstance(prompt, np.ndarray) and prompt.ndim == 1 else prompt
        if not isinstance(items, str | list | tuple):
            raise InvalidRequest(
                f"A prompt is a string, or a list of chat messages or token ids, not {type(items).__name__}."
            )
        is_chat = bool(items) and isinstance(items[0], Mapping)
        if not is_chat and (options.tools or options.template_args):
            raise InvalidRequest("tools and template_args need a chat template. Give the prompt as messages.")
        if not is_chat and (
            options.continue_final_message or {options.reasoning_effort, options.reasoning_budget} != {None}
        ):
            raise InvalidRequest(
                "reasoning_effort, reasoning_budget and continue_final_message need a chat template. "
                "Give the prompt as messages."
            )
        if not is_chat and not isinstance(items, str):
            if bounded:
                self._check_length(len(items))
            self._check_ids(items, "The prompt")
            return Tokenized([int(token) for token in items])
        if isinstance(items, str):
            if bounded:
                self._check_characters(len(items))
            return Tokenized(self._tokenizer.encode(items))
        items = with_schema(items, options)
        arguments = dict(options.template_args or {})
        if options.continue_final_message:
            arguments["continue_final_message"] = True
        chat = self._tokenizer.chat_prompt(items, options.tools, arguments, options.reasoning_effort)
        if options.continue_final_message and options.json_schema is not None:
            _check_no_json_begun(chat)
        if bounded:
            self._check_characters(len(chat.text.plain))
        # Only a prompt that will run needs its boundaries, and each token's place takes much memory.
        if not (options.anonymous and bounded):
            return Tokenized(self._tokenizer.encode_marked(chat.text), chat)
        ids, message_ends, between = self._tokenizer.encode_bounded(with_instruction_apart(chat, options))
        return Tokenized(ids, chat, message_ends, between)

    def checked(self, prompt: Prompt, options: Options) -> Tokenized:
        is_empty = isinstance(prompt, str) and not prompt
        tokenized = Tokenized([]) if is_empty else self.tokenize(prompt, options, bounded=True)
        if not (ids := tokenized.ids):
            raise InvalidRequest("The prompt is empty. Give some text, a message or a token id.")
        self._check_length(len(ids))
        if max(ids) >= self._vocab_size:  # a tokenizer may know more tokens than its model
            self._check_ids(ids, "The prompt")
        return tokenized

    def sequence(
        self, prompt: Tokenized, options: Options, listener: Callable[[Event], None], arrival: float
    ) -> Sequence:
        ids = prompt.ids
        if options.prediction:
            prediction = Prediction(options.prediction, self._speller)
            options = replace(options, predicted=prediction)
            listener = partial(_count_predicted, Overlap(prediction), len(prediction.ids), listener)
        grammar, parser = self._replies.plan(prompt.chat, options)
        sampler = Sampler(options, ids, self._vocab_size, grammar, end_tokens=self._end_tokens)
        text = TextStream(self._tokenizer, ids, options.stop, parser)
        listener = partial(with_parts, parser, text, self._replies.checked(options, listener))
        return Sequence(
            ids,
            sampler,
            text,
            self._end_tokens,
            self._context_length,
            listener,
            arrival,
            prompt.message_ends,
            prompt.between_messages,
        )

    def close(self) -> None:
        self._grammars.close()

    def _check_characters(self, count: int) -> None:
        if count > self._context_length:
            limit = min(MAX_PROMPT_CHARACTERS, self._context_length * self._tokenizer.max_token_length)
            if count > limit:
                raise ContextOverflow(
                    f"The prompt has {count} characters, and a context of {self._context_length} tokens "
                    f"takes {limit} at most. Shorten it."
                )

    def _check_length(self, length: int) -> None:
        if length >= self._context_length:
            cure = " or raise max_context" * (self._context_length < self._manifest.target.context_length)
            raise ContextOverflow(
                f"The prompt has {length} tokens, too many for a context of {self._context_length}. "
                f"Shorten it{cure}."
            )

    def _check_ids(self, ids: Any, where: str) -> None:
        for token in ids:
            if isinstance(token, bool) or not isinstance(token, Integral):
                raise InvalidRequest(f"{where} holds {token!r:.40}. A token id is a whole number.")
            if not 0 <= int(token) < self._vocab_size:
                shown = f"the id {token}" if int(token).bit_length() <= 64 else "a huge id"
                raise InvalidRequest(
                    f"{where} holds {shown}. Token ids run from 0 to {self._vocab_size - 1}."
                )


def _check_no_json_begun(chat: ChatPrompt) -> None:
    """A schema's grammar writes a whole value, so after a "{" the message would be no JSON."""
    unclosed = sum(map(chat.begun.count, "{[")) - sum(map(chat.begun.count, "}]"))
    if unclosed > 0 and chat.reasoning_state != "open":
        raise InvalidRequest(
            "The last message has begun JSON, and json_schema can only write a whole value. "
            "Leave that beginning out."
        )


def _count_predicted(overlap: Overlap, total: int, listener: Callable[[Event], None], event: Event) -> None:
    """Pass an event on, and tell the result how many of the prediction's `total` tokens appeared."""
    if isinstance(event, Chunk):
        overlap.extend(event.token_ids)
    elif isinstance(event, Result):
        event.stats.accepted_prediction_tokens = accepted = overlap.count()
        event.stats.rejected_prediction_tokens = total - accepted
    listener(event)
