"""What a prediction gains on an edit of two lines in about 200 tokens, and what a wrong one costs.

The modes take turns on one cached prompt, and use no other drafter. A time is that of the whole call.
Each is divided by the first mode's time in the same turn, which cancels the machine's slow drift; the table
gives the geometric mean of those ratios and its standard error.
"""

import difflib
import statistics
import time
from collections import defaultdict

import click

from specdec import Engine, Result
from specdec.bench.summary import table
from specdec.options import RequestOptions

FILE = '''import time

RETRIES = 3


def fetch_all(client, paths):
    """Fetch each path, and return the bodies by path."""
    bodies = {}
    for path in paths:
        for attempt in range(RETRIES):
            response = client.get(path, timeout=10)
            if response.status == 200:
                bodies[path] = response.body
                break
            time.sleep(2 ** attempt)
        else:
            raise RuntimeError(f"Could not fetch {path}")
    return bodies


def largest(bodies, count):
    """Return the paths of the largest bodies."""
    sizes = {path: len(body) for path, body in bodies.items()}
    ranked = sorted(sizes, key=sizes.get, reverse=True)
    return ranked[:count]


def total_size(bodies):
    return sum(len(body) for body in bodies.values())
'''
WRONG = '''class Shelf:
    """Holds books in the order in which they arrived."""

    def __init__(self, capacity):
        self.capacity = capacity
        self.books = []

    def add(self, book):
        if len(self.books) >= self.capacity:
            raise ValueError("The shelf is full")
        self.books.append(book)

    def titles(self):
        return [book.title for book in self.books]
'''
"""Other code in the same language, whose indents and keywords invite wrong draft tokens."""
PROMPT = f"```python\n{FILE}```\nSet RETRIES to 5 and the timeout to 30. Reply with the whole file only."
MODES: dict[str, RequestOptions] = {
    "none": {"speculate": "off"},
    "wrong": {"speculate": "prediction", "prediction": WRONG},
    "the old file": {"speculate": "prediction", "prediction": FILE},
}


def paired_ratio(times: list[float], baseline: list[float]) -> str:
    ratios = [own / base for own, base in zip(times, baseline, strict=True)]
    error = f" +- {statistics.stdev(ratios) / len(ratios) ** 0.5:.3f}" if len(ratios) > 1 else ""
    return f"{statistics.geometric_mean(ratios):.3f}{error}"


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("bundle")
@click.option("--mode", "modes", type=click.Choice(list(MODES)), multiple=True, default=list(MODES))
@click.option("--turns", type=click.IntRange(1), default=2)
@click.option("--max-tokens", type=click.IntRange(1), default=200)
@click.option("--threads", type=int)
def main(bundle: str, modes: tuple[str, ...], turns: int, max_tokens: int, threads: int | None) -> None:
    messages = [{"role": "user", "content": PROMPT}]
    results: dict[str, list[Result]] = defaultdict(list)
    seconds: dict[str, list[float]] = defaultdict(list)
    with Engine.load(bundle, threads=threads) as engine:
        engine.generate(messages, **MODES["wrong"] | {"max_tokens": 4})  # caches the prompt
        for turn in range(turns):
            for mode in modes[:: -1 if turn % 2 else 1]:
                began = time.perf_counter()
                results[mode].append(
                    engine.generate(messages, **MODES[mode] | {"max_tokens": max_tokens, "temperature": 0})
                )
                seconds[mode].append(time.perf_counter() - began)
        answers = {result.text for each in results.values() for result in each}
        if engine.reproducible and len(answers) > 1:
            raise click.ClickException("The answers differ.")
    changes = difflib.ndiff(FILE.splitlines(), answers.pop().splitlines())
    click.echo("\n".join(line for line in changes if line.startswith(("+", "-"))), err=True)
    rows = []
    for mode, each in results.items():
        counts = zip(*((len(r.token_ids), r.stats.rounds, r.stats.drafted) for r in each), strict=True)
        times = f"{statistics.mean(seconds[mode]):.2f}", paired_ratio(seconds[mode], seconds[modes[0]])
        rows.append([mode, *(f"{sum(count) / turns:g}" for count in counts), *times])
    click.echo(
        table(("prediction", "tokens", "rounds", "drafted", "seconds", "of the first"), rows, labels=1)
    )


if __name__ == "__main__":
    main()
