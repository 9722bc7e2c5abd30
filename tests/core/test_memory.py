"""The KV cache manager's accounting, preemption, and fair shares of the slots."""

from collections import Counter

import pytest

from core.test_scheduler import LOGITS, pair, tokens_read
from scripted import Loop, ScriptedModel
from specdec import Overloaded
from specdec.core.scheduler import GROUP_SIZE
from specdec.options import MAX_DRAFT_TOKENS


def alone(prompt, **options):
    return Loop(ScriptedModel(LOGITS, 6)).generate(prompt, speculate="off", **options).token_ids


def groups(loop):
    return Counter(sequence.group for sequence in loop.scheduler.running)


def test_memory_is_taken_as_tokens_arrive():
    loop = pair({"budget": 160})
    endless = loop.submit([1], speculate="off")  # it could fill the whole context
    loop.step()
    assert (loop.target.storage.num_blocks, loop.cache.available_blocks) == (11, 8)  # two tokens and a draft
    for _ in range(49 - MAX_DRAFT_TOKENS - 3):
        loop.step()
    assert loop.cache.available_blocks == 8
    loop.step()
    assert loop.cache.available_blocks == 7
    short = loop.submit([2], max_tokens=2)
    loop.step(), loop.step()
    assert short.outcome.finish_reason == "length" and endless.outcome is None


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "seed": 4, "frequency_penalty": 0.4}])
def test_the_youngest_is_preempted_and_ends_with_the_same_text(options):
    loop, requests = pair({"budget": 192}), []
    for first in range(3):
        requests.append(loop.submit([first], max_tokens=90, **options))
        loop.step()
    loop.drain()
    assert [bool(request.outcome.stats.preemptions) for request in requests] == [False, False, True]
    assert [r.outcome.token_ids for r in requests] == [alone([n], max_tokens=90, **options) for n in range(3)]
    assert requests[2].outcome.stats.cached_tokens == 0


def test_a_preempted_request_goes_before_those_that_never_ran_and_takes_no_place_in_the_queue():
    loop = pair({"budget": 96, "max_queue": 1}, slots=2)
    first, second = (loop.submit([n], max_tokens=60, speculate="off") for n in (1, 2))
    while not second.sequence.stats.preemptions:
        loop.step()
    third = loop.submit([3] * 60, max_tokens=20)
    while first.outcome is None:
        loop.step()
    loop.step()
    assert loop.scheduler.running == [second.sequence] and not third.chunks


@pytest.mark.parametrize(("entries", "num_running"), [(7, 1), (8, 2)])
def test_a_request_waits_until_the_block_tables_have_room(entries, num_running):
    loop = Loop(ScriptedModel(LOGITS, 6))
    loop.target.storage.max_table_blocks = entries
    requests = [loop.submit([first] * 50, max_tokens=10) for first in (1, 2)]  # four blocks each
    loop.step()
    assert len(loop.scheduler.running) == num_running
    loop.drain()
    assert [request.outcome.stats.preemptions for request in requests] == [0, 0]


def test_a_lone_request_can_fill_the_whole_cache():
    loop = pair({"budget": 80})
    loop.generate([2] * 30, max_tokens=5)
    result = loop.generate([2] * 18, max_tokens=99)
    assert (len(result.token_ids), result.stats.preemptions) == (62, 0)


def test_cached_texts_are_dropped_only_when_their_memory_is_needed_the_oldest_first_and_from_the_end():
    loop = pair({"budget": 96})  # seven blocks, and each text takes two
    for token in (1, 2, 3, 4):
        loop.generate([token] * 28, max_tokens=3, draft_tokens=1)
    kept = [len(loop.cache.target.cached_blocks(None, [token] * 28)) for token in (1, 2, 3, 4)]
    assert kept == [1, 2, 2, 2]


def test_a_shared_system_prompt_is_counted_once_and_so_admits_more():
    def most_running(prompts):
        loop = pair({"budget": 400}, slots=8)
        for prompt in prompts:
            loop.submit(prompt, max_tokens=12, speculate="off")
        counts = []
        while loop.scheduler.waiting or loop.scheduler.running:
            loop.step()
            counts.append(len(loop.scheduler.running))
        return max(counts)

    assert most_running([[n] + [1] * 200 for n in range(6)]) == 1
    assert most_running([[1] * 200 + [n] for n in range(6)]) == 6


def test_sequences_that_write_the_same_text_hold_it_once():
    loop = pair()
    requests = [loop.submit([1], max_tokens=99, speculate="off") for _ in range(3)]
    for _ in range(70):
        loop.step()
    assert len({tuple(loop.cache.table(request.sequence).ids[:4]) for request in requests}) == 1


def test_with_no_prefix_cache_nothing_is_kept_and_the_same_memory_serves_again():
    loop = pair({"prefix_cache": False})
    assert [loop.generate([1] * 20, max_tokens=1).stats.cached_tokens for _ in range(3)] == [0, 0, 0]
    assert not loop.target.storage.blocks


def test_a_failed_request_leaves_no_prefix():
    loop = pair()
    loop.target.logits = lambda text: LOGITS(text) * float("nan")
    failed = loop.submit([1] * 30)
    loop.drain()
    loop.target.logits = LOGITS
    assert (
        isinstance(failed.outcome, Exception)
        and not loop.generate([1] * 30, max_tokens=1).stats.cached_tokens
    )


def test_accepted_draft_tokens_stay_in_the_cache():
    loop = pair(max_branch_tokens=0)
    stats = loop.generate([1], max_tokens=60, draft_tokens=3).stats
    assert stats.accepted > 20 and tokens_read(loop.target) == stats.rounds + stats.drafted


def test_groups_share_the_slots_evenly():
    loop = pair({"max_queue": 2})
    many = [loop.submit([1], max_tokens=40, group="many") for _ in range(GROUP_SIZE)]
    loop.step()
    assert groups(loop) == {"many": 4}
    few = [loop.submit([2], max_tokens=40, group="few") for _ in range(5)]
    loop.step()
    assert groups(loop) == {"many": 2, "few": 2}
    with pytest.raises(Overloaded):  # each group has taken a place
        loop.submit([3])
    for request in many[4:]:
        request.sequence.cancelled = True
    loop.drain()
    assert [request.outcome.token_ids for request in many[:4] + few[:1]] == [
        alone([n], max_tokens=40) for n in (1, 1, 1, 1, 2)
    ]


def test_nobody_is_preempted_if_two_groups_would_only_swap():
    loop = pair(slots=3)
    requests = [loop.submit([1], max_tokens=20, group=group) for group in "aabb"]
    loop.step()
    assert groups(loop) == {"a": 2, "b": 1}
    loop.drain()
    assert not any(request.outcome.stats.preemptions for request in requests)


def test_a_huge_group_takes_further_places_in_the_queue():
    loop = pair({"max_queue": 1}, slots=1)
    for _ in range(1 + GROUP_SIZE):
        loop.submit([1], group="a")
    with pytest.raises(Overloaded):
        loop.submit([1], group="a")
