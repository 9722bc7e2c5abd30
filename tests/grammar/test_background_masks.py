"""A mask is computed while its caller does other things."""

import sys
import threading

import numpy as np
import pytest

import vocabularies
from grammar.test_grammar_limits import TRAPS, children, follow, new_compiler, token, wait_until
from specdec.errors import InvalidRequest
from specdec.grammar import process
from specdec.grammar.constraints import Free, Switch, Vocabulary
from specdec.grammar.json_schema.scan import Scan
from specdec.tokenizer.spelling import Speller

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the workers are processes")


@pytest.fixture(scope="module")
def compiler():
    return new_compiler()


@pytest.fixture
def gate(monkeypatch):
    """No worker gives a mask while this is closed."""
    gate, call = threading.Event(), process.Process.call

    def held(self, method, *arguments, seconds):
        assert method != "mask" or gate.wait(60)
        return call(self, method, *arguments, seconds=seconds)

    monkeypatch.setattr(process.Process, "call", held)
    return gate


def test_a_late_mask_keeps_nobody_waiting_and_is_dropped_after_a_rewind(compiler, gate):
    grammar = compiler.compile(regex="a[0-9]{3}|b[x-z]")
    assert grammar.is_ready(0)
    grammar.advance(token("a"))
    assert not grammar.is_ready(0.001)
    grammar.rewind(0)
    assert grammar.is_ready(0)
    grammar.advance(token("b"))
    assert not grammar.is_ready(0.001)
    gate.set()
    assert grammar.is_ready(60)
    gate.clear()
    mask = grammar.mask()
    gate.set()
    assert np.array_equal(mask, follow(compiler.compile(regex="b[x-z]"), "b").mask())


def test_a_failure_in_the_background_is_raised_only_where_that_mask_is_read(compiler):
    grammar = follow(compiler.compile(grammar=TRAPS["dead-end"]), "13b")
    assert grammar.is_ready(60)
    grammar.rewind(2)
    assert follow(grammar, "a").allows(token("a"))
    grammar.rewind(2)
    assert follow(grammar, "b").is_ready(60)
    with pytest.raises(InvalidRequest, match="The grammar"):
        grammar.mask()


def test_repeats_are_found_in_the_worker(compiler, monkeypatch):
    monkeypatch.delattr(Scan, "after")  # in this process only
    schema = {"items": {"pattern": "^[ab]$", "type": "string"}, "uniqueItems": True}
    grammar = follow(compiler.compile(json_schema=schema), '["a","a')
    with pytest.raises(InvalidRequest, match=r"^The model began to repeat"):
        grammar.mask()
    grammar.rewind(6)
    assert follow(grammar, "b").allows(token('"'))
    grammar = follow(compiler.compile(json_schema={}), '{"a":1,"a')
    assert grammar.allows(token("b")) and not grammar.allows(token('"'))


def test_a_token_that_runs_past_a_marker_keeps_nobody_waiting(compiler, gate):
    tokenizer = vocabularies.tokenizer()
    vocabulary = Vocabulary(Speller(tokenizer), 380, [vocabularies.EOS])
    texts = map(tokenizer.token_bytes, range(3, tokenizer.vocab_size))
    text = next(t for t in texts if t.strip().isalpha() and len(vocabulary.speller.spell(t[1:])) > 2).decode()

    def switch(regex):
        return Switch(vocabulary, Free(vocabulary), [text[0]], compiler.compile(regex=regex))

    taking, refusing = switch("[a-z]+"), switch(f"{text[1:-1]}[0-9]|[a-z][0-9]")
    assert not taking.is_ready(0.001)
    gate.set()
    assert taking.is_ready(60) and refusing.is_ready(60)
    gate.clear()
    assert taking.allows(token(text)) and not refusing.allows(token(text))
    gate.set()


def test_an_error_that_is_kept_keeps_no_thread_and_no_process():
    threads, processes, compiler = set(threading.enumerate()), children(), new_compiler()
    grammar = follow(compiler.compile(grammar=TRAPS["dead-end"]), "13b")
    (first,) = children() - processes
    assert grammar.is_ready(60)
    with pytest.raises(InvalidRequest) as kept:
        grammar.mask()
    grammar.close()
    for n in range(8):
        compiler.compile(regex=f"a{n}")  # these push its grammar out of the cache
    wait_until(lambda: set(threading.enumerate()) <= threads and len(children(first)) == 8)
    assert kept.value.__traceback__


def test_closing_ends_the_thread(compiler):
    before = set(threading.enumerate())
    grammar = follow(compiler.compile(regex="[0-9]+"), "1")
    assert grammar.is_ready(60)
    (thread,) = set(threading.enumerate()) - before
    grammar.close()
    thread.join(60)
    assert not thread.is_alive()
