"""Drafts that branch: they may save a pass, and never change a text."""

import numpy as np
import pytest

from scripted import Loop, NoRepeats, ScriptedModel, near, random_logits
from specdec.sampling.distribution import NumpyGenerator
from specdec.speculation.tree import DraftTree

VOCAB, PROMPT = 12, [3, 1, 4, 1, 5]
TARGET = random_logits(VOCAB, 1)
DRAFT = near(TARGET, VOCAB, 2, noise=1.0)
GREEDY, SEEDED = {"temperature": 0}, {"temperature": 0.9, "top_k": 6, "seed": 5}


def loop(row_cost=0.002, end_tokens=(), **limits):
    target = ScriptedModel(TARGET, VOCAB, cost=lambda width, _: 1 + row_cost * width, **limits)
    draft = ScriptedModel(DRAFT, VOCAB, cost=lambda width, _: 0.08 + 0.001 * width)
    return Loop(target, draft, end_tokens=end_tokens)


def trees(loop):
    return [item for inputs in loop.target.passes for item in inputs if item.parents]


def branch_tokens(loop):
    return sum(len(item.tokens) - item.trunk_length for item in trees(loop))


@pytest.mark.parametrize("grammar", [False, True])
@pytest.mark.parametrize("options", [GREEDY, SEEDED, GREEDY | {"frequency_penalty": 0.2, "logprobs": 2}])
def test_they_save_passes_and_change_nothing(options, grammar):
    def generate(loop, **more):
        rule = NoRepeats(VOCAB) if grammar else None
        return loop.generate(PROMPT, max_tokens=120, rule=rule, **options, **more)

    plain = generate(loop(), speculate="off")
    chain, tree = generate(loop(max_branch_tokens=0)), generate(loop())
    assert (tree.token_ids, tree.logprobs) == (plain.token_ids, plain.logprobs)
    assert tree.stats.rounds < 0.9 * chain.stats.rounds
    assert tree.stats.rounds + tree.stats.accepted == 120
    assert sum(size * count for size, count in tree.stats.draft_lengths.items()) == tree.stats.drafted


@pytest.mark.parametrize(
    "limits", [{}, {"max_batch_tokens": 9}, {"max_logits": 7}, {"max_branch_tokens": 5}], ids=str
)
def test_in_a_batch_with_stops_and_reused_prefixes(limits):
    shared, random = loop(end_tokens=(7,), **limits), np.random.default_rng(0)
    prompts = random.integers(VOCAB, size=(12, 4)).tolist()
    for _ in range(3):  # each turn goes on from the last, and so from what the cache holds of it
        requests = [shared.submit(prompt, max_tokens=9, **GREEDY) for prompt in prompts]
        shared.drain()
        for prompt, request in zip(prompts, requests, strict=True):
            alone = loop(end_tokens=(7,)).generate(prompt, max_tokens=9, speculate="off", **GREEDY)
            assert request.outcome.token_ids == alone.token_ids
            prompt += alone.token_ids
    assert trees(shared) and not shared.target.faults


def test_an_accepted_branch_stays_in_the_cache():
    each, kept = loop(block_size=4), []
    keep = each.target.keep
    each.target.keep = lambda slot, branch, table: kept.append(len(branch)) or keep(slot, branch, table)
    request = each.submit(PROMPT, max_tokens=100, **GREEDY)
    while request.outcome is None:
        each.step()
        if request.outcome is None:
            table, text = each.cache.table(request.sequence), request.sequence.tokens[:-1]
            assert table.tokens[: len(text)] == each.target.storage.text(table.ids, len(text)) == text
    assert max(kept) > 1


def test_one_step_of_the_draft_model_goes_on_after_several_nodes(monkeypatch):
    learn, offers = DraftTree.learn, []

    def noting(tree, choices):
        text = tree.sequence.tokens[: -len(choices)]
        for node in (tree.root, *tree.nodes):
            if node.model_offer:
                offers.append(
                    (node.model_offer.token, DRAFT(text + [each.token for each in node.path]).argmax())
                )
        learn(tree, choices)

    monkeypatch.setattr(DraftTree, "learn", noting)
    each = loop(block_size=4)
    each.generate(PROMPT, max_tokens=60, **GREEDY)
    assert len(offers) > 1.5 * len(each.draft.passes) and not each.draft.faults
    assert all(offered == right for offered, right in offers)


def test_requests_with_no_seed_get_trees_that_save_passes():
    def rounds(loop):
        rng = NumpyGenerator(np.random.default_rng(0))
        return loop.generate(PROMPT, max_tokens=200, temperature=0.7, rng=rng).stats.rounds

    assert rounds(loop()) < 0.92 * rounds(loop(max_branch_tokens=0))


def test_a_fixed_length_gets_a_chain():
    each = loop()
    assert each.generate(PROMPT, max_tokens=60, draft_tokens=3, **GREEDY).stats.draft_lengths[3] > 10
    assert not trees(each)


def test_dear_rows_get_few():
    cheap, dear = loop(), loop(row_cost=0.3)
    for each in (cheap, dear):
        each.generate(PROMPT, max_tokens=200, **GREEDY)
    assert branch_tokens(dear) < branch_tokens(cheap) / 5
