"""Sampling from the whole vocabulary on a device. test_exactness.py walks every branch of it in the loop."""

import numpy as np
import pytest

from core.test_exactness import EveryBranch
from scripted import Loop, ScriptedModel, near, random_logits
from specdec.kv_cache import Scorer, SequenceInput
from specdec.sampling.acceptance import residual
from specdec.sampling.distribution import Distribution, gumbel_max
from specdec.sampling.tail import SplitDistribution


def split(logits, top, temperature=1.0):
    model = ScriptedModel(lambda _: np.array(logits, float), len(logits), top=top)
    scores = Scorer(model).forward([SequenceInput(0, 0, [0], 1, temperature)])
    weights = np.exp((np.array(logits) - max(logits)) / temperature)
    return SplitDistribution(scores, 0, temperature, len(logits)), weights / weights.sum()


@pytest.mark.parametrize("logits", [[0, 2, -1, 1, 0.5, -3], [1, 1, 1, 1, 0, 0], [3, 0, 0, 0, 0, -np.inf]])
def test_draft_tokens_from_head_and_tail_leave_p_exact_and_are_kept_as_often_as_can_be(logits):
    q = Distribution(np.array([1, 2, 4, 5]), np.array([0.1, 0.02, 0.48, 0.4]))
    found, kept = np.zeros(6), 0.0
    for draft_token, weight in zip(*q, strict=True):
        todo = [[]]
        while todo:
            rng, (distribution, p) = EveryBranch(todo.pop(), todo), split(logits, top=3)
            token = distribution.resolve(int(draft_token), q, rng)
            found[token] += weight * rng.weight
            kept += weight * rng.weight * (token == draft_token)
    np.testing.assert_allclose(found, p, atol=1e-12)
    assert kept == pytest.approx(np.minimum(p[q.ids], q.probabilities).sum())


def test_seeded_draws_follow_p():
    distribution, p = split([0, 1, -1, 0.8, 0.5, -0.5], top=3, temperature=0.9)
    draws = [distribution.gumbel_max(lambda d, seed=seed: gumbel_max(d, seed, 0, 7)) for seed in range(4000)]
    np.testing.assert_allclose(np.bincount(draws) / 4000, p, atol=0.025)


@pytest.mark.parametrize("seed", [None, 1])
def test_few_rounds_fetch_a_row(seed):
    logits = random_logits(2000, 1, scale=5)
    target = ScriptedModel(logits, 2000, on_device=True)
    loop = Loop(target, ScriptedModel(near(logits, 2000, 2), 2000))
    options = {"max_tokens": 200, "temperature": 1.0, "seed": seed}
    result = loop.generate([1, 2, 3], speculate="draft", draft_tokens=3, **options)
    assert result.stats.accepted > 50 and target.rows_fetched < result.stats.rounds / 4
    if seed:
        assert loop.generate([1, 2, 3], speculate="off", **options).token_ids == result.token_ids


def test_the_residual_of_equal_distributions_is_p():
    p = Distribution(np.array([1, 2]), np.array([0.25, 0.75]))
    assert residual(p, p).probabilities.tolist() == [0.25, 0.75]
