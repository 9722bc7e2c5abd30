"""Replay someone's typing through /infill of `specdec serve`, beside llama-server.

python -m tools.benchmarks.typing_race BUNDLE [--peers WORK]

The last lines of a function are missing, and are typed. Every few keys, each server in turn gets the request
that llama.vim would send: the lines above, the start of the cursor's line, and the lines below.
In "new" the server has never seen those lines. In "retyped" it saw them before they were deleted.
A file's first request reads all of it, and is shown apart.
"""

import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import click

from specdec.bench.summary import table
from tools.benchmarks.load import AUTO, COUNT
from tools.benchmarks.replay import Function, functions, in_turns, server_options, servers
from tools.live_server import LiveServer

LINES_ABOVE, LINES_BELOW = 60, 20


class Keystroke(NamedTuple):
    case: str
    above: str
    line: str
    below: str
    rest: str
    """What is still to be typed in this line."""


class Completion(NamedTuple):
    seconds: float
    read: int
    written: int
    is_right: bool
    """Whether it gives the rest of the line."""


def keystrokes(function: Function, case: str, lines: int, pause: int) -> Iterator[Keystroke]:
    typed = function.body[-lines:]
    above = "".join(function.lines[max(0, typed.start - LINES_ABOVE) : typed.start])
    missing = "".join(function.lines[typed.start : typed.stop])
    below = "\n" + "".join(function.lines[typed.stop : typed.stop + LINES_BELOW])
    yield Keystroke("first", above + (missing if case == "retyped" else ""), "", below, "")
    for line in missing.splitlines():
        indent = len(line) - len(line.lstrip())  # the editor types that
        for cursor in range(indent, len(line), pause):
            yield Keystroke(case, above, line[:cursor], below, line[cursor:])
        above += line + "\n"


def complete(server: LiveServer, key: Keystroke, max_tokens: int) -> Completion:
    body: dict[str, Any] = {"input_prefix": key.above, "prompt": key.line, "input_suffix": key.below}
    body |= {"n_predict": max_tokens, "n_indent": len(key.line) - len(key.line.lstrip()), "temperature": 0}
    began = time.perf_counter()
    status, reply = server.ask("/infill", body)
    seconds = time.perf_counter() - began
    if status != 200:
        raise click.ClickException(reply["error"]["message"])
    is_right = reply["content"].partition("\n")[0] == key.rest
    return Completion(seconds, reply["timings"]["prompt_n"], reply["tokens_predicted"], is_right)


def report(done: dict[tuple[str, str], list[Completion]]) -> str:
    rows = []
    for (case, name), completions in sorted(done.items()):
        seconds, read, written, right = map(statistics.fmean, zip(*completions, strict=True))
        median = statistics.median(each.seconds for each in completions)
        ours = statistics.fmean(each.seconds for each in done[case, AUTO])
        counts = [str(len(completions)), f"{read:.1f}", f"{written:.1f}", f"{right:.0%}"]
        times = [f"{1000 * median:.0f}", f"{1000 * seconds:.0f}", f"{ours / seconds:.2f}"]
        rows.append([case, name, *counts, *times])
    measures = ("requests", "read", "written", "line right", "median ms", "mean ms", "ours against it")
    return table(("case", "contender", *measures), rows)


@click.command(help=__doc__, context_settings={"show_default": True})
@server_options
@click.option("--files", type=COUNT, default=8, help="The cases alternate.")
@click.option(
    "--skip", type=click.IntRange(0), default=0, help="Files to pass over, so as to tune on others."
)
@click.option("--lines", type=COUNT, default=4, help="Typed in each file.")
@click.option("--pause", type=COUNT, default=5, help="Keys between requests.")
@click.option("--max-tokens", type=COUNT, default=32)
def main(bundle: Path, files: int, skip: int, lines: int, pause: int, max_tokens: int, **setup: Any) -> None:
    one_a_file = list({function.path: function for function in functions()}.values())[skip : skip + files]
    cases = zip(one_a_file, itertools.cycle(("new", "retyped")))
    keys = [key for function, case in cases for key in keystrokes(function, case, lines, pause)]
    done: dict[tuple[str, str], list[Completion]] = defaultdict(list)
    setup["llama_flags"] = f"--cache-reuse 256 {setup['llama_flags']}"  # as llama.vim advises
    with servers(bundle, slots=1, **setup) as started:
        for number, key in enumerate(keys):
            for name in in_turns(list(started), number):
                done[key.case, name].append(complete(started[name], key, max_tokens))
    click.echo(report(done))


if __name__ == "__main__":
    main()
