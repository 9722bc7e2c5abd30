"""Fill-in-the-middle through `suffix` and llama-server's /infill."""

import json

import pytest
from starlette.testclient import TestClient

import editor_model
from editor_model import FILE
from specdec.server import create_app

LINE, CURSOR, END = FILE.index("        return 0"), FILE.index("rn 0"), FILE.index("print")
VIM = {
    "input_prefix": FILE[:LINE],
    "prompt": FILE[LINE:CURSOR],
    "input_suffix": FILE[END:],
    "input_extra": [],
}


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    with (
        editor_model.engine(tmp_path_factory.mktemp("editor")) as engine,
        TestClient(create_app(engine)) as http,
    ):
        yield http


@pytest.mark.parametrize("end", [END, len(FILE)])
def test_a_completion_with_a_suffix(http, end):
    body = {"prompt": FILE[:CURSOR], "suffix": FILE[end:], "max_tokens": 40}
    assert http.post("/v1/completions", json=body).json()["choices"][0]["text"] == FILE[CURSOR:end]


def test_a_model_with_no_markers_refuses_a_suffix_that_holds_text(server):
    assert server.ask("/v1/completions", {"prompt": "a", "suffix": ""})[0] == 200
    for route, body in (("/v1/completions", {"prompt": "a", "suffix": "b"}), ("/infill", VIM)):
        assert "no markers for fill-in-the-middle" in server.ask(route, body)[1]["error"]["message"]


def test_llama_vims_request(http):
    fields = ["content", "timings/prompt_n", "timings/predicted_per_second", "truncated", "tokens_cached"]
    sampling = {"top_k": 40, "top_p": 0.9, "samplers": ["top_k", "top_p", "infill"], "stop": [], "id_slot": 0}
    limits = {"n_predict": 128, "n_indent": 0, "t_max_prompt_ms": 500, "t_max_predict_ms": 60_000}
    reply = http.post(
        "/infill", json=VIM | sampling | limits | {"response_fields": fields, "cache_prompt": True}
    )
    assert (list(reply.json()), reply.json()["content"]) == (fields, FILE[CURSOR:END])
    assert reply.headers["x-specdec-ignored"] == "samplers"


@pytest.mark.parametrize(
    ("limits", "text", "kind"),
    [
        ({}, FILE[CURSOR:END], "eos"),
        ({"n_indent": 4}, FILE[CURSOR:END], "eos"),
        ({"n_indent": 8}, "rn 0\n", "limit"),
        ({"t_max_predict_ms": 1e-6, "speculate": "off"}, "rn 0\n", "limit"),
        ({"stop": ["\n"]}, "rn 0", "word"),
        ({"n_predict": 0}, "", "limit"),
    ],
)
def test_where_it_ends_whole_and_streamed(http, limits, text, kind):
    whole = http.post("/infill", json=VIM | limits).json()
    stream = http.post("/infill", json=VIM | limits | {"stream": True}).text
    events = [json.loads(event.removeprefix("data: ")) for event in stream.split("\n\n")[:-1]]
    assert (whole["content"], whole["stop_type"]) == (text, kind)
    assert ("".join(event["content"] for event in events), events[-1]["stop_type"]) == (text, kind)
    assert [event["stop"] for event in events].index(True) == len(events) - 1


def test_the_oldest_other_files_go_until_the_prompt_fits(http):
    files = [{"filename": f"{index}.py", "text": "#" * 1000, "time": [1, 2]} for index in range(8)]
    reply = http.post("/infill", json=VIM | {"input_extra": files}).json()
    assert (reply["content"], reply["truncated"]) == (FILE[CURSOR:END], True)
    assert 2000 < reply["tokens_evaluated"] < 4096
