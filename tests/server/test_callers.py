"""Invariant 7: what a caller can learn of another's text, and who may call at all."""

import re

import pytest
from click.testing import CliRunner
from starlette.testclient import TestClient

import tide_model
from specdec import InvalidRequest
from specdec.cli.main import main
from specdec.server import ServerSettings, create_app, run

CHAT = "/v1/chat/completions"
SYSTEM = {"role": "system", "content": "You answer for the harbour."}
OPENING = len("system\nYou answer for the harbour.") + 4 + len("user\n")
"""The tokens before the user's text: one for each byte, and three control tokens around a line break."""


@pytest.fixture
def serve(tmp_path):
    """Makes a client of a server whose cache is empty."""
    with tide_model.engine(tmp_path) as engine:
        yield lambda url="http://localhost", **settings: TestClient(
            create_app(engine, ServerSettings(**settings)), url
        )


def chat(text):
    return [SYSTEM, {"role": "user", "content": text}]


def post(http, route, body, key=None):
    reply = http.post(route, json=body, headers={"x-api-key": key} if key else {})
    assert reply.status_code == 200, reply.text
    return reply.json()


def cached(http, messages, route=CHAT, key=None, **fields):
    if route == "/v1/responses":
        usage = post(http, route, {"input": messages, "max_output_tokens": 1} | fields, key)["usage"]
        return usage["input_tokens_details"]["cached_tokens"]
    usage = post(http, route, {"messages": messages, "max_tokens": 1} | fields, key)["usage"]
    return (
        usage["prompt_tokens_details"]["cached_tokens"] if route == CHAT else usage["cache_read_input_tokens"]
    )


def looked_up(http, **fields):
    """The tokens of an answer with no repeats that came from lookup."""
    body = {"messages": chat("?"), "reasoning_effort": "none", "speculate": "lookup", "draft_tokens": 8}
    tokens = post(http, CHAT, body | {"trace": True} | fields)["choices"][0]["trace"]["tokens"]
    return "".join(token["text"] for token in tokens if token["origin"] == "lookup")


@pytest.mark.parametrize(
    ("route", "field"),
    [
        *((CHAT, field) for field in ("user", "safety_identifier", "prompt_cache_key")),
        *(("/v1/responses", field) for field in ("user", "safety_identifier", "prompt_cache_key")),
        *(("/v1/messages", field) for field in ("metadata", "prompt_cache_key")),
    ],
)
def test_callers_with_other_names_share_nothing(serve, route, field):
    http = serve()

    def ask(name, text):
        return cached(http, chat(text), route, **{field: {"user_id": name} if field == "metadata" else name})

    assert [ask("ann", "Code 4839."), ask("ben", "Code 4839."), cached(http, chat("Code 4839."), route)] == [
        0
    ] * 3
    assert ask("ann", "Code 4811.") == OPENING + len("Code 48")


def test_every_name_counts_and_so_does_the_api_key(serve):
    http = serve(api_keys=("one", "two"))
    names = [{}, {"user": "a"}, {"prompt_cache_key": "a"}, {"user": "a", "prompt_cache_key": "a"}]
    callers = [{"key": key} | name for key in ("one", "two") for name in names]
    assert not any(cached(http, chat("Code 4839."), **caller) for caller in callers)
    assert all(cached(http, chat("Code 4839."), **caller) for caller in callers)


@pytest.mark.parametrize("caller", [{}, {"user": ""}, {"key": "one"}], ids=str)
def test_with_no_name_a_guess_shows_nothing_unless_a_whole_message_is_right(serve, caller):
    http = serve(api_keys=("one",) * ("key" in caller))
    assert cached(http, chat("Code 4839."), **caller) == 0
    guesses = ["Nothing alike.", "Code 1", "Code 4811.", "Code 483", "Code 4839. And more."]
    assert {cached(http, chat(guess), **caller) for guess in guesses} == {OPENING}
    assert cached(http, chat("Code 4839."), **caller) > OPENING + len("Code 4839.")


def test_a_chat_cannot_be_tested_piece_by_piece_as_token_ids_or_a_begun_answer(serve):
    http = serve()
    messages = [*chat("The code?"), {"role": "assistant", "content": "It is 4839."}, *chat("Thanks.")[1:]]
    cached(http, messages)
    ids = post(http, "/tokenize", {"messages": messages})["tokens"]
    usage = post(http, "/v1/completions", {"prompt": ids[: OPENING + 5], "max_tokens": 1})["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == OPENING
    begun = {"continue_final_message": True, "add_generation_prompt": False}
    answers = ([*chat("The code?"), {"role": "assistant", "content": text}] for text in ("No.", "It is 48"))
    assert len({cached(http, messages, **begun) for messages in answers}) == 1


def test_with_no_name_a_chats_next_turn_reuses_the_prompt_and_the_answer(serve):
    http, messages = serve(), chat("When is high tide?")
    first = post(http, CHAT, {"messages": messages})
    answer = {name: text for name, text in first["choices"][0]["message"].items() if text}
    assert cached(http, [*messages, answer, *chat("And low tide?")[1:]]) == first["usage"]["total_tokens"] - 1


def test_with_no_name_a_schemas_instruction_is_reused_but_not_the_text_after_it(serve):
    schema = {"type": "object", "description": "The tide, in metres. " * 5}
    body = {"response_format": {"type": "json_schema", "json_schema": {"name": "tide", "schema": schema}}}
    http = serve()
    counts = [cached(http, chat(text)[1:], **body) for text in ("Code 4839.", "Nothing alike.", "Code 4811.")]
    assert counts[0] == 0 and counts[1] == counts[2] > len(schema["description"])


def test_only_a_named_caller_gets_drafts_from_earlier_answers_and_only_from_its_own(serve):
    http = serve()
    fresh = looked_up(http)
    assert [looked_up(http), looked_up(http, user="ann"), looked_up(http, user="ben")] == [fresh] * 3
    assert len(looked_up(http, user="ann")) > len(fresh) + 10


def test_a_single_user_shares_everything_with_itself_but_not_with_a_named_caller(serve):
    http = serve(single_user=True)
    fresh = looked_up(http)
    assert len(looked_up(http)) > len(fresh) + 10 and looked_up(http, user="ann") == fresh
    cached(http, chat("Code 4839."))
    assert cached(http, chat("Code 4811.")) == OPENING + len("Code 48")


def test_the_metrics_confirm_no_guess_at_an_anonymous_prompt(serve):
    http = serve()

    def counted(**caller):
        for prompt in ("The code is 48", "The code is 4839."):
            usage = post(http, "/v1/completions", {"prompt": prompt, "max_tokens": 0} | caller)["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == len("The code is 48")
        return float(re.search(r"^specdec_cached_tokens_total\S* (.*)", http.get("/metrics").text, re.M)[1])

    assert (counted(), counted(user="ann")) == (0, len("The code is 48"))


def test_only_the_first_key_reads_the_metrics(serve):
    http = serve(api_keys=("one", "two"))
    statuses = [http.get("/metrics", headers={"x-api-key": key}).status_code for key in ("one", "two", "o")]
    assert statuses == [200, 403, 401]


@pytest.mark.parametrize(
    ("address", "settings", "status"),
    [("127.0.0.1", {}, 200), ("192.0.2.1", {}, 403), ("192.0.2.1", {"allow_no_key": True}, 200)],
)
def test_an_embedded_app_with_no_key_answers_only_on_the_loopback(serve, address, settings, status):
    http = serve(f"http://{address}", **settings)  # the client calls the app, and opens no socket
    assert (http.get("/v1/models").status_code, http.get("/ready").status_code) == (status, 200)


@pytest.mark.parametrize("exposure", ["network", "web pages"])
@pytest.mark.parametrize(
    ("flags", "variables", "starts"),
    [
        ([], {}, False),
        ([], {"SPECDEC_ALLOW_NO_KEY": "0"}, False),
        (["--allow-no-key"], {}, True),
        ([], {"SPECDEC_ALLOW_NO_KEY": "1"}, True),
        (["--api-key", "one", "--api-key", "two"], {}, True),
        ([], {"SPECDEC_API_KEY": "one two\r\n"}, True),
    ],
)
def test_an_exposed_server_needs_a_key_or_the_opt_out(monkeypatch, exposure, flags, variables, starts):
    monkeypatch.setattr(run, "is_loopback", lambda listener: exposure != "network")
    command = ["serve", "no-such-bundle", "--port", "0", *flags]
    command += ["--allow-origin", "*"] * (exposure == "web pages")
    result = CliRunner().invoke(main, command, env={"SPECDEC_API_KEY": None} | variables)
    assert ("no-such-bundle" if starts else "--allow-no-key") in result.stderr


def test_a_string_is_not_taken_for_a_key_in_each_letter():
    with pytest.raises(InvalidRequest, match="tuple"):
        ServerSettings(api_keys="sesame")
