"""Accept: walk each draft until the target disagrees. sampling/acceptance.py has the rule for one guess."""

import math

from specdec.core.draft import Choice, Draft, Outcome
from specdec.core.verify import Verification
from specdec.errors import SpecdecError
from specdec.model import Alternative, not_a_number
from specdec.sampling.guess import Guess
from specdec.sampling.sampler import logprobs


def accept(verification: Verification) -> list[Outcome]:
    outcomes, first_logits = [], 0
    for sequence, row in verification.rows.items():
        outcome = Outcome(sequence, verification.drafts.get(sequence) or Draft(), row)
        try:
            if sequence.scoring:
                _score_prompt(verification, outcome, first_logits)
            if len(sequence.tokens) < sequence.max_length:
                _walk(verification, outcome, first_logits + len(outcome.prompt_logprobs))
        except SpecdecError as error:
            outcome.error = error
        outcomes.append(outcome)
        first_logits += row.num_logits + len(row.alternatives)
    return outcomes


def _score_prompt(verification: Verification, outcome: Outcome, first: int) -> None:
    """Every position of the row is scored. Those inside the prompt have their next token already."""
    sequence, row = outcome.sequence, outcome.row
    count = sequence.options.prompt_logprobs or 0
    for index, token in enumerate(sequence.tokens[row.start + 1 : row.start + 1 + row.num_logits], first):
        _check_finite(verification, index)
        outcome.prompt_logprobs.append(logprobs(verification.scores, index, token, count))


def _walk(verification: Verification, outcome: Outcome, first: int) -> None:
    """`first` is where the scores after the sequence's last token begin."""
    sequence, guesses, alternatives = outcome.sequence, outcome.draft.guesses, outcome.draft.alternatives
    sequence.sampler.rewind(len(sequence.tokens))
    for offset in range(outcome.row.num_logits - len(outcome.prompt_logprobs)):
        guess = guesses[offset] if offset < len(guesses) else None
        token, probability = _choose(verification, outcome, first + offset, guess)
        if guess is not None and token == guess.token:
            outcome.accepted += 1
            if _append(verification, outcome, first + offset, token, probability, guess.origin):
                continue
            return
        alternative = Alternative(len(sequence.tokens) + offset, token)
        origin = alternatives.get(alternative, "corrected" if guess else "bonus" if guesses else "target")
        goes_on = _append(verification, outcome, first + offset, token, probability, origin)
        if goes_on and alternative in alternatives:  # the pass has scored the position after it too
            index = first + outcome.row.num_logits + list(alternatives).index(alternative)
            _append(verification, outcome, index, *_choose(verification, outcome, index, None), "bonus")
        return


def _choose(
    verification: Verification, outcome: Outcome, index: int, guess: Guess | None
) -> tuple[int, float]:
    _check_finite(verification, index)
    return outcome.sequence.sampler.choose(verification.scores, index, guess)


def _check_finite(verification: Verification, index: int) -> None:
    if not 0 < verification.scores.denominator.item(index) < math.inf:
        raise not_a_number(verification.model)


def _append(
    verification: Verification, outcome: Outcome, index: int, token: int, probability: float, origin: str
) -> bool:
    """Add a choice and move the sampler past it. Returns whether another token may follow."""
    sequence, count = outcome.sequence, outcome.sequence.options.logprobs
    details = None if count is None else logprobs(verification.scores, index, token, count)
    outcome.choices.append(Choice(token, probability, origin, details))
    if token in sequence.end_tokens or len(sequence.tokens) + len(outcome.choices) >= sequence.max_length:
        return False
    sequence.sampler.advance(token)
    return True
