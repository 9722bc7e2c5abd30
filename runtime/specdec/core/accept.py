"""Accept: descend each draft's tree for as long as it holds the target's token."""

import math

from specdec.core.draft import ROOT, Batch, Choice, Draft, Outcome
from specdec.core.sequence import Sequence, for_caller
from specdec.kv_cache import SequenceInput
from specdec.model import Model, Scores, not_a_number
from specdec.sampling import acceptance
from specdec.sampling.distribution import Distribution
from specdec.sampling.sampler import Sampler, logprobs
from specdec.sampling.tail import SplitDistribution

Drawn = tuple[int, Distribution]
"""A draft token that was drawn at random, and the q that it was drawn from."""


def choose(sampler: Sampler, scores: Scores, index: int, drawn: Drawn | None = None) -> tuple[int, float]:
    """Return the target's token at the sampler's position, and its probability.

    Under each of the three rules, a draft token is accepted if and only if it equals this token.
    """
    # Greedy match: the token is the target's likeliest.
    if sampler.greedy:
        return sampler.likeliest(scores, index), 1.0
    p = sampler.distribution(scores, index)
    # Seeded match: it is a draw from p, with noise that depends only on the seed and the position.
    if sampler.options.seed is not None:
        token = sampler.seeded_draw(p)
    # Rejection sampling: the drawn draft token is tried first, and otherwise the residual gives the token.
    # Its siblings are point masses. One draw gives each just the chance that trying them in turn would.
    elif drawn is None:
        token = p.draw(sampler.rng)
    elif isinstance(p, SplitDistribution):
        token = p.resolve(*drawn, sampler.rng)
    else:
        token, q = drawn
        if not acceptance.accepts(token, p, q, sampler.rng):
            token = acceptance.residual(p, q).draw(sampler.rng)
    return token, p.probability(token)


def accept(
    target: Model,
    batch: Batch,
    inputs: dict[Sequence, SequenceInput],
    drafts: dict[Sequence, Draft],
    scores: Scores,
) -> list[Outcome]:
    outcomes = []
    first = 0  # where the next input's scores begin
    for sequence, item in inputs.items():
        outcome = Outcome(sequence, drafts.get(sequence) or Draft(), item)
        try:
            if sequence.scoring:
                _score_prompt(target, scores, outcome, first)
            if len(sequence.tokens) < sequence.max_length:
                _descend(target, batch, scores, outcome, first + len(outcome.prompt_logprobs))
            elif item.num_logits:  # it asks for no token, but its prompt may be pinned
                _check_finite(target, scores, first + item.num_logits - 1)
        except BaseException as error:  # of this request's grammar or sampler, so the others go on
            outcome.error = for_caller(error)
        outcomes.append(outcome)
        first += item.num_logits
    return outcomes


def _descend(target: Model, batch: Batch, scores: Scores, outcome: Outcome, first: int) -> None:
    """The scores after the sequence's last token are at `first`, and those after each node follow."""
    sequence = outcome.sequence
    draft = outcome.draft
    num_scored = outcome.input.num_logits - len(outcome.prompt_logprobs)
    sequence.sampler.rewind(len(sequence.tokens))
    node = ROOT
    while node + 1 < num_scored:  # A node that was drafted during the pass has no scores.
        index = first + node + 1
        _check_finite(target, scores, index)
        children = draft.children(node)
        drawn = draft.drawn(children)
        # A late mask ends the descent, but not before a drawn token, whose value may be why it is late.
        if not (node == ROOT or drawn or batch.has_mask(sequence)):
            return
        token, probability = choose(sequence.sampler, scores, index, drawn)
        if token not in children:
            origin = "corrected" if children else "bonus" if draft.tokens else "target"
            _append(scores, outcome, index, token, probability, origin)
            return
        node = children[token]
        outcome.path.append(node)
        if not _append(scores, outcome, index, token, probability, draft.origins[node]):
            return


def _score_prompt(target: Model, scores: Scores, outcome: Outcome, first: int) -> None:
    """Every position of the input is scored. Those inside the prompt have their next token already."""
    sequence = outcome.sequence
    count = sequence.options.prompt_logprobs or 0
    start = outcome.input.start + 1
    for index, token in enumerate(sequence.tokens[start : start + outcome.input.num_logits], first):
        _check_finite(target, scores, index)
        outcome.prompt_logprobs.append(logprobs(scores, index, token, count))


def _check_finite(target: Model, scores: Scores, index: int) -> None:
    if not 0 < scores.denominator.item(index) < math.inf:
        raise not_a_number(target)


def _append(
    scores: Scores, outcome: Outcome, index: int, token: int, probability: float, origin: str
) -> bool:
    """Add a choice and move the sampler past it. Returns whether another token may follow."""
    sequence = outcome.sequence
    count = sequence.options.logprobs
    details = None if count is None else logprobs(scores, index, token, count)
    outcome.choices.append(Choice(token, probability, origin, details))
    if token in sequence.end_tokens or len(sequence.tokens) + len(outcome.choices) >= sequence.max_length:
        return False
    sequence.sampler.advance(token)
    return True
