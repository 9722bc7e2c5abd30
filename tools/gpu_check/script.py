"""Scripted acceptance. Two random models never agree, so after each pass their choice is replaced."""

from collections.abc import Sequence

import numpy as np

from specdec.model import Model, Row, Scores

from .blueprints import CONTEXT


def random_text(vocab_size: int, length: int = CONTEXT + 1, seed: int = 0) -> list[int]:
    return list(np.random.default_rng(seed).integers(vocab_size, size=length).tolist())


def with_errors(text: Sequence[int], acceptance: float, vocab_size: int) -> list[int]:
    """Each token stays with that probability, whatever became of the others."""
    kept = np.random.default_rng(1).random(len(text)) < acceptance
    return [token if keep else (token + 1) % vocab_size for token, keep in zip(text, kept, strict=True)]


class Scripted:
    """A model whose likeliest token for position n is `text[n]`, or with no text, its own."""

    def __init__(self, model: Model, text: Sequence[int] = ()) -> None:
        # Copies are quicker to read than a delegate. A copy of the session would keep its weights alive.
        names = [name for name in dir(model) if name[0] != "_" and name not in ("session", "forward")]
        vars(self).update({name: getattr(model, name) for name in names})
        self.text, self._forward = text, model.forward

    def forward(self, rows: Sequence[Row]) -> Scores:
        scores, index = self._forward(rows), 0
        for row in rows if self.text else ():
            end = row.start + len(row.tokens) + 1
            for position in range(end - row.num_logits, end):
                scores.top_ids[index, 0] = self.text[position]
                scores.top_logits[index, 0] += 1  # no tie
                scores.denominator[index] = 1.5  # a confidence that tells the planner nothing
                index += 1
        return scores
