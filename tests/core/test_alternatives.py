"""Second draft tokens for a position: they may save a pass, and never change a text."""

import numpy as np
import pytest

from scripted import Loop, NoRepeats, ScriptedModel, near, random_logits

VOCAB, PROMPT = 12, [3, 1, 4, 1, 5]
TARGET = random_logits(VOCAB, 1)
DRAFT = near(TARGET, VOCAB, 2, noise=1.0)
GREEDY, SEEDED = {"temperature": 0}, {"temperature": 0.9, "top_k": 6, "seed": 5}


def loop(row_cost=0.002, end_tokens=(), **limits):
    target = ScriptedModel(TARGET, VOCAB, cost=lambda width, _: 1 + row_cost * width, **limits)
    draft = ScriptedModel(DRAFT, VOCAB, cost=lambda width, _: 0.08 + 0.001 * width)
    return Loop(target, draft, end_tokens=end_tokens)


def alternatives(loop):
    return [alternative for rows in loop.target.passes for row in rows for alternative in row.alternatives]


@pytest.mark.parametrize("grammar", [False, True])
@pytest.mark.parametrize("options", [GREEDY, SEEDED, GREEDY | {"frequency_penalty": 0.2, "logprobs": 2}])
def test_they_save_passes_and_change_nothing(options, grammar):
    def generate(loop, **more):
        rule = NoRepeats(VOCAB) if grammar else None
        return loop.generate(PROMPT, max_tokens=200, rule=rule, **options, **more)

    plain = generate(loop(), speculate="off")
    chain, tree = generate(loop(takes_alternatives=False)), generate(loop())
    assert (tree.token_ids, tree.logprobs) == (plain.token_ids, plain.logprobs)
    assert tree.stats.rounds < 0.9 * chain.stats.rounds
    assert tree.stats.rounds + tree.stats.accepted == 200
    assert sum(size * count for size, count in tree.stats.draft_lengths.items()) == tree.stats.drafted


@pytest.mark.parametrize("limits", [{}, {"max_batch_tokens": 9}, {"max_logits": 7}], ids=str)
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
    assert alternatives(shared)


@pytest.mark.parametrize("options", [{"temperature": 1.0}, GREEDY | {"draft_tokens": 3}], ids=str)
def test_rejection_sampling_and_a_fixed_length_get_none(options):
    each = loop()
    assert each.generate(PROMPT, max_tokens=60, **options).stats.drafted
    assert not alternatives(each)


def test_dear_rows_get_few():
    cheap, dear = loop(), loop(row_cost=0.3)
    for each in (cheap, dear):
        each.generate(PROMPT, max_tokens=200, **GREEDY)
    assert len(alternatives(dear)) < len(alternatives(cheap)) / 5
