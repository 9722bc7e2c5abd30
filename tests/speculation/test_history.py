"""Lookup in earlier answers: who may draw on them, and how much is kept."""

import random

import pytest

from scripted import Loop, ScriptedModel, reciting
from specdec.speculation.drafters import history
from specdec.speculation.drafters.history import History
from specdec.speculation.drafters.suffixes import Match

TEXT = random.Random(0).sample(range(128), 128)
"""No token comes twice, so an answer holds nothing to look up."""


def new_loop(**settings):
    return Loop(ScriptedModel(reciting(TEXT, 128), 128, top=2), **settings)


def drafted(loop, cache_key="a", **options):
    result = loop.generate(TEXT[:2], max_tokens=100, cache_key=cache_key, **options)
    assert result.token_ids == TEXT[2:102]
    return result.stats.drafted


def test_an_answer_serves_only_its_own_key():
    loop, keys = new_loop(), ["a", "b", "\ud800"]
    assert [drafted(loop, cache_key=key) for key in keys] == [0] * 3
    assert all(drafted(loop, cache_key=key) > 80 for key in keys)


@pytest.mark.parametrize("caller", [{"cache_key": None}, {"cache_key": ""}, {"anonymous": True}])
def test_a_request_that_names_no_caller_neither_leaves_an_answer_nor_finds_one(caller):
    loop = new_loop()
    assert [drafted(loop, **caller), drafted(loop, **caller), drafted(loop), drafted(loop, **caller)] == [
        0
    ] * 4


def test_nothing_is_kept_without_the_prefix_cache():
    loop = new_loop(prefix_cache=False)
    assert [drafted(loop), drafted(loop)] == [0, 0]


def test_an_answer_without_lookup_is_not_kept():
    loop = new_loop()
    assert [drafted(loop, speculate="off"), drafted(loop)] == [0, 0]


def test_a_running_request_finds_an_answer_that_ends_meanwhile():
    loop = new_loop()
    loop.submit(TEXT[:2], max_tokens=100, cache_key="a")
    for _ in range(70):
        loop.step()
    late = loop.submit(TEXT[:2], max_tokens=120, cache_key="a")  # it also runs past the other's end
    loop.drain()
    stats = late.outcome.stats
    assert late.outcome.token_ids == TEXT[2:122] and stats.accepted == stats.drafted > 55


def test_no_draft_runs_from_one_answer_into_the_next():
    loop = new_loop()
    for start in (2, 60):
        loop.generate(TEXT[:start], max_tokens=20, cache_key="a")
    stats = loop.generate(TEXT[:2], max_tokens=40, cache_key="a").stats
    assert stats.accepted == stats.drafted > 10


def test_a_preempted_answer_is_not_kept_until_it_ends():
    loop = new_loop(budget=160)
    requests = [loop.submit(TEXT[:2], max_tokens=100, cache_key=key) for key in "ab"]
    added, kept = [], loop.round.proposer.roster.drafters["lookup"]._history
    kept.add = lambda _, answer: added.append(len(answer))
    loop.drain()
    assert requests[1].outcome.stats.preemptions and added == [100, 100]


@pytest.fixture
def small(monkeypatch):
    for name, limit in {"INDEX_TOKENS": 25, "MAX_TOKENS": 80, "MAX_KEYS": 5, "MAX_ANSWER_TOKENS": 20}.items():
        monkeypatch.setattr(history, name, limit)
    return History()


def test_a_busy_key_forgets_its_own_oldest_answers(small):
    small.add(b"quiet", [1, 2])
    for first in range(0, 1000, 10):
        small.add(b"busy", list(range(first, first + 10)))
    known = [
        token
        for token in range(0, 1000, 10)
        if any(index.extended(Match(0, 0), token).length for index in small.indexes(b"busy"))
    ]
    assert known == [960, 970, 980, 990] and small.indexes(b"quiet") and small.size == 47


@pytest.mark.parametrize(("length", "kept"), [(1, 5), (1000, 3)])
def test_the_keys_that_answered_longest_ago_go_first(small, length, kept):
    tenants = [bytes([number]) for number in range(20)]
    for tenant in tenants:
        small.add(tenant, list(range(length)))
    assert [tenant for tenant in tenants if small.indexes(tenant)] == tenants[-kept:]
