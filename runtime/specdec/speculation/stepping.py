"""Runs the draft model where the planner says that a step pays, and grafts its drafts onto the trees."""

from specdec.speculation.planner import Planner, Question
from specdec.speculation.proposal import SKIMMED, ModelBasedDrafter
from specdec.speculation.roster import Roster
from specdec.speculation.tree import DraftTree, Node

HORIZON = 96
"""An answer is expected to go on for this many tokens, or for its length so far if that is more."""
MAX_NODES = 6
"""One step goes on after at most so many nodes of a tree."""


def step_model(trees: list[DraftTree], roster: Roster, planner: Planner, alone: bool) -> None:
    """One run serves all sequences. Each is continued at the node where its round is likeliest to end."""
    model = roster.model
    while model and not planner.draft_disabled:
        began = roster.clock()
        trees = [tree for tree in trees if model in roster.of(tree.sequence)]
        try:
            asked = [(tree, *found) for tree in trees if (found := _question(tree, model, planner))]
        except BaseException:
            roster.drop(model, [tree.sequence for tree in trees])
            return
        if not asked:
            return
        answers = planner.worth_asking([question for _, _, question in asked])
        asked = [each for each, answer in zip(asked, answers, strict=True) if answer]
        if not asked:
            return
        sequences = [tree.sequence for tree, _, _ in asked]
        most = min(model.max_steps(sequences), max([tree.budget(node).length for tree, node, _ in asked]))
        steps = planner.steps_worth_taking([question for _, _, question in asked], most)
        places = [(tree, node) for tree, node, _ in asked]
        if alone and steps == 1 and model.takes_trees:
            tree, node = places[0]
            places += [(tree, other) for other in _beside(tree, node, planner)]
        budgets = [tree.budget(node, steps) for tree, node in places]
        drafts = roster.ask(model, [tree.sequence for tree, _ in places], budgets, alone)
        for (tree, node), draft in zip(places, drafts, strict=True):
            tree.graft(node, model, draft)
        if (run := model.last_run) and run.num_sequences > 1:
            # The host's work on each sequence is a part of a step's cost, and on a GPU most of it.
            seconds = (roster.clock() - began) / run.steps
            planner.draft_cost.observe_shared(run.num_sequences, run.num_tokens, seconds)
        # A model that is still reading a long text gives nothing, and goes on in the next round.
        trees = [tree for tree, node, _ in asked if node.model_offer]


def _question(tree: DraftTree, model: ModelBasedDrafter, planner: Planner) -> tuple[Node, Question] | None:
    sequence = tree.sequence
    length = len(sequence.tokens)
    horizon = min(sequence.max_length - length, max(HORIZON, length - sequence.prompt_length))
    for node in tree.frontier():
        unread = _backlog(tree, node, model, planner, horizon)
        if unread is not None:  # A head can go on only from its own last draft token.
            expected = node.chance * planner.rates.of_model(tree.stats).value
            rivals = sum([other.chance > expected and not other.has_row for other in tree.nodes])
            free_rate = 1 - node.ending() / node.chance
            return node, Question(tree.stats, node.chance, free_rate, rivals, unread, horizon)
    return None


def _beside(tree: DraftTree, first: Node, planner: Planner) -> list[Node]:
    """The further nodes that are worth their tokens in a step that is taken for `first`."""
    others = []
    reached = shared = _lineage(first)  # The step reads the nodes that are not shared, and the last that is.
    for node in tree.frontier()[:MAX_NODES]:
        lineage = _lineage(node)
        num_tokens = len(lineage - reached) + len(shared - lineage)
        if node is not first and planner.worth_joining_step(tree.stats, node.ending(), num_tokens):
            others.append(node)
            reached = reached | lineage
            shared = shared & lineage
    return others


def _lineage(node: Node | None) -> set[Node]:
    return {node} | _lineage(node.parent) if node else set()


def _backlog(
    tree: DraftTree, node: Node, model: ModelBasedDrafter, planner: Planner, horizon: int
) -> range | None:
    """Return the positions that the draft model would read: all unread ones, or a few if it skims."""
    sequence = tree.sequence
    stats = tree.stats
    path = node.path
    if stats.skimmed and not path and planner.worth_reading(range(len(sequence.tokens)), horizon // 2):
        # The answer has turned out long, so reading the whole text pays after all.
        stats.skimmed = False
        model.release(sequence)
    unread = model.unread(sequence, path)
    seconds = model.seconds_to_encode(sequence)
    if seconds and (unread is None or not planner.worth_reading(unread, horizon, seconds)):
        model.skip_images(sequence)
        unread = model.unread(sequence, path)
    if unread is None or len(unread) <= 2 * SKIMMED or planner.worth_reading(unread, horizon):
        return unread
    stats.skimmed = True
    model.skim(sequence, path)
    return model.unread(sequence, path)
