"""Invariants 1 and 2, by enumeration: every branch of the real loop's randomness is walked and weighed."""

from collections import Counter
from concurrent.futures import Future
from functools import partial

import numpy as np
import pytest

from scripted import (
    LateMasks,
    Loop,
    NoRepeats,
    ScriptedHead,
    ScriptedModel,
    generous_planner,
    near,
    random_logits,
    reference_distribution,
)
from specdec.core.draft import Draft
from specdec.sampling import acceptance
from specdec.speculation.planner import Planner
from specdec.speculation.tree import DraftTree

VOCAB, PROMPT = 3, [0, 1, 2, 0, 2, 1, 0, 1]
TARGET = random_logits(VOCAB, 1, scale=1.0)
DRAFT = near(TARGET, VOCAB, 2)


class EveryBranch:
    """A `RandomGenerator` that follows a given path of outcomes, and notes the branches that it passes by."""

    def __init__(self, path, todo):
        self.path, self.todo, self.depth, self.weight = list(path), todo, 0, 1.0

    def succeeds(self, probability):
        return self.pick(np.array([probability, 1 - probability])) == 0

    def pick(self, weights):
        if self.depth == len(self.path):
            first, *others = np.flatnonzero(weights > 0)
            self.todo += [[*self.path, other] for other in others]
            self.path.append(first)
        outcome, self.depth = self.path[self.depth], self.depth + 1
        self.weight *= weights[outcome] / weights.sum()
        return int(outcome)


class AtOnce:
    def submit(self, function, *arguments):
        future = Future()
        future.set_result(function(*arguments))
        return future


def enumerate_loop(
    options,
    *,
    length=4,
    end_tokens=(),
    rule=False,
    beside=None,
    top=64,
    on_device=False,
    block=None,
    branches=64,
):
    """The exact distribution of the loop's outputs, and the statistics of all its runs.

    With `block`, a head of that form drafts in place of the draft model.
    """
    outputs, todo, stats = Counter(), [[]], []
    while todo:
        rng = EveryBranch(todo.pop(), todo)
        target = ScriptedModel(TARGET, VOCAB, top=top, cost=lambda width, _: 1 + 0.25 * width)
        target.on_device, target.max_branch_tokens = on_device, branches
        drafter = ScriptedModel if block is None else partial(ScriptedHead, block=block)
        draft = drafter(DRAFT, VOCAB, top=top, cost=lambda width, _: 0.05 + 0.001 * width)
        loop = Loop(target, draft, end_tokens=end_tokens, beside=beside, warm=False)
        loop.planner.target_cost.observe(1, 1, 0, 1.25)
        loop.planner.target_cost.observe(8, 1, 0, 3.0)
        grammar = (LateMasks if rule == "late" else NoRepeats)(VOCAB) if rule else None
        loop.scheduler.masks._is_alone = lambda: rule != "late"
        result = loop.generate(PROMPT, rng=rng, rule=grammar, max_tokens=length, **options)
        outputs[tuple(result.token_ids)] += rng.weight
        stats.append(result.stats)
    return outputs, stats


def enumerate_target(options, length, end_tokens, rule, generated=()):
    if len(generated) == length or (generated and generated[-1] in end_tokens):
        return {generated: 1.0}
    p = reference_distribution(TARGET([*PROMPT, *generated]), PROMPT, generated, options, rule)
    return {
        text: probability * rest
        for token, probability in p.items()
        for text, rest in enumerate_target(options, length, end_tokens, rule, (*generated, token)).items()
    }


def largest_error(options, *, length=4, end_tokens=(), rule=False, **setup):
    outputs, stats = enumerate_loop(options, length=length, end_tokens=end_tokens, rule=rule, **setup)
    expected = enumerate_target(options, length, end_tokens, rule)
    assert any(run.accepted for run in stats)
    return max(abs(outputs[text] - expected.get(text, 0)) for text in {*outputs, *expected}), stats


SPECULATION = {
    "draft": {"speculate": "draft", "draft_tokens": 2},
    "lookup": {"speculate": "lookup", "draft_tokens": 2},
    "fixed": {"draft_tokens": 2},
    "planner": {},
}
SAMPLING = {
    "plain": {"temperature": 1.0},
    "top-k": {"temperature": 0.8, "top_k": 2},
    "top-p": {"temperature": 1.3, "top_p": 0.8},
    "min-p": {"temperature": 1.0, "min_p": 0.3},
    "penalties": {
        "temperature": 1,
        "repetition_penalty": 1.4,
        "presence_penalty": 0.3,
        "frequency_penalty": 0.5,
    },
    "all": {"temperature": 1.2, "top_k": 2, "top_p": 0.9, "frequency_penalty": -0.4, "logit_bias": {2: 0.7}},
}


@pytest.mark.parametrize("speculation", ["draft", "lookup", "planner"])
@pytest.mark.parametrize("sampling", SAMPLING)
def test_whole_outputs_have_the_targets_distribution(speculation, sampling):
    assert largest_error(SPECULATION[speculation] | SAMPLING[sampling])[0] < 1e-9


@pytest.mark.parametrize("setup", [{"end_tokens": (2,)}, {"rule": True}, {"top": 2}], ids=str)
@pytest.mark.parametrize("speculation", ["fixed", "planner"])
def test_with_an_end_token_a_grammar_or_reduced_outputs(speculation, setup):
    assert largest_error(SPECULATION[speculation] | {"temperature": 1.0, "top_p": 0.9}, **setup)[0] < 1e-9


@pytest.mark.parametrize("speculation", ["fixed", "planner"])
def test_with_masks_whose_lateness_depends_on_the_drawn_tokens(speculation):
    assert largest_error(SPECULATION[speculation] | {"temperature": 1.0}, length=5, rule="late")[0] < 1e-9


@pytest.mark.parametrize("block", [0, 3], ids=["steps", "blocks"])
@pytest.mark.parametrize(
    ("options", "setup"),
    [
        ({"speculate": "head", "draft_tokens": 2, "temperature": 1.0}, {}),
        ({"speculate": "head", "draft_tokens": 2} | SAMPLING["all"], {"top": 2}),
        ({"temperature": 1.0, "top_p": 0.9}, {"rule": True}),
        ({"temperature": 1.0}, {"end_tokens": (2,)}),
    ],
)
def test_with_a_head_alone_or_mixed_with_lookup(block, options, setup, caplog):
    error, stats = largest_error(options, block=block, **setup)
    assert error < 1e-9 and not caplog.records
    assert any(run.accepted_by.get("head") for run in stats)
    assert any(run.draft_lengths.get(2) for run in stats)


@pytest.mark.parametrize("top", [1, 2, 3])
@pytest.mark.parametrize("speculation", ["draft", "lookup"])
def test_with_the_tail_left_on_the_device(speculation, top):
    options = SPECULATION[speculation] | {"temperature": 1.3}
    assert largest_error(options, length=3, top=top, on_device=True)[0] < 1e-9


@pytest.mark.parametrize("branches", [0, 64], ids=["chains", "trees"])
def test_the_planner_stops_at_many_lengths_and_mixes_sources_without_bias(branches):
    error, stats = largest_error({"temperature": 1.0}, branches=branches)
    assert error < 1e-9
    assert {length for run in stats for length in run.draft_lengths} >= {0, 1, 2}
    assert {origin for run in stats for origin in run.drafted_by} == {"draft", "lookup"}


@pytest.mark.parametrize(
    ("options", "setup"),
    [
        (SAMPLING["plain"], {}),
        (SAMPLING["all"], {"end_tokens": (2,)}),
        (SAMPLING["plain"], {"rule": "late"}),
        (SAMPLING["plain"], {"top": 2, "on_device": True, "length": 3}),
        (SAMPLING["plain"], {"block": 3}),
    ],
    ids=["plain", "processors", "late masks", "tail on the device", "block head"],
)
def test_trees_are_exact(options, setup, monkeypatch):
    kept, keep = [], ScriptedModel.keep
    monkeypatch.setattr(ScriptedModel, "keep", lambda *arguments: kept.append(1) or keep(*arguments))
    with generous_planner(depth=3, rows=3):
        assert largest_error(options, **setup)[0] < 1e-9
    assert kept  # so the target has taken some branch


def test_drafting_beside_the_target_is_exact(monkeypatch):
    monkeypatch.setattr(Planner, "overlap_steps", lambda *_: 2)
    options = {"temperature": 1.0, "top_k": 2, "speculate": "draft"}
    with generous_planner(depth=1):
        error, stats = largest_error(options, length=6, beside=AtOnce())
    assert error < 1e-9
    assert any(run.overlapped_rounds for run in stats)


def test_accepting_only_if_p_is_at_least_q_is_caught(monkeypatch):
    monkeypatch.setattr(acceptance, "accepts", lambda x, p, q, _: p.probability(x) >= q.probability(x))
    assert largest_error(SPECULATION["draft"] | SAMPLING["plain"])[0] > 0.01


def test_a_missing_residual_is_caught(monkeypatch):
    monkeypatch.setattr(acceptance, "residual", lambda p, q: p)
    assert largest_error(SPECULATION["draft"] | SAMPLING["plain"])[0] > 0.01


def test_giving_a_drawn_token_its_row_after_a_look_at_it_is_caught(monkeypatch):
    candidates = DraftTree.candidates

    def with_nothing_reserved(tree):
        for node in tree.nodes:
            node.has_row = False
        return candidates(tree)

    monkeypatch.setattr(DraftTree, "candidates", with_nothing_reserved)
    with generous_planner(depth=1, rows=1):
        assert largest_error(SAMPLING["plain"], length=3)[0] > 0.01


def test_testing_a_point_mass_as_if_it_were_its_drawn_sibling_is_caught(monkeypatch):
    drawn = Draft.drawn
    monkeypatch.setattr(
        Draft, "drawn", lambda self, nodes: (pair := drawn(self, nodes)) and (min(nodes), pair[1])
    )
    with generous_planner(depth=1):
        assert largest_error(SAMPLING["plain"], length=3)[0] > 0.01
