"""Check that speculation changes no token of a real bundle's answers, greedy or seeded.

python -m tools.checks.same_tokens BUNDLE... --prompts FILE.jsonl

It is quicker than `specdec bench`, which reports the same: nothing is timed, so each prompt is read once.
"""

from pathlib import Path

import click

from specdec import Engine
from specdec.bench.presets import GREEDY, SEEDED
from specdec.bench.prompts import load_questions
from specdec.options import RequestOptions

SAMPLING = {"greedy": GREEDY, "seeded": SEEDED}


@click.command(help=__doc__)
@click.argument("bundles", nargs=-1, required=True)
@click.option("--prompts", type=click.Path(exists=True, path_type=Path))
@click.option("--max-tokens", type=click.IntRange(1), default=96)
def main(bundles: tuple[str, ...], prompts: Path | None, max_tokens: int) -> None:
    questions, differences = load_questions(prompts), 0
    for bundle in bundles:
        same, accepted = dict.fromkeys(SAMPLING, 0), 0
        with Engine.load(bundle, max_sequences=1) as engine:
            for question in questions:
                prompt = [{"role": "user", "content": question.text}]
                for name, sampling in SAMPLING.items():
                    options: RequestOptions = {**sampling, "max_tokens": max_tokens}
                    off = engine.generate(prompt, **options | {"speculate": "off"})
                    auto = engine.generate(prompt, **options)
                    same[name] += auto.token_ids == off.token_ids
                    accepted += auto.stats.accepted
        counts = ", ".join(f"{name} {count} of {len(questions)}" for name, count in same.items())
        click.echo(f"{bundle}: the same tokens: {counts}. {accepted} draft tokens were accepted.")
        differences += sum(len(questions) - count for count in same.values())
    raise SystemExit(differences > 0)


if __name__ == "__main__":
    main()
