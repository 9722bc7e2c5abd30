"""The front before several replicas, here with no Ray between them. test_ray.py has it under Ray."""

import asyncio
import contextlib

import httpx
import pytest

import tide_model
from specdec.server import ServerSettings, backlog, create_app, front
from specdec.server.request import AFFINITY

SETTINGS = ServerSettings("tide", api_keys=("sesame",), max_body_bytes=10_000)
CHAT = "/v1/chat/completions"


class Cluster:
    def __init__(self, engines):
        self.apps, self.asked, self.down = [create_app(engine, SETTINGS) for engine in engines], [], 0
        self.front = front.Front(SETTINGS, self.forward)

    async def forward(self, scope, body):
        self.asked.append(int(scope[AFFINITY], 16) % len(self.apps))
        if len(self.asked) <= self.down:
            raise ConnectionError
        async with contextlib.aclosing(front.answer(self.apps[self.asked[-1]], scope, body)) as messages:
            async for message in messages:
                yield message

    def ask(self, route, body=None, key="sesame"):
        async def main():
            async with httpx.AsyncClient(
                transport=httpx.ASGITransport(self.front), base_url="http://test"
            ) as http:
                return await http.request(
                    "POST" if body else "GET", route, json=body, headers={"x-api-key": key}
                )

        return asyncio.run(main())


@pytest.fixture
def cluster(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Cluster(
            [stack.enter_context(tide_model.engine(tmp_path_factory.mktemp("replica"))) for _ in range(3)]
        )


def test_chats_spread_out_and_each_returns_to_its_prefix(cluster):
    for number in range(8):
        chat = [{"role": "user", "content": f"Question {number}. " * 9}]
        first = cluster.ask(CHAT, {"messages": chat}).json()
        parts = [{"type": "text", "text": chat[0]["content"], "cache_control": {}}]
        chat = [
            {"role": "user", "content": parts},
            first["choices"][0]["message"],
            {"role": "user", "content": "Why?"},
        ]
        usage = cluster.ask(CHAT, {"messages": chat}).json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] >= first["usage"]["prompt_tokens"]
    assert set(cluster.asked) == {0, 1, 2}


def test_a_stored_response_is_found_where_a_second_try_made_it(cluster):
    for number in range(6):
        cluster.down = len(cluster.asked) + 1
        made = cluster.ask("/v1/responses", {"input": f"Question {number}"}).json()
        assert cluster.ask(f"/v1/responses/{made['id']}").json() == made
        for body in (
            {"input": "Why?", "previous_response_id": made["id"]},
            {"input": [{"id": made["output"][0]["id"]}]},
        ):
            assert cluster.ask("/v1/responses", body).status_code == 200


def test_refusals_have_the_servers_shape(cluster):
    large = {"messages": [{"role": "user", "content": "a " * 10_000}]}  # no image's base64
    assert cluster.ask(CHAT, large, key="wrong").json()["error"]["code"] == "invalid_api_key"
    too_large = cluster.ask(CHAT, large)
    assert (too_large.json()["error"]["code"], len(cluster.asked)) == ("request_too_large", 1)
    cluster.down = 99
    lost = cluster.ask("/v1/messages", {"messages": []})
    assert (lost.status_code, lost.json()["type"], "x-request-id" in lost.headers) == (503, "error", True)


def test_a_reader_that_stalls_loses_its_request(cluster, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_UNREAD_BYTES", 1000)
    monkeypatch.setattr(backlog, "STALL_SECONDS", 0.01)
    monkeypatch.setattr(tide_model, "_answer", lambda prompt: "on and " * 500)
    headers = [(b"content-type", b"application/json"), (b"x-api-key", b"sesame")]
    scope = {"type": "http", "method": "POST", "path": CHAT, "query_string": b"", "headers": headers}
    sent = []

    async def main():
        received = asyncio.Queue()
        received.put_nowait(
            {
                "type": "http.request",
                "body": b'{"messages": [{"role": "user", "content": "a"}], "stream": true}',
            }
        )

        async def send(message):
            sent.append(message.get("body"))
            while len(sent) == 2 and not cancelled():
                await asyncio.sleep(0.01)

        await asyncio.wait_for(cluster.front(scope, received.get, send), 60)

    def cancelled():
        registry = cluster.apps[cluster.asked[0]].state.service.metrics.registry
        return registry.get_sample_value(
            "specdec_sequences_finished_total", {"model": "tide", "reason": "cancelled"}
        )

    asyncio.run(main())
    assert b"slow_reader" in sent[-2]
