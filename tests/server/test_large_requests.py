"""Large bodies and large replies: what they may hold in memory, and whom they may keep waiting."""

import asyncio
import gc
import json
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specdec.engine.offload import in_thread
from specdec.server import ServerSettings, backlog, body_budget, create_app, encoding
from specdec.server.body_budget import SizeClass, memory_cost
from specdec.server.protocols import choices
from specdec.server.protocols.chat import ChatCompletions

PATIENCE = 60
CHAT = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "Hi"}]
BODIES = {
    CHAT: {"messages": MESSAGES, "max_tokens": 1},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 1},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 1},
    "/v1/messages/count_tokens": {"messages": MESSAGES},
    "/v1/responses/input_tokens": {"input": "Hi"},
    "/tokenize": {"messages": MESSAGES},
}
LARGE = 1_100_000
"""Bytes of a body in the largest size class."""


class Call:
    """One request to an ASGI application, with no server in between. Spaces pad its body to `size`."""

    def __init__(self, app, route, fields, size=0):
        self.status = None
        self.pieces = []
        self._incoming = asyncio.Queue()
        self._incoming.put_nowait({"type": "http.request", "body": json.dumps(fields).encode().ljust(size)})
        headers = [(b"content-type", b"application/json")]
        scope = {"type": "http", "method": "POST", "path": route, "query_string": b"", "headers": headers}
        self.task = asyncio.create_task(app(scope, self._incoming.get, self._send))

    async def _send(self, message):
        if message["type"] == "http.response.start":
            self.status = message["status"]
        else:
            self.pieces.append(message["body"])

    def hang_up(self):
        self._incoming.put_nowait({"type": "http.disconnect"})

    async def ended(self):
        await asyncio.wait_for(self.task, PATIENCE)
        return self


def ask(app, route, fields, size=0):
    async def main():
        return await Call(app, route, fields, size).ended()

    return asyncio.run(main())


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.002)


@pytest.fixture
def app(library):
    return create_app(library, ServerSettings())


@pytest.fixture
def slow_tokenizer(library, monkeypatch):
    """A request whose seed is 7 stays in the tokenizer until `go` is set. `entered` lists them."""
    go, entered = threading.Event(), []
    tokenize = library._validator.tokenize

    def held(prompt, options, **more):
        if options.seed == 7:
            entered.append(prompt)
            go.wait(PATIENCE)
        return tokenize(prompt, options, **more)

    monkeypatch.setattr(library._validator, "tokenize", held)
    yield go, entered
    go.set()


@pytest.mark.parametrize("route", BODIES)
def test_large_bodies_wait_within_a_bound_and_let_smaller_ones_pass(
    library, monkeypatch, slow_tokenizer, route
):
    *smaller, largest = body_budget.SIZE_CLASSES
    room_for_three = largest._replace(room=3 * 4 * LARGE + 100_000)
    monkeypatch.setattr(body_budget, "SIZE_CLASSES", (*smaller, room_for_three))
    app = create_app(library, ServerSettings())
    go, entered = slow_tokenizer

    async def main():
        calls = [Call(app, route, BODIES[route] | {"seed": 7}, LARGE) for _ in range(4)]
        assert (await calls.pop().ended()).status == 429
        await until(lambda: entered)
        for size in (0, 200_000):
            assert (await Call(app, route, BODIES[route], size).ended()).status == 200
        assert len(entered) == 1
        go.set()
        assert [(await call.ended()).status for call in calls] == [200] * 3
        assert (await Call(app, route, BODIES[route], 3 * LARGE).ended()).status == 200  # the room is back

    asyncio.run(main())


@pytest.mark.parametrize("route", [CHAT, "/tokenize"])
def test_after_a_hang_up_a_body_counts_only_while_a_thread_has_it(
    library, monkeypatch, slow_tokenizer, route
):
    monkeypatch.setattr(body_budget, "SIZE_CLASSES", (SizeClass(1e9, room=2 * 4 * LARGE + 100_000, turns=1),))
    app = create_app(library, ServerSettings())
    go, entered = slow_tokenizer

    async def main():
        def call():
            return Call(app, route, BODIES[route] | {"seed": 7}, LARGE)

        on_thread, waiting = call(), call()
        await until(lambda: entered)
        on_thread.hang_up()
        waiting.hang_up()
        await waiting.ended()
        admitted, refused = call(), call()
        assert (await refused.ended()).status == 429 and len(entered) == 1
        go.set()
        await on_thread.ended()
        assert (await admitted.ended()).status == 200 and len(entered) == 2

    asyncio.run(main())


UNDECIDED = {"tools": [{"type": "function", "name": "f"}]}


@pytest.mark.parametrize(
    ("route", "rule"),
    [(CHAT, {"regex": "a+"}), ("/v1/responses", UNDECIDED), ("/v1/responses/input_tokens", UNDECIDED)],
)
def test_a_grammar_compiles_outside_its_bodys_turn(app, library, monkeypatch, route, rule):
    go, entered = threading.Event(), threading.Event()
    compile_ = library._validator._grammars.compile

    def held(**source):
        entered.set()
        go.wait(2 * PATIENCE)
        return compile_(**source)

    monkeypatch.setattr(library._validator._grammars, "compile", held)

    async def main():
        slow = Call(app, route, BODIES[route] | rule, LARGE)
        try:
            await until(entered.is_set)
            assert (await Call(app, route, BODIES[route], LARGE).ended()).status == 200
        finally:
            go.set()
        assert (await slow.ended()).status == 200

    asyncio.run(main())


def test_a_body_counts_while_its_request_is_on_the_engine(library, monkeypatch):
    monkeypatch.setattr(body_budget, "SIZE_CLASSES", (SizeClass(1e9, room=1, turns=1),))
    app = create_app(library, ServerSettings())

    async def main():
        first = Call(app, CHAT, {"messages": MESSAGES, "ignore_eos": True, "n": 32, "stream": True})
        await until(lambda: first.pieces)
        assert (await Call(app, CHAT, BODIES[CHAT]).ended()).status == 429
        first.hang_up()
        await first.ended()
        assert (await Call(app, CHAT, BODIES[CHAT]).ended()).status == 200

    asyncio.run(main())


@pytest.mark.parametrize("route", [CHAT, "/tokenize"])
@pytest.mark.parametrize("change", [{}, {"top_p": 9}, {"novelty": 1}, {"padding": " " * 4_200_000}], ids=len)
def test_a_body_is_freed_when_its_request_ends_without_the_garbage_collector(app, route, change):
    async def main():
        await Call(app, route, BODIES[route] | change, LARGE).ended()  # imports, and builds the validators
        gc.disable()
        tracemalloc.start()
        for _ in range(4):
            await Call(app, route, BODIES[route] | {"user": "u" * LARGE} | change).ended()
        # The engine's thread and an idle worker may each still refer to the last request.
        assert tracemalloc.get_traced_memory()[0] < 2.5 * LARGE

    try:
        asyncio.run(main())
    finally:
        tracemalloc.stop()
        gc.enable()


def test_a_cancelled_job_does_not_wait_in_its_executor():
    async def main():
        def job():
            raise AssertionError("it was cancelled")

        go, alive = threading.Event(), weakref.ref(job)
        with ThreadPoolExecutor(1) as threads:
            threads.submit(go.wait, PATIENCE)
            waiting = asyncio.create_task(in_thread(threads, job))
            await asyncio.sleep(0)
            waiting.cancel()
            await asyncio.wait([waiting])
            del job, waiting
            freed = alive() is None
            go.set()
        assert freed

    asyncio.run(main())


@pytest.mark.parametrize("item", ["word ", [], {}, 1000, {"a": "bc"}], ids=repr)
def test_the_cost_of_a_body_covers_its_parsed_form(item):
    data = json.dumps(item * 5000 if isinstance(item, str) else [item] * 5000, separators=(",", ":")).encode()
    tracemalloc.start()
    parsed = json.loads(data)
    taken = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert parsed and len(data) + 2 * taken < memory_cost(data)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-9, 9) | st.text(max_size=90),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=3) | st.integers(0, 9), inner),
    max_leaves=25,
)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(VALUES, st.booleans())
def test_the_pieces_join_to_what_one_call_would_write(value, ascii_only):
    array = encoding.EncodedArray(ascii_only)
    for items in ([], [value], [], [1, "é"]):
        array.extend(items)
    with pytest.MonkeyPatch.context() as patch:
        for name, small in {"PIECE_BYTES": 20, "_MAX_VALUES": 3, "_ITEMS_PER_BATCH": 2}.items():
            patch.setattr(encoding, name, small)
        pieces = asyncio.run(encoding.encode([value, array], ascii_only))
    expected = json.dumps([value, [value, 1, "é"]], ensure_ascii=ascii_only, separators=(",", ":"))
    assert b"".join(pieces) == expected.encode()


LONG = {"max_tokens": 200, "ignore_eos": True, "n": 2, "temperature": 0}
LONG_CHAT = LONG | {"messages": MESSAGES, "logprobs": True, "top_logprobs": 20}


def test_a_whole_reply_is_written_off_the_loop_and_sent_in_pieces(app, monkeypatch):
    threads = set()
    write = ChatCompletions._token

    def token(self, *entry):
        threads.add(threading.current_thread())
        return write(self, *entry)

    monkeypatch.setattr(ChatCompletions, "_token", token)
    call = ask(app, CHAT, LONG_CHAT)
    assert threads and threading.current_thread() not in threads
    assert max(map(len, call.pieces)) < sum(map(len, call.pieces)) / 3
    whole = json.loads(b"".join(call.pieces))["choices"][0]["logprobs"]["content"]
    streamed = events_of(ask(app, CHAT, LONG_CHAT | {"n": 1, "stream": True}))
    assert whole == [entry for event in streamed for entry in event["choices"][0]["logprobs"]["content"]]


def test_a_whole_reply_takes_memory_near_its_size(app, monkeypatch):
    monkeypatch.setattr(choices, "LOGPROBS_PER_STEP", 8)  # the reply is short, so a step must be too
    ask(app, CHAT, LONG_CHAT | {"max_tokens": 1})
    tracemalloc.start()
    try:
        call = ask(app, CHAT, LONG_CHAT)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * sum(map(len, call.pieces))


def events_of(call):
    *events, last, rest = b"".join(call.pieces).split(b"\n\n")
    assert (last, rest) == (b"data: [DONE]", b"")
    return [json.loads(event.removeprefix(b"data: ")) for event in events]


def test_a_client_that_keeps_reading_is_not_cut_off_however_far_behind(app, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_UNREAD_BYTES", 1000)
    fields = {"prompt": [5] * 300, "echo": True, "logprobs": 20, "max_tokens": 30, "ignore_eos": True, "n": 2}
    call = ask(app, "/v1/completions", fields | {"stream": True})
    columns = [event["choices"][0]["logprobs"] for event in events_of(call)]
    assert sum(len(column["tokens"]) for column in columns) == 2 * 330
    assert columns[0]["text_offset"] == sorted(columns[0]["text_offset"])
