"""Grows a tree of draft tokens for each sequence, of which the planner gives the likeliest a row."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from specdec.core.draft import Batch, Draft, Outcome
from specdec.core.sequence import Sequence
from specdec.model import Model
from specdec.sampling.draft_token import DraftToken
from specdec.speculation.acceptance_stats import AcceptanceStats, Rule
from specdec.speculation.costs import MAX_PASS_TOKENS
from specdec.speculation.fixed import FixedProposer
from specdec.speculation.planner import Planner
from specdec.speculation.proposal import Drafter
from specdec.speculation.roster import Roster
from specdec.speculation.stepping import step_model
from specdec.speculation.tree import DraftTree


@dataclass(slots=True, eq=False)
class _State:
    """What the proposer keeps for one running sequence."""

    stats: AcceptanceStats
    tree: DraftTree | None = None
    carried: list[DraftToken] = field(default_factory=list)
    """Draft tokens that were drafted during the last pass. The next draft starts with them."""


class PlannedProposer:
    """Implements `specdec.core.draft.Proposer`. It hands requests with `draft_tokens` to `FixedProposer`."""

    def __init__(
        self,
        target: Model,
        planner: Planner,
        drafters: Mapping[str, Drafter],
        clock: Callable[[], float],
        side_by_side: bool = False,
    ) -> None:
        """`side_by_side` is True if the draft model can run while the target does."""
        self.planner = planner
        self.roster = Roster(drafters, clock, planner.draft_cost.observe_run)
        self.drafter_names = tuple(drafters)
        self._fixed = FixedProposer(self.roster)
        self._target = target
        self._clock = clock
        self._side_by_side = side_by_side
        self._states: dict[Sequence, _State] = {}
        self._drafts: dict[Sequence, Draft] = {}
        self._began = 0.0
        self._planting_seconds: float | None = None
        self._pass_seconds = 0.0
        self._is_plain = False
        self._context = 0
        self._has_prefills = False
        self._steps_ahead = 0
        self._overlap_seconds: float | None = None

    def propose(self, batch: Batch) -> dict[Sequence, Draft]:
        self._began = self._clock()
        self._has_prefills = bool(batch.prefills)
        if not batch.decoding:
            return {}
        fixed = [sequence for sequence in batch.decoding if sequence.options.draft_tokens]
        drafts = self._fixed.propose(batch._replace(decoding=fixed)) if fixed else {}
        self._begin_plan(batch, drafts)

        # Draft: first what costs no pass of a model, and then the draft model's steps, while they pay.
        planned = [sequence for sequence in batch.decoding if sequence.options.draft_tokens is None]
        if self.planner.gain.is_paused(len(batch.decoding)):
            planned = [sequence for sequence in planned if self._states[sequence].carried]
        planting = self._clock()
        trees = [self._plant(sequence, batch) for sequence in planned if self.roster.of(sequence)]
        self._planting_seconds = self._clock() - planting if trees else None
        if trees:
            step_model(trees, self.roster, self.planner, batch.alone)
            # Plan: of all the trees' nodes, the likeliest get the rows that pay.
            ranked = [(node, tree.stats) for tree in trees for node in tree.candidates()]
            ranked.sort(key=lambda pair: -pair[0].chance)
            for index in self.planner.give_rows([(node.chance, stats) for node, stats in ranked]):
                ranked[index][0].has_row = True
            drafts |= {tree.sequence: tree.draft() for tree in trees}
        self._drafts = {sequence: drafts.get(sequence) or Draft() for sequence in batch.decoding}
        self._is_plain = not (trees or fixed)
        return self._drafts

    def plans_to_draft_ahead(self, batch: Batch) -> bool:
        if not (self._side_by_side and batch.alone and batch.decoding):
            return False
        state = self._states[batch.decoding[0]]
        trunk = self._drafts[batch.decoding[0]].trunk()
        is_drafting = (
            state.tree and trunk and any(n.model_was_asked for n in (state.tree.root, *state.tree.nodes))
        )
        self._steps_ahead = self.planner.overlap_steps(1 + len(trunk)) if is_drafting else 0
        return self._steps_ahead > 0

    def draft_ahead(self, batch: Batch) -> dict[Sequence, Draft]:
        (sequence,) = batch.decoding
        tree = self._states[sequence].tree
        assert tree is not None and self.roster.model is not None
        draft = self._drafts[sequence]
        trunk = draft.trunk()
        tree.move_sampler(trunk)
        chain = list(trunk)
        length = min(len(trunk) + self._steps_ahead, sequence.max_draft_depth)
        self._fixed.extend(batch, self.roster.model, {sequence: chain}, {sequence: length})
        return {sequence: draft.extended(len(trunk) - 1, chain[len(trunk) :])}

    def on_pass(self, batch: Batch, seconds: float, overlapped: bool) -> None:
        self._pass_seconds = seconds
        if overlapped:
            batch.decoding[0].stats.overlapped_rounds += 1
            self._overlap_seconds = seconds
        elif not batch.prefills:
            self.planner.target_cost.observe(
                self.planner.num_tokens, len(batch.decoding), self._context, seconds
            )
        else:
            self._observe_prefill(batch, seconds)

    def on_verified(self, outcomes: list[Outcome]) -> None:
        for outcome in outcomes:
            state = self._states.get(outcome.sequence)
            if state and state.tree:
                state.tree.learn(outcome.choices)
                state.tree.close()
                state.tree = None
                state.carried = _drafted_ahead(outcome)
            self.roster.on_verified(outcome)
        if self._overlap_seconds is not None:
            self.planner.observe_overlap(
                self._overlap_seconds, len(self._states[outcomes[0].sequence].carried)
            )
            self._overlap_seconds = None
        if self._has_prefills or not outcomes:
            return
        seconds = self._clock() - self._began
        if self._planting_seconds is not None:
            tokens = sum([len(outcome.choices) for outcome in outcomes])
            self.planner.observe_round(tokens, seconds, self._planting_seconds)
        elif self._is_plain:
            self.planner.gain.observe_plain_host((seconds - self._pass_seconds) / len(outcomes))

    def release(self, sequence: Sequence) -> None:
        self._states.pop(sequence, None)
        self._drafts = {}
        self.roster.release(sequence)

    def _begin_plan(self, batch: Batch, fixed_drafts: dict[Sequence, Draft]) -> None:
        all_stats = []
        room = batch.room
        for sequence in batch.decoding:
            if sequence not in self._states:
                self._states[sequence] = _State(AcceptanceStats(_rule(sequence)))
            stats = self._states[sequence].stats
            drafted = len(fixed_drafts[sequence].tokens) if sequence in fixed_drafts else 0
            stats.num_tokens = 1 + drafted
            room -= drafted
            all_stats.append(stats)
        self._context = sum([len(sequence.tokens) for sequence in batch.decoding])
        prefill_tokens = self._prefill_tokens(batch)
        self.planner.begin(all_stats, self._context, prefill_tokens, room, self._target.max_branch_tokens)

    def _observe_prefill(self, batch: Batch, seconds: float) -> None:
        """A prefill scores few tokens, so it is a poor guide to verifying. But it is better than none."""
        cost = self.planner.target_cost
        chunks = batch.prefills.values()
        num_tokens = self.planner.num_tokens if batch.decoding else self._prefill_tokens(batch)
        if 2 * cost.widest < num_tokens <= MAX_PASS_TOKENS:
            context = sum([len(s.tokens) for s in batch.decoding] + [chunk.start for chunk in chunks])
            cost.observe(num_tokens, len(batch.decoding) + len(chunks), context, seconds)

    def _prefill_tokens(self, batch: Batch) -> int:
        return sum([self._target.padded(len(chunk.tokens)) for chunk in batch.prefills.values()])

    def _plant(self, sequence: Sequence, batch: Batch) -> DraftTree:
        state = self._states[sequence]
        tree = state.tree = DraftTree(sequence, state.stats, self.roster, self.planner, batch.has_mask)
        tree.carry(state.carried)
        tree.grow(tree.root)
        return tree


def _rule(sequence: Sequence) -> Rule:
    if sequence.sampler.greedy:
        return "greedy"
    return "rejection" if sequence.options.seed is None else "seeded"


def _drafted_ahead(outcome: Outcome) -> list[DraftToken]:
    """If the bonus token was the first that was drafted during the pass, the later ones are still valid."""
    num_verified = outcome.input.num_logits - 1
    if not outcome.path or outcome.path[-1] != num_verified:
        return []
    return outcome.draft.line_after(num_verified)
