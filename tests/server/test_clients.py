"""Other projects' clients, with their defaults, against a local server: `pytest -m clients`.

They need the extra `clients`. Each is told the server's address, and is kept from reaching any other.
"""

import asyncio
import json
import subprocess
import sys

import pydantic
import pytest

from tide_model import ANSWER, GUESS, PARAMETERS, QUESTION, THOUGHT, tide

pytestmark = pytest.mark.clients

OFFLINE = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OTEL_SDK_DISABLED": "true",
}
both_ways = pytest.mark.parametrize("streamed", [False, True])


@pytest.fixture(autouse=True)
def environment(monkeypatch, tide_url, tmp_path):
    """Set before a client is imported, which is when some of them look things up."""
    addresses = {"OPENAI_BASE_URL": f"{tide_url}/v1", "ANTHROPIC_BASE_URL": tide_url}
    keys = dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), "unused")
    for name, value in (OFFLINE | addresses | keys | {"HF_HOME": str(tmp_path / "hf")}).items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="module")
def loop():
    """One for all tests, as a program has: the Agents SDK keeps its connections for the process's life."""
    with asyncio.Runner() as runner:
        yield runner


class Report(pydantic.BaseModel):
    answer: str


@both_ways
@pytest.mark.parametrize("protocol", ["openai-chat", "openai-responses", "anthropic"])
def test_pydantic_ai(loop, protocol, streamed):
    from pydantic_ai import Agent

    async def ask():
        agent = Agent(f"{protocol}:tide", instructions="Be brief.", tools=[tide])
        if not streamed:
            return (await agent.run(QUESTION)).output
        async with agent.run_stream_events(QUESTION) as events:
            return [event async for event in events][-1].result.output

    assert loop.run(ask()) == ANSWER


@pytest.mark.parametrize("protocol", ["openai-chat", "openai-responses", "anthropic"])
def test_pydantic_ai_with_an_output_type(loop, protocol):
    from pydantic_ai import Agent, ToolOutput

    port = pydantic.create_model("Port", port=str)
    agent = Agent(f"{protocol}:tide", output_type=ToolOutput(port, name="tide"))
    assert loop.run(agent.run("Just call.")).output.port == "Cork"


@both_ways
@pytest.mark.parametrize("protocol", ["responses", "chat"])
@pytest.mark.parametrize("output_type", [None, Report])
def test_the_openai_agents_sdk(loop, protocol, streamed, output_type):
    import agents

    async def ask():
        instructions = "Just call, then answer in JSON." if output_type else "Be brief."
        tools = [agents.function_tool(tide)]
        agent = agents.Agent(
            "Harbour", instructions=instructions, model="tide", tools=tools, output_type=output_type
        )
        config = agents.RunConfig(tracing_disabled=True)
        if protocol == "chat":
            config.model_provider = agents.OpenAIProvider(use_responses=False)
        if not streamed:
            return await agents.Runner.run(agent, QUESTION, run_config=config)
        run = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
        async for _ in run.stream_events():
            pass
        return run

    run = loop.run(ask())
    assert run.final_output == (Report(answer=ANSWER) if output_type else ANSWER)
    assert "reasoning_item" in [item.type for item in run.new_items]


@both_ways
@pytest.mark.parametrize("protocol", ["chat", "responses", "anthropic"])
def test_langchain(protocol, streamed):
    from langchain_anthropic import ChatAnthropic
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    if protocol == "anthropic":
        model = ChatAnthropic(model="tide", streaming=streamed)
    else:
        model = ChatOpenAI(model="tide", streaming=streamed, use_responses_api=protocol == "responses")
    with_tools = model.bind_tools([tool(tide)])
    first = with_tools.invoke(QUESTION)
    results = [tool(tide).invoke(call) for call in first.tool_calls]
    assert with_tools.invoke([("user", QUESTION), first, *results]).text == ANSWER
    assert model.with_structured_output(Report, method="json_schema").invoke("JSON") == Report(answer=GUESS)


@both_ways
@pytest.mark.parametrize("protocol", ["chat", "responses", "anthropic"])
def test_langchain_gets_no_call_that_is_cut_short(protocol, streamed):
    """It completes a stream's unfinished JSON, so it would call the tool with the port "Co"."""
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    written = '<tool_call>\n{"name": "tide", "arguments": {"port": "Co'
    options = {"model": "tide", "streaming": streamed, "max_tokens": len(written)}
    if protocol == "anthropic":
        model = ChatAnthropic(**options)
    else:
        model = ChatOpenAI(**options, reasoning_effort="none", use_responses_api=protocol == "responses")
    reply = model.bind_tools([tide]).invoke("Just call.")
    assert (reply.tool_calls, reply.invalid_tool_calls, reply.text) == ([], [], written)


@both_ways
@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_litellm(tide_url, provider, streamed):
    import litellm

    litellm.telemetry = False
    messages = [{"role": "user", "content": QUESTION}]
    tools = [{"type": "function", "function": {"name": "tide", "parameters": PARAMETERS}}]
    address = f"{tide_url}/v1" if provider == "openai" else tide_url

    def ask():
        reply = litellm.completion(
            f"{provider}/tide", messages, tools=tools, api_base=address, stream=streamed
        )
        return (litellm.stream_chunk_builder(list(reply)) if streamed else reply).choices[0].message

    first = ask()
    assert provider == "anthropic" or first.reasoning_content == THOUGHT
    messages.append(first)
    for call in first.tool_calls:
        result = tide(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    assert ask().content == ANSWER


def test_lm_evaluation_harness(server, library):
    from lm_eval.api.instance import Instance
    from lm_eval.api.registry import get_model
    from lm_eval.models.api_models import JsonChatStr

    model = get_model("local-completions")(model="tiny", base_url=f"{server.url}/v1/completions")
    context, ending = "The river runs", " north of the town"
    [(score, _)] = model.loglikelihood([Instance("loglikelihood", {}, (context, ending), 0)])
    scored = library.generate(context + ending, max_tokens=0, prompt_logprobs=0).prompt_logprobs
    expected = sum(entry.logprob for entry in scored[len(library.tokenize(context)) - 1 :])
    assert score == pytest.approx(expected, abs=1e-3)
    [whole] = model.loglikelihood_rolling([Instance("loglikelihood_rolling", {}, (context + ending,), 0)])
    assert whole < score

    chat = get_model("local-chat-completions")(model="tiny", base_url=f"{server.url}/v1/chat/completions")
    messages = [{"role": "user", "content": context}]
    for client, given, prompt in [
        (model, context, context),
        (chat, JsonChatStr(json.dumps(messages)), messages),
    ]:
        request = Instance("generate_until", {}, (given, {"until": ["\n\n"], "max_gen_toks": 12}), 0)
        text = library.generate(prompt, max_tokens=12, temperature=0, stop="\n\n").text
        assert client.generate_until([request]) == [text]


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/responses"])
def test_guidellm(server, tiny_bundle, library, tmp_path, route):
    report, tokenizer = tmp_path / "report.json", tiny_bundle / library.manifest.target.tokenizer
    flags = {
        "--backend": f"kind=openai_http,target={server.url},request_format={route}",
        "--profile": "kind=synchronous",
        "--constraint": "kind=max_requests,count=3",
        "--data": "kind=synthetic_text,prompt_tokens=16,output_tokens=24",
        "--tokenizer": f"kind=huggingface_auto,model={tokenizer}",
        "--output": f"kind=json,path={report}",
    }
    command = [sys.executable, "-m", "guidellm", "run", *(word for pair in flags.items() for word in pair)]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stdout[-2000:] + run.stderr[-2000:]
    requests = json.loads(report.read_text())["benchmarks"][0]["requests"]
    assert (requests["errored"], [request["output_tokens"] for request in requests["successful"]]) == (
        [],
        [24] * 3,
    )
