"""From a caller's prompt and options to a sequence that is ready to run. All bad input stops here."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property, partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from specdec.bundle import Manifest
from specdec.chat.templates import ChatPrompt
from specdec.core.sequence import Event, Sequence
from specdec.engine.edits import Edit, Edits
from specdec.engine.instructions import with_instruction_apart, with_schema
from specdec.engine.parts import with_parts
from specdec.engine.replies import ReplyPlanner
from specdec.engine.sight import Sight
from specdec.engine.streams import Listener
from specdec.errors import ContextOverflow, InvalidRequest
from specdec.grammar.compiler import Grammars
from specdec.grammar.constraints import Vocabulary
from specdec.grammar.healing import Beginning, tokens_to_take_back
from specdec.options import Options, Prompt, RequestOptions
from specdec.results import Chunk, Result
from specdec.sampling.sampler import Sampler
from specdec.speculation.drafters import DRAFTERS
from specdec.speculation.drafters.history import tenant_of
from specdec.tokenizer import TextStream, Tokenizer
from specdec.tokenizer.infill import Infill
from specdec.tokenizer.prediction import Overlap, Prediction
from specdec.tokenizer.spelling import Speller
from specdec.vision.reader import PlacedTile

MAX_PROMPT_CHARACTERS = 8 << 20
"""Whatever the context, so that tokenising never takes long."""


class Tokenized(NamedTuple):
    ids: list[int]
    chat: ChatPrompt | None = None
    message_ends: Collection[int] = ()
    between_messages: Collection[int] | None = None
    """This and `message_ends` are found only for an anonymous caller's chat or file."""
    taken_back: bytes = b""
    """The end of the prompt, which token healing has left out of `ids`."""
    prefix: str | None = None
    """The prompt's text, if the model is to fill in the middle."""
    tiles: tuple[PlacedTile, ...] = ()
    """Those of a chat's images."""


class RequestValidator:
    """Checks a request and turns it into a `Sequence`, on the caller's thread."""

    def __init__(
        self,
        manifest: Manifest,
        tokenizer: Tokenizer,
        context_length: int,
        drafters: Collection[str],
        sight: Sight | None = None,
    ) -> None:
        self._sight = sight or Sight()
        self._manifest, self._tokenizer, self._context_length = manifest, tokenizer, context_length
        self._drafters, self._speller = drafters, Speller(tokenizer)
        self._vocab_size = manifest.target.vocab_size
        self._end_tokens = frozenset(manifest.end_tokens)
        self._grammars = Grammars(tokenizer, self._vocab_size, manifest.end_tokens)
        self._vocabulary = Vocabulary(self._speller, self._vocab_size, self._end_tokens)
        self._replies = ReplyPlanner(self._grammars, self._vocabulary)
        self._edits = Edits()

    @cached_property
    def infill(self) -> Infill | None:
        return Infill.of(self._tokenizer)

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
        if not isinstance(items, str) and (options.suffix is not None or options.token_healing):
            raise InvalidRequest("suffix and token_healing are for text. Give the prompt as a string.")
        if not is_chat and not isinstance(items, str):
            if bounded:
                self._check_length(len(items))
            self._check_ids(items, "The prompt")
            return Tokenized([int(token) for token in items])
        if isinstance(items, str):
            if bounded:
                files = (text for file in options.context_files or () for text in file.values())
                self._check_characters(sum(map(len, (items, options.suffix or "", *files))))
            return self._tokenize_text(items, options)
        return self._tokenize_chat(items, options, bounded)

    def _tokenize_chat(self, messages: Any, options: Options, bounded: bool) -> Tokenized:
        messages = with_schema(messages, options)
        arguments = dict(options.template_args or {})
        if options.continue_final_message:
            arguments["continue_final_message"] = True
        shown = options.tools and [tool for tool in options.tools if not _is_deferred(tool)]
        reader = self._sight.reader()
        chat = self._tokenizer.chat_prompt(
            messages,
            shown or options.tools,
            arguments,
            options.reasoning_effort,
            reader or self._sight.why_blind,
        )
        if options.continue_final_message and options.json_schema is not None:
            _check_no_json_begun(chat)
        # A server lets such a model's requests be larger, for the sake of their images alone.
        if bounded or (reader and len(chat.text.plain) > MAX_PROMPT_CHARACTERS):
            self._check_characters(len(chat.text.plain))
        # Only a prompt that will run needs its boundaries, and each token's place takes much memory.
        if options.anonymous and bounded:
            ids, message_ends, between = self._tokenizer.encode_bounded(with_instruction_apart(chat, options))
            tokenized = Tokenized(ids, chat, message_ends, between)
        else:
            tokenized = Tokenized(self._tokenizer.encode_marked(chat.text), chat)
        if not (reader and chat.images):
            return tokenized
        if options.prompt_logprobs is not None:
            raise InvalidRequest("An image's tokens have no probabilities. Leave prompt_logprobs out.")
        image_token = self._tokenizer.backend.token_to_id(reader.token)
        return tokenized._replace(tiles=reader.place(chat.images, tokenized.ids, image_token))

    def _tokenize_text(self, text: str, options: Options) -> Tokenized:
        if options.suffix is None:
            tokenized = Tokenized(self._tokenizer.encode(text))
        elif self.infill is None:
            raise InvalidRequest(
                "This model's tokenizer has no markers for fill-in-the-middle, so it cannot honour suffix. "
                "Leave that out, or use a code model."
            )
        else:  # between strangers, each file counts as a message, and so do the prefix and the suffix
            ids, parts = self.infill.prompt(text, options.suffix, options.context_files or ())
            tokenized = Tokenized(ids, None, parts, parts, prefix=text)
        heals = options.token_healing
        if heals is None:
            heals = options.suffix is not None and not options.has_grammar
        ids = tokenized.ids
        if not heals or max(ids, default=0) >= self._vocab_size:
            return tokenized
        kept = len(ids) - tokens_to_take_back(self._vocabulary, ids, keep=1)
        return tokenized._replace(
            ids=ids[:kept], taken_back=b"".join(map(self._tokenizer.token_bytes, ids[kept:]))
        )

    def checked(self, prompt: Prompt, options: Options) -> Tokenized:
        is_empty = isinstance(prompt, str) and not prompt and options.suffix is None
        tokenized = Tokenized([]) if is_empty else self.tokenize(prompt, options, bounded=True)
        if not (ids := tokenized.ids):
            raise InvalidRequest("The prompt is empty. Give some text, a message or a token id.")
        self._check_length(len(ids))
        if max(ids) >= self._vocab_size:  # a tokenizer may know more tokens than its model
            self._check_ids(ids, "The prompt")
        return tokenized

    def sequence(self, prompt: Tokenized, options: Options, listener: Listener, arrival: float) -> Sequence:
        ids, end_tokens = prompt.ids, self._end_tokens
        options, listener = self._with_prediction(prompt, options, listener)
        grammar, parser = self._replies.plan(prompt.chat, options)
        if prompt.taken_back:
            grammar = Beginning(self._vocabulary, prompt.taken_back)
        if prompt.prefix is not None and self.infill:
            end_tokens |= {token for token in self.infill.end_tokens if token < self._vocab_size}
        sampler = Sampler(options, ids, self._vocab_size, grammar, end_tokens=end_tokens)
        text = TextStream(self._tokenizer, ids, options.stop, parser, prompt.taken_back)
        listener = partial(with_parts, parser, text, self._replies.checked(options, listener))
        return Sequence(
            ids,
            sampler,
            text,
            end_tokens,
            self._context_length,
            listener,
            arrival,
            prompt.message_ends,
            prompt.between_messages,
            *self._sight.images(prompt.tiles),
        )

    def _with_prediction(
        self, prompt: Tokenized, options: Options, listener: Listener
    ) -> tuple[Options, Listener]:
        """The request's own prediction, or else the one that its caller's last edit gives."""
        repeated, expected = prompt.taken_back.decode(errors="ignore"), ""
        if prompt.prefix is not None and (caller := tenant_of(options)):
            edit, expected = self._edits.record(caller, prompt.prefix, options.suffix or "")
            listener = partial(_keep_answer, edit, listener)
        if options.prediction:
            prediction = Prediction(repeated + options.prediction, self._speller)
            listener = partial(_count_predicted, Overlap(prediction), len(prediction.ids), listener)
        elif expected:
            prediction = Prediction(repeated + expected, self._speller, is_sure=True)
        else:
            return options, listener
        return replace(options, predicted=prediction), listener

    def close(self) -> None:
        self._grammars.close()

    def _check_characters(self, count: int) -> None:
        if count > self._context_length:
            limit = min(MAX_PROMPT_CHARACTERS, self._context_length * self._tokenizer.max_token_length)
            if count > limit:
                raise self._overflow(
                    f"The prompt has {count} characters, and a context of {self._context_length} tokens "
                    f"takes {limit} at most. Shorten it.",
                    count * self._context_length // limit,
                )

    def _check_length(self, length: int) -> None:
        if length >= self._context_length:
            cure = " or raise max_context" * (self._context_length < self._manifest.target.context_length)
            raise self._overflow(
                f"The prompt has {length} tokens, too many for a context of {self._context_length}. "
                f"Shorten it{cure}.",
                length,
            )

    def _overflow(self, message: str, prompt_tokens: int) -> ContextOverflow:
        error = ContextOverflow(message)
        error.prompt_tokens, error.context_length = prompt_tokens, self._context_length
        return error

    def _check_ids(self, ids: Any, where: str) -> None:
        for token in ids:
            if isinstance(token, bool) or not isinstance(token, Integral):
                raise InvalidRequest(f"{where} holds {token!r:.40}. A token id is a whole number.")
            if not 0 <= int(token) < self._vocab_size:
                shown = f"the id {token}" if int(token).bit_length() <= 64 else "a huge id"
                raise InvalidRequest(
                    f"{where} holds {shown}. Token ids run from 0 to {self._vocab_size - 1}."
                )


def _is_deferred(tool: Any) -> bool:
    """Such a tool can be called, but only a message describes it."""
    return isinstance(tool, Mapping) and tool.get("defer_loading") is True


def _check_no_json_begun(chat: ChatPrompt) -> None:
    """A schema's grammar writes a whole value, so after a "{" the message would be no JSON."""
    unclosed = sum(map(chat.begun.count, "{[")) - sum(map(chat.begun.count, "}]"))
    if unclosed > 0 and chat.reasoning_state != "open":
        raise InvalidRequest(
            "The last message has begun JSON, and json_schema can only write a whole value. "
            "Leave that beginning out."
        )


def _keep_answer(edit: Edit, listener: Listener, event: Event) -> None:
    """A chunk at a time, since an editor cancels its request at the next keystroke."""
    if isinstance(event, Chunk):
        edit.answer += event.text
    listener(event)


def _count_predicted(overlap: Overlap, total: int, listener: Listener, event: Event) -> None:
    """Pass an event on, and tell the result how many of the prediction's `total` tokens appeared."""
    if isinstance(event, Chunk):
        overlap.extend(event.token_ids)
    elif isinstance(event, Result):
        event.stats.accepted_prediction_tokens = accepted = overlap.count()
        event.stats.rejected_prediction_tokens = total - accepted
    listener(event)
