"""What lookup gains from earlier answers, on an agent's repetitive requests and on unrelated ones.

Each request is answered twice, in turns: under a `cache_key` that its workload shares, and under one of
its own. Speeds run from the first token to the last, so the prefix cache has no part in them.
"""

import itertools
import uuid

import click

from specdec import Engine, Result
from specdec.bench.prompts import load_questions
from specdec.bench.summary import table
from specdec.bench.turns import WARM_UP

STEPS = (
    "Write a SQL query that counts the rows of the table {0} for each {1}, and explain it in one sentence.",
    "Write a Python function that loads {0} from a JSON file and returns them sorted by {1}.",
    "The job that exports {0} failed: the field {1} is missing. Reply with JSON: cause, severity, next_step.",
)
SUBJECTS = (
    *(("orders", "status"), ("users", "country"), ("invoices", "currency"), ("tickets", "priority")),
    *(("products", "category"), ("flights", "airline"), ("books", "author"), ("payments", "method")),
)


def workloads(requests: int) -> dict[str, list[str]]:
    """No prompt comes twice: the agent takes the same steps for one subject after another."""
    agent = [step.format(*subject) for subject, step in itertools.product(SUBJECTS, STEPS)]
    unrelated = [question.text for question in load_questions(None, ["chat", "code", "math"])]
    return {"agent": agent[:requests], "unrelated": unrelated[:requests]}


def figures(results: list[Result]) -> list[str]:
    tokens, rounds = sum(len(r.token_ids) for r in results), sum(r.stats.rounds for r in results)
    timed = [(len(r.token_ids) - 1, r.stats.tokens_per_second) for r in results if r.stats.tokens_per_second]
    speed = sum(count for count, _ in timed) / sum(count / rate for count, rate in timed)
    drafted = sum(r.stats.drafted for r in results)
    return [str(tokens), str(rounds), str(drafted), f"{tokens / rounds:.2f}", f"{speed:.1f}"]


@click.command(help=__doc__)
@click.argument("bundle")
@click.option("--requests", type=click.IntRange(1), default=18, show_default=True, help="Of each workload.")
@click.option("--max-tokens", type=click.IntRange(2), default=64, show_default=True)
@click.option("--speculate", default="lookup", show_default=True)
@click.option("--threads", type=int)
def main(bundle: str, requests: int, max_tokens: int, speculate: str, threads: int | None) -> None:
    rows = []
    with Engine.load(bundle, threads=threads) as engine:

        def answer(text: str, key: str) -> Result:
            messages = [{"role": "user", "content": text}]
            return engine.generate(
                messages, max_tokens=max_tokens, temperature=0, speculate=speculate, cache_key=key
            )

        answer(WARM_UP, "warm-up")
        for name, prompts in workloads(requests).items():
            results: dict[str, list[Result]] = {"no": [], "yes": []}
            for index, text in enumerate(prompts):
                for shared in sorted(results, reverse=bool(index % 2)):
                    results[shared].append(answer(text, name if shared == "yes" else uuid.uuid4().hex))
                if engine.reproducible and results["no"][-1].token_ids != results["yes"][-1].token_ids:
                    raise click.ClickException(f"The two answers to {text!r} differ.")
            rows += [[f"{name} ({len(prompts)})", shared, *figures(each)] for shared, each in results.items()]
    header = ("requests", "earlier answers", "tokens", "rounds", "drafted", "tokens/round", "tokens/s")
    click.echo(table(header, rows))


if __name__ == "__main__":
    main()
