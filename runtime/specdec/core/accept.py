"""Accept: walk each draft until the target disagrees. sampling/acceptance.py has the rule for one token."""

import math

from specdec.core.draft import Batch, Choice, Draft, Outcome
from specdec.core.sequence import Sequence, for_caller
from specdec.kv_cache import SequenceInput
from specdec.model import Alternative, Model, Scores, not_a_number
from specdec.sampling.draft_token import DraftToken
from specdec.sampling.sampler import logprobs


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
                _walk(target, batch, scores, outcome, first + len(outcome.prompt_logprobs))
            elif item.num_logits:  # it asks for no token, but its prompt may be pinned
                _check_finite(target, scores, first + item.num_logits - 1)
        except BaseException as error:  # of this request's grammar or sampler, so the others go on
            outcome.error = for_caller(error)
        outcomes.append(outcome)
        first += item.num_logits + len(item.alternatives)
    return outcomes


def _score_prompt(target: Model, scores: Scores, outcome: Outcome, first: int) -> None:
    """Every position of the input is scored. Those inside the prompt have their next token already."""
    sequence = outcome.sequence
    count = sequence.options.prompt_logprobs or 0
    start = outcome.input.start + 1
    for index, token in enumerate(sequence.tokens[start : start + outcome.input.num_logits], first):
        _check_finite(target, scores, index)
        outcome.prompt_logprobs.append(logprobs(scores, index, token, count))


def _walk(target: Model, batch: Batch, scores: Scores, outcome: Outcome, first: int) -> None:
    """`first` is where the scores after the sequence's last token begin."""
    sequence = outcome.sequence
    draft = outcome.draft

    def choose(index: int, drafted: DraftToken | None) -> tuple[int, float]:
        _check_finite(target, scores, index)
        return sequence.sampler.choose(scores, index, drafted)

    sequence.sampler.rewind(len(sequence.tokens))
    for offset in range(outcome.input.num_logits - len(outcome.prompt_logprobs)):
        drafted = draft.tokens[offset] if offset < len(draft.tokens) else None
        token, probability = choose(first + offset, drafted)
        if drafted is not None and token == drafted.token:
            outcome.accepted += 1
            goes_on = _append(scores, outcome, first + offset, token, probability, drafted.origin)
            if goes_on and batch.has_mask(sequence):
                continue
            return
        alternative = Alternative(len(sequence.tokens) + offset, token)
        own_origin = "corrected" if drafted else "bonus" if draft.tokens else "target"
        origin = draft.alternatives.get(alternative, own_origin)
        goes_on = _append(scores, outcome, first + offset, token, probability, origin)
        # The pass has scored the position after an alternative too.
        if goes_on and alternative in draft.alternatives and batch.has_mask(sequence):
            index = first + outcome.input.num_logits + list(draft.alternatives).index(alternative)
            _append(scores, outcome, index, *choose(index, None), "bonus")
        return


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
