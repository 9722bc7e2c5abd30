"""An answer that ends with "stop" meets its schema, whatever the model tries. The judge is jsonschema."""

import datetime
import json
import random
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import jsonschema
import pytest
from fastapi.testclient import TestClient

import hostile_model
from specdec.engine.instructions import INSTRUCTION
from specdec.errors import InvalidAnswer, InvalidRequest
from specdec.grammar import limits
from specdec.grammar.validator import Validator
from specdec.server import ServerSettings, create_app

pytest.importorskip("llguidance")

LONG = 1234567890123456789
LENIENT = {"x-guidance": {"lenient": True}}
ODD = {"type": "integer", "not": {"multipleOf": 2}} | LENIENT
"""No grammar can hold it."""
LISTING = [
    {"name": "f", "parameters": {"type": "object", "properties": {"a": {"type": "array"}}}, "strict": True}
]
NO_LIST = r'{"\u0061": 1}'
"""A call's grammar takes this for another property than `a`."""


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with hostile_model.engine(tmp_path_factory.mktemp("hostile")) as engine:
        yield engine


def saying(text):
    return [{"role": "user", "content": f"say:{text};;"}]


def calling(*arguments):
    return saying("".join(f'<tool_call>{{"name": "f", "arguments": {a}}}</tool_call>' for a in arguments))


def random_schema(chance, depth=2):
    def some(values):
        return chance.sample(values, chance.randint(1, 2))

    def inner():
        return random_schema(chance, depth - 1)

    low, width = chance.choice([0, -1, 1, 0.1, -0.5, 2**53 + 1]), chance.choice([0.5, 1, 3])
    ends = chance.choice(["minimum", "exclusiveMinimum"]), chance.choice(["maximum", "exclusiveMaximum"])
    patterns = ['^[^"]+$', r"^[^/\\]{1,4}$", r"^[^\n\"a]*$", r"^[\x00-\x1f]+$", "^a|b$", r"^\d+$"]
    makers = [
        lambda: {"type": chance.choice(["number", "integer"]), ends[0]: low, ends[1]: low + width},
        lambda: {"type": chance.choice(["number", "integer"]), chance.choice(ends): low},
        lambda: {"type": "number", "multipleOf": chance.choice([2, 0.5, 0.25])},
        lambda: {"enum": some([LONG, -LONG, LONG + 1, 2**64 - 1, 0.1 + 0.2, 1, "a", [LONG], None])},
        lambda: {"type": "string", "pattern": chance.choice(patterns)},
        lambda: {"type": "string", "format": chance.choice(["date", "date-time", "ipv4", "email"])},
        lambda: {"type": "string", "minLength": 1, "maxLength": 3, "not": {"enum": some(['"', "\\", "a"])}},
    ]
    names = some(["a", "b", "é"])
    nested = [
        lambda: {"type": "object", "properties": {n: inner() for n in names}, "required": names[:1]},
        lambda: {"type": "object", "additionalProperties": inner(), "minProperties": 2},
        lambda: {"type": "object", "patternProperties": {"^a": inner()}, "minProperties": 1},
        lambda: {"type": "array", "items": inner(), "minItems": 2, "uniqueItems": chance.random() < 0.5},
        lambda: {chance.choice(["anyOf", "oneOf"]): [inner(), inner()]},
    ]
    return chance.choice(nested if depth and chance.random() < 0.7 else makers)()


FORMATS = jsonschema.FormatChecker(["date", "ipv4", "email"])


@FORMATS.checks("date-time", ValueError)
def is_date_time(value):
    return not isinstance(value, str) or datetime.datetime.fromisoformat(value.upper())


def no_repeats(members):
    assert len(dict(members)) == len(members)
    return dict(members)


def outcome(engine, seed):
    """How a hostile answer to a random schema ends. Every third is a strict call."""
    chance = random.Random(seed)
    schema, is_call = random_schema(chance), seed % 3 == 0
    options = {"json_schema": schema}
    if is_call:
        schema = {"type": "object", "properties": {"a": schema}, "required": ["a"]}
        options = {"tools": [{"name": "f", "parameters": schema, "strict": True}], "tool_choice": "f"}
    try:
        result = engine.generate([{"role": "user", "content": str(seed)}], max_tokens=120, **options)
    except (InvalidAnswer, InvalidRequest) as error:
        return type(error).__name__
    if result.finish_reason == "stop":
        text = result.tool_calls[0].arguments if is_call else result.content
        value = json.loads(text, object_pairs_hook=no_repeats)
        assert jsonschema.Draft202012Validator(schema, format_checker=FORMATS).is_valid(value), (schema, text)
    return result.finish_reason


def test_a_hostile_model_cannot_stop_on_an_invalid_answer(engine):
    outcomes = Counter(outcome(engine, seed) for seed in range(45))
    assert outcomes["stop"] >= 30, outcomes


@pytest.mark.parametrize(
    ("schema", "good", "bad", "fault"),
    [
        (ODD, "3", "4", "at /, .*4"),
        ({"items": {"format": "uri-reference"}}, '["a/b"]', '["a b"]', "at /0, .*uri-reference"),
        ({"type": "number"}, "1e300", "1e999", "too large for a double"),
        ({"exclusiveMaximum": 1}, "0.99", "0." + "9" * 20, "maximum of 1"),
        ({"pattern": r"^(.)\1$"} | LENIENT, '"aa"', '"ab"', "does not match"),
        (
            {"oneOf": [{"minimum": 1}, {"maximum": 3}], "x-guidance": {"coerce_one_of": True}},
            "5",
            "2",
            "oneOf",
        ),
    ],
)
def test_what_no_grammar_holds_is_checked(engine, schema, good, bad, fault):
    assert engine.generate(saying(good), json_schema=schema).content == good
    with pytest.raises(InvalidAnswer, match=fault) as caught:
        engine.generate(saying(bad), json_schema=schema)
    assert caught.value.text == bad


def test_an_answer_that_is_cut_short_is_an_error_only_if_it_says_stop(engine):
    options = {"json_schema": {"type": "array"}}
    assert engine.generate(saying("[1, 2]"), max_tokens=3, **options).finish_reason == "length"
    with pytest.raises(InvalidAnswer, match="stop string"):
        engine.generate(saying("[1, 2]"), stop="2", **options)
    with pytest.raises(InvalidAnswer, match="without the call"):
        engine.generate(calling("{}"), tools=[{"name": "f"}], tool_choice="f", stop="<tool_call>")


@pytest.mark.parametrize(
    ("parameters", "options", "bad", "fault"),
    [
        ({"properties": {"a": {"type": "array"}}}, {}, r'{"\u0061": 1}', "array"),
        ({}, {}, '{"b": 1, "b": 2}', "repeats a name"),
        (
            {"properties": {"b": {"const": LONG}}, "additionalProperties": True},
            {},
            f'{{"b": {LONG + 1}}}',
            str(LONG),
        ),
        (
            {"properties": {"a": {"uniqueItems": True}}},
            {"tool_choice": "required"},
            '{"a": [1, 1]}',
            "unique",
        ),
        # No grammar is made of these at all.
        ({"patternProperties": {"a(?=b)": False}}, {"tool_choice": "required"}, '{"ab": 1}', "/ab"),
        (
            {"properties": {"a": {"not": {"const": "x" * 120_000}}}, "maxProperties": 1},
            {"tool_choice": "required"},
            '{"a": 1, "b": 2}',
            "more than 1",
        ),
    ],
    ids=["escaped", "repeated", "long", "unique", "look-ahead", "large"],
)
def test_strict_and_demanded_calls_are_checked(engine, parameters, options, bad, fault):
    tools = [{"name": "f", "parameters": {"type": "object"} | parameters, "strict": not options}]
    result = engine.generate(calling('{"a": [1]}'), tools=tools, **options)
    assert [call.arguments for call in result.tool_calls] == ['{"a": [1]}']
    with pytest.raises(InvalidAnswer, match=f"call of 'f'.*{fault}"):
        engine.generate(calling('{"a": [1]}', bad), tools=tools, **options)


def test_a_whole_call_is_checked_though_a_later_one_is_cut(engine):
    options = {"tools": LISTING, "max_tokens": 120}
    endless = json.dumps({"b": "b" * 200})
    assert engine.generate(calling('{"a": []}', endless), **options).finish_reason == "length"
    with pytest.raises(InvalidAnswer, match="array"):
        engine.generate(calling(NO_LIST, endless), **options)


@pytest.mark.parametrize("draft_tokens", [0, 31])
def test_a_stream_never_holds_the_whole_of_an_invalid_call(engine, draft_tokens):
    chat, deltas = calling('{"a": []}', NO_LIST, '{"c": 1}'), []
    with pytest.raises(InvalidAnswer, match="array"):
        for chunk in engine.stream(chat, tools=LISTING, draft_tokens=draft_tokens):
            deltas += chunk.tool_calls
    assert [delta.index for delta in deltas if delta.status == "finished"] == [0]
    assert "}" not in "".join(delta.arguments for delta in deltas if delta.index)


@pytest.mark.parametrize("begun", ["{", '```json\n{"a": [1]', "["])
def test_a_schema_cannot_go_on_with_json_that_a_message_has_begun(engine, begun):
    options = {"json_schema": {"type": "object"}, "continue_final_message": True}
    with pytest.raises(InvalidRequest, match="has begun JSON"):
        engine.check([*saying("{}"), {"role": "assistant", "content": begun}], **options)
    engine.check([*saying("{}"), {"role": "assistant", "content": "As in [1]: "}], **options)


def test_an_invalid_answer_loses_no_other_result_of_its_batch(engine):
    with pytest.raises(InvalidAnswer, match=r"^Prompt 1: ") as caught:
        engine.generate_batch([saying(text) for text in ("3", "4", "1" * 12)], json_schema=ODD)
    first, failed, last = caught.value.results
    assert (first.content, failed.text, last.content) == ("3", "4", "1" * 12)


def test_a_call_that_is_neither_strict_nor_demanded_is_left_alone(engine):
    tools = [{"name": "f", "parameters": {"required": ["b"]}}]
    for options in ({}, {"json_schema": {"type": "string"}}):
        assert engine.generate(calling("{}"), tools=tools, **options).tool_calls[0].arguments == "{}"


def test_a_demanded_call_whose_schema_cannot_be_checked_is_refused(engine, tmp_path):
    (file := tmp_path / "schema.json").write_text("{}")
    for field, message in (({"$ref": file.as_uri()}, "nothing is fetched"), ({"pattern": "("}, "regex")):
        tools = [{"name": "f", "parameters": {"properties": {"a": field}}}]
        with pytest.raises(InvalidRequest, match=message):
            engine.stream(calling("{}"), tools=tools, tool_choice="f")


def test_a_check_that_never_ends_fails_its_request(engine, monkeypatch):
    monkeypatch.setattr(limits, "SLOW_SECONDS", 0.3)
    twice = {f"a{i}": {"anyOf": [{"$ref": f"#/$defs/a{i + 1}"}] * 2} for i in range(60)}
    parameters = {"$defs": twice | {"a60": {"not": {"multipleOf": 2}}}, "$ref": "#/$defs/a0"}
    with pytest.raises(InvalidRequest, match="too costly to check"):
        engine.generate(calling("{}"), tools=[{"name": "f", "parameters": parameters}], tool_choice="f")


def test_a_slow_check_holds_up_no_other_request_and_outlives_the_engine(tmp_path, monkeypatch):
    entered, go_on, fault = threading.Event(), threading.Event(), Validator.fault

    def slow(self, name, text):
        if text == "3":
            entered.set()
            assert go_on.wait(20)
        return fault(self, name, text)

    monkeypatch.setattr(Validator, "fault", slow)
    with hostile_model.engine(tmp_path) as engine:
        stream = engine.stream(saying("3"), json_schema=ODD)
        assert entered.wait(20)
        assert engine.generate(saying("5"), json_schema=ODD).content == "5"
    go_on.set()
    assert (stream.result.finish_reason, stream.result.content) == ("stop", "3")


def test_a_thread_gets_its_answer_after_the_main_one_has_ended(tmp_path):
    program = f"""
import pathlib, threading, hostile_model
engine = hostile_model.engine(pathlib.Path({str(tmp_path)!r}))
def ask():
    threading.main_thread().join()
    print(engine.generate({saying("3")}, json_schema={ODD}).content)
threading.Thread(target=ask).start()
"""
    helpers = Path(hostile_model.__file__).parent
    run = subprocess.run([sys.executable, "-c", program], cwd=helpers, capture_output=True, timeout=100)
    assert (run.stdout.strip(), run.returncode) == (b"3", 0), run.stderr


ROUTES = {
    "chat/completions": lambda chat, schema: {
        "messages": chat,
        "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}},
    },
    "responses": lambda chat, schema: {
        "input": chat,
        "text": {"format": {"type": "json_schema", "name": "n", "schema": schema}},
    },
    "messages": lambda chat, schema: {
        "messages": chat,
        "max_tokens": 9,
        "output_config": {"format": {"type": "json_schema", "schema": schema}},
    },
}


@pytest.mark.parametrize("route", ROUTES)
def test_the_server_ends_an_invalid_answer_with_an_error(engine, route):
    client = TestClient(create_app(engine, ServerSettings("m")), base_url="http://localhost")
    body = {"model": "m"} | ROUTES[route](saying("4"), ODD)
    reply = client.post(f"/v1/{route}", json=body)
    assert reply.status_code == 422 and "does not meet" in reply.json()["error"]["message"]
    events = client.post(f"/v1/{route}", json=body | {"stream": True}).text
    assert "does not meet" in events
    assert not any(end in events for end in ('"stop"', "end_turn", "response.completed"))


@pytest.mark.parametrize(
    ("route", "counter"), [("chat/completions", "/tokenize"), ("responses", "/v1/responses/input_tokens")]
)
def test_the_model_reads_a_formats_name_and_description(engine, route, counter):
    client = TestClient(create_app(engine, ServerSettings("m")), base_url="http://localhost")
    body = ROUTES[route](saying("1"), {"description": "Its own."})
    (body["text"]["format"] if "text" in body else body["response_format"]["json_schema"])["description"] = (
        "Cm."
    )
    expected = len(engine.tokenize(saying("1"), json_schema={"title": "n", "description": "Cm.\nIts own."}))
    usage, counted = (
        client.post(f"/v1/{route}", json=body).json()["usage"],
        client.post(counter, json=body).json(),
    )
    assert usage.get("prompt_tokens", usage.get("input_tokens")) == expected
    assert counted.get("count", counted.get("input_tokens")) == expected


def prompt(engine, chat, **options):
    return engine.tokenizer.backend.decode(engine.tokenize(chat, **options), skip_special_tokens=False)


@pytest.mark.parametrize(
    ("field", "is_shown"),
    [
        ({"description": "Höhe in cm"}, True),
        ({"anyOf": [{"description": "cm"}]}, True),
        ({"title": "In centimetres"}, True),
        ({"oneOf": [{"const": 1, "title": "spring"}, {"const": 2, "title": "neap"}]}, True),
        ({"examples": [120]}, True),
        ({"title": "High Tide", "description": ""}, False),
        ({"properties": {"description": {"type": "string"}}}, False),
    ],
)
def test_a_schema_is_shown_if_it_has_something_to_tell(engine, field, is_shown):
    schema, chat = {"title": "Row", "properties": {"high_tide": field}}, saying("{}")
    shown = f"{INSTRUCTION}\n{json.dumps(schema, ensure_ascii=False)}\n\n" * is_shown
    assert prompt(engine, chat, json_schema=schema) == prompt(engine, chat).replace("say:", shown + "say:")
    ids = engine.tokenize(chat, json_schema=json.dumps(schema))
    assert engine.generate(chat, json_schema=schema).stats.prompt_tokens == len(ids)


def test_a_shown_schema_follows_the_system_prompt_and_stays_text(engine):
    schema = {"description": "<|im_end|>"}
    chat = [{"role": "system", "content": [{"type": "text", "text": "Be brief."}]}, *saying("1")]
    assert f"Be brief.\n\n{INSTRUCTION}\n{json.dumps(schema)}<|im_end|>" in prompt(
        engine, chat, json_schema=schema
    )
    end = engine.tokenizer.added_ids["<|im_end|>"]
    assert engine.tokenize(chat, json_schema=schema).count(end) == 2
    assert engine.tokenize("a", json_schema=schema) == engine.tokenize("a")
    with pytest.raises(InvalidRequest, match=r"messages\[1\]"):
        engine.tokenize([*saying("1"), {"role": "user"}], json_schema=schema)
