"""/v1/responses through the official client. Its types come from the specification, and check every reply."""

import asyncio
import itertools
import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from specdec.server.protocols.strictness import MAX_TRIALS, largest_strict_set
from tide_model import ANSWER, GUESS, PARAMETERS, PREAMBLE, QUESTION, THOUGHT, TIDES, tide

TOOLS = [{"type": "function", "name": "tide", "parameters": PARAMETERS, "strict": True}]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def respond(client, streamed=False, **options):
    options = {"model": "tide", "input": QUESTION} | options
    if not streamed:
        return Response.model_validate(client.responses.create(**options).to_dict())
    events = [EVENT.validate_python(e.to_dict()) for e in client.responses.create(**options, stream=True)]
    response = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    expected = ["created", "in_progress"]
    for index, item in enumerate(response.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        whole = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(getattr(event, "delta", "") for event in own) == whole
        assert (own[-1].item, {event.item_id for event in own[1:-1]}) == (item, {item.id})
        stem = {"reasoning": "reasoning_text", "message": "output_text"}.get(item.type)
        inner = ["content_part.added", f"{stem}.delta", f"{stem}.done", "content_part.done"]
        arguments = ["function_call_arguments.delta", "function_call_arguments.done"]
        expected += ["output_item.added", *(inner if stem else arguments), "output_item.done"]
    names = [name for name, _ in itertools.groupby(event.type.removeprefix("response.") for event in events)]
    assert names == [*expected, response.status]
    return response


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_loop(tide_client, tide_engine, streamed):
    first = respond(tide_client, streamed, tools=TOOLS, instructions="Be brief.")
    reasoning, _, *calls = first.output
    assert (reasoning.content[0].text, first.output_text, first.status) == (THOUGHT, PREAMBLE, "completed")
    assert first.usage.output_tokens_details.reasoning_tokens == len(f"<think>{THOUGHT}</think>")
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": tide(**json.loads(c.arguments))}
        for c in calls
    ]
    history = [{"role": "user", "content": QUESTION}, *first.output, *results]
    options = {"model": "tide", "tools": TOOLS, "instructions": "Be brief.", "input": history}
    second = respond(tide_client, streamed, **options)
    assert second.output_text == ANSWER

    made = [{"function": {"name": "tide", "arguments": {"port": port}}} for port in TIDES]
    chat = [
        {"role": "system", "content": "Be brief."},
        history[0],
        {"role": "assistant", "content": PREAMBLE, "reasoning_content": THOUGHT, "tool_calls": made},
        *({"role": "tool", "content": time} for time in TIDES.values()),
    ]
    function = {"name": "tide", "parameters": PARAMETERS, "strict": True}
    length = len(tide_engine.tokenize(chat, tools=[{"type": "function", "function": function}]))
    assert (
        second.usage.input_tokens
        == tide_client.responses.input_tokens.count(**options).input_tokens
        == length
    )


def test_instructions_and_a_developers_message_are_one_system_message(tide_client, tide_engine):
    question = {"role": "user", "content": QUESTION}
    given = [{"role": "developer", "content": "Be kind."}, question]
    chat = [{"role": "system", "content": "Be brief.\nBe kind."}, question]
    usage = respond(tide_client, instructions="Be brief.", input=given).usage
    assert usage.input_tokens == len(tide_engine.tokenize(chat))


class Report(pydantic.BaseModel):
    answer: str


def test_the_clients_own_stream_helper_and_a_format(tide_client):
    with tide_client.responses.stream(model="tide", input="In JSON, please.", text_format=Report) as stream:
        response = stream.get_final_response()
    assert (response.output[0].content[0].text, response.output_parsed) == (THOUGHT, Report(answer=GUESS))
    assert (
        respond(tide_client, text={"format": {"type": "json_object"}}, max_output_tokens=45).output_text[0]
        == "{"
    )


@pytest.mark.parametrize("streamed", [False, True])
def test_an_answer_that_is_cut_short(tide_client, streamed):
    response = respond(tide_client, streamed, reasoning={"effort": "none"}, max_output_tokens=5)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert ([item.status for item in response.output], response.output_text) == (["incomplete"], GUESS[:5])


def test_a_named_function_is_called_once(tide_client):
    response = respond(
        tide_client, input="Just call.", tools=TOOLS, tool_choice={"type": "function", "name": "tide"}
    )
    assert [item.type for item in response.output] == ["reasoning", "function_call"]


@pytest.mark.parametrize(("strict", "argument"), [(None, "harbour"), (False, "port")])
def test_a_tool_that_leaves_strict_out_is_strict_if_it_can_be(tide_client, strict, argument):
    def tool(name, **properties):
        parameters = {"properties": properties, "required": [*properties], "additionalProperties": False}
        return {"type": "function", "name": name, "parameters": parameters}

    tools = [tool("odd", a={"pattern": "(?=a)"}), tool("tide", harbour={"const": 1}) | {"strict": strict}]
    response = respond(tide_client, tools=tools, parallel_tool_calls=False, max_output_tokens=200)
    assert [tool.strict for tool in response.tools] == [False, strict is None]
    [call] = (item for item in response.output if item.type == "function_call")
    assert list(json.loads(call.arguments)) == [argument]
    with pytest.raises(openai.BadRequestError, match="schemas in tools"):
        respond(tide_client, tools=[tools[0] | {"strict": True}])


def test_the_search_for_tools_that_can_be_strict_is_bounded():
    names = [str(number) for number in range(128)]

    def search(holds):
        trials = []

        async def can_hold(tried):
            trials.append(tried)
            return holds(tried)

        return asyncio.run(largest_strict_set(names, can_hold)), len(trials)

    for unfit in ("0", "77", "127"):
        assert search(lambda tried, unfit=unfit: unfit not in tried)[0] == {*names} - {unfit}
    assert search(lambda tried: not tried) == (set(), MAX_TRIALS + 1)
    assert search(lambda tried: False) == (set(), 2)


def test_fields_that_change_no_answer(tide_client):
    harmless = {"store": True, "include": ["reasoning.encrypted_content"], "reasoning": {"summary": "auto"}}
    response = respond(tide_client, metadata={"run": "7"}, truncation="disabled", **harmless)
    assert (response.output_text, response.metadata, response.store) == (GUESS, {"run": "7"}, True)


@pytest.mark.parametrize(
    ("change", "param", "named"),
    [
        ({"conversation": "conv_1"}, "conversation", "conversation"),
        ({"background": True}, "background", "background"),
        ({"truncation": "auto"}, "truncation", "disabled"),
        ({"include": ["message.output_text.logprobs"]}, "include", "logprobs"),
        ({"text": {"verbosity": "low"}}, "text.verbosity", "medium"),
        (
            {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}},
            "tool_choice",
            "cannot run",
        ),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice", "cannot run"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "input[0].content[0]",
            "input_file",
        ),
        ({"input": [{"role": "user", "content": "a", "contents": 1}]}, "input[0].contents", "mean 'content'"),
    ],
)
def test_what_we_lack_is_refused_by_name(tide_client, change, param, named):
    with pytest.raises(openai.BadRequestError, match=named) as caught:
        respond(tide_client, extra_body=change)
    assert (caught.value.param, caught.value.code) == (param, "unsupported_parameter")
