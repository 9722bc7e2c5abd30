"""The limits on grammars, in this system's own processes, and in the pool that stands in for forks."""

import sys

import numpy as np
import pytest

import vocabularies
from specdec.errors import InvalidRequest
from specdec.grammar import compiler as compiler_module
from specdec.grammar import cursor, limits
from specdec.grammar.compiler import Grammars
from specdec.grammar.pool import PooledWorker
from specdec.grammar.process import Process, WorkerLost

RULES = "start: r0\n" + "".join(f"r{i}: r{i + 1}\n" for i in range(5000)) + 'r5000: "a"\n'
ENDLESS = 'start: /[0-9]/* ("aaaa" | "b" X Y)\nX: /b+/\nY: /b/'


@pytest.fixture(scope="module", params=["own"] if sys.platform == "win32" else ["own", "pool"])
def compiler(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "pool":
            start = compiler_module.start_worker
            patch.setattr(compiler_module, "start_worker", lambda: PooledWorker(start))
        yield Grammars(vocabularies.tokenizer(), 380, [vocabularies.EOS])


def token(character):
    return vocabularies.tokenizer().encode(character, add_special_tokens=False)[0]


def follow(grammar, text):
    for character in text:
        assert grammar.allows(token(character))
        grammar.advance(token(character))
    return grammar


@pytest.mark.parametrize("rule", [{"grammar": RULES}, {"regex": "a?" * 49_000}], ids=["stack", "time"])
def test_a_costly_rule_fails_alone(compiler, monkeypatch, rule):
    monkeypatch.setattr(limits, "SLOW_SECONDS", 0.5)
    neighbour = follow(compiler.compile(regex="[0-9]{2}x"), "1")
    with pytest.raises(InvalidRequest, match="too costly to compile"):
        compiler.compile(**rule)
    assert follow(neighbour, "2").forced() == token("x")


@pytest.mark.parametrize("checkpoint_seconds", [0, 0.1])
def test_an_endless_mask_is_stopped_and_a_rewind_undoes_it(compiler, monkeypatch, checkpoint_seconds):
    monkeypatch.setattr(cursor, "_CHECKPOINT_SECONDS", checkpoint_seconds)
    grammar = follow(compiler.compile(grammar=ENDLESS), "135b")
    with pytest.raises(InvalidRequest, match="too costly to follow"):
        grammar.mask()
    grammar.rewind(2)
    fresh = follow(compiler.compile(grammar=ENDLESS), "13")
    for character in "7aaaa":
        assert np.array_equal(follow(grammar, character).mask(), follow(fresh, character).mask())


def test_a_process_that_is_used_again_remembers_nothing(compiler):
    unique = {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True}
    for rule, text in [({"json_schema": unique}, "[1,2]"), ({"regex": r"\[1,1\]"}, "[1,1]")] * 2:
        for _ in range(2):
            grammar = follow(compiler.compile(**rule), text)
            assert grammar.allows(vocabularies.EOS)
            grammar.close()
    validator = compiler.validator({"list": unique})
    assert not validator.fault("list", "[1,2]") and "unique" in validator.fault("list", "[1,1]")


def test_callers_share_no_compile(compiler, monkeypatch):
    methods, call = [], Process.call

    def record(self, method, *arguments, seconds):
        methods.append(method)
        return call(self, method, *arguments, seconds=seconds)

    monkeypatch.setattr(Process, "call", record)
    monkeypatch.setattr(limits, "QUICK_SECONDS", 2)  # or an emulator would need the second try
    for caller in ("one", "other", "one"):
        follow(compiler.compile(regex="3xy", caller=caller), "3x").close()
    assert methods.count("compile") == 2


def test_a_worker_that_takes_too_much_memory_is_lost(compiler):
    worker = compiler.validator({"any": {}}).worker
    assert worker.fork().call("validate", "any", "[]", seconds=60)[0] is None
    lists = f"[{'[],' * (700 << 14)}0]"  # 700 MB, at 64 bytes each
    with pytest.raises(WorkerLost):
        worker.fork().call("validate", "any", lists, seconds=60)
