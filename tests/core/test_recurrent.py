"""The loop around a model whose state cannot be cut back."""

import numpy as np
import pytest

from scripted import Loop, ScriptedModel, StatefulModel, near, random_logits

VOCAB = 6
LOGITS = random_logits(VOCAB, 1, scale=3)


def text(length, seed):
    return np.random.default_rng(seed).integers(VOCAB, size=length).tolist()


def cached_tokens(loop, prompt):
    """Of a request that must give its right text."""
    result = loop.generate(prompt, max_tokens=12, temperature=0)
    plain = Loop(ScriptedModel(LOGITS, VOCAB), warm=False).generate(prompt, max_tokens=12, temperature=0)
    assert result.token_ids == plain.token_ids and not loop.target.faults
    return result.stats.cached_tokens


@pytest.mark.parametrize("draft_tokens", [None, 20])
@pytest.mark.parametrize(("target_window", "draft_window", "longest"), [(4, 9, 4), (9, 3, 3)])
def test_no_draft_is_longer_than_either_model_can_take_back(
    draft_tokens, target_window, draft_window, longest
):
    target = StatefulModel(LOGITS, VOCAB, window=target_window)
    draft = StatefulModel(near(LOGITS, VOCAB, 2), VOCAB, window=draft_window, cost=lambda *_: 1e-4)
    options = {"max_tokens": 80, "temperature": 0, "speculate": "draft", "draft_tokens": draft_tokens}
    stats = Loop(target, draft).generate(text(30, 0), **options).stats
    assert max(stats.draft_lengths) == longest and 0 < stats.accepted < stats.drafted
    for model in (target, draft):  # and after the prompt, neither reads more than a round's tokens
        assert not model.faults and max(len(rows[0].tokens) for rows in model.passes[1:]) <= longest + 1


@pytest.mark.parametrize("slots", [1, 4])
def test_the_same_prompt_and_a_next_turn_are_resumed(slots):
    loop, prompt = Loop(StatefulModel(LOGITS, VOCAB, slots=slots)), text(40, 0)
    answer = loop.generate(prompt, max_tokens=20, temperature=0).token_ids
    assert cached_tokens(loop, prompt + answer + text(20, 1)) == 59
    assert [cached_tokens(loop, prompt) for _ in range(6)] == [39] * 6
    rewritten = [*prompt[:37], (prompt[37] + 1) % VOCAB, *text(30, 2)]  # the template drops how it began
    assert cached_tokens(loop, rewritten) == 37


@pytest.mark.parametrize("slots", [1, 4])
def test_a_system_prompt_is_kept_once_two_requests_have_shared_it(slots):
    loop, system = Loop(StatefulModel(LOGITS, VOCAB, slots=slots, snapshots=3)), text(50, 0)
    prompts = [[*system, first, *text(30, first)] for first in range(VOCAB)]
    assert [cached_tokens(loop, prompt) for prompt in prompts] == [0, 0, 50, 50, 50, 50]


def test_without_room_for_snapshots_a_prompt_is_read_again():
    loop = Loop(StatefulModel(LOGITS, VOCAB, snapshots=0))
    assert [cached_tokens(loop, text(40, 0)) for _ in range(2)] == [0, 0]
