"""Throw mixed requests at `specdec serve`: a fifth are cancelled, and a tenth are malformed.

python -m tools.checks.soak BUNDLE [--requests 2000]

Each case is first answered alone and without speculation. Under load it must give that very text again, or
a beginning of it if cancelled. Exits with 1 if a request is lost or crossed, or if memory leaks:
warm-up ends and a leak does not, so while memory still rises, up to twice as many requests follow.
"""

import json
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.client import HTTPException
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import click
import psutil
from tqdm import tqdm

from tools.live_server import LiveServer, events, specdec_server

Json = dict[str, Any]
BODY_LIMIT = 50_000
MAX_BYTES_PER_REQUEST = 1000
"""Resident memory that may still be gained for each request, once the server is warm."""
EXTRA_BATCHES = 8
SMALL_CACHES = """
from specdec.engine import sizing
from specdec.speculation.drafters import history
sizing.HOST_TOKENS = history.MAX_TOKENS = 4096
"""
"""At their usual sizes, cached prefixes and earlier answers would grow throughout, and look like a leak."""
WORDS = ["river", "stone", "seven", "lamp", "quiet", "north", "naïve", "雪", "🙂", "def", "return", "42"]
VARIETY: tuple[Json, ...] = (
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 1.0, "top_k": 20, "n": 2},
    {"temperature": 0.7, "presence_penalty": 0.5, "frequency_penalty": 0.5},
    {"temperature": 1.0, "stop": ["e "], "logit_bias": {"50": 2}},
    {"temperature": 1.0, "regex": "[a-z]{3,9}( [0-9]{2}){4}"},
)
MALFORMED: tuple[tuple[Any, int], ...] = (
    (b'{"prompt": "cut', 400),
    (b"\xff\xfe", 400),
    (b"[" * 5000, 400),
    (b'{"prompt": "\\ud800"}', 400),
    ({"prompt": "a" * BODY_LIMIT}, 413),
    ({"prompt": [1] * 10_000}, 400),
    ({"prompt": [2**40]}, 400),
    ({"prompt": "a", "temperature": -1}, 400),
    ({"prompt": "a", "regex": "("}, 400),
    ({"prompt": "a", "best_of": 3}, 400),
    ({"prompt": "a", "model": "another"}, 404),
)


@dataclass(frozen=True)
class Case:
    path: str
    body: Json
    texts: list[str]


def make_case(server: LiveServer, rng: random.Random, chat: bool) -> Case:
    text = " ".join(rng.choices(WORDS, k=rng.randint(1, 30)))
    body = rng.choice(VARIETY) | {"seed": rng.getrandbits(32), "max_tokens": rng.randint(4, 48)}
    body |= {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}
    path = "/v1/chat/completions" if chat else "/v1/completions"
    return Case(path, body, fetch(server, path, body | {"speculate": "off"}))


def fetch(server: LiveServer, path: str, body: Json, most_events: int | None = None) -> list[str]:
    """The text of each choice. With `most_events`, hang up after so many."""
    texts = [""] * body.get("n", 1)
    with server.send(path, body) as connection:
        response = connection.getresponse()
        for reply in islice(events(response), most_events) if body.get("stream") else [json.load(response)]:
            if "error" in reply:
                raise RuntimeError(reply["error"]["message"])
            for choice in reply["choices"]:
                message = choice.get("delta") or choice.get("message")
                texts[choice["index"]] += message["content"] if message else choice["text"]
    return texts


def attempt(server: LiveServer, cases: list[Case], number: int) -> str:
    """Make one request, and name its outcome."""
    rng = random.Random(number)
    case, kind = rng.choice(cases), number % 10
    body = case.body | {
        "speculate": rng.choice(["auto", "auto", "lookup", "off"]),
        "stream": rng.random() < 0.5,
    }
    body["prompt_cache_key"] = rng.choice([None, "a", "b", f"once-{number}"])
    try:
        if kind == 0:
            malformed, expected = rng.choice(MALFORMED)
            status, reply = server.ask("/v1/completions", malformed)
            return "refused" if status == expected and reply["error"]["message"] else "misjudged"
        if kind == 3:  # gone before any reply
            with server.send(case.path, body | {"max_tokens": 200}):
                time.sleep(rng.random() * 0.02)
            return "cancelled"
        if kind == 7:
            texts = fetch(server, case.path, body | {"stream": True}, most_events=rng.randint(1, 3))
            return "cancelled" if all(map(str.startswith, case.texts, texts)) else "crossed"
        return "answered" if fetch(server, case.path, body) == case.texts else "crossed"
    except (OSError, HTTPException, RuntimeError, ValueError) as error:
        click.echo(f"Request {number}: {error!r}", err=True)
        return "lost"


def growth(memory: list[int], batch_size: float) -> float:
    """Bytes gained for each request of late, from the resident size after each batch.

    The median of the last three rises ignores a single step, such as a pool that doubles, and a single pause.
    """
    return statistics.median(after - before for before, after in pairwise(memory[-4:])) / batch_size


def run_until_warm(run_batch: Callable[[int], int], batch_size: float, extra_batches: int) -> list[int]:
    """Run four batches, and more while memory rises. `run_batch` returns the resident size after one."""
    memory = [run_batch(index) for index in range(4)]
    while len(memory) < 4 + extra_batches and growth(memory, batch_size) > MAX_BYTES_PER_REQUEST:
        memory.append(run_batch(len(memory)))
    return memory


def soak(server: LiveServer, requests: int, clients: int, extra_batches: int = EXTRA_BATCHES) -> Json:
    [model] = server.ask("/v1/models")[1]["data"]
    if not model["reproducible"]:
        raise click.ClickException(
            "This bundle's texts vary with the batch here, so a crossing cannot be seen."
        )
    rng = random.Random(0)
    cases = [make_case(server, rng, model["chat"] and i % 2 == 0) for i in range(max(requests // 10, 1))]
    process = psutil.Process(server.process.pid)
    outcomes: Counter[str] = Counter()
    with ThreadPoolExecutor(clients) as pool, tqdm(total=requests, leave=False, disable=None) as progress:

        def run_batch(index: int) -> int:
            numbers = range(index * requests // 4, (index + 1) * requests // 4)
            progress.total = max(requests, numbers.stop)
            for outcome in pool.map(lambda number: attempt(server, cases, number), numbers):
                outcomes[outcome] += 1
                progress.update()
            for gauge in ("specdec_sequences_waiting", "specdec_sequences_running"):
                server.wait_until(lambda name=gauge: server.metric(name) == 0, patience=60)  # type: ignore[misc]
            return int(process.memory_info().rss)

        memory = run_until_warm(run_batch, requests / 4, extra_batches)
    faults = outcomes["lost"] + outcomes["crossed"] + outcomes["misjudged"] + server.log.count("Traceback")
    return {
        "outcomes": dict(outcomes),
        "stopped_early": int(server.metric("specdec_sequences_finished_total", reason="cancelled")),
        "faults": faults + int(server.metric("specdec_sequences_finished_total", reason="error")),
        "resident_megabytes_by_batch": [round(size / 1e6, 1) for size in memory],
        "bytes_gained_per_request": round(growth(memory, requests / 4)),
    }


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("bundle", type=click.Path(exists=True, path_type=Path))
@click.option("--requests", type=click.IntRange(10), default=2000)
@click.option("--clients", type=click.IntRange(1, 24), default=12)
def main(bundle: Path, requests: int, clients: int) -> None:
    flags = ("--max-sequences", 8, "--max-context", 512, "--max-body-bytes", BODY_LIMIT)
    with specdec_server(bundle, *flags, prelude=SMALL_CACHES) as server:
        report = soak(server, requests, clients)
        if report["faults"]:
            click.echo(server.log[-4000:], err=True)
    click.echo(json.dumps(report, indent=2))
    sys.exit(bool(report["faults"] or report["bytes_gained_per_request"] > MAX_BYTES_PER_REQUEST))


if __name__ == "__main__":
    main()
