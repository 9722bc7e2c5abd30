"""What an operator sets and reads: the file of flags, TLS, the cap, the log and the metrics."""

import json
import logging
import re
import shutil
import socket
import ssl
import subprocess
import sys

import httpx
import pytest
from click.testing import CliRunner
from starlette.testclient import TestClient

from specdec.cli.main import main
from specdec.cli.serve import serve
from specdec.server import ServerSettings, create_app
from tide_model import GUESS
from tools.live_server import started

CHAT = "/v1/chat/completions"
ASK = {"messages": [{"role": "user", "content": "My secret question."}], "user": "secret name"}


@pytest.fixture
def parsed(tmp_path, monkeypatch):
    def parse(text, *flags, **variables):
        (tmp_path / "server.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return serve.make_context("serve", ["--config", str(tmp_path / "server.toml"), *flags]).params

    return parse


def test_every_flag_has_a_variable():
    flags = [flag for flag in serve.params if flag.opts[0].startswith("--") and flag.name != "api_key"]
    assert [flag.envvar for flag in flags] == [f"SPECDEC_{flag.name.upper()}" for flag in flags]


def test_a_flag_overrules_its_variable_and_that_the_file(parsed, tmp_path):
    text = """port = 1\nhost = "a"\nmax-tokens = 3\nmax_queue = 4\nsingle-user = true\nprefix-cache = false
        allow-origin = ["https://a.example"]
        alias = "b"\nmemory-limit = "2GB"\nchat-template = "t.jinja"\n"""
    values = parsed(text, "--port=5", SPECDEC_PORT="6", SPECDEC_HOST="b")
    expected = {
        "port": 5,
        "host": "b",
        "max_tokens": 3,
        "max_queue": 4,
        "single_user": True,
        "prefix_cache": False,
    }
    expected |= {"allow_origin": ("https://a.example",), "alias": ("b",), "memory_limit": 2 * 10**9}
    assert values.items() >= (expected | {"chat_template": str(tmp_path / "t.jinja")}).items()


def test_the_variable_that_kubernetes_sets_for_a_service_is_no_port(parsed):
    assert parsed("port = 9", SPECDEC_PORT="tcp://192.0.2.1:8000")["port"] == 9


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(parsed, encoding):
    assert parsed("port = 9\r\nthreads = 2\r\n".encode(encoding))["port"] == 9


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("prot = 1", "prot is no flag that can stand there. Did you mean port?"),
        ("port = 1.5", "port: '1.5' is not a valid"),
        ("port = [1]", "port takes one value"),
        ("port: 1", "is not TOML"),
        ("[models.a]\nbundle = 'b'\nport = 1", "models.a.port is no flag"),
        ("[models.v1.5]\nbundle = 'b'", "needs quotes"),
        ("models = ['a']", "a table for each model"),
        ("threads = 1", "Give a BUNDLE"),
        ("bundle = 'b'\ntls-cert = 'none.pem'", "none.pem' for TLS: No such file"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, text, named):
    (tmp_path / "server.toml").write_text(text)
    result = CliRunner().invoke(main, ["serve", "--port=0", "--config", str(tmp_path / "server.toml")])
    assert result.exit_code and named in result.stderr


def test_probes_are_answered_at_any_host(tide_engine):
    with TestClient(create_app(tide_engine, ServerSettings(allowed_hosts=("a.example",)))) as http:
        assert [http.get(route).status_code for route in ("/health", "/ready", "/v1/models", "/")] == [
            200,
            200,
            403,
            403,
        ]


def test_the_cap_ends_any_answer(tide_engine):
    with TestClient(create_app(tide_engine, ServerSettings(max_tokens=5))) as http:
        for asked, given in ((None, 5), (99, 5), (2, 2)):
            reply = http.post(CHAT, json=ASK | {"max_tokens": asked}).json()
            assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (
                given,
                "length",
            )
        assert http.post("/v1/messages", json=ASK).json()["stop_reason"] == "max_tokens"
        assert "after 5 tokens" in http.post(CHAT, json=ASK | {"min_tokens": 6}).text


def test_each_request_has_one_line_with_its_id_and_none_of_its_text(tide_engine, caplog):
    with caplog.at_level(logging.INFO, "specdec.requests"), TestClient(create_app(tide_engine)) as http:
        whole = http.post(CHAT, json=ASK, headers={"x-request-id": "trace-7"})
        refused = http.post(
            CHAT,
            json=ASK | {"tool_choice": {"type": "function", "name": "secret"}},
            headers={"x-request-id": "a b"},
        )
        made = http.post("/v1/responses", json={"input": "secret", "stream": True, "max_output_tokens": 3})
        stored = re.search(r"resp_(\w+)", made.text)
        http.get(f"/v1/responses/{stored[0]}")
        http.get("/secret")
        http.get("/health")
    lines = [record for record in caplog.records if record.name == "specdec.requests"]
    first, second, third, *others = (record.fields for record in lines)
    usage = whole.json()["usage"]
    assert whole.headers["x-request-id"] == first["id"] == "trace-7"
    assert (first["status"], first["cause"], first["model"]) == (200, "stop", "maker/model")
    assert (first["prompt_tokens"], first["generated_tokens"]) == (
        usage["prompt_tokens"],
        usage["completion_tokens"],
    )
    assert 0 <= first["first_token_seconds"] <= first["seconds"]
    assert (second["id"], second["status"], second["cause"]) == (
        refused.headers["x-request-id"],
        400,
        "invalid_request_error",
    )
    assert second["id"].startswith("req_") and (third["cause"], third["generated_tokens"]) == ("length", 3)
    assert [each["route"] for each in others] == ["/v1/responses/{id}", "other"]
    assert not re.search(f"secret|{GUESS}|{stored[1]}", "".join(record.getMessage() for record in lines))


def test_the_metrics_show_the_caches_memory_and_hit_rate(server):
    def read(name):
        return server.metric(f"specdec_{name}", model="tiny")

    for _ in range(2):
        server.ask("/v1/completions", {"prompt": [7] * 300, "user": "metrics", "max_tokens": 1})
    server.wait_until(lambda: read("cache_in_use_bytes") == 0)
    assert 300 * 256 < read("cache_idle_bytes") < read("cache_capacity_bytes")
    assert read("cache_hit_rate") == read("cached_tokens_total") / read("prompt_tokens_total") > 0


def test_a_log_that_nobody_reads_stalls_nothing(tiny_bundle):
    command = [
        sys.executable,
        "-c",
        "from specdec.cli.main import main; main()",
        "serve",
        tiny_bundle,
        "--port=0",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://\S+", line)))
            with httpx.Client(timeout=60, headers={"x-request-id": "a" * 128}) as http:
                assert {http.get(f"{url}/v1/models").status_code for _ in range(500)} == {200}
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()


PROGRAM = """
from specdec.cli.main import main
from specdec.server import connections

connections.MAX_CONNECTIONS = 8
main()
"""


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl, to make a certificate")
def test_tls_and_a_log_in_json(tiny_bundle, tmp_path, monkeypatch):
    make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    make += " -keyout key.pem -out cert.pem"
    subprocess.run(
        ["openssl", *make.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True
    )
    (tmp_path / "server.toml").write_text(
        f"bundle = '{tiny_bundle}'\ntls-cert = 'cert.pem'\ntls-key = 'key.pem'\nport = 0"
    )
    monkeypatch.setenv("SPECDEC_CONFIG", str(tmp_path / "server.toml"))
    monkeypatch.setenv("SPECDEC_LOG_FORMAT", "json")
    with started([sys.executable, "-c", PROGRAM, "serve", "--threads=1"]) as server:
        server.wait_until(lambda: "https://" in server.log)
        url, port = re.search(r"(https://127.0.0.1:(\d+))", server.log).groups()
        stalled = [socket.create_connection(("127.0.0.1", int(port)), timeout=60) for _ in range(12)]
        assert stalled[0].recv(1) == b""  # one that never shakes hands counts against the limit too
        with pytest.raises(httpx.TransportError):
            httpx.get(f"http://127.0.0.1:{port}/health")
        body = {
            "prompt": [5] * 300,
            "echo": True,
            "logprobs": 20,
            "n": 8,
            "max_tokens": 8,
            "ignore_eos": True,
        }
        with httpx.Client(
            verify=ssl.create_default_context(cafile=tmp_path / "cert.pem"), timeout=60
        ) as http:
            assert len(http.post(f"{url}/v1/completions", json=body).json()["choices"]) == 8
            assert http.post(f"{url}/v1/completions", json=body | {"stream": True}).text.endswith(
                "[DONE]\n\n"
            )
        server.process.terminate()
        assert server.process.wait(60) == 0
        for connection in stalled:
            connection.close()
        lines = [json.loads(line) for line in server.log.splitlines()]
    assert [line.get("generated_tokens") for line in lines if "route" in line] == [64, 64]
    assert {line["level"] for line in lines} == {"info"}
