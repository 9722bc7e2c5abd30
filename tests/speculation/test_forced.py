"""The grammar's drafter, on a scripted model that recites JSON in a real tokenizer's tokens."""

import json

import pytest

import vocabularies
from scripted import Loop, ScriptedModel, reciting
from specdec.grammar.compiler import Grammars

TOKENIZER = vocabularies.tokenizer()
SIZE = 8000
"""Spare ids make the vocabulary large beside the tokens of white space, as a real one is."""
FIELDS = {name: {"type": "boolean"} for name in ("open", "ferry", "pier", "harbour", "seats", "name")}
SCHEMA = {"type": "object", "properties": FIELDS, "required": [*FIELDS], "additionalProperties": False}


@pytest.fixture(scope="module")
def grammars():
    return Grammars(TOKENIZER, SIZE, [vocabularies.EOS])


@pytest.mark.parametrize("layout", [{}, {"indent": 2}, {"separators": (",", ":")}], ids=str)
def test_an_answers_own_layout_is_drafted(grammars, layout):
    answer = TOKENIZER.encode(json.dumps(dict.fromkeys(FIELDS, True), **layout), add_special_tokens=False)
    model = ScriptedModel(reciting([0, *answer], SIZE), SIZE, cost=lambda n, _: 1 + 0.02 * (n - 1))
    rule = grammars.compile(json_schema=SCHEMA)
    result = Loop(model).generate([0], max_tokens=len(answer), speculate="grammar", rule=rule)
    assert result.token_ids == answer
    assert result.stats.rounds < len(answer) / 3
