"""What a pass of each model costs, learned from the passes that ran."""

import numpy as np

WIDEST = 320
"""The curve reaches this width, past any pass."""
STEPS = 32
"""Up to this width the curve may take any shape; beyond, it is a line, or a smooth bend with experts."""

_NOISE = 0.05
"""The spread of one timing, as a share of it."""
_LOAD_DRIFT = 0.02
"""How much the whole machine may slow down or speed up from one pass to the next."""
_SHAPE_DRIFT = 0.0002
"""The share of its first uncertainty that the curve's shape regains with each pass."""
_LEARN_EVERY = 0.03
"""Seconds. An update of the filter is a fair share of a GPU's round, so short passes are only sampled."""
_SAME_CONTEXT = 64
"""So many tokens more in a sequence make no difference to a pass."""
_FAMILIAR = 8
"""The passes of a width that count however short they are."""


class TargetCost:
    """Seconds for a pass of the target, by width and context: a linear model under a Kalman filter.

    Beside a line, each width has a step of its own, so a kernel's cliff is learned too. The filter lets all
    terms drift together quickly, which is what load on the machine does, and apart only slowly.

    In a mixture of experts each token chooses `expert_share` of them. A further token wakes more, but ever
    fewer that still slept, so the curve is concave. Two more terms give it that shape.
    """

    def __init__(self, expert_share: float | None = None) -> None:
        widths = np.arange(WIDEST + 1.0)[:, None]
        # [width, terms]: three terms that `_attention` fills, a constant, the width, the steps.
        self._terms = np.hstack(
            [np.zeros((WIDEST + 1, 3)), widths**0, widths, widths >= np.arange(2, STEPS + 1)]
        )
        # Both in units of the first timing.
        self._weights = np.array([0.1, 0.0, 0.01, 1.0, 0.04] + [0.0] * (STEPS - 1))
        spread = np.array([0.3, 0.1, 0.03, 0.3, 0.1] + [0.04] * (STEPS - 1))
        if expert_share and 0 < expert_share < 1:
            # The weights read beyond one token's, in units of those. Neighbours in a text choose alike, so
            # the truth lies between independent choices and a curve of half that slope.
            further = np.maximum(widths - 1, 0)
            asleep = (1 - expert_share * np.array([1.0, 0.5])) ** further
            self._terms = np.hstack([self._terms, (1 - asleep) * (1 - expert_share) / expert_share])
            self._weights = np.append(self._weights, [0.2, 0.2])
            spread = np.append(spread, [0.3, 0.3])
            self._weights[4], spread[4] = 0.02, 0.03  # the line is left with the arithmetic
        self._covariance = np.diag(spread**2)
        self._drift = _SHAPE_DRIFT * self._covariance
        self._surprises = [0] * (WIDEST + 1)
        self._seen = [0] * (WIDEST + 1)
        self._unit = self._unheeded = 0.0
        self._curves: dict[tuple[int, int, int], list[float]] = {}  # since the last update

    def observe(self, width: int, rows: int, context: int, seconds: float) -> None:
        """A pass of `width` tokens in `rows` rows, whose pasts add up to `context`, took this long."""
        self._seen[width] += 1
        self._unheeded += seconds
        if self._unheeded < _LEARN_EVERY and self._seen[width] > _FAMILIAR:
            return
        self._unheeded = 0.0
        self._curves.clear()
        terms = self._terms[width]
        terms[:3] = self._attention(width, rows, context)
        weights, covariance = self._weights, self._covariance
        predicted = max(float(terms @ weights), 1e-9)
        seconds = max(seconds, 1e-9)
        self._unit = self._unit or seconds / predicted
        covariance += self._drift + (weights * _LOAD_DRIFT**2)[:, None] * weights
        spread = covariance @ terms
        variance = float(terms @ spread) + (_NOISE * predicted) ** 2
        error, limit = seconds / self._unit - predicted, 2 * variance**0.5
        # One slow pass is a hiccup. But each further surprise in a row at a width counts in more fully.
        self._surprises[width] = self._surprises[width] + 1 if abs(error) > limit else 0
        limit *= max(1, self._surprises[width]) ** 2
        gain = spread / variance
        weights += gain * max(-limit, min(limit, error))
        covariance -= gain[:, None] * spread

    def curve(self, rows: int, context: int, widest: int) -> list[float]:
        """Seconds for each width from 0 to `widest`. It never falls."""
        key = (rows, context // (_SAME_CONTEXT * rows), widest)
        if key not in self._curves:
            self._curves[key] = self._curve(rows, context, widest)
        return self._curves[key]

    def _curve(self, rows: int, context: int, widest: int) -> list[float]:
        reading, widening, per_token = self._weights[:3].tolist()
        thousands = context / 1000
        weights = self._weights[3:].copy()
        weights[0] += reading * thousands
        weights[1] += per_token * thousands / rows
        seconds = self._terms[: widest + 1, 3:] @ weights
        seconds[rows + 1 :] += widening * thousands
        seconds[0] = 0.01  # a floor, should wild timings drive the model below zero
        curve: list[float] = (np.maximum.accumulate(seconds) * (self._unit or 1.0)).tolist()
        return curve

    @staticmethod
    def _attention(width: int, rows: int, context: int) -> tuple[float, float, float]:
        """Reading the cache; leaving the kernel for one token a row; and the work for each token."""
        thousands = context / 1000
        return thousands, thousands * (width > rows), thousands * width / rows


class DraftCost:
    """Seconds for a pass of the draft model: a step, and shares for each further token and sequence."""

    LONG_PASS = 12
    DOUBLING = 3000
    """At about this position, attention makes a token cost a small model twice what the first did."""

    def __init__(self, stepwise: bool = True) -> None:
        self.stepwise = stepwise
        """Each guess takes a step. If not, the first pays for the whole draft."""
        self.step = 0.0
        self.per_token = 0.0
        self._per_sequence = 0.0

    @property
    def per_sequence(self) -> float:
        """Beside its token, a sequence costs the host's work for a guess. On a GPU that is most of it."""
        return self._per_sequence or self.per_token

    def catching_up(self, positions: range) -> float:
        """What reading these positions takes, beyond a step."""
        return self.per_token * self._further(len(positions), positions.start)

    def observe(self, tokens: int, seconds: float, start: int = 0, steps: int = 1) -> None:
        """It read `tokens` from position `start` on, and then made `steps - 1` passes of one token."""
        if tokens < self.LONG_PASS or not self.step:
            beyond = self.catching_up(range(start, start + tokens))
            self.step = _follow(self.step, max(seconds - beyond, seconds / tokens) / steps)
        else:
            beyond = max(seconds - steps * self.step, seconds / 4)
            self.per_token = _follow(self.per_token, beyond / self._further(tokens, start))

    def observe_shared(self, sequences: int, tokens: int, seconds: float) -> None:
        """Several sequences shared a pass. It says little about them if most of it went into catching up."""
        if tokens <= 2 * sequences:
            beyond = max(seconds - self.step - self.per_token * (tokens - sequences), seconds / 100)
            self._per_sequence = _follow(self._per_sequence, beyond / (sequences - 1))

    def _further(self, tokens: int, start: int) -> float:
        return (tokens - 1) * (1 + (start + tokens / 2) / self.DOUBLING)


def _follow(estimate: float, sample: float) -> float:
    """A timing can be far too long but never too short, so trust a fall more than a rise."""
    if not estimate or sample < estimate / 2:
        return sample
    return estimate + 0.15 * (min(sample, 2 * estimate) - estimate)
