"""What evaluations and load tests ask for: the prompt's log probabilities, and texts of a set length."""

import numpy as np
import pytest

from scripted import Loop, NoRepeats, ScriptedModel, StatefulModel, near, random_logits, reciting

VOCAB = 12
LOGITS = random_logits(VOCAB, seed=1)
PROMPT = np.random.default_rng(0).integers(VOCAB, size=70).tolist()


def check_scores(result, prompt):
    assert [entry.token_id for entry in result.prompt_logprobs] == prompt[1:]
    for length, entry in enumerate(result.prompt_logprobs, 1):
        row = LOGITS(prompt[:length])
        row = row - np.log(np.exp(row).sum())
        assert entry.logprob == pytest.approx(row[entry.token_id])
        assert entry.top == ((row.argmax(), pytest.approx(row.max())),)


@pytest.mark.parametrize("model", [ScriptedModel, StatefulModel])
@pytest.mark.parametrize("length", [1, 2, 8, 9, 10, 70])
@pytest.mark.parametrize("max_tokens", [0, 5])
def test_a_prompt_is_scored_even_if_it_is_cached(model, length, max_tokens):
    target, prompt = model(LOGITS, VOCAB, max_logits=8), PROMPT[:length]
    loop = Loop(target, ScriptedModel(near(LOGITS, VOCAB, 2), VOCAB))
    plain = loop.generate(prompt, max_tokens=5)
    request = loop.submit(prompt, max_tokens=max_tokens, prompt_logprobs=1)
    loop.drain()
    result = request.outcome
    check_scores(result, prompt)
    assert (result.token_ids, result.finish_reason) == (plain.token_ids[:max_tokens], "length")
    carried = [chunk.prompt_logprobs for chunk in request.chunks]
    assert carried == [result.prompt_logprobs, *[None] * len(carried)][: len(carried)]
    assert plain.prompt_logprobs is None and not getattr(target, "faults", None)


def test_scoring_shares_passes_and_outlives_a_preemption():
    loop = Loop(ScriptedModel(LOGITS, VOCAB, max_logits=8, slots=3))
    alone = loop.generate([1, 2], max_tokens=30).token_ids
    neighbour = loop.submit([1, 2], max_tokens=30, group="a")
    prompts = [PROMPT, PROMPT[::-1]]
    scored = [loop.submit(prompt, max_tokens=0, prompt_logprobs=1, group="a") for prompt in prompts]
    for _ in range(6):
        loop.step()
    assert 0 < len(scored[1].sequence.prompt_logprobs) < len(PROMPT) - 1
    loop.submit([3], max_tokens=2, group="b")  # takes the youngest's slot
    loop.drain()
    assert scored[1].outcome.stats.preemptions == 1
    assert neighbour.outcome.token_ids == alone
    for request, prompt in zip(scored, prompts, strict=True):
        check_scores(request.outcome, prompt)


def test_max_tokens_0_fills_the_cache():
    loop = Loop(ScriptedModel(LOGITS, VOCAB, max_batch_tokens=32))
    assert loop.generate(PROMPT, max_tokens=0).token_ids == []
    assert loop.generate([*PROMPT, 1], max_tokens=1).stats.cached_tokens == len(PROMPT)


def eager_to_end(**options):
    """Token 0 is the end token and the likeliest everywhere, for the draft too. Token 3 comes second."""
    first, second = reciting([0], VOCAB), reciting([3], VOCAB)
    target, draft = (ScriptedModel(lambda text: 2 * first(text) + second(text), VOCAB) for _ in range(2))
    return Loop(target, draft, end_tokens=(0,)).generate([5], max_tokens=9, **options)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("options", [{"speculate": "off"}, {"speculate": "draft", "draft_tokens": 4}])
def test_min_tokens_and_ignore_eos(options, temperature):
    options = options | {"temperature": temperature}
    assert eager_to_end(**options).token_ids == [0]
    bounded, endless = eager_to_end(min_tokens=3, **options), eager_to_end(ignore_eos=True, **options)
    assert (bounded.token_ids, bounded.finish_reason) == ([3, 3, 3, 0], "stop")
    assert (endless.token_ids, endless.finish_reason) == ([0] * 9, "length")


def test_a_grammar_that_must_end_overrules_min_tokens():
    loop = Loop(ScriptedModel(reciting([0], VOCAB), VOCAB), end_tokens=(1,))
    assert loop.generate([5], min_tokens=5, rule=NoRepeats(VOCAB)).token_ids == [0, 1]
