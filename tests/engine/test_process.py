"""An engine across a fork, and at the end of its program."""

import subprocess
import sys

import pytest

PROGRAMS = {
    "a forked child is told to load its own": """
        engine.generate("Hi", max_tokens=2)
        if child := os.fork():
            print(os.waitpid(child, 0)[1] + len(engine.generate("Hi", max_tokens=5).token_ids))
        else:
            for call in (engine.generate, engine.stream, lambda prompt: engine.generate_batch([prompt])):
                try:
                    call("Hi")
                    sys.exit(1)
                except InvalidRequest as error:
                    assert "before a fork" in str(error)
            assert Engine.load(sys.argv[1], threads=1).generate("Hi", max_tokens=1).token_ids
    """,
    "daemon threads are inside the tokenizer and the engine": """
        def forever(call):
            while True:
                call()
        calls = [lambda: engine.tokenize("Hello there " * 900), lambda: engine.generate("Hi", max_tokens=2)]
        for call in calls * 2:
            threading.Thread(target=forever, args=(call,), daemon=True).start()
        print(len(engine.generate("Hi", max_tokens=5).token_ids))
    """,
    "a worker overlaps its passes after the main thread has returned": """
        from specdec.speculation.planner import Planner
        Planner.overlap_steps = lambda *_: 2
        Planner.worth_asking = lambda _, asked: [True] * len(asked)
        Planner.max_depth = 1
        Planner.least_chance = lambda *_, **__: 0.0
        Planner.give_rows = lambda self, nodes: [0] if nodes and self.reserve(nodes[0][1], 1) else []
        def work():
            threading.main_thread().join()
            result = engine.generate("Hi", max_tokens=5, speculate="draft")
            print(len(result.token_ids) * bool(result.stats.overlapped_rounds))
        threading.Thread(target=work).start()
    """,
}
START = """
        import os, sys, threading
        from specdec import Engine, InvalidRequest
        engine = Engine.load(sys.argv[1], threads=1, draft_threads=1)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="fork")
@pytest.mark.parametrize("case", PROGRAMS)
def test_the_program_ends_cleanly(tiny_bundle, case):
    command = [sys.executable, "-W", "ignore", "-c", f"if True:{START}{PROGRAMS[case]}", tiny_bundle]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "5\n", "")
