"""What a schema's grammar allows. The judges are the jsonschema library and pydantic."""

import contextlib
import copy
import datetime
import decimal
import ipaddress
import json
import random
import re
import uuid
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

import vocabularies
from specdec.errors import InvalidRequest
from specdec.grammar import compiler as compiler_module
from specdec.grammar import worker as grammar_worker
from specdec.grammar.compiler import Grammars
from specdec.grammar.json_schema import prepare_schema
from specdec.grammar.json_schema.guidance import MAX_INDENT
from specdec.grammar.json_schema.mask_filter import MaskFilter, TokenSets
from specdec.grammar.json_schema.scan import Scan
from tools.checks.schema_suite import END, allows, byte_tokenizer

TOKENIZER = byte_tokenizer()


class InProcess:
    """A worker with no process, and so with no limits."""

    def __init__(self, matcher):
        self.matcher = matcher

    def call(self, method, *arguments, seconds):
        return getattr(self.matcher, method)(*arguments), 0.0

    def fork(self):
        other = copy.copy(self.matcher)
        other._filter = copy.copy(other._filter)
        if hasattr(other, "_start"):
            other.restart(list(other._tokens))
        return InProcess(other)

    def alive(self):
        return True


@pytest.fixture(scope="module")
def compiler():
    """In this process, which is many times quicker for thousands of masks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler_module, "start_worker", lambda: InProcess(grammar_worker.Matcher()))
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


def test_a_string_may_escape_any_character(compiler):
    grammar = compiler.compile(json_schema={"type": "array", "items": {"type": "string", "maxLength": 3}})
    assert takes(grammar, json.dumps(["Mü😀", "a"]))
    assert not takes(grammar, json.dumps(["Mü😀a"])) and not takes(grammar, r'["\ud83d"]')
    for schema in ({}, {"properties": {"ü": {}}}):
        grammar = compiler.compile(json_schema=schema)
        assert takes(grammar, r'{"\u00e4": 1}') and not takes(grammar, r'{"ü": 1, "\u00fc": 2}')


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


NUMBER, LONG = {"type": "number"}, 1234567890123456789
NAMED = {"properties": {"größe": INTEGER}}
TEXTS = {
    "long integer": (INTEGER | {"enum": [LONG, 12]}, [LONG, 12], [LONG - 21, LONG + 1]),
    "longer integer": ({"items": {"enum": [2**64 - 1, -(10**30)]}}, [[2**64 - 1, -(10**30)]], [[2**64]]),
    "long alone": ({"const": 2**64 - 1}, [2**64 - 1], [2**64, (2**64 - 1) // 10]),
    "long within": ({"const": {"a": [LONG]}}, [{"a": [LONG]}], [{"a": [LONG - 21]}, {"a": []}]),
    "long or any": ({"anyOf": [{"const": LONG}, INTEGER]}, [LONG, 5], ['"a"']),
    "long fraction": ({"items": {"const": 0.1 + 0.2}}, [[0.1 + 0.2]], [[0.3], "[0.30000000000000005]"]),
    "long bound": (INTEGER | {"minimum": SAFE + 2, "maximum": SAFE + 4}, [SAFE + 2], [SAFE + 1, SAFE + 5]),
    "not long": (INTEGER | {"not": {"const": SAFE + 2}}, [SAFE + 9, 0], [SAFE + 2]),
    "above zero": (NUMBER | {"exclusiveMinimum": 0, "maximum": 0.5}, ["0.001", 0.5], [0, "0.0"]),
    "below zero": (NUMBER | {"minimum": -0.5, "exclusiveMaximum": 0}, [-0.5], ["-0", "-0.0", 0]),
    "above one": (
        {"allOf": [{"exclusiveMinimum": 1}, {"maximum": 1.5}]},
        [1.1],
        [1, "1.00000000000000000001"],
    ),
    "short spelling": (NUMBER | {"minimum": -0.125, "maximum": 0.25}, [0.2, -0.1, -0.12], [0.3, -0.13]),
    "no quote": (STRING | {"pattern": '^[^"]+$'}, [r'"a\\\n"'], [r'"a\""']),
    "no backslash": (STRING | {"pattern": r"^[^/\\]+$"}, [r'"a\""'], [r'"a\\"', '"/"']),
    "no quote in a name": ({"propertyNames": {"pattern": '^[^"]+$'}}, [{"a": 1}], [{'"': 1}]),
    "not a quote": (STRING | {"not": {"const": '"'}}, ['"a"', r'"\"a"'], [r'"\""']),
    "time": (STRING | {"format": "time"}, ['"23:59:59.5+01:00"'], ['"12:00:60Z"']),
    "date-time": ({"format": "date-time"}, ['"2000-02-29T00:00:00Z"'], ['"1900-02-29T00:00:00Z"']),
    "date as a name": ({"propertyNames": {"format": "date"}}, [{"2024-02-29": 1}], [{"2024-04-31": 1}]),
    "host name": ({"format": "hostname"}, ['"a-b.abc--d.org"'], ['"xn--a.org"']),
    "email": ({"format": "email"}, ['"a.b@c.org"'], [f'"{"a" * 65}@c.org"']),
    "repeated name": ({}, ['{"a":{"a":1},"ab":[{"a":1}]}'], ['{"a":1,"b":2,"a":3}', '[{"":1,"":2}]']),
    "counted name": ({"minProperties": 2}, ['{"a":1,"b":2}'], [r'{"\n":1,"\u000a":2}']),
    "escaped name": (NAMED, ['{"größe":1}', r'{"gr\u00f6b":"a"}'], [r'{"gr\u00f6\u00dfe":"a"}']),
    "escaped pattern": ({"patternProperties": {"^a": INTEGER}}, ['{"a":1,"b":""}'], [r'{"\u0061":""}']),
    "any white space": (
        {"x-guidance": {"whitespace_pattern": r"\s*"}},
        ["[ \n\n 1]"],
        ["[\x0b1]", "[\xa01]"],
    ),
    "separators": (
        {"x-guidance": {"item_separator": r", {1,2}", "key_separator": r":\s?"}},
        ["[1, 2]"],
        ["[1,2]"],
    ),
}


@pytest.mark.parametrize("name", TEXTS)
def test_what_llguidance_alone_gets_wrong(compiler, name):
    """A string here is the JSON text itself."""
    schema, good, bad = TEXTS[name]
    grammar = compiler.compile(json_schema=schema)
    for value in (*good, *bad):
        assert takes(grammar, value if isinstance(value, str) else json.dumps(value)) == (value in good), (
            value
        )


def test_a_date_is_one_of_the_calendar():
    pattern = re.compile(prepare_schema({"format": "date"})["pattern"])
    for year in (0, 1, 4, 100, 400, 1900, 1996, 2000, 2023, 2024, 2100, 9999):
        for month, day in np.ndindex(14, 33):
            text, date = f"{year:04}-{month:02}-{day:02}", None
            with contextlib.suppress(ValueError):
                date = datetime.date.fromisoformat(text)
            assert bool(pattern.match(text)) == (date is not None), text


@pytest.mark.parametrize(
    ("pattern", "matching", "others"),
    [
        (".", 'a"\\é', "\n\r\u2028"),
        ("(?s:.)", "a\n", ""),
        (r"\s", " \t\xa0\ufeff", 'a\x85"'),
        (r"\S", 'a\x85"', " \ufeff"),
        (r"[^\s\d\"]", "a\\٣", ' 1"'),
        (r"[\x00-\x1f]", "\x01\n", '"\\'),
        (r"\P{P}", "a\n", '"\\'),
        (r"[\w-.]", "a-.", ",/é"),
        (r"[a&&b~~[]", "a&b~[", "c"),
        (r"[+--]", "+,-", "."),
        (r"[\b\cJ\u00e9\ud83d\ude00]", "\b\né😀", "bc"),
        (r"\<|\/", "</", "a"),
        ("[^]", "a\n]", ""),
        ("[^]a]", "b", "a]"),
        ("[[:alpha:]]", "a", "[:"),
        ("[a-c&&[^b]]", "ac", "b&"),
    ],
)
def test_grammar_and_validator_read_a_pattern_alike(compiler, pattern, matching, others):
    schema = STRING | {"pattern": f"^(?:{pattern})$"}
    grammar, validator = compiler.compile(json_schema=schema), compiler.validator({"s": schema})
    for character in matching + others:
        text = json.dumps(character, ensure_ascii=False)
        assert takes(grammar, text) == (not validator.fault("s", text)) == (character in matching), text


def check_bounds(compiler, seed):
    """Numbers at and about two random bounds, judged in fractions. Returns how many are allowed."""
    chance = random.Random(seed)
    centre = chance.choice([0, 0, 1, 0.1, 0.25, 1 / 3, 1e-9, 99, 10**14, SAFE + 2, 10**17 + 1, 1.5e17])
    ends = [centre, centre + chance.choice([0.5, 0.001, 1, 3, 2000])]
    low, high = sorted(end * sign for sign in [chance.choice([1, -1])] for end in ends)
    names = chance.choice(["minimum", "exclusiveMinimum"]), chance.choice(["maximum", "exclusiveMaximum"])
    schema = {"type": chance.choice(["number", "integer"]), names[0]: low, names[1]: high}
    try:
        grammar = compiler.compile(json_schema=schema)
    except InvalidRequest:
        return 0
    steps = [decimal.Decimal(step) for step in ("0", "0.0", "1", "2", "0.0001", "1e-15", "1e-17", "1e-24")]
    add = decimal.Context(60).add
    texts = {
        f"{add(decimal.Decimal(str(e)), s * step):f}" for e in (low, high) for step in steps for s in (1, -1)
    }
    allowed = [
        text for text in sorted({*texts, *(t.partition(".")[0] for t in texts)}) if takes(grammar, text)
    ]
    for text in allowed:
        value, least, most = Fraction(text), Fraction(str(low)), Fraction(str(high))
        assert (
            least < value < most
            or (value, names[0]) == (least, "minimum")
            or (value, names[1]) == (most, "maximum")
        ), (schema, text)
    return len(allowed)


def test_no_number_gets_past_a_bound(compiler):
    assert sum(check_bounds(compiler, seed) for seed in range(60)) > 150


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
        ({"multipleOf": 0}, "multipleOf"),
        ({"x-guidance": {"whitespace_pattern": "[ -~]*"}}, "x-guidance"),
        ({"x-guidance": {"item_separator": ",?"}}, "x-guidance"),
        ({"x-guidance": {"key_separator": "="}}, "x-guidance"),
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


@pytest.mark.parametrize(
    ("one", "other", "are_equal"),
    [
        ('"a/"', r'"\u0061\/"', True),
        (r'"\ud83d\ude00"', '"😀"', True),
        (r'"\\u0061"', '"a"', False),
        ('[1, {"a": [], "b": null}]', '[1.0,{"b":null,"a":[]}]', True),
        ("[[1], 2]", "[[1, 2]]", False),
        ('{"a": 1}', '[["a", 1]]', False),
        ('{"a": 1}', '{"b": 1}', False),
        ("[]", "{}", False),
        ("true", "1", False),
        ("true", '"true"', False),
        (str(LONG), str(LONG + 1), False),
    ],
)
def test_items_are_compared_as_values(one, other, are_equal):
    start = Scan.start(prepare_schema({"uniqueItems": True}, whole_answer=True))
    assert (start.after(f"[{one}, 0, {other}]".encode()) is None) == are_equal


def test_a_scan_keeps_no_text_but_the_value_under_way():
    scan = Scan.start(prepare_schema({})).after(b'[{"a": "bc"}, [1], "de')
    assert (scan.begun, scan.inner.members) == (b'"de', ())


@pytest.mark.parametrize(
    "text",
    [
        r'{"":"a","\n":1,"ab":[1,2],"a\n":{"n":1,"b":"a"},"a":1234567890123456789,"b":1,"\u0061',
        r'{"b":["a","a\n",12,["a"],{"b":"a"},"a\u000ab","a\nba",["ab"],{"b":"an"},123,[1],[12]],"a":1',
    ],
    ids=["names", "items"],
)
def test_only_tokens_that_break_no_rule_are_left_unscanned(compiler, text):
    """The quick choice of suspects agrees with a scan of every token, on tokens that span much JSON."""
    pieces = [*'{}[]",:\\/ u0123456789anb', '"a"', '":', '","a":', 'a":', '{"a":1,"a"', r"\u0061", '":[1,1]']
    pieces += ["[1,1,", '":12,', r'\n"', '"":', ',"', "u00", '"]', '"}', 'a"', 'n"', '/"', r'\/"', "2]"]
    pieces += ['b",12,']
    syntax = compiler.compile(grammar='start: %json {"properties": {"z": {}}}')

    def continues(length, piece):
        syntax.rewind(length)
        for token in TOKENIZER.encode(piece, add_special_tokens=False):
            if not syntax.allows(token):
                return False
            syntax.advance(token)
        return True

    masks = []
    for length, character in enumerate(text):
        masks.append([token for token, piece in enumerate(pieces) if continues(length, piece)])
        assert continues(length, character)
    schemas = [{}, NAMED | {"patternProperties": {"^b": {}}}, {"properties": {"a": {}}}]
    schemas += [{"additionalProperties": rule} for rule in ({"uniqueItems": True}, {"enum": [LONG, 1]})]
    sets, forbidden = TokenSets(len(pieces), lambda token: pieces[token].encode()), 0
    for prepared in (prepare_schema(schema, whole_answer=True) for schema in schemas):
        mask_filter = MaskFilter(json.dumps(prepared), sets)
        for length, mask in enumerate(masks):
            if (scan := Scan.start(prepared).after(text[:length].encode())) is None:
                break
            right = [token for token in mask if scan.after(pieces[token].encode())]
            mask_filter.move(max(length - 1, 0), [*map(pieces.index, text[:length])])
            left, _ = mask_filter.apply(sum(1 << token for token in mask), may_end=False)
            assert left == sum(1 << token for token in right), (prepared, text[:length])
            forbidden += len(mask) - len(right)
    assert forbidden > 100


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
