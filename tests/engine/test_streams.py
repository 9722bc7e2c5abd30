"""Streams under any number of readers, in any order. The tests play the engine's part."""

import asyncio
import functools
import sys
import threading
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from specdec import Chunk, InvalidRequest, Overloaded, ProviderError, Result
from specdec.engine.streams import AsyncStream, Stream
from specdec.results import Stats

PATIENCE = 30
RESULT = Result("done", [], "stop", Stats())


class FakeEngine:
    def __init__(self):
        self.sequences = []

    def submit(self, listener):
        self.sequences.append(SimpleNamespace(cancelled=False, listener=listener))
        return self.sequences[-1]

    async def asubmit(self, listener):
        await asyncio.sleep(0.001)  # as the real one, it lets other tasks run before it queues
        return self.submit(listener)

    def answer(self, tokens, outcome=RESULT):
        [sequence] = self.sequences
        for token in range(tokens):
            sequence.listener(Chunk("", [token]))
        sequence.listener(outcome)


@pytest.fixture
def fake():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)  # so that threads interleave
    yield FakeEngine()
    sys.setswitchinterval(interval)


def in_thread(function):
    """Returns a function that waits for the outcome. A hang fails the test and does not block the exit."""
    future = Future()

    def run():
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return functools.partial(future.result, PATIENCE)


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


def read(stream):
    return [chunk.token_ids[0] for chunk in stream]


async def aread(stream):
    return [chunk.token_ids[0] async for chunk in stream]


def wait_for_waiters(stream, count):
    for _ in range(PATIENCE * 1000):
        if len(stream._inbox._waiters) == count:
            return
        threading.Event().wait(0.001)
    pytest.fail("The readers did not come to wait.")


def test_readers_share_the_chunks_and_all_get_the_result(fake):
    stream = Stream(fake.submit)
    readers = [in_thread(lambda: read(stream)) for _ in range(3)]
    results = [in_thread(lambda: stream.result) for _ in range(3)]
    wait_for_waiters(stream, 6)
    fake.answer(3000)
    shares = [reader() for reader in readers]
    assert sorted(token for share in shares for token in share) == list(range(3000))
    assert all(share == sorted(share) for share in shares)
    assert [result() for result in results] == [RESULT] * 3


def test_result_iteration_and_cancel_go_in_any_order(fake):
    stream = Stream(fake.submit)
    fake.answer(3)
    assert stream.result is RESULT
    stream.cancel()
    assert (read(stream), read(stream), stream.result) == ([0, 1, 2], [], RESULT)


def test_an_error_follows_the_chunks_and_reaches_everyone(fake):
    stream, error = Stream(fake.submit), ProviderError("NaN")
    error.__cause__ = KeyError()
    fake.answer(1, error)
    assert next(stream).token_ids == [0]
    raised = []
    for use in (lambda: next(stream), lambda: stream.result, lambda: read(stream)):
        with pytest.raises(ProviderError, match="NaN") as caught:
            use()
        raised.append(caught.value)
    assert len(set(raised)) == 3  # a shared error would mix its callers' tracebacks
    assert all(copy.__cause__ is error.__cause__ for copy in raised)


def test_a_dropped_stream_cancels(fake):
    stream = Stream(fake.submit)
    assert not fake.sequences[0].cancelled
    del stream
    assert fake.sequences[0].cancelled


def test_tasks_that_start_a_stream_at_once_submit_it_once(fake):
    async def main():
        stream = AsyncStream(fake.asubmit)
        readers = asyncio.gather(aread(stream), aread(stream))
        await asyncio.gather(stream.start(), stream.start())
        fake.answer(5)
        first, second = await readers
        return sorted(first + second), stream.result

    assert run(main()) == ([0, 1, 2, 3, 4], RESULT)


def test_an_async_stream_serves_several_event_loops(fake):
    stream = AsyncStream(fake.asubmit)
    readers = [in_thread(lambda: asyncio.run(aread(stream))) for _ in range(3)]
    run(stream.start())
    with pytest.raises(InvalidRequest, match="not ended"):
        _ = stream.result
    fake.answer(1000)
    assert sorted(token for reader in readers for token in reader()) == list(range(1000))


def test_a_cancel_while_a_stream_starts_is_kept(fake):
    async def main():
        starting = asyncio.create_task(stream.start())
        await asyncio.sleep(0)
        stream.cancel()
        await starting

    stream = AsyncStream(fake.asubmit)
    run(main())
    assert fake.sequences[0].cancelled


def test_a_start_that_is_interrupted_passes_to_the_next_task(fake):
    async def main():
        first, second = (asyncio.create_task(stream.start()) for _ in range(2))
        await asyncio.sleep(0)
        first.cancel()
        await second

    stream = AsyncStream(fake.asubmit)
    run(main())
    assert [sequence.cancelled for sequence in fake.sequences] == [False]


def test_a_refusal_reaches_every_task_that_starts():
    async def refuse(listener):
        await asyncio.sleep(0)
        raise Overloaded("full")

    async def main():
        stream = AsyncStream(refuse)
        return await asyncio.gather(stream.start(), aread(stream), return_exceptions=True)

    assert [type(error) for error in run(main())] == [Overloaded, Overloaded]


def test_leaving_a_block_does_not_take_the_end_from_a_reader(fake):
    async def main():
        async with AsyncStream(fake.asubmit) as stream:
            reader = asyncio.create_task(aread(stream))
            asyncio.get_running_loop().call_soon(fake.answer, 2)
        assert fake.sequences[0].cancelled
        return stream.result, await reader

    assert run(main()) == (RESULT, [0, 1])
