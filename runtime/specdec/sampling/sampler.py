"""One request's way from logits to tokens, for the target and the draft alike."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from specdec.errors import InvalidRequest
from specdec.model import Floats, Ids, Scores
from specdec.options import Options
from specdec.results import TokenLogprobs
from specdec.sampling import acceptance
from specdec.sampling.distribution import Distribution, NumpyGenerator, RandomGenerator, gumbel_max
from specdec.sampling.draft_token import DraftToken
from specdec.sampling.filters import Candidates, best, filtered, filtered_row
from specdec.sampling.processors import Grammar, processors_for
from specdec.sampling.tail import SplitDistribution

_ALL = slice(None)


class Sampler:
    """Stands at one position of the text. `advance` and `rewind` move it, over guesses too."""

    def __init__(
        self,
        options: Options,
        prompt: Sequence[int],
        vocab_size: int,
        grammar: Grammar | None = None,
        rng: RandomGenerator | None = None,
        end_tokens: Collection[int] = (),
    ) -> None:
        self.options, self.vocab_size, self.grammar = options, vocab_size, grammar
        self.greedy = options.greedy
        self.temperature = 1.0 if self.greedy else float(options.temperature)
        self.position = self._prompt_length = len(prompt)
        self._processors = processors_for(options, prompt, vocab_size, grammar, end_tokens)
        self._only_lowered = all(processor.only_lowers for processor in self._processors)
        truncates = options.top_k or options.top_p < 1 or options.min_p
        self._keeps_every_token = not (truncates or self._processors)
        self.rng = rng or NumpyGenerator()

    def advance(self, token: int) -> None:
        self.position += 1
        for processor in self._processors:
            processor.advance(token)

    def rewind(self, position: int) -> None:
        self.position = position
        for processor in self._processors:
            processor.rewind(position - self._prompt_length)

    def allows(self, token: int) -> bool:
        return token < self.vocab_size and (self.grammar is None or self.grammar.allows(token))

    def choose(self, scores: Scores, index: int, guess: DraftToken | None) -> tuple[int, float]:
        """The target's token at this position, and its p. A guess is accepted exactly if it is that token."""
        if self.greedy:
            return self._best(scores, index), 1.0
        if scores.on_device and self._keeps_every_token:
            split = SplitDistribution(scores, index, self.temperature, self.vocab_size)
            return self._choose_untruncated(split, guess)
        p = self.target_distribution(scores, index)
        if self.options.seed is not None:
            token = int(p.ids[self._gumbel_max(p).argmax()])
        elif guess is None:
            token = p.draw(self.rng)
        else:
            token = acceptance.resolve(guess.token, p, guess.q or Distribution.point(guess.token), self.rng)
        return token, p.probability(token)

    def _choose_untruncated(self, p: SplitDistribution, guess: DraftToken | None) -> tuple[int, float]:
        if self.options.seed is not None:
            token = p.gumbel_max(self._gumbel_max)
        elif guess is None:
            token = p.draw(self.rng)
        else:
            token = p.resolve(guess.token, guess.q or Distribution.point(guess.token), self.rng)
        return token, p.probability(token)

    def target_distribution(self, scores: Scores, index: int) -> Distribution:
        """p. It comes from the top candidates where they provably hold it, and else from the whole row."""
        options = self.options
        if self._only_lowered and (options.top_k or options.top_p < 1 or options.min_p):
            p = filtered(self._top_candidates(scores, index), options)
            if p is not None:
                return p
        return filtered_row(self._whole_row(scores, index), options)

    def draft_view(self, scores: Scores, index: int) -> tuple[Ids, Floats, Distribution | None] | None:
        """A draft model's tokens with their weights, and q if the guess is to be drawn at random.

        Without q the guess is the heaviest token. Any q keeps the output exact, so the top candidates
        always suffice here. None if the target could take none of them.
        """
        ids, logits = scores.top_ids[index], scores.top_logits[index]
        known = ids < self.vocab_size  # one tokenizer, but the draft's head may be padded further
        ids = ids[known]
        logits = self._process(ids, logits[known])
        if not len(ids) or (top := logits.max()) == -math.inf:
            return None
        if self.greedy:
            return ids, np.exp(logits - top), None
        q = filtered(Candidates(ids, logits), self.options)
        assert q is not None  # nothing is left out of these candidates
        if self.options.seed is not None:
            return q.ids, self._gumbel_max(q), None
        return q.ids, q.probabilities, q

    @property
    def is_plain_greedy(self) -> bool:
        """The choice is the model's first candidate, with no arithmetic at all."""
        return self.greedy and not self._processors

    def _best(self, scores: Scores, index: int) -> int:
        if not self._processors and scores.top_logits.item(index, 0) > scores.top_logits.item(index, 1):
            return int(scores.top_ids.item(index, 0))
        if self._only_lowered and (token := best(self._top_candidates(scores, index))) is not None:
            return token
        return int(self._whole_row(scores, index).argmax())

    def _top_candidates(self, scores: Scores, index: int) -> Candidates:
        ids, logits = scores.top_ids[index], scores.top_logits[index]
        floor = float(logits[-1]) if len(ids) < self.vocab_size else -math.inf
        denominator = None if self._processors else float(scores.denominator[index])
        return Candidates(ids, self._process(ids, logits), floor, denominator)

    def _whole_row(self, scores: Scores, index: int) -> Floats:
        logits = self._process(_ALL, scores.logits(index))
        if self.grammar is not None and logits.max() == -math.inf:
            raise InvalidRequest("The grammar allows no token here. Loosen the schema, regex or grammar.")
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
