"""Continuous batching, prefix reuse and limits, stepped by hand."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scripted import Loop, ScriptedModel, near, random_logits
from specdec import InvalidRequest, Overloaded, ProviderError
from specdec.core.loop import serve
from specdec.core.scheduler import SHARED_PREFILL

LOGITS = random_logits(6, 1, scale=3)
SYSTEM = [1, 2, 3, 4, 5] * 8


def pair(loop=None, **limits):
    draft = ScriptedModel(near(LOGITS, 6, 2), 6, cost=lambda *_: 0.0005, **limits)
    return Loop(ScriptedModel(LOGITS, 6, **limits), draft, **loop or {})


def tokens_read(model):
    return sum(len(row.tokens) for rows in model.passes for row in rows)


REQUEST = st.fixed_dictionaries(
    {
        "prompt": st.tuples(
            st.sampled_from([[], SYSTEM]), st.lists(st.integers(0, 5), min_size=1, max_size=4)
        ),
        "max_tokens": st.integers(1, 12),
        "temperature": st.sampled_from([0, 1.0]),
        "seed": st.integers(0, 3),
        "draft_tokens": st.sampled_from([None, 0, 3]),
        "cache_key": st.sampled_from([None, "other"]),
        "wait": st.integers(0, 3),
        "cancel": st.sampled_from([False, False, False, True]),
    }
)


@settings(max_examples=80, derandomize=True, deadline=None)
@given(
    st.lists(REQUEST, max_size=8),
    st.sampled_from([1, 3]),
    st.sampled_from([4, 32]),
    st.sampled_from([60, 999]),
)
def test_a_requests_tokens_do_not_depend_on_its_neighbours(requests, max_batch_sequences, width, budget):
    loop = pair(
        {"budget": budget},
        slots=3,
        max_batch_sequences=max_batch_sequences,
        max_batch_tokens=width,
        max_logits=width,
        least=2,
    )
    started = []
    for options in map(dict, requests):
        (shared, own), wait, cancel = options.pop("prompt"), options.pop("wait"), options.pop("cancel")
        request = loop.submit(shared + own, **options)
        for _ in range(wait):
            loop.step()
        request.sequence.cancelled = cancel
        started.append((request, shared + own, options))
    loop.drain()
    assert not loop.target.faults and not loop.draft.faults
    for request, prompt, options in started:
        alone = Loop(ScriptedModel(LOGITS, 6)).generate(prompt, **options | {"draft_tokens": 0}).token_ids
        result = request.outcome
        assert result.token_ids == (
            alone if result.finish_reason == "length" else alone[: len(result.token_ids)]
        )


def test_requests_share_a_pass_each_with_its_own_draft_length():
    loop = pair()
    for length in (0, 2, 5):
        loop.submit([length], max_tokens=30, draft_tokens=length)
    loop.step()
    loop.step()
    assert [len(row.tokens) for row in loop.target.passes[-1]] == [1, 3, 6]


@pytest.mark.parametrize("max_batch_sequences", [1, 4])
def test_a_long_prefill_does_not_stall_the_others(max_batch_sequences):
    loop = pair(max_batch_sequences=max_batch_sequences)
    talking = loop.submit([1], max_tokens=500, speculate="off")
    loop.step()
    long = loop.submit(SYSTEM * 20, max_tokens=1)
    while long.outcome is None:
        loop.step()
    assert len(talking.chunks) > len(SYSTEM) * 20 // SHARED_PREFILL


def test_a_later_turn_prefills_only_what_is_new_in_both_models():
    loop = pair()
    first = loop.generate(SYSTEM, max_tokens=8, draft_tokens=2)
    loop.generate([0, 0, 0], max_tokens=4, draft_tokens=2)  # somebody else, in between
    loop.target.passes.clear()
    loop.draft.passes.clear()
    second = loop.generate([*SYSTEM, *first.token_ids, 1, 2], max_tokens=3, draft_tokens=1)
    assert second.stats.cached_tokens >= len(SYSTEM) + 7
    assert 0 < tokens_read(loop.target) < 10 and 0 < tokens_read(loop.draft) < 10


def test_a_system_prompt_is_shared_with_a_request_that_still_runs():
    loop = pair()
    loop.submit([*SYSTEM, 0], max_tokens=50)
    loop.step()
    assert loop.generate([*SYSTEM, 1], max_tokens=1).stats.cached_tokens == len(SYSTEM)


def test_a_cache_key_keeps_tenants_apart():
    loop = pair()
    cached = [
        loop.generate(SYSTEM, max_tokens=1, cache_key=key).stats.cached_tokens
        for key in ("a", "b", None, "a")
    ]
    assert cached == [0, 0, 0, len(SYSTEM) - 1]


@pytest.mark.parametrize("limits", [{"slots": 2}, {"loop": {"budget": 16}}])
def test_past_the_slots_or_the_budget_and_the_queue_comes_a_refusal(limits):
    loop = pair(**limits | {"loop": limits.get("loop", {}) | {"max_queue": 1}})
    accepted = [loop.submit([1], max_tokens=9) for _ in range(3)]
    with pytest.raises(Overloaded, match="max_queue"):
        loop.submit([1], max_tokens=9)
    loop.step()
    assert (len(loop.scheduler.running), len(loop.scheduler.waiting)) == (2, 1)
    loop.drain()
    assert [len(request.outcome.token_ids) for request in accepted] == [9, 9, 9]


def test_cancelling_frees_the_slot_within_a_round():
    loop = pair(slots=1)
    first, second = loop.submit([1]), loop.submit([2], max_tokens=1)
    loop.step()
    first.sequence.cancelled = True
    loop.step()
    assert (first.outcome.finish_reason, second.outcome.finish_reason) == ("cancelled", "length")


def test_a_timeout_ends_a_request_whether_it_runs_or_waits():
    loop = pair(slots=1)
    running, waiting = loop.submit([1], timeout=0.2), loop.submit([2], timeout=0.1)
    loop.drain()
    assert (running.outcome.finish_reason, waiting.outcome.finish_reason) == ("timeout", "timeout")
    assert running.outcome.token_ids and not waiting.outcome.token_ids


def test_one_requests_failure_does_not_touch_the_others():
    loop = pair()
    loop.target.logits = lambda text: LOGITS(text) * (float("nan") if text[0] == 5 and len(text) > 3 else 1)
    broken, sound = loop.submit([5], max_tokens=20), loop.submit([1], max_tokens=20)
    loop.drain()
    assert isinstance(broken.outcome, ProviderError)
    assert sound.outcome.token_ids == pair().generate([1], max_tokens=20).token_ids


def test_the_scheduler_outlives_a_pass_that_crashes():
    loop = pair()
    loop.target.logits = lambda text: 1 / 0
    with pytest.raises(ProviderError, match="ZeroDivisionError"):
        loop.generate([1])
    loop.target.logits = LOGITS
    assert len(loop.generate([1], max_tokens=3).token_ids) == 3


def test_closing_cancels_all_and_takes_no_more():
    loop = pair()
    request = loop.submit([1])
    loop.scheduler.close()
    serve(loop.round)
    assert request.outcome.finish_reason == "cancelled"
    with pytest.raises(InvalidRequest, match="closed"):
        loop.submit([1])
