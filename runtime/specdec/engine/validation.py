"""From a caller's prompt and options to a sequence that is ready to run. All bad input stops here."""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from specdec.bundle import Manifest
from specdec.core.sequence import Event, Sequence
from specdec.errors import ContextOverflow, InvalidRequest
from specdec.options import Options, Prompt, RequestOptions
from specdec.sampling.sampler import Sampler
from specdec.speculation.drafters import DRAFTERS
from specdec.text import TextStream, Tokenizer
from specdec.text.grammar import Grammars

MAX_PROMPT_CHARACTERS = 8 << 20
"""Whatever the context, so that tokenising never takes long."""


class RequestValidator:
    """Checks a request and turns it into a `Sequence`, on the caller's thread."""

    def __init__(self, manifest: Manifest, tokenizer: Tokenizer, context_length: int) -> None:
        self._manifest, self._tokenizer, self._context_length = manifest, tokenizer, context_length
        self._vocab_size = manifest.target.vocab_size
        self._end_tokens = frozenset(manifest.end_tokens)
        self._grammars = Grammars(tokenizer, self._vocab_size, manifest.end_tokens)

    def options(self, given: RequestOptions) -> Options:
        options = Options.resolve(given, self._manifest.sampling)
        if options.speculate not in ("auto", "off", *DRAFTERS):
            known = ", ".join(sorted(DRAFTERS))
            raise InvalidRequest(f"speculate must be auto, off, {known}, not {options.speculate!r:.40}.")
        if options.speculate == "draft" and self._manifest.draft is None:
            raise InvalidRequest(
                'The bundle has no draft model. Use speculate="auto", or export with --draft.'
            )
        self._check_ids(list(options.logit_bias or ()), "logit_bias")
        return options

    def tokenize(self, prompt: Prompt, options: Options, bounded: bool = False) -> list[int]:
        """With `bounded`, a prompt that cannot fit the context is refused before it is read."""
        items: Any = prompt.tolist() if isinstance(prompt, np.ndarray) and prompt.ndim == 1 else prompt
        if not isinstance(items, str | list | tuple):
            raise InvalidRequest(
                f"A prompt is a string, or a list of chat messages or token ids, not {type(items).__name__}."
            )
        is_chat = bool(items) and isinstance(items[0], Mapping)
        if not is_chat and (options.tools or options.template_args):
            raise InvalidRequest("tools and template_args need a chat template. Give the prompt as messages.")
        if options.tools and self._tokenizer.has_chat_template and not self._tokenizer.takes_tools:
            raise InvalidRequest("This model's chat template takes no tools. Describe them in a message.")
        if not is_chat and not isinstance(items, str):
            if bounded:
                self._check_length(len(items))
            self._check_ids(items, "The prompt")
            return [int(token) for token in items]
        if not isinstance(items, str):
            items = self._tokenizer.render_chat(
                items, tools=options.tools, template_args=options.template_args
            )
        if bounded and len(items) > self._context_length:
            limit = min(MAX_PROMPT_CHARACTERS, self._context_length * self._tokenizer.max_token_length)
            if len(items) > limit:
                raise ContextOverflow(
                    f"The prompt has {len(items)} characters, and a context of {self._context_length} tokens "
                    f"takes {limit} at most. Shorten it."
                )
        return self._tokenizer.encode(items, add_special_tokens=not is_chat)  # a template writes its own BOS

    def checked_ids(self, prompt: Prompt, options: Options) -> list[int]:
        ids = [] if isinstance(prompt, str) and not prompt else self.tokenize(prompt, options, bounded=True)
        if not ids:
            raise InvalidRequest("The prompt is empty. Give some text, a message or a token id.")
        self._check_length(len(ids))
        if max(ids) >= self._vocab_size:  # a tokenizer may know more tokens than its model
            self._check_ids(ids, "The prompt")
        return ids

    def sequence(
        self, ids: list[int], options: Options, listener: Callable[[Event], None], arrival: float
    ) -> Sequence:
        grammar = None
        if not (options.json_schema is options.regex is options.grammar is None):
            grammar = self._grammars.compile(
                json_schema=options.json_schema, regex=options.regex, grammar=options.grammar
            )
        sampler = Sampler(options, ids, self._vocab_size, grammar)
        text = TextStream(self._tokenizer, ids, options.stop)
        return Sequence(ids, sampler, text, self._end_tokens, self._context_length, listener, arrival)

    def close(self) -> None:
        self._grammars.close()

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
