"""The commands of the peer comparison."""

import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from specdec.bench.prompts import load_questions
from specdec.bench.summary import table
from specdec.errors import SpecdecError
from specdec.tokenizer import Tokenizer

from .chart import svg
from .race import (
    BASELINE,
    CONTENDERS,
    DISTILLED,
    PEERS,
    SETTINGS,
    WITHOUT_DRAFT,
    Race,
    lengthen,
    precision_of,
    read_runs,
)
from .report import figures, markdown
from .workshop import GGUF_TYPES, Workshop, set_up

PATH = click.Path(path_type=Path)
EXISTING = click.Path(exists=True, path_type=Path)
PRECISION = click.Choice(list(GGUF_TYPES))

work_folder = click.argument("work", type=click.Path(file_okay=False, path_type=Path))
peer_option = click.option(
    "--peer", "peers", type=click.Choice(list(PEERS)), multiple=True, default=list(PEERS)
)
precisions_option = click.option(
    "--precision", "precisions", type=PRECISION, multiple=True, default=list(GGUF_TYPES)
)
threads_option = click.option("--threads", type=click.IntRange(1), default=2)


def prompt_options(limit: int | None) -> Callable[[Callable[..., None]], Any]:
    prompts = click.option(
        "--prompts", type=PATH, help="JSONL in Spec-Bench's form. Default: those of `specdec bench`."
    )
    tasks = click.option("--task", "tasks", multiple=True, help="Only the prompts of this task. Repeatable.")
    most = click.option(
        "--limit", type=click.IntRange(1), default=limit, help="At most this many prompts a task."
    )
    return lambda command: prompts(tasks(most(command)))


@click.group(context_settings={"show_default": True})
def main() -> None:
    """Compare specdec with its peers on the CPU: setup, then tune, then run."""


@main.command()
@work_folder
@click.option("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="A hub id or a folder.")
@click.option("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="The same, or none.")
@precisions_option
@peer_option
@click.option(
    "--genai-python", type=EXISTING, help="A Python with the peers' packages, to save installing one."
)
@click.option(
    "--llama-bin", type=EXISTING, help="A folder with llama-server and llama-quantize, to save the build."
)
@click.option("--llama-source", type=EXISTING, help="llama.cpp's source tree, to save fetching it.")
def setup(
    work: Path,
    target: str,
    draft: str,
    precisions: tuple[str, ...],
    peers: tuple[str, ...],
    genai_python: Path | None,
    llama_bin: Path | None,
    llama_source: Path | None,
) -> None:
    """Install the peers in WORK and convert the models. Needs CMake, a C++ compiler, and 14 GB of memory."""
    shop, source = set_up(
        work, target, None if draft == "none" else draft, peers, genai_python, llama_bin, llama_source
    )
    for role in ("draft", "target") if shop.draft else ("target",):
        for precision in precisions:
            if "genai" in peers:
                shop.convert_for_genai(role, precision)
            if "openvino" in peers:
                shop.convert_for_openvino(role, precision)
        if "llama" in peers and source:
            shop.convert_for_llama(role, precisions, source)


@main.command()
@work_folder
@click.option("--precision", type=PRECISION, default="int8")
@peer_option
@click.option(
    "--skip", multiple=True, type=click.Choice([c for c in CONTENDERS if ":" in c]), help="Leave out."
)
@prompt_options(limit=1)
@click.option("--max-tokens", type=click.IntRange(2), default=64)
@threads_option
def tune(
    work: Path,
    precision: str,
    peers: tuple[str, ...],
    skip: tuple[str, ...],
    prompts: Path | None,
    tasks: tuple[str, ...],
    limit: int,
    max_tokens: int,
    threads: int,
) -> None:
    """Find each peer's fastest setting."""
    race = Race(Workshop.open(work), precision, threads, max_tokens, load_questions(prompts, tasks, limit))
    for peer in peers:
        possible = SETTINGS[peer] if race.shop.draft else WITHOUT_DRAFT
        if settings := [setting for setting in possible if f"{peer}:{setting}" not in skip]:
            race.tune(peer, settings)


@main.command()
@work_folder
@click.argument("bundle", type=PATH)
@click.option("-o", "--output", type=PATH, required=True, help="Gets a line of JSON as each run ends.")
@click.option("--resume", is_flag=True, help="Go on with a run that was cut short.")
@click.option(
    "-c",
    "--contender",
    "names",
    type=click.Choice([name for name in CONTENDERS if name not in (BASELINE, DISTILLED)]),
    multiple=True,
    default=["plain", "specdec", *PEERS],
    help="Repeatable. A bare peer is its tuned setting.",
)
@click.option(
    "--baseline",
    type=(EXISTING, EXISTING),
    metavar="PYTHON BUNDLE",
    help="Also run another installation of specdec, such as the last release, on a bundle of its own.",
)
@click.option("--distilled", type=EXISTING, help="Also run this bundle: the same target with another draft.")
@prompt_options(limit=None)
@click.option("--pad-to", type=click.IntRange(1), help="Lengthen each prompt to about this many tokens.")
@click.option("--max-tokens", type=click.IntRange(2), default=96)
@threads_option
def run(
    work: Path,
    bundle: Path,
    output: Path,
    resume: bool,
    names: tuple[str, ...],
    baseline: tuple[Path, Path] | None,
    distilled: Path | None,
    prompts: Path | None,
    tasks: tuple[str, ...],
    limit: int | None,
    pad_to: int | None,
    max_tokens: int,
    threads: int,
) -> None:
    """Let the contenders take turns on each prompt, the peers at BUNDLE's precision."""
    if output.exists() and not resume:
        raise click.ClickException(f"{output} exists. Give --resume to add to it, or another name.")
    shop, questions = Workshop.open(work), load_questions(prompts, tasks, limit)
    if pad_to:
        others, tokenizer = load_questions(prompts), Tokenizer.load(shop.target)
        questions = [lengthen(question, others, tokenizer, pad_to) for question in questions]
    race = Race(shop, precision_of(bundle), threads, max_tokens, questions, baseline, distilled)
    names += (BASELINE,) if baseline else ()
    names += (DISTILLED,) if distilled else ()
    runs = race.run(list(dict.fromkeys(map(race.best, names))), bundle, output, resume and output.exists())
    click.echo(markdown(figures(runs)))


@main.command()
@click.argument("results", type=EXISTING)
@click.option("--chart", type=PATH, help="Also draw the speeds into this SVG file.")
@click.option("--title", default="Tokens a second while decoding")
def report(results: Path, chart: Path | None, title: str) -> None:
    """Print the tables of a run, whole or cut short."""
    by_task = figures(read_runs(results))
    click.echo(markdown(by_task))
    if chart:
        chart.write_text(svg(by_task, title), encoding="utf-8")


@main.command()
@work_folder
@click.argument("bundles", nargs=-1, type=PATH)
@precisions_option
@prompt_options(limit=2)
@click.option("--tokens", type=click.IntRange(1), default=256, help="How much of each prompt is scored.")
def quality(
    work: Path,
    bundles: tuple[Path, ...],
    precisions: tuple[str, ...],
    prompts: Path | None,
    tasks: tuple[str, ...],
    limit: int,
    tokens: int,
) -> None:
    """Measure the KL to fp32 of onnxruntime-genai's models and of BUNDLES, on the text of the prompts."""
    from .quality import compare  # brings in ONNX Runtime, which the other commands leave to their workers

    lines = compare(Workshop.open(work), bundles, precisions, load_questions(prompts, tasks, limit), tokens)
    click.echo(table(["model", "positions", "KL to fp32", "same top token"], list(lines), labels=1))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `timeout` leaves no server behind
    try:
        main()
    except (SpecdecError, OSError) as error:
        sys.exit(f"Error: {error}")
