"""Turns one request's logits into tokens, for the target and the draft model alike."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from specdec.errors import InvalidRequest
from specdec.model import Floats, Ids, Scores
from specdec.options import Options
from specdec.results import TokenLogprobs
from specdec.sampling.distribution import Distribution, NumpyGenerator, RandomGenerator, gumbel_max
from specdec.sampling.filters import Candidates, best, filtered, filtered_logits
from specdec.sampling.processors import Grammar, processors_for
from specdec.sampling.tail import SplitDistribution
from specdec.sampling.token_rules import SuppressTokens

_ALL = slice(None)


class Sampler:
    """Samples one request's tokens, with its options, logits processors and random generator.

    It stands at one position of the text. `advance` and `rewind` move it, over draft tokens too.
    """

    def __init__(
        self,
        options: Options,
        prompt: Sequence[int],
        vocab_size: int,
        grammar: Grammar | None = None,
        rng: RandomGenerator | None = None,
        end_tokens: Collection[int] = (),
    ) -> None:
        self.options = options
        self.vocab_size = vocab_size
        self.grammar = grammar
        self.greedy = options.greedy
        self.temperature = 1.0 if self.greedy else float(options.temperature)
        self._prompt_length = len(prompt)
        self.position = len(prompt)
        self._tokens = list(prompt[-1:])  # from the prompt's last up to the position
        self._processors = processors_for(options, prompt, vocab_size, grammar, end_tokens)
        self._only_lowered = all(processor.only_lowers for processor in self._processors)
        self._only_suppresses = all(isinstance(processor, SuppressTokens) for processor in self._processors)
        truncates = options.top_k or options.top_p < 1 or options.min_p
        self._keeps_every_token = not (truncates or self._processors)
        self.rng = rng or NumpyGenerator()

    def advance(self, token: int) -> None:
        self.position += 1
        self._tokens.append(token)
        for processor in self._processors:
            processor.advance(token)

    def rewind(self, position: int) -> None:
        self.position = position
        del self._tokens[position - self._prompt_length + 1 :]
        for processor in self._processors:
            processor.rewind(position - self._prompt_length)

    @property
    def last_token(self) -> int:
        """The token before the position, which may be a draft token."""
        return self._tokens[-1]

    def allows(self, token: int) -> bool:
        return token < self.vocab_size and (self.grammar is None or self.grammar.allows(token))

    def distribution(self, scores: Scores, index: int) -> Distribution | SplitDistribution:
        """Return p, in a form that leaves most logits on the device where that is possible."""
        if scores.on_device and self._keeps_every_token:
            return SplitDistribution(scores, index, self.temperature, self.vocab_size)
        return self.target_distribution(scores, index)

    def seeded_draw(self, p: Distribution | SplitDistribution) -> int:
        if isinstance(p, SplitDistribution):
            return p.gumbel_max(self._gumbel_max)
        return int(p.ids[self._gumbel_max(p).argmax()])

    def target_distribution(self, scores: Scores, index: int) -> Distribution:
        """Return p, from the top candidates if they provably hold it, and else from the full logits."""
        options = self.options
        if self._only_lowered and (options.top_k or options.top_p < 1 or options.min_p):
            p = filtered(self._top_candidates(scores, index), options)
            if p is not None:
                return p
        return filtered_logits(self._full_logits(scores, index), options)

    def draft_view(self, scores: Scores, index: int) -> tuple[Ids, Floats, Distribution | None] | None:
        """Return a draft model's tokens, their weights, and q if the draft token is to be drawn at random.

        Without q the draft token is the one with the largest weight. Any q keeps the output exact, so the top
        candidates always suffice here. The result is None if the target could take none of them.
        """
        ids, logits = scores.top_ids[index], scores.top_logits[index]
        # The models share a tokenizer, but the draft model's vocabulary may have more padding.
        known = ids < self.vocab_size
        ids = ids[known]
        logits = self._process(ids, logits[known])
        top = logits.max() if len(ids) else -math.inf
        if top == -math.inf:
            return None
        if self.greedy:
            return ids, np.exp(logits - top), None
        q = filtered(Candidates(ids, logits), self.options)
        assert q is not None  # These candidates have no floor, so they count as complete.
        if self.options.seed is not None:
            return q.ids, self._gumbel_max(q), None
        return q.ids, q.probabilities, q

    @property
    def is_plain_greedy(self) -> bool:
        """True if a draft model may simply offer its top candidate, which lets it chain passes on a GPU.

        That is so for a greedy request with no logits processor, or with only a list of suppressed tokens.
        Such a token is seldom a draft model's first choice, and the target rejects it if it is.
        """
        return self.greedy and self._only_suppresses

    def likeliest(self, scores: Scores, index: int) -> int:
        """Return the target's top token after the processors. Ties go to the lowest id."""
        if not self._processors and scores.top_logits.item(index, 0) > scores.top_logits.item(index, 1):
            return int(scores.top_ids.item(index, 0))
        if self._only_lowered:
            token = best(self._top_candidates(scores, index))
            if token is not None:
                return token
        return int(self._full_logits(scores, index).argmax())

    def _top_candidates(self, scores: Scores, index: int) -> Candidates:
        ids, logits = scores.top_ids[index], scores.top_logits[index]
        floor = float(logits[-1]) if len(ids) < self.vocab_size else -math.inf
        denominator = None if self._processors else float(scores.denominator[index])
        return Candidates(ids, self._process(ids, logits), floor, denominator)

    def _full_logits(self, scores: Scores, index: int) -> Floats:
        logits = self._process(_ALL, scores.logits(index))
        if self._processors and logits.max() == -math.inf:
            if self.grammar is not None and not self.grammar.mask().any():
                raise InvalidRequest("The grammar allows no token here. Loosen the schema, regex or grammar.")
            raise InvalidRequest(
                "The model's generation config bars every token that may come here. Loosen any schema, "
                "regex or grammar, or export the model without its suppress_tokens, begin_suppress_tokens, "
                "bad_words_ids or no_repeat_ngram_size."
            )
        return logits

    def _process(self, ids: Ids | slice, logits: Floats) -> Floats:
        for processor in self._processors:
            logits = processor.apply(ids, logits)
        return logits

    def _gumbel_max(self, distribution: Distribution) -> Floats:
        assert self.options.seed is not None
        return gumbel_max(distribution, int(self.options.seed), int(self.options.choice), self.position)


def logprobs(scores: Scores, index: int, token: int, count: int) -> TokenLogprobs:
    """The target's own log probabilities at a position."""
    logits = scores.logits(index)
    top = float(logits.max())
    normaliser = top + math.log(np.exp(logits - top).sum(dtype=np.float64))
    leaders = sorted(zip((-scores.top_logits[index]).tolist(), scores.top_ids[index].tolist(), strict=True))
    alternatives = tuple((leader, -negated - normaliser) for negated, leader in leaders[:count])
    return TokenLogprobs(token, float(logits[token]) - normaliser, alternatives)
