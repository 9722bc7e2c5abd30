"""Bad requests get OpenAI's error shape, the right status, and the name of what is wrong."""

import asyncio
import contextlib
import http.client
import json

import httpx
import openai
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from starlette.requests import Request

from specdec.server.body import Uploads
from specdec.server.errors import ApiError
from specdec.server.protocols.anthropic import MessagesBody
from specdec.server.protocols.chat import ChatBody
from specdec.server.protocols.responses_body import ResponsesBody
from specdec.server.settings import MAX_NESTING

CHAT = "/v1/chat/completions"
GOOD = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
TOOL = {"type": "function", "function": {"name": "f"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
BAD_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "no JSON"}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"min_tokens": 3}, "min_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"max_completion_tokens": 3}, "max_completion_tokens"),
        ({"n": 0}, "n"),
        ({"n": 100}, "100 choices"),
        ({"stop": [""]}, "stop"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"river": 1}}, "logit_bias"),
        ({"logit_bias": {"99999999": 1}}, "logit_bias"),
        ({"verbosity": "low"}, "'verbosity'. Leave it out, or give 'medium'"),
        ({"echo": True}, "echo"),
        ({"reasoning_effort": "vast"}, "reasoning_effort"),
        ({"audio": {"voice": "alloy", "format": "wav"}}, "audio"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"temprature": 1}, "temprature"),
        ({"stream_options": {"includeUsage": True}}, "stream_options.includeUsage"),
        ({"messages": []}, "messages"),
        ({"messages": ["Hi"]}, "messages[0]"),
        ({"messages": [{"role": "wizard", "content": "Hi"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0] needs a content"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0]"),
        ({"messages": [{"role": "assistant", "tool_calls": [BAD_CALL]}]}, "arguments"),
        ({"response_format": {"type": "json_schema"}}, "json_schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "cow"}}}}, "cow"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [TOOL, TOOL]}, "same name"),
        ({"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice"),
        ({"tools": [{"type": "fucntion", "function": {"name": "f"}}]}, "tools[0] has the type 'fucntion'"),
        ({"tools": [{"type": "function", "function": {"name": ""}}]}, "tools[0].function.name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_option_is_named(client, change, named, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(**GOOD, stream=stream, extra_body=change)
    assert caught.value.body.keys() == {"message", "type", "param", "code"}
    assert caught.value.type == "invalid_request_error"
    assert named in caught.value.body["message"]


@pytest.mark.parametrize(
    "change",
    [{"prompt": p} for p in ([], [[]], [1, "a"], [True], [-1], [10**9], 7, ["fine", [10**9]])]
    + [{"echo": 1}, {"suffix": "end"}, {"best_of": 2}],
    ids=json.dumps,
)
def test_a_bad_completion(client, change):
    with pytest.raises(openai.BadRequestError):
        client.completions.create(**{"model": "tiny", "prompt": "a"} | change)


@pytest.mark.parametrize(
    ("message", "param", "code"),
    [
        ({"role": "wizard", "content": "Hi"}, "messages[0].role", None),
        ({"role": "user", "content": [IMAGE]}, "messages[0].content[0]", "unsupported_parameter"),
    ],
)
def test_a_bad_message_has_its_param(server, message, param, code):
    error = server.ask(CHAT, GOOD | {"messages": [message]})[1]["error"]
    assert (error["param"], error["code"]) == (param, code)


def test_codes(client):
    with pytest.raises(openai.BadRequestError) as overflow:
        client.completions.create(model="tiny", prompt=[5] * 600)
    with pytest.raises(openai.NotFoundError) as missing:
        client.completions.create(model="other", prompt="a")
    assert (overflow.value.code, missing.value.code) == ("context_length_exceeded", "model_not_found")


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}', b"[" * 90_000],
    ids=lambda body: repr(body[:30]),
)
def test_a_body_that_is_no_json_object(server, body):
    status, reply = server.ask("/v1/completions", body)
    assert status == 400
    assert "body" in reply["error"]["message"]


@pytest.mark.parametrize(("depth", "status"), [(MAX_NESTING, 200), (MAX_NESTING + 1, 400)])
def test_the_limit_on_nesting(server, depth, status):
    nest = json.loads('{"a":' * (depth - 1) + "0" + "}" * (depth - 1))
    assert server.ask(CHAT, GOOD | {"metadata": nest})[0] == status


def test_the_limit_on_size(server):
    exact = json.dumps(GOOD).encode().ljust(100_000)
    assert server.ask(CHAT, exact)[0] == 200
    assert server.ask(CHAT, exact + b" ")[0] == 413
    chunked = httpx.post(
        server.url + CHAT, content=iter([exact, b" "]), headers={"content-type": "application/json"}
    )
    assert (chunked.status_code, chunked.json()["error"]["code"]) == (413, "request_too_large")


def test_a_huge_body_is_refused_unread(server):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
        connection.request(
            "POST", CHAT, headers={"content-type": "application/json", "content-length": 10**12}
        )
        assert connection.getresponse().status == 413


def test_another_sites_page_cannot_use_the_server(server):
    assert (
        httpx.post(
            server.url + CHAT, content=json.dumps(GOOD), headers={"content-type": "text/plain"}
        ).status_code
        == 415
    )
    assert httpx.post(server.url + CHAT, json=GOOD, headers={"host": "rebound.example"}).status_code == 403
    for host in (f"localhost:{server.port}", "[::1]:80", "LOCALHOST"):
        assert httpx.post(server.url + CHAT, json=GOOD, headers={"host": host}).status_code == 200


def test_a_wrong_route_or_method(server):
    for path, expected in [("/v1/embeddings", 404), (CHAT, 405)]:
        status, reply = server.ask(path)
        assert status == expected
        assert path in reply["error"]["message"]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=6),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["type", "role", "content", "function", "name", "7", "²"]), inner, max_size=3
        )
    ),
    max_leaves=6,
)


FIELDS = [
    (route, good, field)
    for route, good, body in [
        (CHAT, GOOD, ChatBody),
        ("/v1/messages", GOOD, MessagesBody),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 2}, ResponsesBody),
    ]
    for field in sorted(body.model_fields.keys() - {"stream", "max_tokens", "max_output_tokens"})
]


@settings(max_examples=400, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(place=st.sampled_from(FIELDS), value=VALUES)
def test_no_value_of_any_field_is_a_server_error(server, place, value):
    route, good, field = place
    status, reply = server.ask(route, good | {field: value})
    assert status in (200, 400, 404), reply


def test_a_stalled_body_times_out(monkeypatch):
    monkeypatch.setattr("specdec.server.body.BODY_SECONDS", 0)
    scope = {"type": "http", "headers": [(b"content-type", b"application/json")]}
    with pytest.raises(ApiError) as caught:
        asyncio.run(Uploads(100).read(Request(scope, receive=asyncio.Queue().get)))
    assert caught.value.status == 408
