"""Anonymous callers reuse whole messages, prompts and answers, and cannot test a text piece by piece."""

from collections import Counter

import numpy as np
import pytest

from core.test_disk import started
from core.test_prefixes import text
from core.test_scheduler import LOGITS, pair, tokens_read
from scripted import Loop, ScriptedHead, ScriptedModel, StatefulModel

SYSTEM, SECRET = text(50, 1), text(70, 2)


def cached(loop, prompt, boundaries=(), **options):
    options = {"max_tokens": 0, "anonymous": True} | options
    return loop.generate(prompt, boundaries=boundaries, **options).stats.cached_tokens


def guess(right):
    """As long as the secret, with so many of its first tokens."""
    return SECRET[:right] + [(token + 1) % 6 for token in SECRET[right:]]


def test_a_guess_reuses_as_much_however_nearly_right_it_is():
    for right in range(len(SECRET)):
        loop = Loop(ScriptedModel(LOGITS, 6))
        cached(loop, SYSTEM + SECRET, [50], max_tokens=5)
        assert cached(loop, SYSTEM + guess(right), [50]) == 50
        # Nor does it help to end a message or the prompt just there.
        assert cached(loop, SYSTEM + SECRET[:right] + [0] * (not right), [50, 50 + right]) == 50


def test_a_whole_earlier_prompt_is_reused():
    loop = Loop(ScriptedModel(LOGITS, 6))
    for length in (64, 65, 100):  # at a block's end, just after it, and inside one
        prompt = text(length, length)
        assert [cached(loop, tokens) for tokens in (prompt, prompt, prompt + SECRET)] == [
            0,
            length - 1,
            length,
        ]


@pytest.mark.parametrize("model", [ScriptedModel, lambda *a: StatefulModel(*a, snapshots=99)])
def test_a_chats_next_turn_goes_on_from_its_last_answer(model):
    loop, plain = Loop(model(LOGITS, 6)), Loop(ScriptedModel(LOGITS, 6), prefix_cache=False)
    chats = [(SYSTEM + text(40, seed), [50]) for seed in range(5)]
    for turn in range(3):
        for chat, boundaries in chats:
            result = loop.generate(chat, max_tokens=9, anonymous=True, boundaries=boundaries)
            assert result.token_ids == plain.generate(chat, max_tokens=9).token_ids
            assert not turn or result.stats.cached_tokens == len(chat) - 6
            boundaries += [len(chat), len(chat) + 11]
            chat += result.token_ids + text(5, turn)


def test_named_and_anonymous_callers_share_nothing():
    loop = Loop(ScriptedModel(LOGITS, 6))
    callers = [{"cache_key": key, "anonymous": flag} for key in (None, "a") for flag in (False, True)]
    assert [cached(loop, SECRET, **caller) for caller in callers * 2] == [0] * 4 + [69] * 4


def test_a_planted_boundary_goes_with_its_own_block():
    """Or a guess could be left behind, and matched against a stranger's text that has stayed in use."""
    loop = Loop(ScriptedModel(LOGITS, 6, context_length=100), budget=300)
    cached(loop, SECRET)
    assert cached(loop, SECRET[:21]) == 0
    for seed in range(10, 20):
        cached(loop, text(60, seed))
        assert cached(loop, SECRET) == 69
    assert cached(loop, [*SECRET[:21], 0, 0]) == 0


@pytest.mark.parametrize(("right", "waits_for"), [(0, 200), (60, 200), (70, 269)])
def test_a_request_waits_only_for_whole_messages_that_another_is_reading(right, waits_for):
    loop, system = pair(), text(200, 3)
    options = {"max_tokens": 1, "anonymous": True, "boundaries": [200]}
    loop.submit(system + SECRET, **options)
    second = loop.submit(system + guess(right), **options)
    loop.step()
    assert loop.cache._leaders[second.sequence][1] == waits_for
    loop.drain()
    assert second.outcome.stats.cached_tokens == waits_for and tokens_read(loop.target) == 540 - waits_for


@pytest.mark.parametrize(
    "drafter",
    [ScriptedModel, ScriptedHead, lambda *a: ScriptedHead(*a, block=4)],
    ids=["model", "step", "block"],
)
def test_a_drafter_reads_as_much_of_a_guess_however_nearly_right_it_is(drafter):
    starts = set()
    for right in (0, 30, 60):
        loop = Loop(ScriptedModel(LOGITS, 6), draft := drafter(LOGITS, 6))
        options = {"max_tokens": 4, "draft_tokens": 1}
        cached(loop, SYSTEM + SECRET, [50], **options)
        draft.passes.clear()
        cached(loop, SYSTEM + guess(right), [50], **options)
        starts.add(draft.passes[0][0].start)
    assert starts in ({49}, {50})


def test_a_public_prefix_is_reused_token_by_token():
    loop = Loop(ScriptedModel(LOGITS, 6))
    loop.pin(SECRET, public=True)
    loop.drain()
    assert [cached(loop, guess(right)) for right in (20, 37)] == [20, 37]
    assert [cached(loop, SECRET + SYSTEM[:length], [90]) for length in (50, 40)] == [70, 90]


@pytest.mark.parametrize(("right", "reused"), [(0, 48), (60, 48), (70, 112)])
def test_the_disk_gives_whole_messages_too(tmp_path, right, reused):
    with started(tmp_path) as loop:
        cached(loop, SYSTEM + SECRET, [50])
    with started(tmp_path) as loop:
        assert cached(loop, SYSTEM + guess(right), [50, 50 + right]) == reused


@pytest.mark.parametrize("model", [ScriptedModel, StatefulModel])
@pytest.mark.parametrize("seed", range(4))
def test_random_traffic_gets_its_own_text_and_reuses_only_up_to_earlier_boundaries(model, seed):
    rng = np.random.default_rng(seed)
    loop = Loop(model(LOGITS, 6, context_length=200), budget=500)
    plain = Loop(ScriptedModel(LOGITS, 6), prefix_cache=False)
    texts, ends, reused = [[]], Counter([()]), 0
    for _ in range(20):
        requests = []
        for _ in range(3):
            earlier = texts[rng.integers(len(texts))][:150]
            prompt = earlier[: rng.integers(2 * len(earlier) + 1)] + text(
                rng.integers(1, 40), rng.integers(99)
            )
            boundaries = sorted(rng.integers(len(prompt), size=2).tolist())
            own = Counter({tuple(prompt[:length]) for length in (*boundaries, len(prompt))})
            ends += own
            request = loop.submit(prompt, max_tokens=6, anonymous=True, boundaries=boundaries)
            requests.append((prompt, own, request))
        loop.drain()
        for prompt, own, request in requests:
            answer, count = request.outcome.token_ids, request.outcome.stats.cached_tokens
            assert answer == plain.generate(prompt, max_tokens=6).token_ids
            # It may get less than that, if the end is evicted or has no snapshot.
            assert count <= max(len(end) for end in ends - own if end == tuple(prompt[: len(end)]))
            texts.append(prompt + answer)
            ends[tuple(prompt + answer[:-1])] += 1
            reused += count
    assert reused > 100


@pytest.mark.parametrize("ending", ["cancelled", "preempted", "finished"])
def test_an_answer_is_shared_only_once_it_is_whole(ending):
    loop = Loop(ScriptedModel(LOGITS, 6))
    sequence = loop.submit(SYSTEM, max_tokens=40, anonymous=True, speculate="off").sequence
    for _ in range(30):
        loop.step()
    sequence.cancelled = ending == "cancelled"
    if ending == "preempted":
        loop.scheduler._preempt(sequence)
    start = list(sequence.tokens)
    loop.drain()
    assert len(start) == 80 and cached(loop, start) == 50
    assert cached(loop, [*sequence.tokens, 0]) == (80 if ending == "cancelled" else 89)


def test_a_chat_takes_no_prefix_that_ends_inside_one_of_its_messages():
    loop = Loop(ScriptedModel(LOGITS, 6))
    cached(loop, SYSTEM + SECRET[:40], [50])
    assert cached(loop, SYSTEM + SECRET, [50], between_messages=[]) == 50


def test_a_strangers_block_does_not_hide_the_end_of_a_public_prefix():
    loop = Loop(ScriptedModel(LOGITS, 6))
    loop.pin(SYSTEM, public=True)
    loop.drain()
    cached(loop, SYSTEM + SECRET)
    assert [cached(loop, SYSTEM + guess(right)) for right in (1, 30)] == [50, 50]


@pytest.mark.parametrize("model", [ScriptedModel, StatefulModel])
def test_after_a_restart_a_chat_goes_on_from_its_last_turn(tmp_path, model):
    with started(tmp_path, model) as loop:
        answer = loop.generate(SYSTEM + SECRET, max_tokens=41, anonymous=True, boundaries=[50]).token_ids
    with started(tmp_path, model) as loop:
        count = cached(loop, SYSTEM + SECRET + answer + SYSTEM, [50, 120, 165], between_messages=[160])
    assert count == 160
