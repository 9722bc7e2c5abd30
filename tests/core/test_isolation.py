"""Invariant 5: a request's exception, or its late grammar mask, touches no other request."""

import pytest

from core.test_prefixes import text
from core.test_scheduler import LOGITS, pair
from scripted import LateMasks, Loop, NoRepeats, ScriptedHead, ScriptedModel, StatefulModel, near
from specdec import ProviderError
from specdec.results import Chunk, Result

PROMPT = text(20, 0)


class Panic(BaseException):
    """What a Rust library raises."""


def break_after(owner, name, calls, error):
    """From then on, each call of the method raises."""
    method, count = getattr(owner, name), iter(range(calls))

    def broken(*arguments):
        if next(count, None) is None:
            raise error("a fault")
        return method(*arguments)

    setattr(owner, name, broken)


PARTS = {
    **{f"grammar.{name}": (lambda s: s.sampler.grammar, name) for name in ("mask", "advance", "rewind")},
    **{f"sampler.{name}": (lambda s: s.sampler, name) for name in ("distribution", "advance", "rewind")},
    "text.push": (lambda s: s._text, "push"),
}


def beside_neighbours(prepare, on_device=False):
    """The outcome of a request that `prepare` breaks, after checking the texts of its neighbours."""
    loop, options = pair(on_device=on_device), {"max_tokens": 30, "draft_tokens": 3}
    first = loop.submit(PROMPT, **options)
    broken = loop.submit(PROMPT, rule=NoRepeats(6), temperature=1, **options)
    last = loop.submit(PROMPT, rule=NoRepeats(6), **options)
    prepare(broken)
    loop.drain()
    assert first.outcome.token_ids == pair().generate(PROMPT, **options).token_ids
    assert last.outcome.token_ids == pair().generate(PROMPT, rule=NoRepeats(6), **options).token_ids
    assert loop.cache.available_blocks == loop.target.storage.num_blocks
    return broken.outcome


@pytest.mark.parametrize("error", [KeyError, Panic])
@pytest.mark.parametrize("part", PARTS)
def test_an_exception_at_any_time_ends_only_its_own_request(part, error):
    owner, name = PARTS[part]
    for calls in range(7):
        outcome = beside_neighbours(
            lambda request, calls=calls: break_after(owner(request.sequence), name, calls, error), calls % 2
        )
        assert isinstance(outcome, ProviderError) and isinstance(outcome.__cause__, error)


@pytest.mark.parametrize("event", [Chunk, Result])
def test_a_listener_that_raises_is_given_the_error(event):
    def prepare(request):
        def listen(given):  # as a parser does
            if isinstance(given, event):
                raise KeyError("a fault")
            request(given)

        request.sequence._listener = listen

    assert isinstance(beside_neighbours(prepare).__cause__, KeyError)


def test_a_listener_that_always_raises_is_logged(caplog):
    assert beside_neighbours(lambda request: break_after(request.sequence, "_listener", 0, KeyError)) is None
    assert "could not be told" in caplog.text


@pytest.mark.parametrize("target", [ScriptedModel, StatefulModel])
@pytest.mark.parametrize("drafter", [ScriptedModel, ScriptedHead])
@pytest.mark.parametrize("options", [{}, {"draft_tokens": 3}, {"speculate": "off"}], ids=str)
def test_a_request_with_a_late_mask_sits_rounds_out_and_keeps_its_text(target, drafter, options):
    loop = Loop(target(LOGITS, 6), drafter(near(LOGITS, 6, 2), 6, cost=lambda *_: 0.0005))
    rule = LateMasks(6, slow_tokens=(1, 2, 3), delay=6)
    neighbour = loop.submit(PROMPT, speculate="off")
    late = loop.submit(PROMPT, rule=rule, max_tokens=30, **options)
    steps = 0
    while late.outcome is None:
        loop.step()
        steps += 1
    assert late.outcome.token_ids == pair().generate(PROMPT, rule=NoRepeats(6), max_tokens=30).token_ids
    assert len(neighbour.chunks) == steps > late.outcome.stats.rounds and not rule.forced_waits


def test_a_preempted_request_does_not_come_back_before_its_mask():
    loop, rule = pair(), LateMasks(6, range(6), delay=20)
    loop.submit(PROMPT, max_tokens=50, speculate="off")
    late = loop.submit(PROMPT, rule=rule, max_tokens=3)
    while not late.chunks:
        loop.step()
    loop.scheduler._preempt(late.sequence)
    loop.drain()
    assert late.outcome.token_ids == pair().generate(PROMPT, rule=NoRepeats(6), max_tokens=3).token_ids
    assert not rule.forced_waits


@pytest.mark.parametrize("draft_tokens", [3, None])
@pytest.mark.parametrize("method", ["unread", "propose", "on_verified", "release"])
def test_a_panic_in_a_drafter_fails_no_request(method, draft_tokens):
    loop = pair()
    break_after(loop.round.proposer.roster.model, method, 1, Panic)
    requests = [loop.submit(PROMPT, max_tokens=30, draft_tokens=draft_tokens) for _ in range(2)]
    loop.drain()
    assert [r.outcome.token_ids for r in requests] == [pair().generate(PROMPT, max_tokens=30).token_ids] * 2


def test_a_request_whose_mask_never_comes_can_be_cancelled():
    loop = pair()
    stuck = [loop.submit(PROMPT, rule=LateMasks(6, range(6), delay=1e9)) for _ in range(2)]
    for _ in range(5):
        loop.step()
    for request in stuck:
        request.sequence.cancelled = True
    loop.drain()
    assert [(r.outcome.finish_reason, len(r.outcome.token_ids)) for r in stuck] == [("cancelled", 1)] * 2
