"""One engine under threads, asyncio and callers who leave."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from scripted import generous_planner
from specdec import Engine, InvalidRequest, Overloaded
from specdec.core.verify import verify

PROMPTS = [f"Story number {n}: " + "la " * n for n in range(12)]
OPTIONS = {"max_tokens": 20, "temperature": 0.9, "seed": 3}


@pytest.fixture(scope="module")
def expected(engine):
    return [engine.generate(prompt, speculate="off", **OPTIONS).token_ids for prompt in PROMPTS]


@pytest.fixture
def turnstile(monkeypatch):
    """Rounds run only as the test releases them, or once it has ended."""
    gate = threading.Semaphore(0)
    monkeypatch.setattr(
        "specdec.core.round.verify",
        lambda *args, **options: gate.acquire(timeout=20) and verify(*args, **options),
    )
    yield gate
    gate.release(10_000)


def test_threads_get_what_they_would_get_alone(engine, expected):
    with ThreadPoolExecutor(6) as pool:
        assert (
            list(pool.map(lambda prompt: engine.generate(prompt, **OPTIONS).token_ids, PROMPTS)) == expected
        )


def test_a_batch_comes_back_in_order(engine, expected):
    assert [result.token_ids for result in engine.generate_batch(PROMPTS, **OPTIONS)] == expected


def test_a_bad_prompt_in_a_batch_is_named_before_any_runs(engine):
    with pytest.raises(InvalidRequest, match="Prompt 1: The prompt is empty"):
        engine.generate_batch(["a", "", "b"])
    assert engine.running == 0


def test_asyncio_gets_the_same_and_its_loop_is_never_blocked(engine, expected, turnstile):
    async def streamed(prompt):
        return [token async for chunk in engine.astream(prompt, **OPTIONS) for token in chunk.token_ids]

    async def main():
        answers = asyncio.gather(engine.agenerate(PROMPTS[0], **OPTIONS), *map(streamed, PROMPTS[1:]))
        while engine.running + engine.waiting < len(PROMPTS):  # no round can run until this task has
            await asyncio.sleep(0.001)
        turnstile.release(10_000)
        return await answers

    first, *others = asyncio.run(main())
    assert [first.token_ids, *others] == expected


def test_cancelling_a_task_cancels_its_request(engine, turnstile):
    async def main():
        task = asyncio.create_task(engine.agenerate("a", speculate="off"))
        while not engine.running:
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    turnstile.release(3)
    engine.generate("b", max_tokens=1)
    assert engine.running == 0


@pytest.mark.parametrize("how", ["break", "with", "cancel"])
def test_leaving_a_stream_cancels_it(engine, turnstile, how):
    stream = engine.stream("a", speculate="off")
    turnstile.release()
    if how == "break":
        for _ in stream:
            break
    elif how == "with":
        with stream:
            next(stream)
    else:
        next(stream)
        threading.Thread(target=stream.cancel).run()
    turnstile.release()
    assert stream.result.finish_reason == "cancelled"
    assert 1 <= len(stream.result.token_ids) <= 2


def test_a_timeout_is_a_finish_reason(engine):
    assert engine.generate("a", timeout=0).finish_reason == "timeout"


def test_a_full_queue_refuses_and_closing_cancels(tiny_bundle, turnstile):
    small = Engine.load(tiny_bundle, max_sequences=1, max_queue=1)
    streams = [small.stream("a"), small.stream("b")]
    with pytest.raises(Overloaded):
        small.stream("c")
    threading.Timer(0.05, turnstile.release, [1]).start()
    small.close()
    assert [stream.result.finish_reason for stream in streams] == ["cancelled", "cancelled"]
    with pytest.raises(InvalidRequest, match="closed"):
        small.generate("a")


def test_an_engine_that_nobody_holds_ends_its_thread_but_not_under_a_stream(tiny_bundle):
    before = set(threading.enumerate())
    stream = Engine.load(tiny_bundle).stream("a", max_tokens=5)
    gc.collect()
    assert stream.result.finish_reason == "length"
    del stream
    gc.collect()
    assert not [thread for thread in set(threading.enumerate()) - before if thread.name == "specdec"]


def test_a_second_turn_reuses_the_first_and_says_the_same(tiny_bundle, engine):
    history = engine.tokenize("A long talk. " * 20)
    history += [*engine.generate(history, max_tokens=10).token_ids, 40, 41]
    warm = engine.generate(history, max_tokens=20)
    with Engine.load(tiny_bundle, threads=1, prefix_cache=False) as forgetful:
        cold = [forgetful.generate(history, max_tokens=20) for _ in range(2)][1]
    assert warm.token_ids == cold.token_ids
    assert (warm.stats.cached_tokens >= len(history) - 3, cold.stats.cached_tokens) == (True, 0)


def test_a_draft_with_threads_of_its_own_runs_beside_the_target(tiny_bundle, engine, monkeypatch):
    monkeypatch.setattr("specdec.speculation.planner.Planner.overlap_steps", lambda *_: 3)
    with generous_planner(depth=2), Engine.load(tiny_bundle, threads=1, draft_threads=1) as split:
        result = split.generate("Once", max_tokens=80)
    assert result.stats.overlapped_rounds > 5
    assert result.token_ids == engine.generate("Once", max_tokens=80, speculate="off").token_ids
