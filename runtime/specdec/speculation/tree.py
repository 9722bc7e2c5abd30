"""One sequence's draft while it grows: the drafters' drafts, merged into a tree with a chance for each node.

A node's *chance* is the probability that the target accepts it and all its ancestors. The tree holds more
nodes than will be verified, since the planner gives out the pass's rows only once drafting has ended.

Rejection sampling allows no such second thoughts about a token that was drawn at random. So its row and those
of its ancestors are reserved before the draw. Every other node is a point mass, on which the output does not
depend, and may be kept or dropped for any reason.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from specdec.core.draft import ROOT, Choice, Draft
from specdec.core.sequence import Sequence
from specdec.sampling.distribution import Distribution
from specdec.sampling.draft_token import DraftToken
from specdec.speculation.acceptance_stats import AcceptanceStats, Estimate
from specdec.speculation.planner import Planner
from specdec.speculation.proposal import Budget, Drafter, Offer
from specdec.speculation.roster import Roster

CARRIED_RATE = 0.7
"""The prior for a draft token that was drafted during the previous round."""
FRESH_DRAFT_RATE = 0.3
"""About how often a drafter with no model is right after a token that it did not propose itself."""
_PROBABILITY = attrgetter("probability")


@dataclass(slots=True, eq=False)
class Node:
    token: int
    origin: str
    parent: "Node | None"
    depth: int
    probability: float = 0.0
    """That the target picks this token if it reaches the parent."""
    chance: float = 0.0
    q: Distribution | None = None
    has_row: bool = False
    children: dict[int, "Node"] = field(default_factory=dict)
    drafts: dict[Drafter, Iterator[Offer]] = field(default_factory=dict)
    """The drafts that have led to this node, and whose next offers have yet to be read."""
    is_open: bool = False
    """True once the drafters with no model have been asked what follows."""
    offers: tuple[Offer, ...] = ()
    """What the drafters say of the position after this node."""
    model_offer: Offer | None = None
    model_was_asked: bool = False
    estimate: Estimate | None = None
    _path: list[DraftToken] | None = None

    @property
    def path(self) -> list[DraftToken]:
        """The draft tokens up to and including this one."""
        if self._path is None:
            self._path = [*self.parent.path, DraftToken(self.token, self.origin)] if self.parent else []
        return self._path

    def ending(self) -> float:
        """The probability that the round ends here, because no child is the target's token."""
        return self.chance - sum([child.chance for child in self.children.values()])


class DraftTree:
    def __init__(
        self,
        sequence: Sequence,
        stats: AcceptanceStats,
        roster: Roster,
        planner: Planner,
        has_mask: Callable[[Sequence], bool],
    ) -> None:
        self.sequence = sequence
        self.stats = stats
        self.root = Node(sequence.tokens[-1], "", None, 0, 1.0, 1.0, has_row=True)
        self.nodes: list[Node] = []
        """All but the root. A parent comes before its children."""
        self._roster = roster
        self._planner = planner
        self._has_mask = has_mask
        self._max_depth = min(sequence.max_draft_depth, planner.max_depth)
        self._least_chance = planner.least_chance(sequence.sampler.grammar is not None)
        self._sampler_path: list[DraftToken] = []

    def carry(self, chain: list[DraftToken]) -> None:
        """Start with tokens that were drafted during the last pass. Some may have been drawn already."""
        node = self.root
        for token, origin, q in chain[: self._max_depth]:
            if not self._planner.reserve(self.stats, 1):
                return
            node.offers = (Offer(origin, token, "carried", CARRIED_RATE),)
            node.model_was_asked = True
            node = self._add_child(node, token, origin)
            node.q = q
            node.has_row = True

    def grow(self, start: Node) -> None:
        """Below this node, update the chances and follow the drafts as far as that takes no model pass."""
        if self._can_have_children(start):
            self._read_offers(start)
        least = self._least_chance
        stack = [start]
        while stack:
            node = stack.pop()
            for child in self._update_children(node):
                if child.drafts or not child.is_open:
                    is_promising = child.chance * (1.0 if child.drafts else FRESH_DRAFT_RATE) >= least
                    if (is_promising or child.has_row) and self._can_have_children(child):
                        self._read_offers(child)
                if child.estimate is not None:
                    stack.append(child)

    def graft(self, node: Node, model: Drafter, draft: Iterator[Offer]) -> None:
        """Add the draft that the model has made after this node."""
        node.model_was_asked = True
        node.drafts[model] = draft
        self.grow(node)

    def budget(self, node: Node, steps: int = 1) -> Budget:
        return Budget(node.path, self._max_depth - node.depth, steps)

    def frontier(self) -> list[Node]:
        """The nodes at which the draft model could go on, with the likeliest end of the round first."""
        least = self._least_chance
        nodes = [
            node
            for node in (self.root, *self.nodes)
            if not node.model_was_asked
            and (node.chance > least or not node.depth)
            and self._can_have_children(node)
        ]
        return sorted(nodes, key=Node.ending, reverse=True) if len(nodes) > 1 else nodes

    def candidates(self) -> list[Node]:
        """The nodes that could use a row. Nothing follows an end token, so its row would be wasted."""
        ends = self.sequence.end_tokens
        return [node for node in self.nodes if node.chance and not node.has_row and node.token not in ends]

    def draft(self) -> Draft:
        """The nodes that have a row, depth first. The likeliest path comes first, and so needs no copying."""
        draft = Draft()
        _add_rows(draft, self.root, ROOT)
        return draft

    def learn(self, choices: list[Choice]) -> None:
        """Score every estimate along the committed tokens."""
        node: Node | None = self.root
        for token, probability, _, _ in choices:
            if node is None:
                return
            if node.estimate is not None:
                node.estimate.learn(token)
            if node.model_offer is not None:
                self._planner.rates.of_model(self.stats).observe(
                    node.model_offer.acceptance(token, probability)
                )
            node = node.children.get(token)

    def close(self) -> None:
        """Undo the cycles between parents and children, so that no round leaves work for the collector."""
        for node in self.nodes:
            node.parent = None

    def move_sampler(self, path: list[DraftToken]) -> None:
        """Bring the sampler to the position after these draft tokens."""
        here = self._sampler_path
        shared = 0
        for ours, theirs in zip(here, path, strict=False):
            if ours.token != theirs.token:
                break
            shared += 1
        if shared < len(here):
            self._roster.rewind(self.sequence, shared)
        for draft_token in path[shared:]:
            self._roster.advance(self.sequence, draft_token.token)
        self._sampler_path = path

    def _can_have_children(self, node: Node) -> bool:
        return node.depth < self._max_depth and not (node.depth and node.token in self.sequence.end_tokens)

    def _read_offers(self, node: Node) -> None:
        """Take each drafter's offer for the position after the node, and estimate the candidates."""
        sequence = self.sequence
        roster = self._roster
        self.move_sampler(node.path)
        if not (roster.of(sequence) and self._has_mask(sequence)):
            return
        drafts = node.drafts
        node.drafts = {}
        if not node.is_open:
            node.is_open = True
            for drafter in roster.of(sequence):
                if drafter is not roster.model and drafter not in drafts:
                    (drafts[drafter],) = roster.ask(drafter, [sequence], [self.budget(node)])
        continued = []
        drawn = None
        for drafter, draft in drafts.items():
            offer = roster.next_offer(drafter, sequence, draft)
            if offer is None:
                continue
            node.offers += (offer,)
            if drafter is roster.model:
                node.model_offer = offer
                node.model_was_asked = True
            token = offer.token
            if token is None:
                token = drawn = self._draw(node, offer)
            continued.append((token, offer.origin, drafter, draft))
        if continued or (node.offers and node.estimate is None):
            # A runner-up may turn out twice as likely as the model says.
            least = self._least_chance / max(2 * node.chance, 1e-9)
            node.estimate = self._planner.rates.estimate(self.stats, node.offers, drawn, least)
        for token, origin, drafter, draft in continued:
            if token is not None:
                child = node.children.get(token) or self._add_child(node, token, origin)
                if not (drafter is roster.model and child.model_was_asked):
                    child.drafts[drafter] = draft

    def _draw(self, node: Node, offer: Offer) -> int | None:
        """Draw a child from the offer's q, if its row pays. That is decided first, and never undone."""
        children = node.children.values()
        if not node.chance or any(child.q for child in children):
            return None
        rival = max(node.estimate.probabilities.values(), default=0.0) if node.estimate else 0.0
        if self._planner.branches:
            gain = offer.prior * (1 - rival)
        elif rival > offer.prior or any(child.has_row for child in children):
            return None
        else:
            gain = offer.prior
        ancestors = []
        ancestor: Node | None = node
        while ancestor is not None and not ancestor.has_row:
            ancestors.append(ancestor)
            ancestor = ancestor.parent
        if not self._planner.reserve_if_it_pays(self.stats, len(ancestors) + 1, node.chance * gain):
            return None
        token = offer.draw(self.sequence.sampler.rng)
        child = node.children.get(token) or self._add_child(node, token, offer.origin)
        if child.has_row:
            self._planner.reserve(self.stats, -1)
        child.q = offer.q
        for reserved in (*ancestors, child):
            reserved.has_row = True
        return token

    def _update_children(self, node: Node) -> Iterable[Node]:
        """Give each child its chance. A candidate becomes a child once it is likely enough for a row."""
        children = node.children
        probabilities = node.estimate.probabilities if node.estimate else {}
        if not self._planner.branches and len(probabilities) > 1:
            # The target takes only a chain, so one child stands for the position.
            reserved = [token for token, child in children.items() if child.has_row]
            token = reserved[0] if reserved else max(probabilities, key=probabilities.__getitem__)
            probabilities = {token: probabilities[token]}
        for token, probability in probabilities.items():
            if token not in children and node.chance * probability >= self._least_chance:
                self._add_child(node, token, _origin(node.offers, token))
        for token, child in children.items():
            child.probability = probabilities.get(token, 0.0)
            child.chance = node.chance * child.probability
        return children.values()

    def _add_child(self, parent: Node, token: int, origin: str) -> Node:
        child = parent.children[token] = Node(token, origin, parent, parent.depth + 1)
        self.nodes.append(child)
        return child


def _add_rows(draft: Draft, node: Node, index: int) -> None:
    """Add the descendants of a node, which has this index in the draft."""
    children = list(node.children.values())
    if len(children) > 1:
        children.sort(key=_PROBABILITY, reverse=True)
    for child in children:
        if child.has_row:
            child_index = draft.add(child.token, index, child.origin, child.q)
            if child.children:
                _add_rows(draft, child, child_index)


def _origin(offers: tuple[Offer, ...], token: int) -> str:
    """The first drafter that named the token gets the credit, and otherwise the model that ranked it."""
    for offer in offers:
        if offer.token == token:
            return offer.origin
    return next(offer.origin for offer in offers if offer.probabilities)
