"""Keys, full queues, hang-ups, failures and signals."""

import contextlib
import http.client
import json
import signal
import socket
import sys

import anthropic
import httpx
import openai
import pytest
from click.testing import CliRunner
from starlette.testclient import TestClient

from specdec.cli.main import main
from specdec.errors import InvalidRequest, ProviderError
from specdec.results import Chunk, Stats
from specdec.server import ServerSettings, create_app
from tools.live_server import JSON_HEADERS, events, specdec_server

FINISHED = "specdec_sequences_finished_total"
posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch")


@pytest.fixture
def long_job(endless):
    """Enough choices to fill the slots many times over."""
    return {"prompt": "Once", "max_tokens": 480, "n": 64, "logit_bias": endless, "speculate": "off"}


def wait_until_idle(server):
    server.wait_until(lambda: server.metric("specdec_sequences_waiting") == 0, patience=60)
    server.wait_until(lambda: server.metric("specdec_sequences_running") == 0, patience=60)


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_cancels(server, long_job, stream):
    ended, cancelled = server.metric(FINISHED), server.metric(FINISHED, reason="cancelled")
    with server.send("/v1/completions", long_job | {"stream": stream}):
        server.wait_until(lambda: server.metric("specdec_sequences_waiting") >= 32, patience=60)
    wait_until_idle(server)
    server.wait_until(lambda: server.metric(FINISHED) >= ended + 32, patience=60)
    assert server.metric(FINISHED, reason="cancelled") - cancelled >= 24


def test_a_full_queue_refuses_and_recovers(server, client, long_job):
    job = long_job | {"n": 8}
    with contextlib.ExitStack() as streams, pytest.raises(openai.RateLimitError) as caught:
        for _ in range(200):  # a stream begins only when all its choices are queued
            streams.enter_context(
                client.completions.create(model="tiny", prompt="a", stream=True, extra_body=job)
            )
    assert caught.value.response.headers["retry-after"] == "1"
    wait_until_idle(server)
    assert len(client.completions.create(model="tiny", prompt="a", n=64, max_tokens=1).choices) == 64


def test_the_api_key(tiny_bundle):
    with specdec_server(tiny_bundle, "--api-key", "sesame", "--threads", 1) as server:
        assert len(openai.OpenAI(base_url=f"{server.url}/v1", api_key="sesame").models.list().data) == 1
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(base_url=f"{server.url}/v1", api_key="sesam").completions.create(
                model="m", prompt="a"
            )
        claude = anthropic.Anthropic(base_url=server.url, api_key="sesame")
        assert len(claude.models.list().data) == 1
        with pytest.raises(anthropic.AuthenticationError) as caught:
            claude.with_options(api_key="sesam").models.list()
        assert caught.value.body["type"] == "error"
        paths = {
            "/": 200,
            "/health": 200,
            "/ready": 200,
            "/metrics": 401,
            "/v1/models": 401,
            "/v1/models/": 401,
        }
        assert {path: httpx.get(server.url + path).status_code for path in paths} == paths
        assert (
            httpx.get(f"{server.url}/metrics", headers={"authorization": b"Bearer \xe9"}).status_code == 401
        )
        assert "sesame" not in server.log


@posix
def test_sigterm_finishes_what_is_under_way(tiny_bundle, long_job):
    with (
        specdec_server(tiny_bundle, "--threads", 1, "--drain-seconds", 600) as server,
        contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)) as slow,
    ):
        # A request whose body has yet to come holds the drain open for as long as the test likes.
        body = json.dumps({"prompt": "a", "max_tokens": 2}).encode()
        slow.request("POST", "/v1/completions", headers=JSON_HEADERS | {"Content-Length": len(body)})
        with server.send("/v1/completions", long_job | {"n": 1, "stream": True}) as connection:
            stream = events(connection.getresponse())
            next(stream)
            server.process.send_signal(signal.SIGTERM)
            server.wait_until(lambda: server.ask("/ready")[0] == 503, patience=60)
            assert server.ask("/health")[0] == 200
            assert server.ask("/v1/completions", {"prompt": "a"})[0] == 503
            assert list(stream)[-1]["choices"][0]["finish_reason"] == "length"
        slow.send(body)
        assert slow.getresponse().status == 200
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log


@posix
def test_a_drain_out_of_time_tells_its_clients(tiny_bundle, long_job):
    with specdec_server(tiny_bundle, "--threads", 1, "--drain-seconds", 0, "--max-sequences", 1) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
        stream = client.completions.create(model=None, prompt="a", stream=True, extra_body=long_job)
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log


class Failing:
    """An engine whose streams give a chunk and then raise."""

    def __init__(self, engine, error):
        self._engine, self._error, self.stats = engine, error, Stats()

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def astream(self, prompt, **options):
        return self

    async def start(self):
        pass

    def cancel(self):
        pass

    async def __aiter__(self):
        yield Chunk("so far", [1], content="so far")
        raise self._error


@pytest.mark.parametrize(
    ("error", "told"), [(ProviderError("NaN in fp16"), True), (KeyError("private"), False)]
)
def test_a_failure_halfway_is_an_error_not_a_short_answer(library, caplog, error, told):
    with TestClient(create_app(Failing(library, error))) as http:
        whole = http.post("/v1/completions", json={"prompt": "a"})
        first, last = (
            http.post("/v1/completions", json={"prompt": "a", "stream": True}).text.strip().split("\n\n")
        )
    assert (whole.status_code, whole.json()["error"]["type"]) == (500, "server_error")
    assert "so far" in first
    assert json.loads(last.removeprefix("data: ")) == whole.json()
    assert (error.args[0] in whole.text) == told
    assert error.args[0] in caplog.text


def test_a_failure_halfway_raises_in_each_protocols_client(library):
    ask = {"messages": [{"role": "user", "content": "a"}], "stream": True}
    with TestClient(create_app(Failing(library, ProviderError("NaN in fp16")))) as http:
        told = http.post("/v1/messages", json=ask).text
        error, failed = http.post("/v1/responses", json={"input": "a", "stream": True}).text.splitlines()[
            -5::3
        ]
    assert told.endswith(
        'event: error\ndata: {"type":"error","error":{"type":"api_error","message":"NaN in fp16"}}\n\n'
    )
    error = openai.types.responses.ResponseErrorEvent.model_validate_json(error.removeprefix("data: "))
    failed = openai.types.responses.ResponseFailedEvent.model_validate_json(failed.removeprefix("data: "))
    assert error.message == error.error["message"] == failed.response.error.message == "NaN in fp16"


@pytest.mark.parametrize("allowed", [(), ("https://ours.example",), ("*",)])
@pytest.mark.parametrize("origin", ["https://ours.example", "https://other.example"])
def test_a_page_may_call_only_from_an_allowed_origin(library, allowed, origin):
    preflight = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}
    app = create_app(library, ServerSettings(api_keys=("sesame",), allowed_origins=allowed))
    with TestClient(app, headers={"origin": origin}) as http:
        asked, keyless = http.options("/v1/messages", headers=preflight), http.post("/v1/messages", json={})
    welcome = origin in allowed or "*" in allowed
    assert (asked.status_code == 200, keyless.status_code) == (welcome, 401)
    assert ["access-control-allow-origin" in reply.headers for reply in (asked, keyless)] == [welcome] * 2


@pytest.mark.parametrize("origin", ["ours.example", "https://ours.example/", "https://*.example", "null"])
def test_an_origin_that_could_never_match_is_refused(origin):
    with pytest.raises(InvalidRequest, match="no origin"):
        ServerSettings(allowed_origins=(origin,))


def test_the_choices_of_a_request_share_a_group(library, monkeypatch):
    groups, astream = [], library.astream

    def spy(prompt, **options):
        groups.append(options["group"])
        return astream(prompt, **options)

    monkeypatch.setattr(library, "astream", spy)
    body = {"prompt": ["a", "b"], "n": 2, "max_tokens": 1}
    with TestClient(create_app(library)) as http:
        first, second = (http.post("/v1/completions", json=body).json()["id"] for _ in range(2))
    assert [f"cmpl-{group}" for group in groups] == [first] * 4 + [second] * 4
    assert first != second


def test_a_taken_port_is_named_before_the_bundle_is_read():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        result = CliRunner().invoke(main, ["serve", "no-such-bundle", "--port", port])
    assert result.exit_code == 1
    assert f"port {port}" in result.stderr


def test_an_empty_key_does_not_open_the_server():
    result = CliRunner().invoke(main, ["serve", "no-such-bundle", "--port", "0"], env={"SPECDEC_API_KEY": ""})
    assert result.exit_code == 1
    assert "API key is empty" in result.stderr
