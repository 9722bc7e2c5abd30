"""A token's alternatives are stored packed, and nothing that reads a result can tell."""

import copy
import json
import math
import pickle

import msgspec
import pydantic

from specdec import Result, Stats, TokenLogprobs
from specdec.cli.records import to_json, to_record

ENTRY = TokenLogprobs(7, -0.1, ((7, -0.1), (300_000, -1 / 3)))
RESULT = Result("a", [7], "stop", Stats(), logprobs=[ENTRY])


def test_a_result_survives_copies_and_serialisers():
    adapter = pydantic.TypeAdapter(Result)
    for twin in (
        copy.deepcopy(RESULT),
        pickle.loads(pickle.dumps(RESULT)),
        adapter.validate_json(adapter.dump_json(RESULT)),
        msgspec.json.decode(msgspec.json.encode(RESULT), type=Result),
    ):
        assert twin == RESULT and twin.logprobs[0].top == ((7, -0.1), (300_000, -1 / 3))
        assert hash(twin.logprobs[0]) == hash(ENTRY)
    assert TokenLogprobs(7, -0.1, ENTRY.top[:1]) != ENTRY


def test_the_commands_print_each_alternative_by_name():
    result = Result("a", [7], "stop", Stats(), logprobs=[TokenLogprobs(7, -0.1, ((8, -math.inf),))])
    printed = json.loads(to_json(to_record(result)))["logprobs"]
    assert printed == [{"token_id": 7, "logprob": -0.1, "top": [{"token_id": 8, "logprob": None}]}]
