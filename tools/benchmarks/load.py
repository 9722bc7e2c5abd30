"""Measure `specdec serve` under load, beside llama-server with the same number of slots.

python -m tools.benchmarks.load BUNDLE --prompts FILE.jsonl [--llama-server PATH --gguf TARGET]

Every contender gets the same token ids, decodes greedily, streams, and reuses no prefix. A speed is the
tokens of all clients over the time on the clock, prefill included. Contenders take turns.
"""

import contextlib
import functools
import json
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from specdec.bundle import Bundle
from specdec.engine import Engine
from specdec.tokenizer import Tokenizer
from tools.live_server import LiveServer, events, llama_server, specdec_server
from tools.peers.llama import SETTINGS as LLAMA_SETTINGS

Ask = Callable[[list[int], int], int]
"""Runs one request (prompt ids, most new tokens) and says how many tokens came."""
Speeds = dict[str, dict[int, float]]
"""Tokens a second, by contender and number of clients."""

ROWS = ("clients", "plain", "library", "second-turn")
AUTO, OFF, PLAIN, LIBRARY = "specdec", "specdec, speculate=off", "specdec, plain unpadded", "specdec library"
BASELINE = "baseline"


@dataclass(frozen=True)
class Setup:
    bundle: Path
    prompts: Path
    rows: tuple[str, ...]
    clients: tuple[int, ...]
    requests: int
    per_client: int
    turns: int
    max_tokens: int
    max_prompt_tokens: int
    history_tokens: int
    context: int
    threads: int
    baseline: tuple[Path, Path] | None
    llama_server: Path | None
    llama_settings: tuple[str, ...]
    gguf: Path | None
    draft_gguf: Path | None

    @property
    def slots(self) -> int:
        return max(self.clients)


def ask_specdec(server: LiveServer, speculate: str, prompt: list[int], max_tokens: int) -> int:
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "speculate": speculate}
    body |= {"stream": True, "stream_options": {"include_usage": True}, "prompt_cache_key": uuid.uuid4().hex}
    with server.send("/v1/completions", body) as connection:
        *_, last = events(connection.getresponse())
    return int(last["usage"]["completion_tokens"])


def ask_library(engine: Engine, prompt: list[int], max_tokens: int) -> int:
    result = engine.generate(prompt, max_tokens=max_tokens, temperature=0, cache_key=uuid.uuid4().hex)
    return len(result.token_ids)


def ask_llama(server: LiveServer, prompt: list[int], max_tokens: int) -> int:
    body = {
        "prompt": prompt,
        "n_predict": max_tokens,
        "temperature": 0,
        "cache_prompt": False,
        "stream": True,
    }
    with server.send("/completion", body) as connection:
        *_, last = events(connection.getresponse())
    return int(last["tokens_predicted"])


def needs_draft(setting: str) -> bool:
    return "draft-simple" in LLAMA_SETTINGS[setting]


def start_llama(setup: Setup, setting: str) -> contextlib.AbstractContextManager[LiveServer]:
    # With no prefix to reuse, saving idle slots to its prompt cache would only cost it time.
    flags = f"-t {setup.threads} -np {setup.slots} -c {setup.slots * setup.context} --cache-ram 0"
    draft = ["-md", setup.draft_gguf] if needs_draft(setting) else []
    return llama_server(
        setup.llama_server, "-m", setup.gguf, *flags.split(), *LLAMA_SETTINGS[setting].split(), *draft
    )


def start_contenders(setup: Setup, stack: contextlib.ExitStack) -> tuple[LiveServer, dict[str, Ask]]:
    flags = ("--threads", setup.threads, "--max-sequences", setup.slots, "--max-context", setup.context)
    ours = stack.enter_context(specdec_server(setup.bundle, *flags))
    contenders: dict[str, Ask] = {}
    if set(setup.rows) - {"second-turn"}:
        contenders[AUTO] = functools.partial(ask_specdec, ours, "auto")
    if "clients" in setup.rows:
        contenders[OFF] = functools.partial(ask_specdec, ours, "off")
        if setup.baseline:
            python, bundle = setup.baseline
            other = stack.enter_context(specdec_server(bundle, *flags, python=python))
            contenders[BASELINE] = functools.partial(ask_specdec, other, "auto")
        for setting in setup.llama_settings if setup.llama_server else ():
            peer = stack.enter_context(start_llama(setup, setting))
            contenders[f"llama-server, {setting}"] = functools.partial(ask_llama, peer)
    if "plain" in setup.rows:
        unpadded = stack.enter_context(specdec_server(setup.bundle, *flags, "--no-reproducible"))
        contenders[PLAIN] = functools.partial(ask_specdec, unpadded, "off")
    if "library" in setup.rows:
        engine = Engine.load(
            setup.bundle, threads=setup.threads, max_sequences=setup.slots, max_context=setup.context
        )
        contenders[LIBRARY] = functools.partial(ask_library, stack.enter_context(engine))
    return ours, contenders


def run_clients(ask: Ask, prompts: Sequence[list[int]], clients: int, max_tokens: int) -> tuple[int, float]:
    """Tokens and seconds. Each client takes the next prompt as soon as it has its answer."""
    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        tokens = sum(pool.map(lambda prompt: ask(prompt, max_tokens), prompts))
    return tokens, time.perf_counter() - began


def measure_speeds(setup: Setup, contenders: dict[str, Ask], prompts: list[list[int]]) -> Speeds:
    for name, ask in contenders.items():  # touches the weights, and gives planners their first timings
        for clients in {1, 1 if name in (PLAIN, LIBRARY) else setup.slots}:
            run_clients(ask, [min(prompts, key=len)[-8:]] * clients, clients, 16)
    cells = []
    for clients in sorted({1, *setup.clients}):
        names = [name for name in contenders if clients == 1 or name not in (PLAIN, LIBRARY)]
        count = max(setup.requests, setup.per_client * clients)
        # A lone client changes contender with each request; a crowd has to stay for the whole turn.
        size = 1 if clients == 1 else count
        for visit, first in enumerate(range(0, setup.turns * count, size)):
            batch = [prompts[i % len(prompts)] for i in range(first, first + size)]
            lead = (visit + clients) % len(names)
            cells += [(name, clients, batch) for name in names[lead:] + names[:lead]]
    runs: dict[str, dict[int, list[tuple[int, float]]]] = {name: defaultdict(list) for name in contenders}
    for name, clients, batch in tqdm(cells, unit="run", leave=False, disable=None):
        runs[name][clients].append(run_clients(contenders[name], batch, clients, setup.max_tokens))
    return {
        name: {
            clients: sum(t for t, _ in done) / sum(s for _, s in done) for clients, done in by_clients.items()
        }
        for name, by_clients in runs.items()
    }


def measure_second_turn(server: LiveServer, history: str) -> dict[str, float]:
    """Seconds to the first token of a chat's second turn, with its first turn cached and without."""

    def turn(messages: list[dict[str, str]], key: str, max_tokens: int) -> tuple[Any, float]:
        body = {"messages": messages, "max_tokens": max_tokens, "temperature": 0, "prompt_cache_key": key}
        began = time.perf_counter()
        status, reply = server.ask("/v1/chat/completions", body)
        if status != 200:
            raise click.ClickException(reply["error"]["message"])
        return reply, time.perf_counter() - began

    messages = [{"role": "user", "content": history}]
    first, _ = turn(messages, "warm", 16)
    messages += [first["choices"][0]["message"], {"role": "user", "content": "Say that more briefly."}]
    (second, warm), (_, cold) = turn(messages, "warm", 1), turn(messages, "cold", 1)
    usage = second["usage"]
    counts = {"prompt_tokens": usage["prompt_tokens"], **usage["prompt_tokens_details"]}
    return {"warm_seconds": warm, "cold_seconds": cold, **counts}


def ratios(speeds: Speeds, second_turn: dict[str, float]) -> dict[str, float]:
    found = {}
    ours = speeds.get(AUTO, {})
    peers = [name for name in speeds if name.startswith("llama-server")]
    for clients, speed in ours.items():
        if peers:
            best = max(peers, key=lambda name: speeds[name][clients])
            found[f"{clients} at once, against the best peer ({best})"] = speed / speeds[best][clients]
        if OFF in speeds:
            found[f"{clients} at once, against speculate=off"] = speed / speeds[OFF][clients]
        if BASELINE in speeds:
            found[f"{clients} at once, against the baseline"] = speed / speeds[BASELINE][clients]
    if PLAIN in speeds:
        found[f"{max(ours)} at once, against unpadded plain decoding of 1"] = (
            ours[max(ours)] / speeds[PLAIN][1]
        )
    if LIBRARY in speeds:
        found["1 through the server, against the library"] = ours[1] / speeds[LIBRARY][1]
    if second_turn:
        share = second_turn["warm_seconds"] / second_turn["cold_seconds"]
        found["time to first token of a second turn, against a cold start"] = share
    return found


def tables(speeds: Speeds, found: dict[str, float]) -> Iterator[str]:
    if speeds:
        levels = list(speeds[AUTO])
        yield "| tokens a second, by clients | " + " | ".join(map(str, levels)) + " |"
        yield "|---" * (len(levels) + 1) + "|"
        for name, row in speeds.items():
            yield f"| {name} | " + " | ".join(f"{row[n]:.1f}" if n in row else "" for n in levels) + " |"
        yield ""
    yield "| measure | ratio |\n|---|---|"
    yield from (f"| {name} | {value:.3f} |" for name, value in found.items())


def read_questions(path: Path) -> list[str]:
    """First turns from a file in Spec-Bench's format, one of each category after another."""
    seen: dict[str, int] = defaultdict(int)
    ranked = []
    for line in filter(bytes.strip, path.read_bytes().splitlines()):
        question = json.loads(line)
        seen[question["category"]] += 1
        ranked.append((seen[question["category"]], question["turns"][0]))
    return [text for _, text in sorted(ranked, key=lambda pair: pair[0])]


FILE = click.Path(exists=True, path_type=Path)
COUNT = click.IntRange(1)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("bundle", type=FILE)
@click.option("--prompts", type=FILE, required=True, help="Questions in Spec-Bench's JSONL format.")
@click.option("--row", "rows", type=click.Choice(ROWS), multiple=True, default=ROWS, help="Repeatable.")
@click.option("--clients", type=COUNT, multiple=True, default=(1, 4, 8), help="The most is also the slots.")
@click.option("--requests", type=COUNT, default=8, help="Least requests in a turn.")
@click.option("--per-client", type=COUNT, default=2, help="Least requests in a turn, for each client.")
@click.option("--turns", type=COUNT, default=2, help="Turns of each contender, with new prompts in each.")
@click.option("--max-tokens", type=COUNT, default=96)
@click.option("--max-prompt-tokens", type=COUNT, default=1900, help="Longer prompts are left out.")
@click.option("--history-tokens", type=COUNT, default=1000, help="Length of the first turn of the chat.")
@click.option("--context", type=COUNT, default=2048, help="Tokens a slot.")
@click.option("--threads", type=COUNT, default=2)
@click.option(
    "--baseline",
    type=(FILE, FILE),
    metavar="PYTHON BUNDLE",
    help="Another installation of specdec, and its bundle.",
)
@click.option("--llama-server", type=FILE, help="The program.")
@click.option(
    "--llama-setting",
    "llama_settings",
    type=click.Choice(list(LLAMA_SETTINGS)),
    multiple=True,
    default=list(LLAMA_SETTINGS),
    help="Repeatable. All run side by side, and each takes its own memory.",
)
@click.option("--gguf", type=FILE, help="The target, for llama-server.")
@click.option("--draft-gguf", type=FILE, help="The draft, for llama-server.")
@click.option("--json", "output", type=click.File("w"), default="-", help="Where the JSON goes.")
def main(output: Any, **given: Any) -> None:
    setup = Setup(**given)
    drafts = any(map(needs_draft, setup.llama_settings))
    if setup.llama_server and not (setup.gguf and (setup.draft_gguf or not drafts)):
        raise click.UsageError("--llama-server needs --gguf, and its draft settings need --draft-gguf.")
    bundle = Bundle.open(setup.bundle)
    tokenizer = Tokenizer.load(bundle.path(bundle.manifest.target.tokenizer))
    questions = read_questions(setup.prompts)
    encoded = (tokenizer.encode_chat([{"role": "user", "content": text}]) for text in questions)
    prompts = [ids for ids in encoded if len(ids) <= setup.max_prompt_tokens]
    if not prompts:
        raise click.UsageError("Every prompt is longer than --max-prompt-tokens.")
    history = tokenizer.decode(tokenizer.encode("\n\n".join(questions))[: setup.history_tokens])
    with contextlib.ExitStack() as stack:
        ours, contenders = start_contenders(setup, stack)
        speeds = measure_speeds(setup, contenders, prompts) if contenders else {}
        second_turn = measure_second_turn(ours, history) if "second-turn" in setup.rows else {}
    found = ratios(speeds, second_turn)
    click.echo("\n".join(tables(speeds, found)))
    report = {"setup": asdict(setup), "prompts_kept": len(prompts), "prompts_given": len(questions)}
    report |= {"tokens_per_second": speeds, "second_turn": second_turn, "ratios": found}
    click.echo(json.dumps(report, default=str), output)


if __name__ == "__main__":
    main()
