"""Decides which nodes of the draft trees get a row of the pass, and when a step of the draft model pays.

Everything is priced in tokens. A second costs as many tokens as decoding currently makes in a second. A draft
token earns the probability that it and all before it are accepted, which is what it adds to the expected
acceptance length. Taking every step that earns more than it costs gives the most tokens a second.

The planner is deterministic and sees numbers only: it is told timings, and never reads a clock or the text.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from specdec.model import ANY_LENGTH
from specdec.options import MAX_DRAFT_TOKENS
from specdec.speculation.acceptance_stats import AcceptanceRates, AcceptanceStats
from specdec.speculation.costs import MAX_PASS_TOKENS, DraftCost, TargetCost
from specdec.speculation.gain import Gain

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
MODEL_OFFER_SECONDS = 1e-4
"""The host's work on the draft model's scores for one more node."""
MASK_SECONDS = 1.5e-4
"""The time that a grammar takes for the mask after one more node."""
LEAST_CHANCE = 0.02
"""Nothing is drafted after a less likely node, however cheap rows are."""
READING_GAIN = 0.15
"""The share of time that a draft model saves by reading the whole text instead of skimming it."""


class Question(NamedTuple):
    """What the planner needs to decide whether to run the draft model after a node of a sequence's tree."""

    stats: AcceptanceStats
    chance: float
    """The probability that the target reaches the node."""
    free_rate: float
    """The probability that it then picks a child which the node has already, such as prompt lookup's."""
    rivals: int
    """How many nodes have no row yet, but will get one before the draft model's token does."""
    unread: range
    """The positions that the draft model has to read first."""
    horizon: int
    """The output tokens still expected, over which the cost of reading `unread` is spread."""


class Planner:
    """Gives the drafters their budgets, from measured costs and rates.

    A round calls `begin`, `worth_asking` before each run of the draft model, `give_rows` and `observe_round`.
    """

    def __init__(
        self, padded: Callable[[int], int], max_batch_tokens: int, max_rollback: int = ANY_LENGTH
    ) -> None:
        """`max_rollback` is how many tokens of one sequence the target can take back."""
        self.rates = AcceptanceRates()
        self.target_cost = TargetCost()
        self.draft_cost = DraftCost()
        self.gain = Gain()
        self.num_tokens = 0
        """The tokens in the coming pass so far, over all sequences and with padding."""
        self.branches = False
        """True if the coming pass takes trees, and False if it takes only chains."""
        self._max_batch_tokens = max_batch_tokens
        longest = min(max_batch_tokens, max_rollback + 1, MAX_DRAFT_TOKENS + 1)
        self._padded = [0] + [padded(size) for size in range(1, longest + 1)]
        self._pads = self._padded != list(range(longest + 1))
        self._room = 0  # draft tokens that the pass can still score
        self._num_sequences = 1
        self._last_rows = 0
        self._curve = [0.0]
        self._price = 0.0  # in tokens a second
        self._verify_price = 0.0
        self._plain_token = 0.0  # seconds for a token without speculation
        self._exploration_budget = 0.0  # seconds that a probe may take
        self._rounds = 0
        self._disabled_until = 0
        self._overlap_chances = 0
        self._overlap_gain = 0.0

    def begin(
        self,
        all_stats: Sequence[AcceptanceStats],
        context: int,
        other_tokens: int,
        room: int,
        max_branch_tokens: int,
    ) -> None:
        """Start a round, whose pass can score `room` more draft tokens.

        `other_tokens` counts the tokens of chunked prefills that share the pass.
        """
        self._rounds += 1
        self.branches = max_branch_tokens > 0
        self._room = min(room, max_branch_tokens or room)
        num_sequences = self._num_sequences = len(all_stats)
        self.num_tokens = other_tokens + sum([self._padded[stats.num_tokens] for stats in all_stats])
        self._curve = self.target_cost.curve(
            num_sequences, context, min(self._max_batch_tokens, MAX_PASS_TOKENS, self.num_tokens + 80)
        )
        plain_pass = self._curve[num_sequences * self._padded[1]]
        self._plain_token = plain_pass / num_sequences + self.gain.host_seconds
        self._price = self.gain.speed_up / self._plain_token
        self._verify_price = self._price * (1.0 if self._rounds % EXPLORE_EVERY else 0.5)

    @property
    def draft_disabled(self) -> bool:
        """True for a few rounds after the draft model did not pay for a large batch.

        Deciding whether to run it takes time too, so the question is not asked again at once.
        """
        return self._rounds < self._disabled_until

    @property
    def max_depth(self) -> int:
        return min(len(self._padded) - 2, self._room)

    def least_chance(self, needs_masks: bool) -> float:
        """Return the drafters' budget: after a node with a lower chance, no draft token could pay."""
        curve = self._curve
        now = self.num_tokens
        # A row is cheapest where many share a jump in the pass's cost. Padding may give one for nothing.
        counts = () if self._pads else (1, 4, 16, len(curve) - 1 - now)
        row = min(
            [(curve[now + n] - curve[now]) / n for n in counts if 0 < n < len(curve) - now], default=0.0
        )
        host = DRAFT_TOKEN_SECONDS + MASK_SECONDS * needs_masks
        return max(LEAST_CHANCE, self._verify_price * row + self._price * host)

    def reserve(self, stats: AcceptanceStats, rows: int) -> bool:
        """Promise a sequence so many more rows, if its input and the pass have room for them."""
        size = stats.num_tokens + rows
        if rows > self._room or size >= len(self._padded):
            return False
        num_tokens = self.num_tokens + self._padded[size] - self._padded[stats.num_tokens]
        if num_tokens >= len(self._curve):
            return False
        self.num_tokens = num_tokens
        self._room -= rows
        stats.num_tokens = size
        return True

    def reserve_if_it_pays(self, stats: AcceptanceStats, rows: int, chance: float) -> bool:
        """The same for a token that is yet to be drawn, with this chance, and its ancestors with no row."""
        later_rate = self.rates.of_model(stats).value
        later_cost = self._share_of_step(self._num_sequences) if self.draft_cost.stepwise else 0.0
        size = stats.num_tokens + rows - 1
        now = self.num_tokens + rows - 1
        profit = self._profit(size, now, chance, later_rate, later_cost, self._num_sequences, enough=0.0)
        return profit > 0 and self.reserve(stats, rows)

    def give_rows(self, nodes: Sequence[tuple[float, AcceptanceStats]]) -> list[int]:
        """Return the indices of the nodes that get a row. They come with their chances, in falling order.

        A parent is likelier than its children, so any start of that order is a tree. This takes the start
        with the most profit, which may lie beyond a jump in the pass's cost.
        """
        curve = self._curve
        base = curve[self.num_tokens]
        host_cost = self._price * DRAFT_TOKEN_SECONDS
        full: list[AcceptanceStats] = []
        taken: list[int] = []
        earned = best = 0.0
        count = 0
        for index, (chance, stats) in enumerate(nodes):
            if chance <= host_cost:
                break
            if stats in full:
                continue
            if not self.reserve(stats, 1):
                full.append(stats)
                continue
            taken.append(index)
            earned += chance - host_cost
            # Exploration goes only a little beyond the last round, or it would not show where a jump lies.
            price = self._verify_price if len(taken) <= 1.25 * self._last_rows + 1 else self._price
            profit = earned - price * (curve[self.num_tokens] - base)
            if profit > best:
                best = profit
                count = len(taken)
        for index in taken[count:]:
            self.reserve(nodes[index][1], -1)
        self._last_rows = count
        return taken[:count]

    def worth_reading(self, unread: range, horizon: int, encoding_seconds: float = 0.0) -> bool:
        """True if the draft model should read all of `unread`, and False if it should skim."""
        return self._price * (self.draft_cost.catching_up(unread) + encoding_seconds) < READING_GAIN * horizon

    def worth_asking(self, questions: Sequence[Question]) -> list[bool]:
        """Decide for each sequence whether to run a step of the draft model. They share its cost."""
        step = self._price * self.draft_cost.step
        own = self._price * self.draft_cost.per_sequence
        share = self._share_of_step(len(questions))
        now = self.num_tokens + sum([question.rivals for question in questions])
        gains = []
        for stats, chance, free_rate, rivals, unread, horizon in questions:
            model_rate = self.rates.of_model(stats).value
            high, low = max(free_rate, model_rate), min(free_rate, model_rate)
            # Two drafters together are right more often than either alone.
            with_model = high + 0.5 * low * (1 - high)
            later_cost = share if model_rate > free_rate and self.draft_cost.stepwise else 0.0
            size = stats.num_tokens + rivals
            gain = self._profit(size, now, chance * with_model, high, later_cost, len(questions))
            if free_rate:
                gain -= self._profit(size, now, chance * free_rate, high, later_cost, len(questions))
            # Tokens read now need not be read later, so their cost is spread over the rounds to come.
            investment = self._price * self.draft_cost.catching_up(unread)
            gains.append(gain - own - investment / max(1.0, horizon / TOKENS_PER_DRAFT_ROUND))
        if sum([gain for gain in gains if gain > 0]) > step - own:
            self._exploration_budget = 0.0
            return [gain > 0 for gain in gains]
        if all(question.chance == 1 for question in questions):
            self._disabled_until = self._rounds + len(questions) // SEQUENCES_PER_DISABLED_ROUND
        return self._probe(questions)

    def worth_joining_step(self, stats: AcceptanceStats, chance: float, num_tokens: int) -> bool:
        """True if a step should read so many more tokens, to go on where a round ends with this chance."""
        gain = chance * self.rates.of_model(stats).value - self.least_chance(needs_masks=False)
        return gain > self._price * (self.draft_cost.per_token * num_tokens + MODEL_OFFER_SECONDS)

    def steps_worth_taking(self, questions: Sequence[Question], most: int) -> int:
        """Return how many draft steps to chain in one run, for which a GPU waits once. At least one."""
        if most <= 1:
            return 1
        count = len(questions)
        step_cost = self.draft_cost.step + (count - 1) * self.draft_cost.per_sequence
        lines = [(question.chance, self.rates.of_model(question.stats).value) for question in questions]
        now = self.num_tokens + sum([question.rivals for question in questions])
        for steps in range(1, most):
            num_tokens = now + steps * count
            if num_tokens + count >= len(self._curve):
                return steps
            gain = sum([chance * rate ** (steps + 1) for chance, rate in lines])
            if gain <= self._price * (step_cost + self._curve[num_tokens + count] - self._curve[num_tokens]):
                return steps
        return most

    def _probe(self, questions: Sequence[Question]) -> list[bool]:
        """Run a disabled draft model once to measure it again, if the exploration budget allows."""
        answers = [False] * len(questions)
        for index, (stats, chance, _, _, unread, _) in enumerate(questions):
            seconds = self.draft_cost.step + self.draft_cost.catching_up(unread)
            if chance == 1 and self._exploration_budget >= seconds:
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
        size: int,
        now: int,
        chance: float,
        later_rate: float,
        later_cost: float,
        peers: int,
        enough: float = 1e9,
    ) -> float:
        """Return the tokens gained, less their cost, by one more draft token and the best number after it.

        The sequence has `size` tokens so far, and the pass `now`. The first new token has this `chance`. Each
        later one has the acceptance rate `later_rate`, and costs `later_cost` to draft. The search stops once
        the profit exceeds `enough`.

        `peers` sequences, this one included, have about the same choice. They share a jump in the pass's
        cost, which none of them might pay alone.
        """
        curve = self._curve
        padded = self._padded
        price = self._verify_price
        room = len(curve) - 1 - now
        host_cost = self._price * DRAFT_TOKEN_SECONDS
        survival = chance
        earned = 0.0
        best = 0.0
        for input_size in padded[size + 1 : size + 1 + min(LOOKAHEAD, self._room)]:
            added = input_size - padded[size]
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

    def overlap_steps(self, most: int) -> int:
        """Return how many draft steps to run while the target runs the coming pass.

        Now and then it does the opposite of what has paid so far, so that the estimate stays current.
        """
        self._overlap_chances += 1
        period = 2 if self._overlap_chances < OVERLAP_TRIAL_EVERY else OVERLAP_TRIAL_EVERY
        if (self._overlap_gain > 0) == (self._overlap_chances % period == 0):
            return 0
        steps = min(most, int(self._curve[self.num_tokens] / max(self.draft_cost.step, 1e-9)))
        # The first step only drafts the bonus token, which the target gives anyway.
        return steps if steps > 1 else 0

    def observe_overlap(self, seconds: float, steps_saved: int) -> None:
        """Record a pass that ran beside the draft model, and the draft steps that this saved."""
        gain = steps_saved * self.draft_cost.step - (seconds - self._curve[self.num_tokens])
        self._overlap_gain += 0.1 * (gain - self._overlap_gain)

    def observe_round(self, tokens: int, seconds: float, planting_seconds: float) -> None:
        """Record a round in which trees were planted."""
        self.gain.observe(self._num_sequences, tokens * self._plain_token, seconds, planting_seconds)
        self._exploration_budget += PROBE_SHARE * seconds
