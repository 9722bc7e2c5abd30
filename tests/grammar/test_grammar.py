import json
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest

import vocabularies
from specdec.errors import InvalidRequest
from specdec.grammar import compiler as compiler_module
from specdec.grammar.compiler import Grammars
from specdec.grammar.pool import PooledWorker
from specdec.grammar.process import ForkingProcess

PADDED = 450
ENDS = [vocabularies.EOS, 0]
GAP = r"( |\r?\n[ \t]{0,64})?"
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "open": {"type": "boolean"}},
    "required": ["name", "open"],
    "additionalProperties": False,
}


@cache
def grammars(family="byte-level"):
    return Grammars(vocabularies.tokenizer(family), PADDED, ENDS)


def walk(grammar, rng):
    """Random allowed tokens, the last an end token."""
    tokens = []
    while not tokens or tokens[-1] not in ENDS:
        tokens.append(rng.choice(np.flatnonzero(grammar.mask()).tolist()))
        grammar.advance(tokens[-1])
    return tokens


def spelled(tokens, family="byte-level"):
    return b"".join(map(vocabularies.tokenizer(family).token_bytes, tokens[:-1])).decode()


@pytest.mark.parametrize("family", vocabularies.FAMILIES)
def test_any_allowed_path_is_json_of_the_schema(family):
    compiler = grammars(family)
    for seed in range(20):
        text = spelled(walk(compiler.compile(json_schema=SCHEMA), random.Random(seed)), family)
        assert re.fullmatch(r'\{~"name"~:~".*"~,~"open"~:~(true|false)~\}'.replace("~", GAP), text, re.DOTALL)
        assert len(json.loads(text)["name"]) <= 6


@pytest.mark.parametrize(
    "rule",
    [
        {"regex": "[0-9]{2}(a|b)"},
        {"grammar": 'start: /[0-9]{2}/ ("a" | "b")'},
        {"grammar": 'root ::= [0-9] [0-9] ("a" | "b")'},
    ],
    ids=["regex", "lark", "gbnf"],
)
def test_other_notations(rule):
    assert re.fullmatch("[0-9]{2}[ab]", spelled(walk(grammars().compile(**rule), random.Random(0))))


@pytest.mark.parametrize("rule", [{"json_schema": json.dumps(SCHEMA)}, {"regex": "(ferry|pier ){1,4}[0-9]*"}])
def test_rewinding_leaves_no_trace_even_over_end_tokens(rule):
    compiler, rng = grammars(), random.Random(1)
    grammar, kept = compiler.compile(**rule), []
    for _ in range(40):
        tokens = kept + walk(grammar, rng)
        grammar.advance(ENDS[1])
        assert np.flatnonzero(grammar.mask()).tolist() == sorted(ENDS)
        kept = tokens[: rng.randrange(len(tokens))]
        grammar.rewind(len(kept))
        fresh = compiler.compile(**rule)
        for token in kept:
            fresh.advance(token)
        assert np.array_equal(grammar.mask(), fresh.mask())
        assert np.array_equal(grammar._compute_mask(), fresh.mask())


def follow(grammar, text):
    for token in vocabularies.tokenizer().encode(text, add_special_tokens=False):
        grammar.advance(token)
    return grammar


@pytest.mark.parametrize(
    ("rule", "draft", "text"),
    [
        ('start: "1" X "e" | "2" X "a"\nX: /[A-Zh]+/', "1Q", "2Q"),  # only the first allows the token "he"
        ('start: "1" x "e" | "2" x "a"\nx[stop=";"]: /[A-Z]+/', "1Q", "2Q;"),
    ],
    ids=["same-lexeme", "stop"],
)
def test_the_mask_after_a_rewind_is_that_of_the_new_text(rule, draft, text):
    grammar, fresh = grammars().compile(grammar=rule), follow(grammars().compile(grammar=rule), text)
    assert not np.array_equal(follow(grammar, draft).mask(), fresh.mask())
    grammar.rewind(0)
    assert np.array_equal(follow(grammar, text).mask(), fresh.mask())


@pytest.mark.parametrize("attribute", ["", '[stop=";"]'], ids=["rollback", "replay"])
def test_rewinds_to_any_length_match_a_fresh_grammar(attribute):
    rule = f'start: ("1" x "e" | "2" x "a")+\nx{attribute}: /[A-Ch]+/'
    grammar, tokens, rng = grammars().compile(grammar=rule), [], random.Random(2)
    for _ in range(40):
        for _ in range(5):
            tokens.append(rng.choice([t for t in np.flatnonzero(grammar.mask()).tolist() if t not in ENDS]))
            grammar.advance(tokens[-1])
        fresh = grammars().compile(grammar=rule)
        for token in tokens:
            fresh.advance(token)
        assert np.array_equal(grammar.mask(), fresh.mask())
        del tokens[max(len(tokens) - rng.randrange(8), 0) :]
        grammar.rewind(len(tokens))


@pytest.mark.skipif(sys.platform == "win32", reason="it compares with forks")
def test_a_pool_of_processes_gives_what_forks_give(monkeypatch):
    expected = walk(grammars().compile(json_schema=SCHEMA), random.Random(0))
    monkeypatch.setattr(compiler_module, "start_worker", lambda: PooledWorker(ForkingProcess.start))
    compiler = Grammars(vocabularies.tokenizer(), PADDED, ENDS)
    for grammar in [compiler.compile(json_schema=SCHEMA) for _ in range(2)]:
        assert walk(grammar, random.Random(0)) == expected


def test_forced_tokens_and_allows_agree_with_the_mask():
    grammar, forced = grammars().compile(regex="The harbour (opens|sells)"), []
    while (token := grammar.forced()) is not None:
        assert [other for other in range(-1, PADDED + 1) if grammar.allows(other)] == [token]
        grammar.advance(token)
        forced.append(token)
    assert vocabularies.tokenizer().decode(forced) == "The harbour"


def test_spare_ids_and_special_tokens_are_never_allowed():
    mask = grammars().compile(regex="(?s).+").mask()
    assert mask.shape == (PADDED,) and mask.sum() > 200
    assert not mask[vocabularies.tokenizer().vocab_size :].any() and not mask[:3].any()


def nested(depth):
    return json.loads('{"type": "array", "items": ' * depth + "{}" + "}" * depth)


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        ({"json_schema": "{"}, "json_schema cannot be used"),
        ({"json_schema": {"type": "thing"}}, "thing"),
        ({"json_schema": {"const": {1, 2}}}, "not JSON serializable"),
        ({"json_schema": {"$ref": "other.json"}}, "json_schema cannot be used"),
        ({"json_schema": {"contains": {"const": 1}, "maxContains": 2}}, "maxContains"),
        ({"json_schema": nested(64)}, "more than 64 deep"),
        ({"json_schema": "[" * 90_000}, "json_schema cannot be used"),
        ({"json_schema": {"description": "a" * 100_000}}, "limit is 100000"),
        ({"regex": "("}, "regex cannot be used"),
        ({"regex": "\ud800"}, "regex cannot be used"),
        ({"regex": "(" * 5000 + ")" * 5000}, "regex cannot be used"),
        ({"grammar": "start: " + "(" * 20_000 + '"a"' + ")" * 20_000}, "grammar cannot be used"),
        ({"grammar": "start: missing"}, "missing"),
        ({}, "exactly one"),
    ],
    ids=lambda value: ascii(value)[:50],
)
def test_a_bad_rule_is_refused_in_one_line(rule, reason):
    with pytest.raises(InvalidRequest, match=reason) as caught:
        grammars().compile(**rule)
    assert "\n" not in str(caught.value)


def test_a_schema_at_the_nesting_limit_compiles():
    assert grammars().compile(json_schema=nested(63)).mask().any()


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(InvalidRequest, match=r"extra `json` with: .* install .*llguidance"):
        grammars().compile(regex="a")


def test_threads_compile_at_once():
    compiler = grammars()
    with ThreadPoolExecutor(8) as pool:
        texts = pool.map(
            lambda n: spelled(walk(compiler.compile(regex=f"a{n}"), random.Random(n))), range(32)
        )
    assert list(texts) == [f"a{n}" for n in range(32)]


def test_a_walk_along_tokens_that_were_taken_back_finds_their_masks_and_another_walk_does_not():
    grammar, fresh = (grammars().compile(json_schema=SCHEMA) for _ in range(2))
    rng, tokens, masks = random.Random(0), [], []
    for _ in range(8):
        tokens.append(rng.choice(np.flatnonzero(grammar.mask()).tolist()))
        grammar.advance(tokens[-1])
        masks.append(grammar.mask())
    grammar.rewind(5)
    grammar.rewind(0)
    grammar.advance(tokens[0] + 1)  # another branch of a tree
    grammar.rewind(0)
    for token, mask in zip(tokens, masks, strict=True):
        grammar.advance(token)
        assert grammar.mask() is mask
    grammar.rewind(0)
    for _ in range(8):
        token = rng.choice(np.flatnonzero(fresh.mask()).tolist())
        grammar.advance(token), fresh.advance(token)
        assert (grammar.mask() == fresh.mask()).all()
