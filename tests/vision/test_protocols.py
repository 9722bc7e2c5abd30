"""Images on the command line and in the three chat protocols, against the library's answer."""

import base64
import json

import pytest
from click.testing import CliRunner
from fastapi.testclient import TestClient

from specdec.cli.main import main
from specdec.server import ServerSettings, create_app
from vision.models import as_file, picture, question

FILE = as_file(picture(6))
DATA = base64.b64encode(FILE).decode()
URL = f"data:image/png;base64,{DATA}"
IMAGE_TOKENS = 160


def chat(url, in_result):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is it?"}]
    call = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    result = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": parts},
    ]
    messages = (
        [{"role": "user", "content": "Look."}, *result] if in_result else [{"role": "user", "content": parts}]
    )
    return "/v1/chat/completions", {"messages": messages, "max_tokens": 8}


def responses(url, in_result):
    parts = [
        {"type": "input_image", "image_url": url, "detail": "auto"},
        {"type": "input_text", "text": "What is it?"},
    ]
    call = {"type": "function_call", "call_id": "c1", "name": "look", "arguments": "{}"}
    result = [call, {"type": "function_call_output", "call_id": "c1", "output": parts}]
    items = (
        [{"role": "user", "content": "Look."}, *result] if in_result else [{"role": "user", "content": parts}]
    )
    return "/v1/responses", {"input": items, "max_output_tokens": 8}


def messages(url, in_result):
    source = {"type": "url", "url": url}
    if url.startswith("data:"):
        source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    parts = [{"type": "image", "source": source}, {"type": "text", "text": "What is it?"}]
    result = [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "look", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": parts}]},
    ]
    turns = (
        [{"role": "user", "content": "Look."}, *result] if in_result else [{"role": "user", "content": parts}]
    )
    return "/v1/messages", {"messages": turns, "max_tokens": 8}


@pytest.fixture(scope="module")
def post(engine):
    with TestClient(create_app(engine, ServerSettings("seeing", max_body_bytes=20_000))) as http:
        assert http.get("/v1/models/seeing").json()["images"]
        yield lambda route, body: http.post(route, json=body | {"temperature": 0})


def text_of(reply):
    if "choices" in reply:
        return reply["choices"][0]["message"]["content"]
    return (reply["output"][0] if "output" in reply else reply)["content"][0]["text"]


@pytest.mark.parametrize("in_result", [False, True])
@pytest.mark.parametrize("protocol", [chat, responses, messages])
def test_an_image_reaches_the_model(post, engine, protocol, in_result):
    expected = engine.generate(chat(URL, in_result)[1]["messages"], max_tokens=8, temperature=0)
    assert expected.stats.prompt_tokens > IMAGE_TOKENS
    assert text_of(post(*protocol(URL, in_result)).json()) == expected.content


@pytest.mark.parametrize("protocol", [chat, responses, messages])
def test_no_address_is_fetched_and_no_path_is_opened(post, engine, protocol, tmp_path):
    (tmp_path / "a.png").write_bytes(FILE)
    for address in ("http://127.0.0.1:9/a.png", str(tmp_path / "a.png"), (tmp_path / "a.png").as_uri()):
        refusal = post(*protocol(address, False))
        assert refusal.status_code == 400 and "fetches and opens neither" in refusal.text
        assert post(*protocol(address, True)).status_code == 200  # an agent's history must stay usable
        noted = engine.tokenizer.decode(engine.tokenize(chat(address, True)[1]["messages"]))
        assert "which you cannot see. The image is given by an address" in noted


def test_only_base64_may_pass_the_limit_on_a_body(post):
    large = base64.b64encode(as_file(picture(6, 200, 200), "BMP")).decode()
    assert len(large) > 100_000 and post(*chat(f"data:image/bmp;base64,{large}", False)).status_code == 200
    route, body = chat(URL, False)
    assert post(route, body | {"metadata": [[]] * 10_000}).status_code == 413
    assert post("/v1/completions", {"prompt": large}).status_code == 413
    assert post("/tokenize", {"prompt": large}).status_code == 413


def test_the_commands_take_files(smolvlm, engine, tmp_path):
    path = tmp_path / "my photo.png"
    path.write_bytes(FILE)
    expected = engine.generate(question(FILE, "What is it?"), max_tokens=8, temperature=0)
    (tmp_path / "in.jsonl").write_text(json.dumps({"prompt": "What is it?", "images": [str(path)]}))

    def run(command, *arguments, stdin=None):
        flags = [command, smolvlm, *arguments, "--max-tokens", 8, "--temperature", 0, "--threads", 1]
        return CliRunner().invoke(main, list(map(str, flags)), input=stdin, catch_exceptions=False)

    for arguments in (("What is it?", "--image", path, "--json"), ("--input", tmp_path / "in.jsonl")):
        assert json.loads(run("generate", *arguments).stdout)["token_ids"] == expected.token_ids
    printed = run("generate", "What is it?", "--image", path).stdout
    assert run("chat", stdin=f"/image '{path}'\nWhat is it?\n").stdout == printed
    assert "do not go together" in run("generate", "Hi", "--image", path, "--raw").stderr
