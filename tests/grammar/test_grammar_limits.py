"""A costly grammar fails its own request, and a wrong draft token fails none."""

import contextlib
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import vocabularies
from specdec.errors import InvalidRequest, Overloaded
from specdec.grammar import compiler as compiler_module
from specdec.grammar import cursor as cursor_module
from specdec.grammar import limits, macos
from specdec.grammar import process as grammar_process
from specdec.grammar.compiler import Grammars

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the tests read /proc")

REFERENCES = {f"a{i}": {"$ref": f"#/$defs/a{i + 1}"} for i in range(2500)} | {"a2500": {"type": "integer"}}
RULES = "start: r0\n" + "".join(f"r{i}: r{i + 1}\n" for i in range(5000)) + 'r5000: "a"\n'
TRAPS = {
    "dead-end": 'start: /[0-9]/* ("aaaa" | "b" dead)\ndead: dead "c"',
    "endless-text": 'start: /[0-9]/* ("aaaa" | "b" X Y)\nX: /b+/\nY: /b/',
}


def new_compiler():
    return Grammars(vocabularies.tokenizer(), 380, [vocabularies.EOS])


@pytest.fixture(scope="module")
def compiler():
    return new_compiler()


@pytest.fixture
def calls(monkeypatch):
    """The method and the arguments of each call to a worker."""
    seen, call = [], grammar_process.Process.call

    def record(self, method, *arguments, seconds):
        seen.append((method, *arguments))
        return call(self, method, *arguments, seconds=seconds)

    monkeypatch.setattr(grammar_process.Process, "call", record)
    return seen


def token(character):
    return vocabularies.tokenizer().encode(character, add_special_tokens=False)[0]


def follow(grammar, text):
    for character in text:
        grammar.mask()
        grammar.advance(token(character))
    return grammar


def children(pid="self"):
    files = Path(f"/proc/{pid}/task").glob("*/children")
    return {int(child) for file in files for child in file.read_text().split()}


def with_first_process():
    before, compiler = children(), new_compiler()
    compiler.compile(regex="[ab]+")
    (pid,) = children() - before
    return compiler, pid


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(
    "rule",
    [
        {"json_schema": {"$defs": REFERENCES, "$ref": "#/$defs/a0"}},
        {"grammar": RULES},
        {"regex": "a?" * 49_000},
        {"regex": "((a{1000}){1000}){1000}"},
    ],
    ids=["references", "rules", "optional", "repeated"],
)
def test_a_costly_rule_is_refused_and_not_tried_again(compiler, calls, monkeypatch, rule):
    monkeypatch.setattr(limits, "SLOW_SECONDS", 0.3)
    with pytest.raises(InvalidRequest, match="too costly to compile"):
        compiler.compile(**rule)
    calls.clear()
    with pytest.raises(InvalidRequest, match="too costly to compile"):
        compiler.compile(**rule)
    assert not calls
    assert compiler.compile(regex="a").forced() == token("a")


def test_a_workers_memory_is_limited():
    _compiler, pid = with_first_process()
    (worker,) = children(pid)
    table = Path(f"/proc/{worker}/limits").read_text()
    limit = int(table.split("Max address space")[1].split()[0])
    size = int(Path(f"/proc/{pid}/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    assert limit - size == pytest.approx(512 << 20, rel=0.05)


def test_under_macos_the_parent_ends_a_worker_that_swells(monkeypatch):
    """Its limit is set below Linux's own, which would otherwise come first."""

    def proc_pid_rusage(pid, flavor, usage):
        with contextlib.suppress(psutil.Error):
            usage.contents.ri_phys_footprint = psutil.Process(pid).memory_info().rss

    monkeypatch.setattr(macos, "_libc", lambda: SimpleNamespace(proc_pid_rusage=proc_pid_rusage))
    monkeypatch.setattr(macos, "MEMORY", 32 << 20)
    monkeypatch.setattr(compiler_module, "start_worker", macos.WatchedFork.start)
    compiler = new_compiler()
    neighbour = follow(compiler.compile(regex="[0-9]{2}x"), "1")
    validator = compiler.validator({"any": {}})
    worker = validator.worker.fork()
    assert worker.call("validate", "any", "[]", seconds=60)[0] is None
    with pytest.raises(grammar_process.WorkerLost):
        worker.call("validate", "any", f"[{'[],' * (200 << 14)}0]", seconds=60)  # 200 MB, at 64 bytes each
    wait_until(lambda: not psutil.pid_exists(worker._id))
    assert not validator.fault("any", "[]") and follow(neighbour, "2").forced() == token("x")


def test_equal_requests_share_a_compile_and_nothing_else(compiler, calls):
    with ThreadPoolExecutor(4) as pool:
        one, other, *_ = pool.map(lambda _: compiler.compile(regex="1x|2y"), range(4))
    assert [call[0] for call in calls].count("compile") == 1
    assert (follow(one, "1").forced(), follow(other, "2").forced()) == (token("x"), token("y"))


def test_callers_share_no_compile(compiler, calls):
    for caller in ("one", "other", "one"):
        compiler.compile(regex="3x", caller=caller)
        compiler.validator({"s": {"const": 3}}, caller)
    assert [call[0] for call in calls] == ["compile", "compile_validators"] * 2


def test_slow_compiles_hold_few_threads_and_let_quick_ones_pass(monkeypatch):
    compiler, entered, done = new_compiler(), threading.Semaphore(0), threading.Event()
    real = compiler._try_compile

    def try_compile(name, text, seconds):
        if text.startswith("slow"):
            if seconds == limits.QUICK_SECONDS:
                return None
            entered.release()
            assert done.wait(20)
        return real(name, text, seconds)

    monkeypatch.setattr(compiler, "_try_compile", try_compile)
    with ThreadPoolExecutor(2) as pool:
        slow = [pool.submit(compiler.compile, regex=f"slow{n}") for n in range(2)]
        assert entered.acquire(timeout=20) and entered.acquire(timeout=20)
        with pytest.raises(Overloaded, match="Try again"):
            compiler.compile(regex="slow2")
        assert compiler.compile(regex="a").forced() == token("a")
        done.set()
    assert all(future.result().mask().any() for future in slow)
    assert compiler.compile(regex="slow2").mask().any()


@pytest.mark.parametrize("checkpoint_seconds", [0, 0.1])
@pytest.mark.parametrize("trap", TRAPS)
def test_a_rewind_undoes_a_draft_token_that_failed(compiler, monkeypatch, trap, checkpoint_seconds):
    monkeypatch.setattr(cursor_module, "_CHECKPOINT_SECONDS", checkpoint_seconds)
    grammar = follow(compiler.compile(grammar=TRAPS[trap]), "135b")
    for step in (grammar.mask, grammar.forced, lambda: grammar.allows(token("b"))):
        with pytest.raises(InvalidRequest, match="The grammar"):
            step()
        grammar.advance(token("b"))
    grammar.rewind(4)
    with pytest.raises(InvalidRequest, match="The grammar"):
        grammar.mask()
    grammar.rewind(2)
    fresh = follow(compiler.compile(grammar=TRAPS[trap]), "13")
    for character in "7aaaa":
        assert np.array_equal(follow(grammar, character).mask(), follow(fresh, character).mask())
    assert grammar.forced() == vocabularies.EOS


def test_a_rewind_undoes_a_token_that_was_not_allowed(compiler):
    grammar = follow(compiler.compile(regex="[0-9]{3}x"), "13a")
    with pytest.raises(InvalidRequest, match="The grammar cannot be used"):
        grammar.mask()
    grammar.rewind(2)
    assert follow(grammar, "5").forced() == token("x")


def test_a_failed_worker_is_replaced_from_its_checkpoint(compiler, calls, monkeypatch):
    monkeypatch.setattr(cursor_module, "_CHECKPOINT_SECONDS", 0)
    grammar = follow(compiler.compile(grammar=TRAPS["dead-end"]), "13579b")
    with pytest.raises(InvalidRequest):
        grammar.mask()
    grammar.rewind(5)
    calls.clear()
    follow(grammar, "a").mask()
    assert calls == [("mask", 5, [token("a")])]


def take_90_ms(monkeypatch):
    """Makes each call report that time. Returns a list of the times allowed."""
    allowed = []
    real = grammar_process.Process.call

    def slow(self, method, *arguments, seconds):
        allowed.append(seconds)
        if seconds < 0.09:
            raise grammar_process.WorkerLost
        return real(self, method, *arguments, seconds=seconds)[0], 0.09

    monkeypatch.setattr(grammar_process.Process, "call", slow)
    return allowed


def test_a_large_vocabulary_has_more_time_for_each_mask(monkeypatch):
    grammar = Grammars(vocabularies.tokenizer(), 250_000, [vocabularies.EOS]).compile(regex="[0-9]+")
    allowed = take_90_ms(monkeypatch)
    assert follow(grammar, "1357").mask().any() and allowed == [0.2] * 4


def test_slow_masks_use_up_the_allowance_and_a_rewind_returns_it(compiler, monkeypatch):
    grammar, allowed = compiler.compile(regex="[0-9]+"), take_90_ms(monkeypatch)
    for text in ("1357", "2468", "2468"):  # the masks that are found again still count
        with pytest.raises(InvalidRequest, match="too costly to follow after 3 tokens"):
            follow(grammar, text)
        grammar.rewind(0)
    assert allowed == pytest.approx([0.2, 0.13, 0.06] * 2 + [0.3, 0.06])  # a new worker first catches up


def test_no_process_outlives_its_use():
    compiler, pid = with_first_process()
    grammar = follow(compiler.compile(regex="[ab]+"), "ab")
    assert len(children(pid) | set().union(*map(children, children(pid)))) == 2
    for n in range(12):
        compiler.compile(regex=f"a{n}")
    assert follow(grammar, "a").allows(token("b"))  # though its grammar has left the cache
    grammar.close()
    wait_until(lambda: len(children(pid)) == compiler_module._KEPT_GRAMMARS)
    compiler.close()
    assert pid not in children()


def test_killed_processes_are_replaced():
    compiler, pid = with_first_process()
    for process in (*children(pid), pid):
        os.kill(process, signal.SIGKILL)
    workers = [compiler._vocabulary, compiler._grammars._entries[None, "regex", "[ab]+"].outcome.worker]
    wait_until(lambda: not any(worker.alive() for worker in workers))
    assert follow(compiler.compile(regex="[ab]+"), "a").allows(token("b"))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_workers_of_its_own(compiler):
    compiler.compile(regex="ax|by")
    if (pid := os.fork()) == 0:
        try:
            right = follow(compiler.compile(regex="ax|by"), "a").forced() == token("x")
            os._exit(0 if right and children() else 1)
        finally:
            os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0
    assert follow(compiler.compile(regex="ax|by"), "b").forced() == token("y")
