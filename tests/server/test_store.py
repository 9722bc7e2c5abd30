"""Responses that are stored, fetched and continued."""

import openai
import pytest
from starlette.testclient import TestClient

import tide_model
from specdec.server import ServerSettings, create_app, store
from tide_model import ANSWER, PARAMETERS, QUESTION

ROUTE = "/v1/responses"
TOOLS = [{"type": "function", "name": "tide", "parameters": PARAMETERS}]


def serving(engine, **settings):
    return TestClient(create_app(engine, ServerSettings("tide", **settings)))


def key(name):
    return {"x-api-key": name}


@pytest.mark.parametrize("streamed", [False, True])
def test_a_response_is_fetched_continued_and_deleted(tide_client, streamed):
    first = tide_client.responses.create(model="tide", input=QUESTION, tools=TOOLS, stream=streamed)
    first = list(first)[-1].response if streamed else first
    assert tide_client.responses.retrieve(first.id).to_dict() == first.to_dict()
    calls = [item for item in first.output if item.type == "function_call"]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": time}
        for call, time in zip(calls, tide_model.TIDES.values(), strict=True)
    ]
    second = tide_client.responses.create(
        model="tide", previous_response_id=first.id, input=results, tools=TOOLS
    )
    assert (second.output_text, second.previous_response_id) == (ANSWER, first.id)

    tide_client.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        tide_client.responses.retrieve(first.id)
    third = tide_client.responses.create(model="tide", previous_response_id=second.id, input="And again?")
    assert third.output_text == ANSWER


def test_continuing_gives_the_prompt_of_the_whole_conversation_but_no_old_instructions(tide_engine):
    with serving(tide_engine) as http:
        first = http.post(ROUTE, json={"input": "Hi", "instructions": "Be brief."}).json()
        opening, more = {"role": "user", "content": "Hi"}, {"role": "user", "content": "More."}
        bodies = [
            {"input": [opening, *first["output"], more]},
            {"input": [more], "previous_response_id": first["id"]},
            {"input": [opening, *({"id": item["id"]} for item in first["output"]), more]},
        ]
        counts = [http.post(f"{ROUTE}/input_tokens", json=body).json()["input_tokens"] for body in bodies]
    assert counts == [counts[0]] * 3


def test_it_serves_its_caller_alone(tide_engine):
    with serving(tide_engine, api_keys=("ann", "ben")) as http:
        made = http.post(ROUTE, json={"input": "Hi", "user": "1"}, headers=key("ann")).json()
        ways = (
            {"previous_response_id": made["id"], "input": "More."},
            {"input": [{"id": made["output"][0]["id"]}]},
        )

        def statuses(api_key, **names):
            return [http.post(ROUTE, json=way | names, headers=key(api_key)).status_code for way in ways]

        assert statuses("ann", user="1") == [200, 200]
        assert statuses("ben", user="1") == statuses("ann", user="2") == statuses("ann") == [400, 404]
        for method in ("GET", "DELETE"):
            assert http.request(method, f"{ROUTE}/{made['id']}", headers=key("ben")).status_code == 404
        assert http.get(f"{ROUTE}/{made['id']}", headers=key("ann")).json() == made


@pytest.mark.parametrize(
    ("fields", "settings"), [({"store": False}, {}), ({}, {"store_bytes": 0}), ({}, {"store_bytes": 99})]
)
def test_one_that_is_not_stored_says_so(tide_engine, fields, settings):
    with serving(tide_engine, **settings) as http:
        made = http.post(ROUTE, json={"input": "Hi"} | fields).json()
        error = http.post(ROUTE, json={"input": "More.", "previous_response_id": made["id"]}).json()["error"]
    assert (made["store"], error["code"]) == (False, "previous_response_not_found")


def test_the_key_that_holds_the_most_loses_its_oldest(tide_engine):
    with serving(tide_engine, api_keys=("ann", "ben"), store_bytes=12_000) as http:
        made = [
            (name, http.post(ROUTE, json={"input": "Hi"}, headers=key(name)).json())
            for name in ["ann", *["ben"] * 9]
        ]
        kept = [
            http.get(f"{ROUTE}/{each['id']}", headers=key(name)).status_code == 200 for name, each in made
        ]
        assert kept[0] and kept[1:] == sorted(kept[1:]) and 2 < sum(kept) < 10
        assert 0 < http.app.state.service.store.size <= 12_000


def test_it_expires(tide_engine, monkeypatch):
    with serving(tide_engine, store_seconds=50) as http:
        made, kept = http.post(ROUTE, json={"input": "Hi"}).json(), http.app.state.service.store
        later = store.time.monotonic() + 51
        monkeypatch.setattr(store, "time", type("Clock", (), {"monotonic": lambda: later}))
        assert http.get(f"{ROUTE}/{made['id']}").status_code == 404
        kept.drop_expired()
        assert kept.size == 0


def test_references_cannot_make_a_small_body_a_huge_one(tide_engine):
    with serving(tide_engine, max_body_bytes=10_000) as http:
        [*_, item] = http.post(ROUTE, json={"input": "Hi"}).json()["output"]
        reply = http.post(ROUTE, json={"input": [{"id": item["id"]}] * 150})
    assert (reply.status_code, "stored items" in reply.text) == (413, True)
