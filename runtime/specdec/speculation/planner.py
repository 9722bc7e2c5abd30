"""Decides, one draft token at a time, whether a longer draft is worth its time.

Everything is priced in tokens. A second costs as many tokens as decoding currently makes in a second. A draft
token earns the probability that it and all before it are accepted, which is what it adds to the expected
acceptance length. Taking every step that earns more than it costs gives the most tokens a second.

The planner is deterministic and sees numbers only: it is told timings, and never reads a clock or the text.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from specdec.model import ANY_LENGTH
from specdec.speculation.acceptance_stats import AcceptanceRates, AcceptanceStats
from specdec.speculation.costs import MAX_PASS_TOKENS, DraftCost, TargetCost

LOOKAHEAD = 8
"""The planner looks this many draft tokens ahead, since a jump in the pass's cost may pay off later."""
PROBE_SHARE = 0.012
"""The exploration budget: the share of all time that may go into measuring a disabled draft model again."""
EXPLORE_EVERY = 24
"""Once in this many rounds verifying is priced at half, so that one bad timing cannot bar a size for ever."""
OVERLAP_TRIAL_EVERY = 16
SEQUENCES_PER_DISABLED_ROUND = 4
"""A draft model that did not pay is disabled for one round for every so many sequences in the batch."""
TOKENS_PER_DRAFT_ROUND = 4
"""Output tokens for each round that uses the draft model. Its prefill is spread over these."""
DRAFT_TOKEN_SECONDS = 5e-5
"""The host's work on one draft token. Only on a GPU is that more than its place in the pass costs."""
READING_GAIN = 0.15
"""The share of time that a draft model saves by reading the whole text instead of skimming it."""


class Question(NamedTuple):
    """What the planner needs to decide whether to run the draft model for a sequence's next position."""

    stats: AcceptanceStats
    free_rate: float
    """The acceptance rate of the best offer that needs no model pass, such as prompt lookup's."""
    unread: range
    """The positions that the draft model has to read first."""
    horizon: int
    """The output tokens still expected, over which the cost of reading `unread` is spread."""


class Planner:
    """Chooses the length of each draft and when to run the draft model, from measured costs and rates.

    A round calls `begin`, then `add` for each draft token that is taken, and ends with `observe_round`.
    """

    def __init__(
        self, padded: Callable[[int], int], max_batch_tokens: int, max_rollback: int = ANY_LENGTH
    ) -> None:
        """`max_rollback` is how many tokens of one sequence the target can take back."""
        self.rates = AcceptanceRates()
        self.target_cost = TargetCost()
        self.draft_cost = DraftCost()
        self.num_tokens = 0
        """The tokens in the coming pass so far, over all sequences and with padding."""
        self._max_batch_tokens = max_batch_tokens
        self._padded = [0] + [padded(size) for size in range(1, min(max_batch_tokens, max_rollback + 1) + 1)]
        self._curve = [0.0]
        self._price = 0.0  # in tokens a second
        self._verify_price = 0.0
        self._plain_token = 0.0  # seconds for a token without speculation
        self._earned = 0.0  # seconds that the recent tokens would have taken without speculation
        self._spent = 0.0  # seconds that they really took
        self._exploration_budget = 0.0  # seconds that a probe may take
        self._rounds = 0
        self._disabled_until = 0
        self._overlap_chances = 0
        self._overlap_gain = 0.0

    def begin(self, all_stats: Sequence[AcceptanceStats], context: int, other_tokens: int) -> None:
        """Start a round. `other_tokens` counts the tokens of chunked prefills that share its pass."""
        self._rounds += 1
        num_sequences = len(all_stats)
        self.num_tokens = other_tokens + sum([self._padded[stats.num_tokens] for stats in all_stats])
        self._curve = self.target_cost.curve(
            num_sequences, context, min(self._max_batch_tokens, MAX_PASS_TOKENS, self.num_tokens + 80)
        )
        self._plain_token = self._curve[num_sequences * self._padded[1]] / num_sequences
        speed_up = max(1.0, self._earned / self._spent) if self._spent else 1.0
        self._price = speed_up / self._plain_token
        self._verify_price = self._price * (1.0 if self._rounds % EXPLORE_EVERY else 0.5)

    @property
    def draft_disabled(self) -> bool:
        """True for a few rounds after the draft model did not pay for a large batch.

        Deciding whether to run it takes time too, so the question is not asked again at once.
        """
        return self._rounds < self._disabled_until

    def fits(self, stats: AcceptanceStats) -> bool:
        """True if the sequence's input and the pass both have room for one more draft token."""
        size = stats.num_tokens
        padded = self._padded
        if size + 1 >= len(padded):
            return False
        return self.num_tokens + padded[size + 1] - padded[size] < len(self._curve)

    def add(self, stats: AcceptanceStats, rate: float) -> None:
        """Account for a draft token that was taken, with this acceptance rate."""
        self.num_tokens += self._padded[stats.num_tokens + 1] - self._padded[stats.num_tokens]
        stats.num_tokens += 1
        stats.survival *= rate

    def worth_verifying(self, stats: AcceptanceStats, rate: float, model_offers: int) -> bool:
        """True if a draft token with this acceptance rate pays for its place in the pass.

        `model_offers` counts the draft model's offers that await a decision, this one included. It is 0 if
        this offer is another drafter's.
        """
        peers = max(1, model_offers)
        later_cost = self._share_of_step(peers) if model_offers and self.draft_cost.stepwise else 0.0
        return self._profit(stats, rate, rate, later_cost, peers, enough=0.0) > 0

    def add_alternatives(self, chances: Sequence[float]) -> int:
        """Add the alternatives that pay and return their number. `chances` must be in falling order."""
        curve = self._curve
        num_tokens = self.num_tokens
        count = 0
        best = 0.0
        earned = 0.0
        for added, chance in enumerate(chances[: len(curve) - 1 - num_tokens], 1):
            earned += chance
            cost = self._verify_price * (curve[num_tokens + added] - curve[num_tokens])
            # An accepted alternative is not in the cache, so it costs a token of the next pass too.
            profit = earned - cost - earned * cost / added
            if profit > best:
                count, best = added, profit
        self.num_tokens += count
        return count

    def worth_reading(self, unread: range, horizon: int) -> bool:
        """True if the draft model should read all of `unread`, and False if it should skim."""
        return self._price * self.draft_cost.catching_up(unread) < READING_GAIN * horizon

    def worth_asking(self, questions: Sequence[Question]) -> list[bool]:
        """Decide for each sequence whether to run a step of the draft model. They share its cost."""
        step = self._price * self.draft_cost.step
        own = self._price * self.draft_cost.per_sequence
        share = self._share_of_step(len(questions))
        gains = []
        for stats, free_rate, unread, horizon in questions:
            model_rate = self.rates.of_model(stats).value
            high, low = max(free_rate, model_rate), min(free_rate, model_rate)
            # Two drafters together are right more often than either alone.
            with_model = high + 0.5 * low * (1 - high)
            later_cost = share if model_rate > free_rate and self.draft_cost.stepwise else 0.0
            gain = self._profit(stats, with_model, high, later_cost, len(questions))
            if free_rate:
                gain -= self._profit(stats, free_rate, high, later_cost, len(questions))
            # Tokens read now need not be read later, so their cost is spread over the rounds to come.
            investment = self._price * self.draft_cost.catching_up(unread)
            gains.append(gain - own - investment / max(1.0, horizon / TOKENS_PER_DRAFT_ROUND))
        if sum([gain for gain in gains if gain > 0]) > step - own:
            self._exploration_budget = 0.0
            return [gain > 0 for gain in gains]
        if all(question.stats.num_tokens == 1 for question in questions):
            self._disabled_until = self._rounds + len(questions) // SEQUENCES_PER_DISABLED_ROUND
        return self._probe(questions)

    def steps_worth_taking(self, all_stats: Sequence[AcceptanceStats], most: int) -> int:
        """Return how many draft steps to chain in one run for these sequences. It is at least one."""
        count = len(all_stats)
        step_cost = self.draft_cost.step + (count - 1) * self.draft_cost.per_sequence
        rates = [self.rates.of_model(stats).value for stats in all_stats]
        for steps in range(1, most):
            num_tokens = self.num_tokens + steps * count
            if num_tokens + count >= len(self._curve):
                return steps
            gain = sum([s.survival * rate ** (steps + 1) for s, rate in zip(all_stats, rates, strict=True)])
            if gain <= self._price * (step_cost + self._curve[num_tokens + count] - self._curve[num_tokens]):
                return steps
        return most

    def _probe(self, questions: Sequence[Question]) -> list[bool]:
        """Run a disabled draft model once to measure it again, if the exploration budget allows."""
        answers = [False] * len(questions)
        for index, (stats, _, unread, _) in enumerate(questions):
            seconds = self.draft_cost.step + self.draft_cost.catching_up(unread)
            if stats.num_tokens == 1 and self._exploration_budget >= seconds:
                self._exploration_budget -= seconds
                self.rates.of_model(stats).discount()
                answers[index] = True
                break
        return answers

    def _share_of_step(self, num_sequences: int) -> float:
        """Return what each of so many sequences pays for a step of the draft model, in tokens."""
        own = self.draft_cost.per_sequence
        return self._price * (own + (self.draft_cost.step - own) / num_sequences)

    def _profit(
        self,
        stats: AcceptanceStats,
        rate: float,
        later_rate: float,
        later_cost: float,
        peers: int,
        enough: float = 1e9,
    ) -> float:
        """Return the tokens gained, less their cost, by one more draft token and the best number after it.

        The first has the acceptance rate `rate`. Each later one has `later_rate`, and costs `later_cost` to
        draft. The search stops once the profit exceeds `enough`.

        `peers` sequences, this one included, have about the same choice. They share a jump in the pass's
        cost, which none of them might pay alone.
        """
        curve = self._curve
        padded = self._padded
        price = self._verify_price
        now = self.num_tokens
        room = len(curve) - 1 - now
        host_cost = self._price * DRAFT_TOKEN_SECONDS
        survival = stats.survival * rate
        earned = 0.0
        best = 0.0
        for input_size in padded[stats.num_tokens + 1 : stats.num_tokens + 1 + LOOKAHEAD]:
            added = input_size - padded[stats.num_tokens]
            if added > room:
                break
            seconds = curve[now + added] - curve[now]
            if peers > 1 and added:
                sharing = min(peers, room // added)
                seconds = min(seconds, (curve[now + sharing * added] - curve[now]) / sharing)
            earned += survival - host_cost
            profit = earned - price * seconds
            if profit > best:
                best = profit
            survival *= later_rate
            if best > enough or survival <= later_cost + 0.01:
                break
            earned -= later_cost
        return best

    def overlap_steps(self, stats: AcceptanceStats) -> int:
        """Return how many draft steps to run while the target runs the coming pass.

        Now and then it does the opposite of what has paid so far, so that the estimate stays current.
        """
        self._overlap_chances += 1
        period = 2 if self._overlap_chances < OVERLAP_TRIAL_EVERY else OVERLAP_TRIAL_EVERY
        if (self._overlap_gain > 0) == (self._overlap_chances % period == 0):
            return 0
        steps = min(stats.num_tokens, int(self._curve[self.num_tokens] / max(self.draft_cost.step, 1e-9)))
        # The first step only drafts the bonus token, which the target gives anyway.
        return steps if steps > 1 else 0

    def observe_overlap(self, seconds: float, steps_saved: int) -> None:
        """Record a pass that ran beside the draft model, and the draft steps that this saved."""
        gain = steps_saved * self.draft_cost.step - (seconds - self._curve[self.num_tokens])
        self._overlap_gain += 0.1 * (gain - self._overlap_gain)

    def observe_round(self, tokens: int, seconds: float) -> None:
        self._earned = 0.95 * self._earned + tokens * self._plain_token
        self._spent = 0.95 * self._spent + seconds
        self._exploration_budget += PROBE_SHARE * seconds
