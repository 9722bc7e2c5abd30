"""Reasoning and tool calls through /v1/chat/completions. tests/chat has the forms that models write."""

import json
import threading
from typing import Literal

import httpx
import openai
import pydantic
import pytest
from starlette.testclient import TestClient

import tide_model
from specdec.server import create_app, event_stream
from tide_model import ANSWER, GUESS, PARAMETERS, PREAMBLE, QUESTION, THOUGHT, TIDES, tide

ASK = [{"role": "user", "content": QUESTION}]
TIDE = {"type": "function", "function": {"name": "tide", "parameters": PARAMETERS, "strict": True}}


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]


class Weather(pydantic.BaseModel):
    place: Place  # nested, so that its schema holds a $ref


TOOLS = [openai.pydantic_function_tool(Weather), {"type": "function", "function": {"name": "time"}}]


def chat(client, streamed=False, **options):
    options = {"model": "tide", "messages": ASK} | options
    if not streamed:
        reply = client.chat.completions.create(**options)
        return openai.types.chat.ChatCompletion.model_validate(reply.to_dict())
    with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        for event in stream:
            if event.type == "chunk":
                openai.types.chat.ChatCompletionChunk.model_validate(event.chunk.to_dict())
        return stream.get_final_completion()


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_loop(tide_client, tide_engine, streamed):
    first = chat(tide_client, streamed, tools=[TIDE])
    message = first.choices[0].message
    assert (message.reasoning_content, message.content) == (THOUGHT, PREAMBLE)
    assert first.choices[0].finish_reason == "tool_calls"
    assert first.usage.completion_tokens_details.reasoning_tokens == len(f"<think>{THOUGHT}</think>")
    assert len({call.id for call in message.tool_calls}) == len(TIDES)
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": tide(**json.loads(call.function.arguments))}
        for call in message.tool_calls
    ]
    second = chat(tide_client, streamed, tools=[TIDE], messages=[*ASK, message, *results])
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == (ANSWER, "stop")
    calls = [{"function": {"name": "tide", "arguments": {"port": port}}} for port in TIDES]
    past = {"role": "assistant", "content": PREAMBLE, "reasoning_content": THOUGHT, "tool_calls": calls}
    assert second.usage.prompt_tokens == len(tide_engine.tokenize([*ASK, past, *results], tools=[TIDE]))


@pytest.mark.parametrize(
    ("route", "body", "sign"),
    [
        ("chat/completions", {"messages": ASK, "tools": [TIDE]}, ":"),
        (
            "responses",
            {"input": ASK, "tools": [{"type": "function", **TIDE["function"]}]},
            "event: response.in_progress",
        ),
        (
            "messages",
            {"messages": ASK, "tools": [{"name": "tide", "input_schema": PARAMETERS}]},
            "event: ping",
        ),
    ],
)
@pytest.mark.parametrize("stalls_at", [">assistant\n", '"port"'], ids=["the prompt", "a call"])
def test_a_stream_shows_life_while_it_has_nothing_to_send(
    tide_url, monkeypatch, route, body, sign, stalls_at
):
    heard, rest = threading.Event(), tide_model._rest

    def stalling(text, answer):
        if stalls_at in text[text.rindex(">assistant") :]:
            assert heard.wait(60)
        return rest(text, answer)

    monkeypatch.setattr(tide_model, "_rest", stalling)
    monkeypatch.setattr(event_stream, "PULSE_SECONDS", 0.01)
    lines = []
    with httpx.stream("POST", f"{tide_url}/v1/{route}", json=body | {"stream": True}, timeout=60) as reply:
        for line in reply.iter_lines():
            lines.append(line)
            if lines.count(sign) > 5:
                heard.set()
    assert any("Brest" in line for line in lines)
    assert route != "messages" or lines[0] == "event: message_start"


@pytest.mark.parametrize(
    ("options", "reasoning"),
    [
        ({}, THOUGHT),
        ({"reasoning_effort": "none"}, None),
        ({"extra_body": {"reasoning_budget": 7}}, THOUGHT[:7]),
    ],
)
def test_the_length_of_reasoning(tide_client, options, reasoning):
    message = chat(tide_client, **options).choices[0].message
    assert (getattr(message, "reasoning_content", None), message.content) == (reasoning, GUESS)


def test_tools_that_may_not_be_called_are_not_shown(tide_client):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    for choice in ("none", allowed):
        message = chat(tide_client, tools=[TIDE, TOOLS[1]], tool_choice=choice).choices[0].message
        assert (message.content, message.tool_calls) == (GUESS, None)


def test_the_last_message_can_be_continued(tide_client):
    begun = [*ASK, {"role": "assistant", "content": GUESS[:5]}]
    flags = {"continue_final_message": True, "add_generation_prompt": False}
    assert chat(tide_client, messages=begun, extra_body=flags).choices[0].message.content == GUESS[5:]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_random_model_is_held_to_a_named_tool(client, library, streamed):
    named, tokenizer = {"type": "function", "function": {"name": "Weather"}}, library.tokenizer
    # The schema leaves some 90 tokens of the context, which this model would fill with indentation.
    terse = {token: -100 for token in range(tokenizer.vocab_size) if tokenizer.token_bytes(token).isspace()}
    options = {"tools": TOOLS[:1], "tool_choice": named, "logit_bias": terse}
    choice = chat(client, streamed, model="tiny", **options).choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "Weather")
    assert not choice.message.content
    assert Weather.model_validate_json(call.function.arguments).place.city in ("Oslo", "Lima")


def test_a_required_call(client):
    options = {"tools": TOOLS[1:], "tool_choice": "required", "parallel_tool_calls": False}
    message = chat(client, model="tiny", **options).choices[0].message
    [call] = message.tool_calls
    assert (message.content, call.function.name, json.loads(call.function.arguments)) == (None, "time", {})


def test_tools_that_the_template_would_drop_are_refused(library, monkeypatch):
    monkeypatch.setattr(library.tokenizer, "takes_tools", False)
    with TestClient(create_app(library)) as http:
        reply = http.post("/v1/chat/completions", json={"messages": ASK, "tools": TOOLS[1:], "max_tokens": 1})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "tools")


@pytest.mark.parametrize("streamed", [False, True])
def test_anthropics_route_changes_no_number(tide_engine, monkeypatch, streamed):
    arguments = '{"a": 0.12345678901234567890123, "b": [1e-999]}'
    prompts = set()

    def answer(prompt):
        prompts.add(prompt)
        return f'<tool_call>{{"name": "tide", "arguments": {arguments}}}</tool_call>'

    monkeypatch.setattr(tide_model, "_answer", answer)
    call = {"type": "tool_use", "id": "1", "name": "tide", "input": "ARGUMENTS"}
    result = {"type": "tool_result", "tool_use_id": "1"}
    messages = [*ASK, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    body = {"messages": messages, "tools": [{"name": "tide", "input_schema": {}}], "stream": streamed}
    text = json.dumps(body).replace('"ARGUMENTS"', arguments)
    with TestClient(create_app(tide_engine)) as http:
        reply = http.post("/v1/messages", content=text, headers={"content-type": "application/json"})
    assert (f'"partial_json":{json.dumps(arguments)}' if streamed else f'"input":{arguments}') in reply.text
    assert any(arguments in prompt for prompt in prompts)
