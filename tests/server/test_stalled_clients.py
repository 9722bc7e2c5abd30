"""Clients that connect and then stop sending, or stop reading."""

import contextlib
import http.client
import json
import re
import signal
import socket
import sys

import pytest

from tools.live_server import events, started

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM and a limit on open files")

PATIENCE = 60
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
STALLED_BODY = HEAD + b"Content-Length: 100\r\n\r\n{"
CANCELLED = {"name": "specdec_sequences_finished_total", "reason": "cancelled"}
PROGRAM = """
import resource
from specdec.cli.main import main
from specdec.server import backlog, body, connections, run

resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
connections.HEADER_SECONDS = connections.READ_SECONDS = {deadline}
body.MAX_UPLOAD_BYTES = 1 << 20
backlog.MAX_UNREAD_BYTES = 200_000
backlog.STALL_SECONDS = 0.2
run.SHUTDOWN_SECONDS, run.SEND_BUFFER_BYTES = 1, 4096
main()
"""


@contextlib.contextmanager
def small_server(bundle, *flags, deadline=600):
    """A server with 256 files and small buffers, which waits `deadline` seconds for a client."""
    program = [sys.executable, "-c", PROGRAM.format(deadline=deadline)]
    with started([*program, "serve", bundle, "--port", 0, "--threads", 1, *flags]) as server:
        address = re.compile(r"http://127\.0\.0\.1:(\d+)\n")
        server.wait_until(lambda: address.search(server.log))
        server.port = int(address.findall(server.log)[0])
        yield server


@pytest.fixture(scope="module")
def patient(tiny_bundle):
    with small_server(tiny_bundle) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def impatient(tiny_bundle):
    with small_server(tiny_bundle, deadline=0.5) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def connect():
    """Open a connection with a small receive buffer, and send it these bytes."""
    with contextlib.ExitStack() as stack:

        def open_(server, data=b""):
            client = stack.enter_context(socket.socket())
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            client.settimeout(PATIENCE)
            client.connect(("127.0.0.1", server.port))
            client.sendall(data)
            return client

        yield open_


@pytest.fixture
def post(endless):
    """The bytes of a request whose response is far larger than the socket's buffers."""

    def request(**fields):
        body = json.dumps({"prompt": "a", "max_tokens": 480, "logprobs": 20, "logit_bias": endless} | fields)
        return HEAD + f"Content-Length: {len(body)}\r\n\r\n{body}".encode()

    return request


def response_of(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    return response


def wait_for_drop(client):
    """Raises TimeoutError if the server keeps the connection open."""
    with contextlib.suppress(ConnectionResetError):
        while client.recv(1 << 16):
            pass


@pytest.mark.parametrize("sent", [b"", HEAD, STALLED_BODY], ids=["nothing", "headers", "body"])
def test_more_stalled_connections_than_files_lock_nobody_out(patient, connect, sent):
    clients = [connect(patient, sent) for _ in range(300)]
    assert patient.ask("/v1/completions", {"prompt": "a", "max_tokens": 1})[0] == 200
    wait_for_drop(clients[0])
    clients[-1].sendall((STALLED_BODY + b'"prompt": "a"}'.ljust(99)).removeprefix(sent))
    assert response_of(clients[-1]).status == 200


def test_unfinished_bodies_share_a_budget(patient, connect):
    body = b'{"prompt": "a"}'.ljust(2 << 20)
    unfinished = HEAD + b"Content-Length: %d\r\n\r\n" % len(body) + body[:-1]
    oldest, *others = (connect(patient, unfinished) for _ in range(3))  # 6 MiB, with room for 5
    assert response_of(oldest).status == 429
    for client in others:
        client.sendall(b" ")
        assert response_of(client).status == 200
    assert patient.ask("/v1/completions", body.ljust(4 << 20))[0] == 200  # the room has come back


def test_a_running_request_is_not_dropped_to_make_room(patient, connect, post):
    client = connect(patient, post(logprobs=None, n=8))
    patient.wait_until(lambda: patient.metric("specdec_sequences_running"), PATIENCE)
    for _ in range(200):
        connect(patient)
    assert len(json.load(response_of(client))["choices"]) == 8


def test_a_reader_far_behind_is_cancelled_and_told(patient, connect, post):
    before = patient.metric(**CANCELLED)
    client = connect(patient, post(stream=True, n=16))
    patient.wait_until(lambda: patient.metric(**CANCELLED) >= before + 8, PATIENCE)
    with pytest.raises(RuntimeError, match="slow_reader"):
        list(events(response_of(client)))


def test_a_reader_a_little_behind_loses_nothing(patient, connect, post):
    before = patient.metric("specdec_sequences_finished_total", reason="length")
    client = connect(patient, post(stream=True, max_tokens=100))
    patient.wait_until(lambda: patient.metric("specdec_sequences_finished_total", reason="length") > before)
    assert sum(len(e["choices"][0]["logprobs"]["tokens"]) for e in events(response_of(client))) == 100


def test_headers_have_a_deadline_that_a_trickle_does_not_extend(impatient, connect):
    silent, trickling = connect(impatient), connect(impatient, HEAD + b"X-Padding: ")
    with pytest.raises(ConnectionError):
        impatient.wait_until(lambda: trickling.sendall(b"a"), PATIENCE)
    wait_for_drop(silent)


def test_the_deadline_for_headers_ends_with_them(impatient, connect):
    uploading = connect(impatient, STALLED_BODY)
    wait_for_drop(connect(impatient))
    uploading.sendall(b'"prompt": "a"}'.ljust(99))
    assert response_of(uploading).status == 200


def test_a_response_that_nobody_reads_is_dropped(impatient, connect, post):
    client = connect(impatient, post(max_tokens=200))
    response = response_of(client)
    for _ in range(4):  # each of these outlasts half a second, and the deadline is checked twice
        wait_for_drop(connect(impatient))
    with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
        response.read()


def test_sigterm_with_stalled_clients_ends_quietly(tiny_bundle, connect, post):
    with small_server(tiny_bundle, "--drain-seconds", 0) as server:
        connect(server), connect(server, HEAD)
        uploading = connect(server, STALLED_BODY)
        for stream in (False, True):
            connect(server, post(stream=stream, max_tokens=100))
        server.wait_until(lambda: server.metric("specdec_sequences_finished_total") == 2, PATIENCE)
        server.process.send_signal(signal.SIGTERM)
        refusal = response_of(uploading)
        assert (refusal.status, json.load(refusal)["error"]["code"]) == (503, "shutting_down")
        assert server.process.wait(PATIENCE) == 0
        assert "Traceback" not in server.log
        assert "timeout graceful shutdown exceeded" not in server.log
