"""Small requests in the shapes that coding agents send. test_real_agents.py runs the programs themselves."""

import json
import logging

import httpx
import pytest
from starlette.testclient import TestClient

import tide_model
from specdec.server import ServerSettings, create_app
from specdec.server.protocols.unknown import meant_field
from tide_model import ANSWER, GUESS, PARAMETERS, QUESTION

ASK = [{"role": "user", "content": QUESTION}]
FUNCTION = {"name": "tide", "parameters": PARAMETERS}


@pytest.fixture
def http(tide_engine):
    with TestClient(create_app(tide_engine, ServerSettings("tide"))) as http:
        yield http


@pytest.fixture
def says(monkeypatch):
    """Makes the model say a text, and returns the list of the prompts that it gets."""

    def say(text):
        prompts = []
        monkeypatch.setattr(tide_model, "_answer", lambda prompt: prompts.append(prompt) or text)
        return prompts

    return say


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def events(reply):
    assert reply.status_code == 200, reply.text
    return [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")]


def test_codex(http, says):
    def message(role, text):
        return {
            "type": "message",
            "id": "msg_1",
            "role": role,
            "content": [{"type": "input_text", "text": text}],
        }

    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "PATCH"'}
    body = {
        "input": [
            message("developer", "Be brief."),
            message("user", "Look around."),
            message("user", QUESTION),
        ],
        "tools": [
            {
                "type": "namespace",
                "name": "sea",
                "description": "Charts.",
                "tools": [{"type": "function", **FUNCTION}],
            },
            {"type": "custom", "name": "patch", "format": grammar},
            {"type": "web_search", "external_web_access": True},
        ],
        **{
            "stream": True,
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "prompt_cache_key": "1",
        },
        "client_metadata": {"turn_id": "1"},
    }
    prompts = says(call("sea__tide", port="Cork") + call("patch", input='a "b"\n'))
    reply = http.post("/v1/responses", json=body)
    assert reply.headers["x-specdec-ignored"] == "tools[].type=web_search, client_metadata, tools[].format"
    assert "Charts." in prompts[0] and "PATCH" in prompts[0] and "web_search" not in prompts[0]
    items = [event["item"] for event in events(reply) if event["type"] == "response.output_item.done"]
    _, tide, patch = items
    assert (tide["namespace"], tide["name"], tide["arguments"]) == ("sea", "tide", '{"port": "Cork"}')
    assert (patch["type"], patch["name"], patch["input"]) == ("custom_tool_call", "patch", 'a "b"\n')

    picture = [{"type": "input_image", "image_url": "data:,"}]
    body["input"] += [
        *items,
        {"type": "function_call_output", "call_id": tide["call_id"], "output": picture},
        {"type": "custom_tool_call_output", "call_id": patch["call_id"], "output": "Patched."},
    ]
    prompts = says("Done.")
    assert events(http.post("/v1/responses", json=body))[-1]["type"] == "response.completed"
    for text in (call("sea__tide", port="Cork"), call("patch", input='a "b"\n'), "a picture", "Patched."):
        assert text in prompts[0]


def test_claude_code(http, says):
    def ask(stamp, messages, *more_tools):
        label = f"x-anthropic-billing-header: cc_version=1.0; cch={stamp};"
        body = {
            "system": [{"type": "text", "text": text} for text in (label, "Answer as a pilot would. " * 9)],
            "messages": messages,
            "tools": [{"name": "find", "input_schema": {}}, *more_tools],
            "thinking": {"type": "adaptive", "display": "omitted"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            **{"metadata": {"user_id": "session"}, "output_config": {"effort": "high"}, "max_tokens": 32000},
        }
        return http.post("/v1/messages?beta=true", json=body).json()

    says(call("find"))
    chat = [*ASK, {"role": "system", "content": [{"type": "text", "text": "You are at sea."}]}]
    first = ask(1, chat)
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    found = [{"type": "tool_reference", "tool_name": "tide"}, picture]
    result = {"type": "tool_result", "tool_use_id": first["content"][-1]["id"], "content": found}
    chat += [{"role": "assistant", "content": first["content"]}, {"role": "user", "content": [result]}]
    prompts = says(call("tide", port="Cork"))
    second = ask(2, chat, {"name": "tide", "input_schema": PARAMETERS, "defer_loading": True})
    assert second["content"][-1]["input"] == {"port": "Cork"}
    assert second["usage"]["cache_read_input_tokens"] >= first["usage"]["input_tokens"]
    assert prompts[0].index('"name": "tide"') > prompts[0].index("at sea") and "billing" not in prompts[0]

    error = ask(3, [{"role": "user", "content": "wave " * 900}])["error"]
    assert (
        error["message"].startswith("prompt is too long: 4") and "tokens > 4095 maximum" in error["message"]
    )


def test_a_tool_can_be_added_and_removed_in_mid_chat(http, says):
    def called(*changes):
        messages = [*ASK, {"role": "system", "content": list(changes)}]
        return http.post("/v1/messages", json={"messages": messages}).json()["stop_reason"] == "tool_use"

    says(call("tide", port="Cork"))
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "tide"}}}
    removed = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "tide"}}
    assert called(added) and not called(added, removed)


def test_opencode(http):
    tools = [{"type": "function", "function": FUNCTION}]
    body = {
        "messages": [*ASK, *ASK],
        "tools": tools,
        "max_tokens": 32000,
        "stream_options": {"include_usage": True},
    }
    reply = http.post("/v1/chat/completions", json=body | {"stream": True})
    calls = [c for event in events(reply)[:-1] for c in event["choices"][0]["delta"].get("tool_calls", ())]
    results = [
        {"role": "tool", "tool_call_id": c["id"], "content": time}
        for c, time in zip(calls, tide_model.TIDES.values(), strict=True)
    ]
    body["messages"] += [{"role": "assistant", "content": "", "tool_calls": calls}, *results]
    assert http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"] == ANSWER


def test_aider(http):
    chat = [{"role": role, "content": "Go on."} for role in ("system", "user", "assistant", "user", "system")]
    reply = http.post("/v1/chat/completions", json={"messages": chat, "temperature": 0, "stream": True})
    assert "".join(event["choices"][0]["delta"]["content"] for event in events(reply)) == GUESS
    too_long = http.post("/v1/chat/completions", json={"messages": chat * 99}).json()["error"]
    assert "maximum context length is 4096 tokens" in too_long["message"]  # what LiteLLM looks for


def test_the_ai_sdk(http):
    body = {"input": ASK, "tools": [{"type": "function", **FUNCTION}], "tool_choice": "auto"}
    output = http.post("/v1/responses", json=body).json()["output"]
    calls = [item for item in output if item["type"] == "function_call"]
    references = [{"type": "item_reference", "id": item["id"]} for item in output]
    results = [
        {"type": "function_call_output", "call_id": item["call_id"], "output": time}
        for item, time in zip(calls, tide_model.TIDES.values(), strict=True)
    ]
    reply = http.post("/v1/responses", json=body | {"input": [*ASK, *references, *results]}).json()
    assert reply["output"][-1]["content"][0]["text"] == ANSWER


def test_a_free_text_tool_in_a_chat(http, says):
    says(call("log", input="Calm."))
    body = {"messages": ASK, "tools": [{"type": "custom", "custom": {"name": "log"}}]}
    body["tool_choice"] = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": body["tools"]}}
    message = http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]
    [made] = message["tool_calls"]
    assert made["custom"] == {"name": "log", "input": "Calm."}
    prompts = says("Done.")
    body["messages"] = [*ASK, message, {"role": "tool", "tool_call_id": made["id"], "content": "Logged."}]
    assert http.post("/v1/chat/completions", json=body).status_code == 200
    assert call("log", input="Calm.") in prompts[0]


BODIES = {
    "/v1/chat/completions": {"messages": ASK},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": ASK},
    "/v1/messages": {"messages": ASK},
}


@pytest.mark.parametrize("route", BODIES)
def test_an_unknown_field_is_named_each_time_and_logged_once(http, caplog, route):
    body = BODIES[route] | {"telemetry": {"on": True}, "é\r\nx: 1": 1}
    with caplog.at_level(logging.WARNING):
        replies = [http.post(route, json=body | {"stream": stream}) for stream in (False, True)]
    assert [reply.status_code for reply in replies] == [200, 200]
    assert {reply.headers["x-specdec-ignored"] for reply in replies} == {"telemetry, %C3%A9%0D%0Ax%3A%201"}
    assert caplog.text.count("telemetry") == 1
    assert "x-specdec-ignored" not in http.post(route, json=BODIES[route]).headers


def test_a_nested_one_is_named_with_its_place_and_a_flood_of_them_fits_a_header(tide_url):
    def named(**more):
        return httpx.post(f"{tide_url}/v1/chat/completions", json={"messages": ASK} | more).headers[
            "x-specdec-ignored"
        ]

    assert named(messages=[ASK[0] | {"colour": 1}] * 2) == "messages[].colour"
    assert len(named(**{f"field{index}" * 3: 1 for index in range(5000)})) < 4096


@pytest.mark.parametrize("route", BODIES)
@pytest.mark.parametrize(
    "field", ["temprature", "topP", "Seed", "minTokens", "top_a", "guided_json", "json_schema"]
)
def test_a_misspelt_field_and_one_that_would_change_the_answer_are_refused(http, route, field):
    reply = http.post(route, json=BODIES[route] | {field: 1})
    assert reply.status_code == 400 and repr(field) in reply.text


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("max_token", "max_tokens"),
        ("stops", "stop"),
        ("mdoel", "model"),
        ("mode", None),
        ("step", None),
        ("store", None),
    ],
)
def test_what_counts_as_a_misspelling(name, meant):
    assert meant_field(name, frozenset({"max_tokens", "stop", "model", "stream"})) == meant


def test_the_chosen_token_is_always_among_a_completions_top_logprobs(client):
    scores = (
        client.completions.create(model="tiny", prompt="The", logprobs=1, temperature=2, seed=1)
        .choices[0]
        .logprobs
    )
    assert all(token in top for token, top in zip(scores.tokens, scores.top_logprobs, strict=True))
    assert max(map(len, scores.top_logprobs)) == 2
