"""What a pass of each model costs, learned from the passes that ran."""

import numpy as np

from specdec.speculation.proposal import ModelRun

MAX_PASS_TOKENS = 320
"""The cost curve covers passes of up to this many tokens, which is more than any pass has."""
STEPS = 32
"""Up to this many tokens the curve may take any shape. Beyond, it is a line, or concave with experts."""

_KNEES = (8, 16, STEPS)
"""Where the curve's slope may change. A pass is bound by memory at first and by arithmetic later, so narrow
passes say little of wide ones. Without these, the filter would take a wide pass for a slow machine."""
_NOISE = 0.05
"""The standard deviation of one timing, as a share of that timing."""
_LOAD_DRIFT = 0.02
"""How much the whole machine may slow down or speed up from one pass to the next."""
_SHAPE_DRIFT = 0.0002
"""The share of its first uncertainty that the curve's shape regains with each pass."""
_LEARN_EVERY = 0.03
"""Seconds of passes between updates. An update takes a noticeable share of a round on a GPU."""
_SAME_CONTEXT = 64
"""Contexts are rounded to this many tokens a sequence, so that a curve can be reused between rounds."""
_ALWAYS_OBSERVED = 8
"""The first so many passes of each size always update the filter, however short they are."""


class TargetCost:
    """Predicts the seconds of a target pass from its tokens and context, with a Kalman filter.

    The model is linear. Besides a cost for each token, each number of tokens has a step of its own, so that a
    sudden rise in a kernel's cost is learned too. The filter lets all terms drift together quickly, as they
    do when the machine's load changes, and apart only slowly.

    In a mixture of experts each token activates `expert_share` of them. Each extra token activates fewer new
    experts than the last, so the cost is concave. Two more terms give the curve that shape.
    """

    def __init__(self, expert_share: float | None = None) -> None:
        sizes = np.arange(MAX_PASS_TOKENS + 1.0)[:, None]
        # The shape is [num_tokens, terms]. The terms are three that `_attention` fills, a constant, the
        # number of tokens, the steps, and the tokens beyond each knee.
        steps = sizes >= np.arange(2, STEPS + 1)
        beyond = np.maximum(sizes - _KNEES, 0)
        self._terms = np.hstack([np.zeros((MAX_PASS_TOKENS + 1, 3)), sizes**0, sizes, steps, beyond])
        # The weights and their standard deviations are in units of the first timing.
        self._weights = np.array([0.1, 0.0, 0.01, 1.0, 0.04] + [0.0] * (STEPS - 1 + len(_KNEES)))
        spread = np.array([0.3, 0.1, 0.03, 0.3, 0.1] + [0.04] * (STEPS - 1) + [0.04] * len(_KNEES))
        if expert_share and 0 < expert_share < 1:
            # These terms count the expert weights that a pass reads beyond those of one token. Neighbouring
            # tokens choose similar experts, so the truth lies between the first term, which assumes
            # independent choices, and the second, which has half its slope.
            further = np.maximum(sizes - 1, 0)
            inactive = (1 - expert_share * np.array([1.0, 0.5])) ** further
            self._terms = np.hstack([self._terms, (1 - inactive) * (1 - expert_share) / expert_share])
            self._weights = np.append(self._weights, [0.2, 0.2])
            spread = np.append(spread, [0.3, 0.3])
            # The linear term now covers only the arithmetic, so it starts smaller.
            self._weights[4] = 0.02
            spread[4] = 0.03
        self._covariance = np.diag(spread**2)
        self._drift = _SHAPE_DRIFT * self._covariance
        self._outliers = [0] * (MAX_PASS_TOKENS + 1)
        self._seen = [0] * (MAX_PASS_TOKENS + 1)
        self.widest = 0
        """The most tokens of any pass that has been observed."""
        self._unit = 0.0
        self._seconds_since_update = 0.0
        # Computed curves are kept until the next update of the filter.
        self._curves: dict[tuple[int, int, int], list[float]] = {}

    def observe(self, num_tokens: int, num_sequences: int, context: int, seconds: float) -> None:
        """Record the time of a pass. `context` is the total length of its sequences."""
        self._seen[num_tokens] += 1
        self.widest = max(self.widest, num_tokens)
        self._seconds_since_update += seconds
        if self._seconds_since_update < _LEARN_EVERY and self._seen[num_tokens] > _ALWAYS_OBSERVED:
            return
        self._seconds_since_update = 0.0
        self._curves.clear()
        terms = self._terms[num_tokens]
        terms[:3] = self._attention(num_tokens, num_sequences, context)
        weights = self._weights
        covariance = self._covariance
        predicted = max(float(terms @ weights), 1e-9)
        seconds = max(seconds, 1e-9)
        self._unit = self._unit or seconds / predicted
        covariance += self._drift + (weights * _LOAD_DRIFT**2)[:, None] * weights
        spread = covariance @ terms
        variance = float(terms @ spread) + (_NOISE * predicted) ** 2
        error = seconds / self._unit - predicted
        limit = 2 * variance**0.5
        # One slow pass is probably noise, so the error is clipped. The limit grows with each consecutive
        # outlier at this size, so that a real change is still learned quickly.
        self._outliers[num_tokens] = self._outliers[num_tokens] + 1 if abs(error) > limit else 0
        limit *= max(1, self._outliers[num_tokens]) ** 2
        gain = spread / variance
        weights += gain * max(-limit, min(limit, error))
        covariance -= gain[:, None] * spread

    def curve(self, num_sequences: int, context: int, max_tokens: int) -> list[float]:
        """Return the seconds of a pass for each number of tokens from 0 to `max_tokens`. They never fall."""
        key = (num_sequences, context // (_SAME_CONTEXT * num_sequences), max_tokens)
        if key not in self._curves:
            self._curves[key] = self._curve(num_sequences, context, max_tokens)
        return self._curves[key]

    def _curve(self, num_sequences: int, context: int, max_tokens: int) -> list[float]:
        reading, multi_token, per_token = self._weights[:3].tolist()
        thousands = context / 1000
        weights = self._weights[3:].copy()
        weights[0] += reading * thousands
        weights[1] += per_token * thousands / num_sequences
        seconds = self._terms[: max_tokens + 1, 3:] @ weights
        seconds[num_sequences + 1 :] += multi_token * thousands
        # This floor keeps the curve positive, should wild timings drive the model below zero.
        seconds[0] = 0.01
        curve: list[float] = (np.maximum.accumulate(seconds) * (self._unit or 1.0)).tolist()
        return curve

    @staticmethod
    def _attention(num_tokens: int, num_sequences: int, context: int) -> tuple[float, float, float]:
        """Return the three terms that grow with the context.

        They stand for reading the cache, for leaving the fast kernel that handles one token a sequence, and
        for the work on each token.
        """
        thousands = context / 1000
        return thousands, thousands * (num_tokens > num_sequences), thousands * num_tokens / num_sequences


class DraftCost:
    """Predicts the seconds of a draft pass: a fixed step, plus a cost for each extra token and sequence."""

    LONG_PASS = 12
    DOUBLING = 3000
    """At about this position, attention doubles what a token costs a small model."""

    def __init__(self, stepwise: bool = True) -> None:
        self.stepwise = stepwise
        """True if each draft token takes a pass. If False, one pass gives the whole draft."""
        self.step = 0.0
        self.per_token = 0.0
        self._per_sequence = 0.0

    @property
    def per_sequence(self) -> float:
        """The seconds that each extra sequence adds. On a GPU most of that is the host's work."""
        return self._per_sequence or self.per_token

    def catching_up(self, positions: range) -> float:
        """Return the seconds that reading these positions adds to a step."""
        return self.per_token * self._further(len(positions), positions.start)

    def observe_run(self, run: ModelRun, seconds: float) -> None:
        """Record a run for one sequence. One for several goes to `observe_shared`, with the host's work."""
        if run.num_sequences == 1:
            self.observe(run.num_tokens, seconds, run.start, run.steps)

    def observe(self, tokens: int, seconds: float, start: int = 0, steps: int = 1) -> None:
        """Record a run that read `tokens` from position `start`, then made `steps - 1` one-token passes."""
        if tokens < self.LONG_PASS or not self.step:
            beyond = self.catching_up(range(start, start + tokens))
            self.step = _follow(self.step, max(seconds - beyond, seconds / tokens) / steps)
        else:
            beyond = max(seconds - steps * self.step, seconds / 4)
            self.per_token = _follow(self.per_token, beyond / self._further(tokens, start))

    def observe_shared(self, sequences: int, tokens: int, seconds: float) -> None:
        """Record a pass of several sequences, unless it was mostly prefill, which hides their cost."""
        if tokens <= 2 * sequences:
            beyond = max(seconds - self.step - self.per_token * (tokens - sequences), seconds / 100)
            self._per_sequence = _follow(self._per_sequence, beyond / (sequences - 1))

    def _further(self, tokens: int, start: int) -> float:
        return (tokens - 1) * (1 + (start + tokens / 2) / self.DOUBLING)


def _follow(estimate: float, sample: float) -> float:
    """Update a running estimate. Noise only lengthens a timing, so a fall is trusted more than a rise."""
    if not estimate or sample < estimate / 2:
        return sample
    return estimate + 0.15 * (min(sample, 2 * estimate) - estimate)
