"""Replay a coding agent's whole task through `specdec serve`, beside llama-server.

python -m tools.benchmarks.agent_race BUNDLE [--peers WORK]

The system prompt holds the agent's rules and a map of the repository. In turn, the model calls a tool that
reads a function, and writes that function again with one change. Its own answers make up its history.
Calls are held to a schema, so the template need not take tools. Clients share the system prompt and work on
different functions. They send each turn together, and contenders take turns.
"""

import ast
import itertools
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import click

from specdec.bench.summary import table
from tools.benchmarks.load import AUTO, COUNT, OFF
from tools.benchmarks.replay import Function, functions, in_turns, server_options, servers
from tools.live_server import LiveServer, events

RULES = """You are a coding agent in a Python repository. Read a function before you change it.
To read one, reply with {"name": "read_function", "arguments": {"path": ..., "function": ...}}.
To change one, reply with the whole new function in a code block, and nothing else.
Make only the change that is asked for. Keep comments, docstrings and layout as they are.

The repository holds these functions:
"""


def record(**fields: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}


STRING = {"type": "string"}
CALL = record(name={"const": "read_function"}, arguments=record(path=STRING, function=STRING))


class Turn(NamedTuple):
    text: str
    is_call: bool


class Answer(NamedTuple):
    text: str
    first_token_at: float
    read: int
    """The prompt's tokens that were not cached."""
    written: int


def system_prompt(known: list[Function], characters: int) -> str:
    lines = (f"{each.path.name}: {each.node.name}({ast.unparse(each.node.args)})\n" for each in known)
    return RULES + "".join(lines)[:characters].rpartition("\n")[0]


def turns_about(function: Function) -> list[Turn]:
    name, argument = function.node.name, function.node.args.args[0].arg
    wish = f"rename the argument `{argument}` to `given_{argument}`"
    return [
        Turn(f"In {function.path.name}, in the function {name}, {wish}. Read it first.", True),
        Turn(f"```python\n{function.text}```\nNow {wish}. Reply with the whole function.", False),
    ]


@dataclass
class Client:
    server: LiveServer
    fields: dict[str, Any]
    messages: list[dict[str, str]]

    def ask(self, turn: Turn) -> Answer:
        self.messages.append({"role": "user", "content": turn.text})
        body = self.fields | {"messages": self.messages, "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        if turn.is_call:
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "call", "schema": CALL}}
        text, first_token_at = "", 0.0
        with self.server.send("/v1/chat/completions", body) as connection:
            for event in events(connection.getresponse()):
                text += "".join(choice["delta"].get("content") or "" for choice in event["choices"])
                if text and not first_token_at:
                    first_token_at = time.perf_counter()
        self.messages.append({"role": "assistant", "content": text})
        usage = event["usage"]
        read = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
        return Answer(text, first_token_at or time.perf_counter(), read, usage["completion_tokens"])


@dataclass
class Contender:
    clients: list[Client]
    prefill: float = 0
    """Seconds until every client had its first token, summed over the turns."""
    total: float = 0
    answers: list[Answer] = field(default_factory=list)

    def take(self, turns: tuple[Turn, ...]) -> None:
        began = time.perf_counter()
        with ThreadPoolExecutor(len(turns)) as pool:
            answers = list(pool.map(Client.ask, self.clients, turns))
        self.total += time.perf_counter() - began
        self.prefill += max(answer.first_token_at for answer in answers) - began
        self.answers += answers

    def cells(self, ours: "Contender") -> list[str]:
        counts = sum(a.read for a in self.answers), sum(a.written for a in self.answers)
        seconds = self.prefill, self.total - self.prefill, self.total
        return [*map(str, counts), *(f"{each:.1f}" for each in seconds), f"{self.total / ours.total:.2f}"]


def race(
    started: dict[str, LiveServer], system: str, tasks: list[list[Turn]], max_tokens: int
) -> dict[str, Contender]:
    contenders = {}
    for name, server in (started | {OFF: started[AUTO]}).items():
        fields: dict[str, Any] = {"max_tokens": max_tokens}
        if name == OFF:  # as another caller, so that it finds nothing cached
            fields |= {"speculate": "off", "prompt_cache_key": uuid.uuid4().hex}
        Client(server, fields | {"max_tokens": 8}, []).ask(Turn("Hello.", True))  # touches the weights
        clients = [Client(server, fields, [{"role": "system", "content": system}]) for _ in tasks]
        contenders[name] = Contender(clients)
    for number, turns in enumerate(zip(*tasks, strict=True)):
        for name in in_turns(list(contenders), number):
            contenders[name].take(turns)
            click.echo(f"turn {number + 1}, {name}: {contenders[name].total:.1f} s so far", err=True)
    return contenders


@click.command(help=__doc__, context_settings={"show_default": True})
@server_options
@click.option("--clients", type=COUNT, multiple=True, default=(1, 8), help="Repeatable. Each has a slot.")
@click.option("--edits", type=COUNT, default=5, help="Of one client. Each takes two turns.")
@click.option("--map-characters", type=COUNT, default=5000, help="Of the system prompt's map.")
@click.option("--max-tokens", type=COUNT, default=200)
def main(
    bundle: Path, clients: tuple[int, ...], edits: int, map_characters: int, max_tokens: int, **setup: Any
) -> None:
    known, rows = list(functions()), []
    if max(clients) * edits > len(known):
        raise click.UsageError(f"That takes {max(clients) * edits} functions, and there are {len(known)}.")
    for count in clients:
        shares = (known[client::count][:edits] for client in range(count))
        tasks = [list(itertools.chain(*map(turns_about, share))) for share in shares]
        with servers(bundle, slots=count, **setup) as started:
            done = race(started, system_prompt(known, map_characters), tasks, max_tokens)
        rows += [[str(count), name, *done[name].cells(done[AUTO])] for name in sorted(done, reverse=True)]
    header = ("clients", "contender", "read", "written", "prefill s", "decoding s", "total s", "against ours")
    click.echo(table(header, rows))


if __name__ == "__main__":
    main()
