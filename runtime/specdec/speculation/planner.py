"""Decides, guess by guess, whether speculating on is worth its time.

Everything is priced in tokens. A second costs the tokens that decoding makes in a second at present, and a
guess earns the chance that it and all before it are accepted. Taking every step that earns more than it costs
gives the most tokens a second.

The planner is deterministic and sees numbers only: it is told timings, and never reads a clock or the text.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from specdec.model import ANY_LENGTH
from specdec.speculation.acceptance_stats import AcceptanceRates, AcceptanceStats
from specdec.speculation.costs import WIDEST, DraftCost, TargetCost

LOOKAHEAD = 8
"""How many guesses ahead a cliff in the cost of verifying may pay off."""
PROBE_SHARE = 0.012
"""The share of all time that may go into trying a dormant draft model again."""
EXPLORE_EVERY = 24
"""Once in so many rounds a row is priced at half, so that one bad timing cannot bar a width for ever."""
OVERLAP_TRIAL_EVERY = 16
SEQUENCES_FOR_A_REST = 4
"""A dormant draft model is left alone for one round for each so many sequences in the batch."""
TOKENS_FOR_A_GAIN = 4
"""The draft model gains once in so many tokens: a round makes two or three, and lookup serves some rounds."""
READING_GAIN = 0.15
"""The share of time saved by a draft model that has read the whole text, against one that skimmed it."""


class Question(NamedTuple):
    """Should the draft model be asked about this sequence's next position?"""

    stats: AcceptanceStats
    free_rate: float
    """The acceptance rate of the best offer to be had without it."""
    unread: range
    """The positions that the draft model has to read first."""
    horizon: int
    """The tokens still to come, over which catching up would pay off."""


class Planner:
    def __init__(
        self, padded: Callable[[int], int], max_batch_tokens: int, max_guesses: int = ANY_LENGTH
    ) -> None:
        """`max_guesses` is how many tokens of one row the target can take back."""
        self.rates = AcceptanceRates()
        self.target_cost = TargetCost()
        self.draft_cost = DraftCost()
        self.width = 0
        """The coming pass so far, all rows together."""
        self._max_batch_tokens = max_batch_tokens
        self._padded = [0] + [padded(width) for width in range(1, min(max_batch_tokens, max_guesses + 1) + 1)]
        self._curve = [0.0]
        self._price = 0.0  # tokens for a second
        self._row_price = 0.0
        self._plain_token = 0.0  # seconds for a token without speculation
        self._earned = self._spent = 0.0  # recent tokens in plain seconds, and the seconds they really took
        self._allowance = 0.0  # seconds that a probe may take
        self._rounds = 0
        self._rest_until = 0
        self._overlap_chances = 0
        self._overlap_gain = 0.0

    def begin(self, all_stats: Sequence[AcceptanceStats], context: int, other_tokens: int) -> None:
        """Start a round. `other_tokens`, of prefills, share the pass."""
        self._rounds += 1
        rows = len(all_stats)
        self.width = other_tokens + sum([self._padded[stats.width] for stats in all_stats])
        self._curve = self.target_cost.curve(
            rows, context, min(self._max_batch_tokens, WIDEST, self.width + 80)
        )
        self._plain_token = self._curve[rows * self._padded[1]] / rows
        speed_up = max(1.0, self._earned / self._spent) if self._spent else 1.0
        self._price = speed_up / self._plain_token
        self._row_price = self._price * (1.0 if self._rounds % EXPLORE_EVERY else 0.5)

    @property
    def draft_rests(self) -> bool:
        """The draft model did not pay for a large batch just now, and weighing that takes time too."""
        return self._rounds < self._rest_until

    def fits(self, stats: AcceptanceStats) -> bool:
        width, padded = stats.width, self._padded
        return width + 1 < len(padded) and self.width + padded[width + 1] - padded[width] < len(self._curve)

    def add(self, stats: AcceptanceStats, rate: float) -> None:
        """Account for a guess that was taken."""
        self.width += self._padded[stats.width + 1] - self._padded[stats.width]
        stats.width += 1
        stats.survival *= rate

    def worth_verifying(self, stats: AcceptanceStats, rate: float, from_model: bool) -> bool:
        later_cost = self._price * self.draft_cost.step if from_model and self.draft_cost.stepwise else 0.0
        return self._profit(stats, rate, rate, later_cost, enough=0.0) > 0

    def add_alternatives(self, chances: Sequence[float]) -> int:
        """How many alternatives are worth a row each, given their chances of a hit, the highest first."""
        curve, width = self._curve, self.width
        count, best, earned = 0, 0.0, 0.0
        for rows, chance in enumerate(chances[: len(curve) - 1 - width], 1):
            earned += chance
            cost = self._row_price * (curve[width + rows] - curve[width])
            # One that hits is not in the cache, so it takes a row of the next pass too.
            if (profit := earned - cost - earned * cost / rows) > best:
                count, best = rows, profit
        self.width += count
        return count

    def worth_reading(self, unread: range, horizon: int) -> bool:
        """Should the draft model read all of this, with `horizon` tokens still to come, or skim it?"""
        return self._price * self.draft_cost.catching_up(unread) < READING_GAIN * horizon

    def worth_asking(self, questions: Sequence[Question]) -> list[bool]:
        """For which sequences to run a step of the draft model. They share that step's cost."""
        step, own = self._price * self.draft_cost.step, self._price * self.draft_cost.per_sequence
        share = own + (step - own) / len(questions)
        gains = []
        for stats, free_rate, unread, horizon in questions:
            model_rate = self.rates.of_model(stats).value
            high, low = max(free_rate, model_rate), min(free_rate, model_rate)
            with_model = high + 0.5 * low * (1 - high)  # two sources are right more often than either
            later_cost = share if model_rate > free_rate and self.draft_cost.stepwise else 0.0
            gain = self._profit(stats, with_model, high, later_cost)
            if free_rate:
                gain -= self._profit(stats, free_rate, high, later_cost)
            # Tokens read now need not be read later, so a backlog is an investment for the rounds to come.
            investment = self._price * self.draft_cost.catching_up(unread)
            gains.append(gain - own - investment / max(1.0, horizon / TOKENS_FOR_A_GAIN))
        if sum([gain for gain in gains if gain > 0]) > step - own:
            self._allowance = 0.0
            return [gain > 0 for gain in gains]
        if all(question.stats.width == 1 for question in questions):
            self._rest_until = self._rounds + len(questions) // SEQUENCES_FOR_A_REST
        return self._probe(questions)

    def steps_worth_taking(self, all_stats: Sequence[AcceptanceStats], most: int) -> int:
        """How many steps of the draft model to buy at once for these sequences, of which one is certain."""
        count = len(all_stats)
        step_cost = self.draft_cost.step + (count - 1) * self.draft_cost.per_sequence
        rates = [self.rates.of_model(stats).value for stats in all_stats]
        for steps in range(1, most):
            width = self.width + steps * count
            if width + count >= len(self._curve):
                return steps
            gain = sum([s.survival * rate ** (steps + 1) for s, rate in zip(all_stats, rates, strict=True)])
            if gain <= self._price * (step_cost + self._curve[width + count] - self._curve[width]):
                return steps
        return most

    def _probe(self, questions: Sequence[Question]) -> list[bool]:
        """Wake a dormant draft model for one step, if enough time has been put by."""
        answers = [False] * len(questions)
        for index, (stats, _, unread, _) in enumerate(questions):
            seconds = self.draft_cost.step + self.draft_cost.catching_up(unread)
            if stats.width == 1 and self._allowance >= seconds:
                self._allowance -= seconds
                self.rates.of_model(stats).discount()
                answers[index] = True
                break
        return answers

    def _profit(
        self, stats: AcceptanceStats, rate: float, later_rate: float, later_cost: float, enough: float = 1e9
    ) -> float:
        """Tokens gained, less their cost, by a guess of this rate and the best number after it."""
        curve, padded, price = self._curve, self._padded, self._row_price
        others = self.width - padded[stats.width]
        survival = stats.survival * rate
        earned, best = price * curve[self.width], 0.0
        for row in padded[stats.width + 1 : stats.width + 1 + LOOKAHEAD]:
            if others + row >= len(curve):
                break
            earned += survival
            if (profit := earned - price * curve[others + row]) > best:
                best = profit
            survival *= later_rate
            if best > enough or survival <= later_cost + 0.01:
                break
            earned -= later_cost
        return best

    def overlap_steps(self, stats: AcceptanceStats) -> int:
        """How many draft steps to run beside the coming pass. They are tried now and then, gain or not."""
        self._overlap_chances += 1
        period = 2 if self._overlap_chances < OVERLAP_TRIAL_EVERY else OVERLAP_TRIAL_EVERY
        if (self._overlap_gain > 0) == (self._overlap_chances % period == 0):
            return 0
        steps = min(stats.width, int(self._curve[self.width] / max(self.draft_cost.step, 1e-9)))
        return steps if steps > 1 else 0  # the first only guesses the bonus token, which comes free

    def observe_overlap(self, seconds: float, steps_saved: int) -> None:
        """The pass took this long with the draft beside it, and the next round needs fewer draft steps."""
        gain = steps_saved * self.draft_cost.step - (seconds - self._curve[self.width])
        self._overlap_gain += 0.1 * (gain - self._overlap_gain)

    def observe_round(self, tokens: int, seconds: float) -> None:
        self._earned = 0.95 * self._earned + tokens * self._plain_token
        self._spent = 0.95 * self._spent + seconds
        self._allowance += PROBE_SHARE * seconds
