"""Logits processors: penalties, bias and the grammar's mask. They run before the filters, and can rewind."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from specdec.model import Floats, Ids
from specdec.options import Options
from specdec.sampling.token_rules import NoRepeatNGram, SequenceBias, SuppressTokens


class Processor(Protocol):
    """A logits processor. It follows the text token by token, and can rewind past rejected draft tokens."""

    only_lowers: bool
    """True if it never raises a logit, so that a token below the top candidates stays below them."""

    def apply(self, ids: Ids | slice, logits: Floats) -> Floats:
        """The new logits of the tokens `ids` at the next position."""

    def advance(self, token: int) -> None: ...

    def rewind(self, length: int) -> None:
        """Forget all but the first `length` tokens that `advance` got."""


class Grammar(Protocol):
    """What sampling needs from a constraint on the output: which tokens it allows at the next position."""

    def mask(self) -> NDArray[np.bool_]: ...

    def is_ready(self, patience: float) -> bool:
        """Begin to compute the mask, and wait so many seconds. True if `mask` would now not wait."""

    def allows(self, token: int) -> bool: ...

    def forced(self) -> int | None: ...

    def advance(self, token: int) -> None: ...

    def rewind(self, length: int) -> None: ...

    def close(self) -> None: ...


class Penalties:
    """The repetition, presence and frequency penalties.

    Repetition counts the prompt, as in transformers. Presence and frequency do not, as in OpenAI's API.
    """

    def __init__(self, options: Options, prompt: Sequence[int], vocab_size: int) -> None:
        self._options = options
        self._history: list[int] = []
        self._counts = np.zeros(vocab_size, np.float32)
        self._in_prompt = np.zeros(vocab_size, np.bool_)
        self._in_prompt[list(prompt)] = True
        self.only_lowers = (
            options.repetition_penalty >= 1 and min(options.presence_penalty, options.frequency_penalty) >= 0
        )

    def apply(self, ids: Ids | slice, logits: Floats) -> Floats:
        options = self._options
        counts = self._counts[ids]
        seen = np.flatnonzero(self._in_prompt[ids] | (counts > 0))
        values = logits[seen]
        counts = counts[seen].astype(logits.dtype)
        values = np.where(
            values > 0, values / options.repetition_penalty, values * options.repetition_penalty
        )
        logits = logits.copy()
        logits[seen] = (
            values - options.frequency_penalty * counts - options.presence_penalty * np.sign(counts)
        )
        return logits

    def advance(self, token: int) -> None:
        self._history.append(token)
        self._counts[token] += 1

    def rewind(self, length: int) -> None:
        while len(self._history) > length:
            self._counts[self._history.pop()] -= 1


class Bias:
    """Adds a request's `logit_bias` to the logits."""

    def __init__(self, biases: Mapping[int, float], vocab_size: int) -> None:
        self._biases = np.zeros(vocab_size)
        self._biases[list(biases)] = list(biases.values())
        self.only_lowers = max(biases.values()) <= 0

    def apply(self, ids: Ids | slice, logits: Floats) -> Floats:
        return logits + self._biases[ids].astype(logits.dtype)

    def advance(self, token: int) -> None:
        """A bias has no history."""

    def rewind(self, length: int) -> None:
        """A bias has no history."""


class Mask:
    """Sets the logits of the tokens that the grammar forbids to minus infinity."""

    only_lowers = True

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar

    def apply(self, ids: Ids | slice, logits: Floats) -> Floats:
        return np.where(self._grammar.mask()[ids], logits, -np.inf)

    def advance(self, token: int) -> None:
        self._grammar.advance(token)

    def rewind(self, length: int) -> None:
        self._grammar.rewind(length)


class MinTokens:
    """Bars the end tokens until there are `count` tokens, unless the grammar allows nothing else."""

    only_lowers = True

    def __init__(
        self, count: int, end_tokens: Collection[int], vocab_size: int, grammar: Grammar | None
    ) -> None:
        self._count = count
        self._grammar = grammar
        self._length = 0
        self._goes_on = np.ones(vocab_size, np.bool_)
        self._goes_on[[token for token in end_tokens if token < vocab_size]] = False

    def apply(self, ids: Ids | slice, logits: Floats) -> Floats:
        if self._length >= self._count:
            return logits
        if self._grammar is not None and not (self._grammar.mask() & self._goes_on).any():
            return logits
        return np.where(self._goes_on[ids], logits, -np.inf)

    def advance(self, token: int) -> None:
        self._length += 1

    def rewind(self, length: int) -> None:
        self._length = length


def processors_for(
    options: Options,
    prompt: Sequence[int],
    vocab_size: int,
    grammar: Grammar | None,
    end_tokens: Collection[int] = (),
) -> list[Processor]:
    """The processors that a request needs, in the order in which they apply."""
    model = options.model_defaults
    processors: list[Processor] = []
    if model.sequence_bias:  # before the repetition penalty, which scales it, as in transformers
        processors.append(SequenceBias(model.sequence_bias, prompt))
    if options.repetition_penalty != 1 or options.presence_penalty or options.frequency_penalty:
        processors.append(Penalties(options, prompt, vocab_size))
    if options.logit_bias:
        processors.append(Bias(options.logit_bias, vocab_size))
    if model.no_repeat_ngram_size:
        processors.append(NoRepeatNGram(model.no_repeat_ngram_size, prompt))
    bad_words = model.bad_words_ids or ()
    if phrases := [(word, -math.inf) for word in bad_words if len(word) > 1]:
        processors.append(SequenceBias(phrases, prompt))
    suppressed = [*(model.suppress_tokens or ()), *(word[0] for word in bad_words if len(word) == 1)]
    if suppressed or model.begin_suppress_tokens:
        processors.append(SuppressTokens(suppressed, model.begin_suppress_tokens or (), vocab_size))
    min_tokens = max(options.min_tokens, (model.min_length or 0) - len(prompt))
    if min_tokens and not options.ignore_eos:
        processors.append(MinTokens(min_tokens, end_tokens, vocab_size, grammar))
    if grammar is not None:
        processors.append(Mask(grammar))
    return processors
