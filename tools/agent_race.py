"""An agent's requests (tool calls, JSON, edits) through `specdec serve`, beside llama-server and the library.

python tools/agent_race.py BUNDLE [--peers WORK]

Both servers get the same streamed, greedy chat requests, and may reuse prefixes. None gets a request twice.
The requests are one agent's, so specdec may also draft from its earlier answers.
Tools are described in the system prompt and calls are held to a schema, so the template need not take tools.
A speed is the tokens of all clients over the time on the clock, prefill included. Contenders take turns.
"""

import contextlib
import functools
import itertools
import signal
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import click

from live_server import LiveServer, events, llama_server, specdec_server
from load import AUTO, COUNT, FILE, LIBRARY, ratios, run_clients
from peers.llama import SETTINGS
from peers.race import precision_of
from peers.workshop import Workshop
from specdec.bench.summary import table
from specdec.engine import Engine

LLAMA_SETTINGS = SETTINGS | {
    "lookup-long": "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 16"
}
"""An edit repeats long passages, so llama-server may also try longer drafts."""

SYSTEM = (
    "You are a coding agent. Your tools are search(pattern, folder) and read_file(path, first_line). "
    'To call one, reply with {"name": ..., "arguments": {...}}.'
)
SUBJECTS = ("order", "user", "invoice", "ticket", "parcel", "flight", "sensor", "lesson", "booking", "refund")
FIELDS = ("status", "country", "currency", "priority", "weight", "owner", "region")
FUNCTIONS = (
    "def count_{0}s({0}s):\n    counts = {{}}\n    for x in {0}s:\n"
    "        counts[x.{1}] = counts.get(x.{1}, 0) + 1\n    return counts",
    "def find_{0}(rows, {1}):\n    for x in rows:\n        if x.get('{1}') == {1}:\n"
    "            return x\n    raise KeyError('no such {0}')",
    "def save_{0}(x, path):\n    if x.{1} is None:\n        raise ValueError('{1} is missing')\n"
    "    path.write_text(x.to_json())",
)


class Request(NamedTuple):
    text: str
    schema: dict[str, Any] | None = None

    @property
    def messages(self) -> list[dict[str, str]]:
        return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": self.text}]


Ask = Callable[[Request, int], int]
"""Runs one request with so many new tokens at most, and says how many came."""


def record(**fields: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
CALL = {
    "anyOf": [
        record(name={"const": "search"}, arguments=record(pattern=STRING, folder=STRING)),
        record(name={"const": "read_file"}, arguments=record(path=STRING, first_line=INTEGER)),
    ]
}
REPORT = record(file=STRING, line=INTEGER, cause=STRING, severity={"enum": ["low", "high"]})


def workload() -> Iterator[Request]:
    """A call, a report and an edit for one subject after another."""
    for step in range(len(SUBJECTS) * len(FIELDS)):  # they have no common factor, so no pair comes twice
        subject, field, line = SUBJECTS[step % len(SUBJECTS)], FIELDS[step % len(FIELDS)], 12 + 37 * step
        wishes = f"Find where {field} is set in src/{subject}s.", f"Show app/{subject}.py from line {line}."
        yield Request(wishes[step % 2], CALL)
        log = f"jobs/{subject}s.py:{line}: KeyError: '{field}'"
        yield Request(f"Report this as JSON with file, line, cause and severity:\n{log}", REPORT)
        code = FUNCTIONS[step % len(FUNCTIONS)].format(subject, field)
        yield Request(f"Rename x to item. Reply with the code only.\n```python\n{code}\n```")


def ask_server(server: LiveServer, request: Request, max_tokens: int) -> int:
    body: dict[str, Any] = {"messages": request.messages, "max_tokens": max_tokens, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    if request.schema:
        named = {"name": "reply", "schema": request.schema}
        body["response_format"] = {"type": "json_schema", "json_schema": named}
    with server.send("/v1/chat/completions", body) as connection:
        *_, last = events(connection.getresponse())
    return int(last["usage"]["completion_tokens"])


def ask_library(engine: Engine, request: Request, max_tokens: int) -> int:
    result = engine.generate(
        request.messages, json_schema=request.schema, max_tokens=max_tokens, temperature=0, cache_key="agent"
    )
    return len(result.token_ids)


def start_llama(
    shop: Workshop, precision: str, setting: str, flags: str
) -> contextlib.AbstractContextManager[LiveServer]:
    command = [shop.llama_bin / "llama-server", "-m", shop.need(shop.gguf("target", precision))]
    if "draft-simple" in LLAMA_SETTINGS[setting]:
        command += ["-md", shop.need(shop.gguf("draft", precision))]
    return llama_server(*command, *flags.split(), *LLAMA_SETTINGS[setting].split())


def plan_turns(clients: tuple[int, ...], requests: int, turns: int) -> list[tuple[int, list[Request]]]:
    """Each turn's clients and requests. Lone ones come first, while server and library have seen the same."""
    sizes = [level for level in sorted(set(clients)) for _ in range(requests if level == 1 else turns)]
    supply = list(workload())
    if sum(sizes) > len(supply):
        raise click.UsageError(f"That takes {sum(sizes)} requests, and the workload has {len(supply)}.")
    ends = itertools.accumulate(sizes)
    return [(size, supply[end - size : end]) for size, end in zip(sizes, ends, strict=True)]


def race(
    contenders: dict[str, Ask], turns: list[tuple[int, list[Request]]], max_tokens: int
) -> dict[tuple[int, str], tuple[int, float]]:
    """Tokens and seconds, by clients and contender."""
    for name, ask in contenders.items():  # loads the weights, and leaves the system prompt in every slot
        crowd = 1 if name == LIBRARY else max(clients for clients, _ in turns)
        run_clients(ask, [Request("Hello.", record(answer=STRING))] * crowd, crowd, 4)
    totals: dict[tuple[int, str], tuple[int, float]] = defaultdict(lambda: (0, 0.0))
    for turn, (clients, batch) in enumerate(turns):
        names = [name for name in contenders if clients == 1 or name != LIBRARY]
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            tokens, seconds = run_clients(contenders[name], batch, clients, max_tokens)
            click.echo(f"{clients} at once, {name}: {tokens} tokens in {seconds:.1f} s", err=True)
            before = totals[clients, name]
            totals[clients, name] = before[0] + tokens, before[1] + seconds
    return totals


def report(totals: dict[tuple[int, str], tuple[int, float]]) -> str:
    speeds: dict[str, dict[int, float]] = defaultdict(dict)
    rows = []
    for (clients, name), (tokens, seconds) in sorted(totals.items()):
        speeds[name][clients] = tokens / seconds
        rows.append([str(clients), name, str(tokens), f"{seconds:.1f}", f"{tokens / seconds:.1f}"])
    found = [[measure, f"{ratio:.2f}"] for measure, ratio in ratios(speeds, {}).items()]
    figures = table(("clients", "contender", "tokens", "seconds", "tokens/s"), rows)
    return f"{figures}\n\n{table(('measure', 'ratio'), found, labels=1)}"


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("bundle", type=FILE)
@click.option("--peers", type=FILE, help="The folder of `python -m tools.peers setup`.")
@click.option(
    "--llama-setting",
    "settings",
    type=click.Choice(list(LLAMA_SETTINGS)),
    multiple=True,
    default=list(LLAMA_SETTINGS),
    help="Repeatable. All run side by side, and each takes its own memory.",
)
@click.option("--clients", type=COUNT, multiple=True, default=(1, 8), help="The most is also the slots.")
@click.option("--requests", type=COUNT, default=12, help="Of a lone client. Three are one of each kind.")
@click.option("--turns", type=COUNT, default=3, help="Of a crowd, in which each client sends one request.")
@click.option("--max-tokens", type=COUNT, default=80)
@click.option("--context", type=COUNT, default=512, help="Tokens a slot.")
@click.option("--threads", type=COUNT, default=2)
def main(
    bundle: Path,
    peers: Path | None,
    settings: tuple[str, ...],
    clients: tuple[int, ...],
    requests: int,
    turns: int,
    max_tokens: int,
    context: int,
    threads: int,
) -> None:
    plan, slots = plan_turns(clients, requests, turns), max(clients)
    contenders: dict[str, Ask] = {}
    with contextlib.ExitStack() as stack:
        if peers:
            # Its slots keep the shared prefix. Saving them to its prompt cache too would only cost it time.
            shop, flags = Workshop.open(peers), f"-t {threads} -np {slots} -c {slots * context} --cache-ram 0"
            for setting in settings:
                peer = stack.enter_context(start_llama(shop, precision_of(bundle), setting, flags))
                contenders[f"llama-server, {setting}"] = functools.partial(ask_server, peer)
        ours = specdec_server(
            bundle, "--threads", threads, "--max-sequences", slots, "--max-context", context, "--single-user"
        )
        contenders[AUTO] = functools.partial(ask_server, stack.enter_context(ours))
        if 1 in clients:
            engine = Engine.load(bundle, threads=threads, max_sequences=slots, max_context=context)
            contenders[LIBRARY] = functools.partial(ask_library, stack.enter_context(engine))
        click.echo(report(race(contenders, plan, max_tokens)))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `timeout` leaves no server behind
    main()
