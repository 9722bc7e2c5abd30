"""From logits to p, and from p to a token."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scripted import NoRepeats, ScriptedModel, reference_distribution
from specdec.core.accept import choose
from specdec.kv_cache import Scorer, SequenceInput
from specdec.options import Options
from specdec.sampling.acceptance import residual
from specdec.sampling.distribution import Distribution, NumpyGenerator, gumbel_max
from specdec.sampling.sampler import Sampler, logprobs


def scored(logits, options, top):
    model = ScriptedModel(lambda _: logits, len(logits), top=top)
    return model, Scorer(model).forward([SequenceInput(0, 0, [0], 1, options.get("temperature") or 1.0)])


OPTIONS = st.fixed_dictionaries(
    {"temperature": st.sampled_from([0, 0.3, 1.0, 2.5])},
    optional={
        "top_k": st.sampled_from([2, 5, 40, 700, 5000]),
        "top_p": st.sampled_from([0.0, 0.31, 0.913, 0.9993]),
        "min_p": st.sampled_from([0.011, 0.4]),
        "repetition_penalty": st.sampled_from([0.7, 1.3]),
        "presence_penalty": st.sampled_from([-1.0, 1.5]),
        "frequency_penalty": st.sampled_from([-0.5, 0.5]),
        "logit_bias": st.sampled_from([{3: 9.0}, {1: -9.0}]),
    },
)


@settings(max_examples=250, derandomize=True, deadline=None)
@given(OPTIONS, st.sampled_from([6, 90, 1200]), st.integers(0, 99), st.booleans(), st.booleans())
def test_p_is_right_whether_it_comes_from_the_candidates_or_the_row(options, size, seed, ties, rule):
    logits = np.random.default_rng(seed).normal(0, 2.5, size)
    logits = logits.round() if ties else logits
    prompt, generated = [int(logits.argmax()), 4], (2, 5, 2)
    sampler = Sampler(Options(**options), prompt, size, NoRepeats(size) if rule else None)
    for token in (*generated, 3, 1):
        sampler.advance(token)
    sampler.rewind(len(prompt) + len(generated))  # the last two were rejected draft tokens
    expected = reference_distribution(logits, prompt, generated, options, rule)
    _, scores = scored(logits, options, top=8)
    if sampler.greedy:
        assert choose(sampler, scores, 0)[0] == next(iter(expected))
    else:
        p = sampler.target_distribution(scores, 0)
        found = {int(token): value for token, value in zip(*p, strict=True) if value}
        assert found == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("options", "fetched"),
    [
        ({}, 0),
        ({"repetition_penalty": 1.2}, 0),
        ({"temperature": 0.7, "top_p": 0.9}, 0),
        ({"temperature": 0.7, "top_k": 40}, 0),
        ({"temperature": 0.7, "min_p": 0.05}, 0),
        ({"temperature": 0.7}, 1),
        ({"temperature": 0.7, "top_k": 100}, 1),
        ({"temperature": 50, "top_p": 0.9}, 1),
        ({"logit_bias": {900: 1.0}}, 1),
    ],
)
def test_the_full_logits_are_fetched_only_when_exactness_needs_it(options, fetched):
    model, scores = scored(-0.2 * np.arange(1000), options, top=64)
    choose(Sampler(Options(**options), [0], 1000), scores, 0)
    assert model.rows_fetched == fetched


def test_the_race_samples_the_distribution_over_positions_seeds_and_choices():
    p = Distribution(np.array([3, 10, 11, 70_000]), np.array([0.5, 0.25, 0.2, 0.05]))
    for draw in (
        lambda n: gumbel_max(p, 7, 0, n),
        lambda n: gumbel_max(p, n, 0, 7),
        lambda n: gumbel_max(p, -1, n, 7),
    ):
        counts = np.bincount([draw(n).argmax() for n in range(3000)], minlength=4)
        expected = 3000 * p.probabilities
        assert ((counts - expected) ** 2 / expected).sum() < 16.3  # chi-squared, 3 degrees, 0.1%


def test_a_tokens_noise_does_not_depend_on_which_others_survive():
    few, many = Distribution(np.array([5, 9]), np.ones(2)), Distribution(np.arange(12), np.ones(12))
    assert gumbel_max(few, 1, 0, 4).tolist() == gumbel_max(many, 1, 0, 4)[[5, 9]].tolist()


def test_the_residual_where_the_supports_differ():
    p = Distribution(np.array([1, 4, 6]), np.array([0.5, 0.3, 0.2]))
    q = Distribution(np.array([0, 4, 6, 9]), np.array([0.2, 0.6, 0.1, 0.1]))
    assert residual(p, q).probabilities == pytest.approx([5 / 6, 0, 1 / 6])


def test_random_chance_follows_its_weights():
    rng = NumpyGenerator(np.random.default_rng(0))
    counts = np.bincount([rng.pick(np.array([0, 1.0, 0, 3.0, 0])) for _ in range(4000)], minlength=5)
    assert counts[[0, 2, 4]].sum() == 0
    assert counts[3] / 4000 == pytest.approx(0.75, abs=0.025)


def test_logprobs_are_the_targets_own():
    _, scores = scored(np.log([0.1, 0.6, 0.3]) + 5, {"temperature": 0.2}, top=64)
    report = logprobs(scores, 0, 0, 2)
    assert report.logprob == pytest.approx(np.log(0.1))
    assert dict(report.top) == pytest.approx({1: np.log(0.6), 2: np.log(0.3)})
