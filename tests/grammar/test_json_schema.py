"""What a schema's grammar allows. The judges are the jsonschema library and pydantic."""

import contextlib
import datetime
import decimal
import ipaddress
import json
import random
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

import vocabularies
from schema_suite import END, allows, byte_tokenizer
from specdec.errors import InvalidRequest
from specdec.grammar import compiler as compiler_module
from specdec.grammar import process as grammar_process
from specdec.grammar import worker as grammar_worker
from specdec.grammar.compiler import Grammars
from specdec.grammar.json_schema import MAX_INDENT, prepare_schema

TOKENIZER = byte_tokenizer()


@pytest.fixture(scope="module")
def compiler():
    """In this process, which is many times quicker for thousands of masks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            compiler_module, "start_worker", lambda: grammar_process._InProcess(grammar_worker.Matcher())
        )
        yield Grammars(TOKENIZER, END + 1, [END])


def takes(grammar, text):
    return allows(grammar, TOKENIZER.encode(text, add_special_tokens=False))


def test_white_space_is_the_models_choice_within_a_bound(compiler):
    grammar, value = compiler.compile(json_schema={"type": "object"}), {"a": [1, {"b": None}], "c": "d"}
    for style in ({}, {"separators": (",", ":")}, {"indent": 2}, {"indent": 4}, {"indent": "\t"}):
        assert takes(grammar, json.dumps(value, **style))
    assert takes(grammar, '{\r\n"a":\n' + " " * MAX_INDENT + "1}")
    for gap in ("\n" + " " * (MAX_INDENT + 1), "\n\n", "  ", " \n"):
        for text in ('{_"a":1}', '{"a"_:1}', '{"a":_1}', '{"a":1_}', '{"a":1,_"b":2}', '{"a":[_]}'):
            assert not takes(grammar, text.replace("_", gap)), (text, gap)
    assert not takes(grammar, "{} ")


def test_a_schema_may_ask_for_compact_json(compiler):
    grammar = compiler.compile(json_schema={"type": "object", "x-guidance": {"whitespace_flexible": False}})
    assert takes(grammar, '{"a":1}') and not takes(grammar, '{"a": 1}')


def test_a_prepared_schema_serves_in_lark(compiler):
    prepared = prepare_schema({"type": "object", "propertyNames": {"enum": ["a"]}})
    grammar = compiler.compile(grammar=f'start: "f(" args ")"\nargs: %json {json.dumps(prepared)}')
    assert takes(grammar, 'f({"a": 1})') and not takes(grammar, 'f({"b": 1})')
    with pytest.raises(InvalidRequest, match="uniqueItems"):
        prepare_schema({"uniqueItems": True})


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    kittens: list["Cat"] = []


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


PYDANTIC = [
    (Path, "/tmp/a", 1),
    (set[str], ["a", "ab"], ["a", "b", "a"]),
    (frozenset[tuple[int, int]], [[1, 2], [2, 1]], [[1, 2], [1, 2]]),
    (dict[Literal["a", "b"], int], {"b": 1}, {"c": 1}),
    (dict[uuid.UUID, int], {str(uuid.UUID(int=5)): 1}, {"c": 1}),
    (dict[Annotated[str, pydantic.Field(min_length=2)], int], {"ab": 1}, {"a": 1}),
    (dict[Annotated[str, pydantic.Field(pattern="^x")], int], {"xa": 1}, {"xa": "b"}),
    (dict[datetime.datetime, int], {"2024-02-03T04:05:06Z": 1}, {"2024-02-03T04:05:06Z": "a"}),
    (Annotated[dict[str, int], pydantic.Field(min_length=1, max_length=2)], {"a": 1}, {}),
    (decimal.Decimal, "-1.50", None),
    (Annotated[decimal.Decimal, pydantic.Field(max_digits=5, decimal_places=2)], "123.45", None),
    (datetime.timedelta, "P3DT4H", "3 days"),
    (datetime.date, "2024-02-03", "2024-13-03"),
    (pydantic.UUID4, str(uuid.UUID(int=5, version=4)), str(uuid.UUID(int=5, version=1))),
    (pydantic.HttpUrl, "https://example.org/a", "no url"),
    (pydantic.IPvAnyAddress, "::1", "1.2.3"),
    (ipaddress.IPv4Network, "10.0.0.0/8", "10.0.0.0/33"),
    (pydantic.Base64Bytes, "YQ==", "Y"),
    (pydantic.SecretStr, "a", 1),
    (pydantic.Json[list[int]], "[1]", [1]),
    (bytes, "a", None),
    (Annotated[float, pydantic.Field(gt=0, le=1e300)], 0.5, 0),
    (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], {"kind": "dog"}, {"kind": "fox"}),
    (Cat | None, {"kind": "cat", "kittens": [{"kind": "cat"}]}, {"kind": "cat", "kittens": [1]}),
]


@pytest.mark.parametrize(("kind", "good", "bad"), PYDANTIC, ids=lambda value: ascii(value)[:40])
def test_what_pydantic_writes(compiler, kind, good, bad):
    model = pydantic.create_model("Row", value=(kind, ...))
    grammar = compiler.compile(json_schema=model.model_json_schema())
    model.model_validate_json(text := json.dumps({"value": good}))
    assert takes(grammar, text) and not takes(grammar, json.dumps({"value": bad}))


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
SAFE = 2**53 - 1
OTHERS = {
    "record": ({"propertyNames": STRING, "additionalProperties": INTEGER}, {"a": 1}, {"a": "b"}),
    "safe integer": (INTEGER | {"minimum": -SAFE, "maximum": SAFE}, -SAFE, SAFE + 1),
    "look-ahead": (STRING | {"pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@x$"}, "a.b@x", "a..b@x"),
    "decimal": (STRING | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, "-1.5", "-."),
    "positive look-ahead": (STRING | {"pattern": r"^(?=.{1,3}$)[a-z]+$"}, "abc", "abcd"),
    "unknown format": (STRING | {"format": "starts_with", "pattern": "^a"}, "ab", "ba"),
    "never": ({"anyOf": [{"not": {}}, STRING]}, "a", 1),
    "old tuple": ({"items": [STRING], "additionalItems": INTEGER}, ["a", 1], ["a", "b"]),
    "old bound": (INTEGER | {"minimum": 1, "exclusiveMinimum": True}, 2, 1),
    "pointer": ({"properties": {"a/b": STRING, "c": {"$ref": "#/properties/a~1b"}}}, {"c": "d"}, {"c": 1}),
    "anchor": ({"items": {"$ref": "#s"}, "$defs": {"a": STRING | {"$anchor": "s"}}}, ["a"], [1]),
    "keyword as a name": ({"properties": {"not": STRING, "$ref": INTEGER}}, {"not": "a"}, {"$ref": "a"}),
    "keyword as a value": ({"const": {"$ref": "x", "not": 1}}, {"$ref": "x", "not": 1}, {}),
    "oneOf": ({"oneOf": [{"minimum": 2}, {"maximum": 4}]}, 5, 3),
    "long oneOf": ({"oneOf": [{"const": n} for n in range(2000)]}, 1999, 2000),
    "not": (STRING | {"not": {"enum": ["ab", "c"]}}, "abc", "ab"),
    "if": ({"if": {"minimum": 5}, "then": {"maximum": 6}, "else": {"const": 1}}, 6, 2),
    "dependency": ({"dependentRequired": {"a": ["b"]}}, {"a": 1, "b": 2}, {"a": 1}),
    "contains": ({"contains": STRING}, [1, "a"], [1, 2]),
    "unevaluated": (
        {"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": False},
        {"a": 1},
        {"b": 1},
    ),
    "unique numbers": ({"uniqueItems": True}, [1, 12, True], [1, 1.0]),
    "unique objects": ({"uniqueItems": True}, [{"a": 1}, {"a": 2}], [{"a": 1, "b": 2}, {"b": 2, "a": 1}]),
    "long integers": ({"uniqueItems": True}, [SAFE + 1, SAFE + 2], [SAFE + 2, SAFE + 2]),
}


@pytest.mark.parametrize("name", OTHERS)
def test_what_zod_and_others_write(compiler, name):
    schema, good, bad = OTHERS[name]
    grammar = compiler.compile(json_schema=schema)
    assert takes(grammar, json.dumps(good)) and not takes(grammar, json.dumps(bad))


def doubling(depth):
    schema = {"minimum": 1}
    for _ in range(depth):
        schema = {"if": schema, "then": {"minimum": 2}, "else": {"maximum": 0}}
    return schema


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"minLength": -1}, "minLength"),
        ({"required": "a"}, "required"),
        ({"properties": {"a": {"$ref": "#/$defs/absent"}}}, r"\$ref\" at '#/properties/a"),
        ({"$ref": "other.json"}, r"\$ref"),
        ({"$anchor": "a", "$dynamicAnchor": ["b"], "minimum": "1"}, "minimum"),
        ({"contains": STRING, "minContains": 2}, "minContains"),
        ({"not": {"pattern": "a"}}, 'not" at .* "pattern'),
        ({"not": {"$ref": "#"}}, "not"),
        (STRING | {"pattern": r"(a)\1"}, "pattern"),
        ({"patternProperties": {"a": STRING, "ab": INTEGER}}, "patternProperties"),
        ({"oneOf": [INTEGER, {"minimum": 2}]}, "oneOf"),
        (INTEGER | {"minimum": 3, "maximum": 2}, "minimum"),
        ({"$ref": "#"}, r"\$ref"),
        ({"enum": []}, "enum"),
        (doubling(30), "if"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_names_the_keyword(compiler, schema, keyword):
    with pytest.raises(InvalidRequest, match=f'"{keyword}'):
        compiler.compile(json_schema=schema)


@pytest.mark.parametrize("items", [["pier", "pie", "ferry"], [1, 12, 2]])
def test_a_set_of_choices_never_comes_to_a_dead_end(items):
    """With tokens that span several items, and with rewinds."""
    tokenizer, chance = vocabularies.tokenizer(), random.Random(0)
    schema = {"type": "array", "items": {"enum": items}, "uniqueItems": True, "minItems": 3}
    grammar, tokens = Grammars(tokenizer, 380, [vocabularies.EOS]).compile(json_schema=schema), []
    for _ in range(12):
        while vocabularies.EOS not in tokens:
            tokens.append(chance.choice(np.flatnonzero(grammar.mask()).tolist()))
            grammar.advance(tokens[-1])
        assert sorted(json.loads(tokenizer.decode(tokens))) == sorted(items)
        del tokens[chance.randrange(len(tokens)) :]
        grammar.rewind(len(tokens))


SCALARS = [None, True, False, 0, 1, 2, -1, 1.5, "", "a", "b", "ab"]
NAMES = ["a", "b", "ab"]
KINDS = ["null", "boolean", "integer", "number", "string", "array", "object"]


def random_value(chance, depth=2):
    kind, size = chance.randrange(3 if depth else 1), chance.randrange(4)
    if kind == 1:
        return [random_value(chance, depth - 1) for _ in range(size)]
    if kind == 2:
        return {name: random_value(chance, depth - 1) for name in chance.sample(NAMES, size)}
    return chance.choice(SCALARS)


def random_schema(chance, depth) -> Any:
    def one():
        return chance.random() < 0.7 if chance.random() < 0.15 else random_schema(chance, depth - 1)

    def names():
        return chance.sample(NAMES, chance.randint(1, 2))

    counts = "minimum maximum exclusiveMinimum exclusiveMaximum minLength maxLength minItems maxItems"
    makers = {
        "type": lambda: chance.sample(KINDS, chance.randint(1, 3)),
        "enum": lambda: [random_value(chance, 0) for _ in range(3)],
        "const": lambda: random_value(chance, 1),
        "required": names,
        "pattern": lambda: chance.choice(["^a", "b$", "^(?=a).b"]),
        "uniqueItems": lambda: True,
        "dependentRequired": lambda: {chance.choice(NAMES): names()},
        **dict.fromkeys([*counts.split(), "minProperties", "maxProperties"], lambda: chance.randrange(3)),
    }
    if depth:
        single = (
            "not items contains additionalProperties propertyNames unevaluatedItems unevaluatedProperties"
        )
        makers |= dict.fromkeys([*single.split(), "if"], one)
        makers |= dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems"), lambda: [one(), one()])
        makers |= dict.fromkeys(("properties", "dependentSchemas"), lambda: {n: one() for n in names()})
        makers["patternProperties"] = lambda: {"^a": one()}
    keywords = [*makers, *(list(makers)[-15:] * 2 if depth else ["type"] * 4)]
    schema = {keyword: makers[keyword]() for keyword in chance.sample(keywords, chance.randint(1, 3))}
    return schema | ({"then": one(), "else": one()} if "if" in schema else {})


def random_text(grammar, chance):
    """A path through the grammar that keeps to a few characters, so that names and items collide."""
    liked = [*TOKENIZER.encode('""""ab012[]]]{}}}tfn,,:', add_special_tokens=False), END]
    tokens = []
    grammar.rewind(0)
    with contextlib.suppress(InvalidRequest):
        while len(tokens) < 40:
            mask = grammar.mask()
            token = chance.choice([t for t in liked if mask[t]] or np.flatnonzero(mask).tolist())
            if token == END:
                return TOKENIZER.decode(tokens)
            tokens.append(token)
            grammar.advance(token)
    return None


def allowed_values(compiler, seed):
    """A random schema, and values that its grammar allows: none if it is refused."""
    chance = random.Random(seed)
    schema = random_schema(chance, 2)
    try:
        grammar = compiler.compile(json_schema=schema)
    except InvalidRequest:
        return schema, []
    texts = [text for _ in range(15) if takes(grammar, text := json.dumps(random_value(chance)))]
    return schema, [*texts, *filter(None, (random_text(grammar, chance) for _ in range(10)))]


def test_no_invalid_value_gets_through_random_schemas(compiler):
    checked = 0
    for schema, texts in (allowed_values(compiler, seed) for seed in range(50)):
        validator = jsonschema.Draft202012Validator(schema)
        assert [text for text in texts if not validator.is_valid(json.loads(text))] == [], schema
        checked += len(texts)
    assert checked > 400
