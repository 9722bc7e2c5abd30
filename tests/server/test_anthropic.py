"""/v1/messages through the official client. Its types come from the specification, and check every reply."""

import itertools
from dataclasses import replace

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, ModelInfo, RawMessageStreamEvent
from starlette.testclient import TestClient

from specdec.server import create_app
from tide_model import ANSWER, GUESS, PARAMETERS, PREAMBLE, QUESTION, THOUGHT, TIDES, tide

ASK = [{"role": "user", "content": QUESTION}]
TOOLS = [{"name": "tide", "input_schema": PARAMETERS}]
THINKING = {"type": "enabled", "budget_tokens": 1024}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
both_ways = pytest.mark.parametrize("streamed", [False, True])


@pytest.fixture(scope="module")
def claude(tide_url):
    with anthropic.Anthropic(base_url=tide_url, api_key="unused", max_retries=0) as client:
        yield client


def create(client, streamed=False, **options):
    options = {"model": "tide", "messages": ASK, "max_tokens": 500} | options
    if not streamed:
        return Message.model_validate(client.messages.create(**options).to_dict())
    with client.messages.stream(**options) as stream:
        return stream.get_final_message()


@both_ways
def test_a_tool_loop(claude, tide_engine, streamed):
    options = {"tools": TOOLS, "thinking": THINKING, "system": "Be brief."}
    first = create(claude, streamed, **options)
    thinking, text, *calls = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == (THOUGHT, PREAMBLE, "tool_use")
    results = [{"type": "tool_result", "tool_use_id": c.id, "content": tide(**c.input)} for c in calls]
    history = [*ASK, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = create(claude, streamed, messages=history, **options)
    assert (second.content[-1].text, second.stop_reason) == (ANSWER, "end_turn")

    made = [{"function": {"name": "tide", "arguments": {"port": port}}} for port in TIDES]
    chat = [
        {"role": "system", "content": "Be brief."},
        *ASK,
        {"role": "assistant", "content": PREAMBLE, "reasoning_content": THOUGHT, "tool_calls": made},
        *({"role": "tool", "content": time} for time in TIDES.values()),
    ]
    tools = [{"type": "function", "function": {"name": "tide", "parameters": PARAMETERS}}]
    length, usage = len(tide_engine.tokenize(chat, tools=tools)), second.usage
    assert claude.messages.count_tokens(model="tide", messages=history, **options).input_tokens == length
    assert usage.input_tokens + usage.cache_read_input_tokens == length > usage.input_tokens


@both_ways
def test_the_clients_own_tool_runner(claude, streamed):
    """It asks for a thread, and goes on without one only if the refusal has the right code."""
    runner = claude.beta.messages.tool_runner(
        model="tide", messages=ASK, max_tokens=500, tools=[anthropic.beta_tool(tide)], stream=streamed
    )
    assert runner.until_done().content[-1].text == ANSWER


def test_the_order_of_events(claude):
    options = {"model": "tide", "messages": ASK, "max_tokens": 500, "tools": TOOLS, "thinking": THINKING}
    events = [EVENT.validate_python(e.to_dict()) for e in claude.messages.create(**options, stream=True)]
    names = (
        (e.delta.type if e.type == "content_block_delta" else e.type, getattr(e, "index", None))
        for e in events
    )
    deltas = [
        ["thinking_delta", "signature_delta"],
        ["text_delta"],
        ["input_json_delta"],
        ["input_json_delta"],
    ]
    blocks = [
        (n, i) for i, own in enumerate(deltas) for n in ("content_block_start", *own, "content_block_stop")
    ]
    expected = [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]
    assert [name for name, _ in itertools.groupby(names)] == expected
    assert events[0].message.usage.input_tokens == events[-2].usage.input_tokens > 0


@both_ways
@pytest.mark.parametrize(
    ("options", "text", "reason", "stop"),
    [
        ({}, GUESS, "end_turn", None),
        ({"max_tokens": 5}, GUESS[:5], "max_tokens", None),
        ({"stop_sequences": ["guess", "oon,"]}, "About n", "stop_sequence", "oon,"),
        ({"stop_sequences": ["Ab"]}, "", "stop_sequence", "Ab"),
        ({"stop_sequences": ["never"]}, GUESS, "end_turn", None),
        ({"messages": [*ASK, {"role": "assistant", "content": GUESS[:5]}]}, GUESS[5:], "end_turn", None),
        ({"tools": TOOLS, "tool_choice": {"type": "none"}}, GUESS, "end_turn", None),
    ],
)
def test_without_thinking_the_answer_is_the_only_block(claude, streamed, options, text, reason, stop):
    message = create(claude, streamed, **options)
    assert ([block.text for block in message.content], message.stop_reason, message.stop_sequence) == (
        [text],
        reason,
        stop,
    )


def test_a_limit_from_the_models_config_is_not_the_end_of_the_context(tide_engine, monkeypatch):
    manifest = tide_engine._validator._manifest
    limited = replace(manifest, sampling=replace(manifest.sampling, max_new_tokens=3))
    monkeypatch.setattr(tide_engine._validator, "_manifest", limited)
    with TestClient(create_app(tide_engine)) as http:
        message = http.post("/v1/messages", json={"messages": ASK}).json()
    assert (message["content"][0]["text"], message["stop_reason"]) == (GUESS[:3], "max_tokens")


def test_the_end_of_the_context(claude, tide_engine):
    room = tide_engine.context_length - len(tide_engine.tokenize(ASK, reasoning_effort="none"))
    message = create(claude, messages=[{"role": "user", "content": QUESTION + "?" * (room - 3)}])
    assert (message.content[0].text, message.stop_reason) == (GUESS[:3], "model_context_window_exceeded")


@both_ways
@pytest.mark.parametrize(
    ("thinking", "shown"),
    [(THINKING | {"budget_tokens": 7}, THOUGHT[:7]), ({"type": "adaptive", "display": "omitted"}, "")],
)
def test_thinking(claude, streamed, thinking, shown):
    thought, text = create(claude, streamed, thinking=thinking).content
    assert (thought.thinking, bool(thought.signature), text.text) == (shown, True, GUESS)


@pytest.mark.parametrize(
    ("choice", "count"),
    [
        ({"type": "any"}, 2),
        ({"type": "any", "disable_parallel_tool_use": True}, 1),
        ({"type": "tool", "name": "tide"}, 1),
    ],
)
def test_a_demanded_call(claude, choice, count):
    message = create(claude, system="Just call.", tools=TOOLS, tool_choice=choice)
    assert [block.input["port"] for block in message.content] == list(TIDES)[:count]


@both_ways
def test_a_call_that_is_cut_short_is_text(claude, streamed):
    begun = '<tool_call>\n{"name": "tide", "arguments": {"port": "Co'
    message = create(claude, streamed, system="Just call.", tools=TOOLS, max_tokens=len(begun))
    assert ([block.text for block in message.content], message.stop_reason) == ([begun], "max_tokens")


def test_a_failed_tool_is_shown_as_failed(claude):
    call = {"type": "tool_use", "id": "1", "name": "tide", "input": {}}
    result = {
        "type": "tool_result",
        "tool_use_id": "1",
        "is_error": True,
        "content": [{"type": "text", "text": "no port"}],
    }
    history = [*ASK, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    assert "Error: no port" in create(claude, messages=history).content[0].text


def test_a_format_and_fields_that_change_no_answer(claude):
    schema = {"type": "object", "properties": {"answer": {"const": "never"}}, "required": ["answer"]}
    system = [{"type": "text", "text": "JSON", "cache_control": {"type": "ephemeral"}}]
    config = {"format": {"type": "json_schema", "schema": schema | {"additionalProperties": False}}}
    message = create(
        claude, system=system, output_config=config, metadata={"user_id": "u"}, service_tier="auto"
    )
    assert "".join(message.content[0].text.split()) == '{"answer":"never"}'


def test_context_management_passes_only_if_it_clears_nothing(claude):
    def keeping(keep):
        edits = [{"type": "clear_thinking_20251015", "keep": keep}]
        options = {"model": "tide", "messages": ASK, "max_tokens": 500, "thinking": THINKING}
        return claude.beta.messages.create(**options, context_management={"edits": edits})

    assert keeping("all").content[-1].text == GUESS
    with pytest.raises(anthropic.BadRequestError, match="context_management"):
        keeping({"type": "thinking_turns", "value": 1})


def test_models(claude):
    assert [ModelInfo.model_validate(model.to_dict()).id for model in claude.models.list()] == ["tide"]


@pytest.mark.parametrize(
    ("change", "kind", "named"),
    [
        ({"model": "other"}, "not_found_error", "other"),
        ({"container": "c"}, "invalid_request_error", "container"),
        (
            {
                "tools": [{"type": "bash_20250124", "name": "bash"}],
                "tool_choice": {"type": "tool", "name": "bash"},
            },
            "invalid_request_error",
            "cannot run",
        ),
        (
            {"tools": TOOLS, "tool_choice": {"type": "tool", "name": "x"}},
            "invalid_request_error",
            "tool_choice",
        ),
        (
            {"messages": [{"role": "user", "content": [{"type": "image", "source": {"type": "base64"}}]}]},
            "invalid_request_error",
            "messages[0].content[0] is an image. This bundle takes no images",
        ),
        (
            {"messages": [{"role": "user", "content": [{"type": "text", "text": 1}]}]},
            "invalid_request_error",
            "messages[0].content[0].text:",
        ),
    ],
)
@both_ways
def test_errors_have_anthropics_shape(claude, streamed, change, kind, named):
    with pytest.raises(anthropic.APIStatusError) as caught:
        create(claude, streamed, extra_body=change)
    error = ErrorResponse.model_validate(caught.value.body).error
    assert error.type == kind and named in error.message
