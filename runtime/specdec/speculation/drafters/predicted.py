"""Draft tokens from a request's `prediction`: the text that its caller expects the answer to resemble."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator

from specdec.core.sequence import Sequence
from specdec.speculation.proposal import Budget, Drafter, Offer
from specdec.tokenizer.prediction import SURE, Place, Prediction

PATIENCE = 4
"""After so many unexpected tokens the answer has left the prediction, and a short match says little."""
_LENGTH_CLASSES = (1, 4, 8, SURE, 32, 64)  # in bytes
_PRIORS = (0.2, 0.5, 0.65, 0.8, 0.9, 0.95, 0.98)


class PredictionDrafter(Drafter):
    """Follows a request's predicted output, and finds its place again where the answer departs from it."""

    def __init__(self) -> None:
        self._places: dict[Sequence, tuple[Place, int]] = {}
        """Each sequence's place in its prediction, and how many of its tokens were read to find it."""

    def serves(self, sequence: Sequence) -> bool:
        return bool(sequence.options.predicted)

    def propose(self, sequences: list[Sequence], budgets: list[Budget]) -> list[Iterable[Offer]]:
        return [
            self._draft(sequence, prediction, budget) if (prediction := sequence.options.predicted) else ()
            for sequence, budget in zip(sequences, budgets, strict=True)
        ]

    def release(self, sequence: Sequence) -> None:
        self._places.pop(sequence, None)

    def _draft(self, sequence: Sequence, prediction: Prediction, budget: Budget) -> Iterator[Offer]:
        place, read = self._places.get(sequence, (prediction.start, sequence.prompt_length))
        for token in sequence.tokens[read:]:
            place = prediction.after(place, token)
        self._places[sequence] = place, len(sequence.tokens)

        # Rates are shared between requests, so they cannot tell that this prediction is a bad one.
        # Until the answer itself has matched it, drafts therefore stay short.
        lost = place.misses >= PATIENCE
        if lost and place.matched < SURE // 2:
            return
        reach = 1 + place.matched // 2 if lost or not place.is_anchored else None
        for draft_token in budget.guesses:
            place = prediction.after(place, draft_token.token)
        for position, token in enumerate(prediction.tokens_from(place), len(budget.guesses)):
            if reach is not None and position >= reach:
                return
            length_class = bisect_right(_LENGTH_CLASSES, place.matched)
            prior = _PRIORS[length_class] * (0.5 if lost else 1.0)
            yield Offer("prediction", token, (length_class, lost), prior)
            place = prediction.after(place, token)
