"""What is reused from one request for another: by whom, for how long, and what an operator can pin."""

import numpy as np
import pytest

from core.test_scheduler import LOGITS, pair, tokens_read
from scripted import Loop, ScriptedModel, StatefulModel
from specdec import ProviderError
from specdec.core.sequence import State
from specdec.kv_cache.block_pool import BlockPool, common_prefix


def text(length, seed):
    return np.random.default_rng(seed).integers(6, size=length).tolist()


def cached(loop, prompt, **options):
    return loop.generate(prompt, max_tokens=1, **options).stats.cached_tokens


@pytest.mark.parametrize("model", [ScriptedModel, lambda *a: StatefulModel(*a, snapshots=99)])
def test_any_number_of_chats_take_turns_and_each_goes_on_from_its_last_token(model):
    loop, system = Loop(model(LOGITS, 6)), text(50, 99)
    chats = [system + text(40, seed) for seed in range(20)]
    for turn in range(3):
        for chat in chats:
            result = loop.generate(chat, max_tokens=9)
            assert not turn or result.stats.cached_tokens == len(chat) - 6
            chat += result.token_ids + text(5, turn)


@pytest.mark.parametrize("model", [ScriptedModel, StatefulModel])
@pytest.mark.parametrize("sequences_in_a_pass", [1, 4])
def test_requests_that_arrive_together_read_their_common_prompt_once(model, sequences_in_a_pass):
    loop, common = Loop(model(LOGITS, 6, max_batch_sequences=sequences_in_a_pass)), text(300, 0)
    requests = [loop.submit([*common, n, *text(30, n)], max_tokens=1) for n in range(4)]
    loop.drain()
    assert [request.outcome.stats.cached_tokens for request in requests] == [0, 300, 300, 300]
    assert tokens_read(loop.target) == 300 + 4 * 31


def test_the_draft_model_reads_the_prompt_of_several_choices_once_too():
    loop = pair()
    for choice in range(4):
        loop.submit(text(600, 0), max_tokens=30, temperature=1, seed=1, choice=choice, draft_tokens=1)
    loop.drain()
    assert 600 < tokens_read(loop.draft) < 1000


def test_a_request_waits_for_no_other_callers_prompt():
    loop = pair()
    requests = [loop.submit(text(300, 0), max_tokens=1, cache_key=key) for key in "ab"]
    loop.step()
    assert not loop.cache.is_following(requests[1].sequence)
    loop.drain()
    assert tokens_read(loop.target) == 600


def test_a_request_goes_on_when_the_one_that_it_waited_for_is_cancelled():
    loop = pair()
    leader, follower = (loop.submit(text(400, 0), max_tokens=3) for _ in range(2))
    loop.step()
    assert follower.sequence.state is State.PREFILLING and not follower.sequence.num_computed_tokens
    leader.sequence.cancelled = True
    loop.drain()
    assert follower.outcome.stats.cached_tokens == 128
    assert follower.outcome.token_ids == pair().generate(text(400, 0), max_tokens=3).token_ids


@pytest.mark.parametrize("other", [0, 5])
def test_of_two_texts_that_part_inside_a_block_the_nearer_one_is_reused(other):
    loop, common = Loop(ScriptedModel(LOGITS, 6)), text(34, 0)
    for rest in ([other] * 20, [3] * 20):
        loop.generate(common + rest, max_tokens=1)
    # It sorts between the two, so that both are its neighbours.
    assert cached(loop, common + [3] * 9 + [other] * 9) == 34 + 9


def test_a_text_that_sorts_before_all_cached_ones_still_finds_its_nearest():
    loop, common = Loop(ScriptedModel(LOGITS, 6)), text(34, 0)
    for token in range(1, 6):
        loop.generate(common + [token] * 20, max_tokens=1)
    assert cached(loop, common + [1] * 9 + [0] * 9) == 34 + 9


@pytest.mark.parametrize("length", [0, 1, 63, 64, 65, 128, 199])
def test_the_common_prefix_of_long_texts(length):
    whole = text(200, 0)
    parted = [*whole[:length], 6, *whole[length + 1 :]]
    assert common_prefix(whole, parted) == common_prefix(whole[:length], whole[:length]) == length


def test_a_prompt_that_comes_again_and_again_takes_no_more_memory():
    loop = pair()
    for _ in range(20):
        loop.generate(text(40, 0), max_tokens=3)
    assert len(loop.target.storage.blocks) == 3


def test_idle_blocks_are_evicted_at_their_own_limit_but_running_sequences_get_the_whole_pool():
    pool = BlockPool(10, lambda block: None, retained_blocks=3)
    for token in range(6):
        block = pool.allocate()
        pool.publish(block, None, b"", [token], bytes([token]))
        pool.release(block)
    assert [pool.find(None, bytes([token])) is not None for token in range(6)] == [False] * 3 + [True] * 3
    assert sorted(pool.allocate().id for _ in range(10)) == list(range(1, 11))


@pytest.mark.parametrize("model", [ScriptedModel, StatefulModel])
@pytest.mark.parametrize("public", [False, True])
def test_a_pin_outlasts_any_traffic_and_serves_other_callers_only_if_it_is_public(model, public):
    loop, system = Loop(model(LOGITS, 6, context_length=100), budget=200), text(40, 0)
    pin = loop.pin(system, public, cache_key="operator")
    for seed in range(1, 20):
        loop.generate(text(80, seed), max_tokens=5, cache_key="operator")
    prompt = system + text(30, 50)
    assert cached(loop, prompt, cache_key="operator") == 40
    # What a caller adds to a public prefix stays its own.
    assert [cached(loop, prompt, cache_key=key) for key in ("a", None, "a")] == [40 * public] * 2 + [69]
    loop.cache.unpin(pin)
    assert cached(loop, prompt, cache_key="b") == 0
    assert loop.cache.available_blocks == loop.target.storage.num_blocks


def test_a_hybrids_state_on_a_public_prefix_shows_nothing_of_where_a_caller_left_it():
    loop, system = Loop(StatefulModel(LOGITS, 6, snapshots=9)), text(100, 0)
    loop.pin(system, public=True)
    loop.drain()
    prompt = system[:48] + [(system[48] + 1) % 6] * 30
    assert [cached(loop, prompt, cache_key=key) for key in "ab"] == [0, 0]


def test_pins_leave_room_for_a_whole_context():
    loop = Loop(ScriptedModel(LOGITS, 6, context_length=96), budget=160)
    assert loop.cache.pinnable_tokens() == 64
    pin = loop.pin(text(60, 0))
    loop.drain()
    assert loop.cache.pinnable_tokens() == 0
    assert len(loop.generate(text(60, 0)[:55]).token_ids) == 41 and len(loop.generate([0]).token_ids) == 95
    loop.cache.unpin(pin)
    assert loop.cache.pinnable_tokens() == 64


def test_a_prefix_that_gives_nan_is_not_pinned():
    loop = pair()
    loop.target.logits = lambda text: LOGITS(text) * np.nan
    request = loop.submit(text(40, 0), max_tokens=0)
    request.sequence.pins_prompt = True
    loop.drain()
    assert isinstance(request.outcome, ProviderError) and not loop.target.storage.blocks


def test_a_callers_pin_does_not_keep_a_released_prefix_public():
    loop, system = Loop(ScriptedModel(LOGITS, 6)), text(70, 0)
    public = loop.pin(system, public=True)
    loop.drain()
    own = loop.pin(system + text(30, 1), cache_key="a")
    loop.drain()
    loop.cache.unpin(public)
    prompt = system + text(30, 1) + [0]
    assert [cached(loop, prompt, cache_key=key) for key in "ab"] == [100, 0]
    loop.cache.unpin(own)
    assert cached(loop, prompt, cache_key="c") == 0
    assert loop.cache.available_blocks == loop.target.storage.num_blocks


@pytest.mark.parametrize("public", [False, True])
def test_a_pin_holds_although_the_one_that_it_began_from_is_released_meanwhile(public):
    loop, system = Loop(ScriptedModel(LOGITS, 6)), text(400, 0)
    old = loop.pin(system[:70], public=True)
    loop.drain()
    loop.pin(system, public, cache_key="a")
    loop.step()
    loop.cache.unpin(old)
    loop.drain()
    assert [cached(loop, [*system, 0], cache_key=key) for key in "ab"] == [400, 400 * public]


def test_a_request_that_waits_for_a_public_pin_leaves_no_state_on_it():
    loop, system = Loop(StatefulModel(LOGITS, 6, snapshots=9)), text(300, 0)
    prompt = system[:200] + [(system[200] + 1) % 6] * 30
    loop.pin(system, public=True)
    assert [cached(loop, prompt, cache_key=key) for key in "ab"] == [0, 0]


def test_states_that_requests_leave_inside_a_pin_do_not_crowd_out_all_others():
    loop, system = Loop(StatefulModel(LOGITS, 6, snapshots=6)), text(400, 0)
    loop.pin(system)
    loop.drain()
    for length in range(33, 300, 32):
        cached(loop, system[:length] + [(system[length] + 1) % 6] * 30)
    assert [cached(loop, prompt) for prompt in (text(100, 1), text(100, 1), [*system, 0])] == [0, 99, 400]
