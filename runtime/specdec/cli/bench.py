"""`specdec bench`."""

import dataclasses
import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

import click
from tqdm import tqdm

from specdec.bench.prompts import Question, load_questions
from specdec.bench.summary import (
    OVERALL,
    cell,
    choose_draft,
    complete,
    differing,
    ratio,
    summarise,
    summarise_drafters,
    table,
)
from specdec.bench.turns import WARM_UP, Mode, Run, take_turns
from specdec.bench.worker import Loaded, Worker
from specdec.cli.common import PREFIX_CACHE_OPTIONS, check_request, find_bundle
from specdec.cli.flags import ENGINE_FLAGS, REQUEST_FLAGS, gather
from specdec.cli.terminal import inert, note, write
from specdec.errors import InvalidRequest
from specdec.options import Options, RequestOptions

WITHOUT_MODEL = ("plain", "off", "lookup")
"""The modes that are the same for every bundle of one target."""

_REQUEST_OPTIONS = (
    "draft_tokens",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "seed",
)
"""The options of a request that a benchmark may set. Its modes and its prompts decide the rest."""


@click.command()
@click.argument("bundles", nargs=-1, required=True, metavar="BUNDLE...")
@click.option(
    "--prompts", type=click.Path(path_type=Path), help="JSONL in Spec-Bench's form. Default: our own."
)
@click.option("--task", "tasks", multiple=True, help="Only the prompts of this task. Repeatable.")
@click.option("--limit", type=click.IntRange(1), help="At most this many prompts a task.")
@click.option(
    "--mode",
    "modes",
    metavar="MODE",
    multiple=True,
    help="plain (off with --no-reproducible), off, a drafter's name, or auto. Repeatable. Default: all.",
)
@click.option(
    "--max-tokens", type=click.IntRange(2), default=96, show_default=True, help="New tokens a prompt."
)
@click.option("--json", "as_json", is_flag=True, help="Print the summary and every run as one JSON object.")
@gather("request", {name: REQUEST_FLAGS[name] for name in _REQUEST_OPTIONS})
@gather("load", ENGINE_FLAGS, without=(*PREFIX_CACHE_OPTIONS, "max_sequences", "max_queue"))
def bench(
    bundles: tuple[str, ...],
    prompts: Path | None,
    tasks: tuple[str, ...],
    limit: int | None,
    modes: tuple[str, ...],
    max_tokens: int,
    as_json: bool,
    request: dict[str, Any],
    load: dict[str, Any],
) -> None:
    """Measure decoding without speculation, with each drafter alone, and with all together.

    It is greedy unless a sampling option is given. Give several bundles of one target to learn
    which draft to keep.
    """
    if not request.keys() & {"temperature", "top_k", "top_p", "min_p"}:
        request["temperature"] = 0.0
    check_request(request)
    questions = load_questions(prompts, tasks, limit)
    with ExitStack() as stack:
        contenders = _load_modes(stack, list(dict.fromkeys(bundles)), modes, request, load)
        runs = _measure(contenders, questions, max_tokens)
    report = _report(runs, contenders, request) | {"max_tokens": max_tokens, "options": request}
    write((json.dumps(report) if as_json else _describe(report)) + "\n")


def _load_modes(
    stack: ExitStack,
    bundles: list[str],
    asked: tuple[str, ...],
    request: dict[str, Any],
    load: dict[str, Any],
) -> dict[str, Mode]:
    """The modes with no drafting model run on the first bundle, and the others on each that has theirs."""
    from specdec.speculation.drafters import DRAFTERS, FROM_REQUEST  # here, so that `--help` needs no NumPy

    known = ["plain", "off", *(name for name in DRAFTERS if name not in FROM_REQUEST), "auto"]
    if unknown := [mode for mode in asked if mode not in known]:
        raise click.BadParameter(f"{unknown[0]!r:.40} is not one of {', '.join(known)}.", param_hint="--mode")
    found = {bundle: find_bundle(bundle, load) for bundle in bundles}
    workers: dict[tuple[str, bool], Worker] = {}

    def worker(bundle: str, plain: bool = False) -> Worker:
        if (bundle, plain) not in workers:
            note(f"Loading {bundle}{' for plain decoding' if plain else ''}...")
            settings = load | {"reproducible": False} if plain else load
            workers[bundle, plain] = stack.enter_context(Worker(found[bundle], settings))
            if _target(workers[bundle, plain].loaded) != _target(next(iter(workers.values())).loaded):
                raise InvalidRequest(
                    f"{bundle!r} and {bundles[0]!r} differ in their target or its precision. "
                    "To compare drafts, export each with the same target."
                )
        return workers[bundle, plain]

    contenders = {}
    for mode in (mode for mode in known if mode in (asked or known)):
        options = request | {"speculate": "off" if mode == "plain" else mode}
        if options["speculate"] == "off":
            options.pop("draft_tokens", None)
        if mode in WITHOUT_MODEL:
            contenders[mode] = Mode(worker(bundles[0], mode == "plain"), options)
            continue
        able = [bundle for bundle in bundles if mode in ("auto", *worker(bundle).loaded.drafters)]
        if asked and not able:
            raise InvalidRequest(f"No bundle given has the drafter {mode!r}. Leave out --mode {mode}.")
        for bundle in able:
            contenders[f"{mode} {bundle}" if len(bundles) > 1 else mode] = Mode(worker(bundle), options)
    return contenders


def _drafting_models(mode: Mode) -> str:
    """The models that draft in a mode: a draft model or a head by its source, any other by its drafter."""
    loaded = mode.worker.loaded
    sources = {role: model.source for role, model in loaded.manifest.by_role.items()}
    return " and ".join(
        sources.get(name, name)
        for name in loaded.drafters
        if name not in WITHOUT_MODEL and mode.options["speculate"] in (name, "auto")
    )


def _target(loaded: Loaded) -> tuple[object, ...]:
    target = loaded.manifest.target
    precisions = [variant.precision for variant in target.variants if variant.provider == loaded.provider]
    return target.source, target.revision, precisions


def _measure(contenders: dict[str, Mode], questions: list[Question], max_tokens: int) -> list[Run]:
    worker = next(iter(contenders.values())).worker
    prompts = []
    for question in questions:
        if ids := worker.tokenize(question.text, max_tokens):
            prompts.append((question, ids))
        else:
            note(
                f"Skipped prompt {question.number} ({question.task}): with its answer it exceeds the context."
            )
    if not prompts:
        raise InvalidRequest("No prompt fits the context. Lower --max-tokens, or give shorter prompts.")
    turns = take_turns(contenders, prompts, max_tokens, worker.tokenize(WARM_UP, 1))
    runs: list[Run] = []
    try:
        for run in tqdm(turns, total=len(prompts) * len(contenders), unit="run", leave=False, disable=None):
            runs.append(run)
    except KeyboardInterrupt:
        if not (runs := complete(runs, list(contenders))):
            raise
        note(f"Interrupted. These figures cover {len(runs) // len(contenders)} of {len(prompts)} prompts.")
    return runs


def _report(runs: list[Run], contenders: dict[str, Mode], request: dict[str, Any]) -> dict[str, Any]:
    names = list(contenders)
    loaded = contenders[names[-1]].worker.loaded
    rows = summarise(runs, names, baseline=names[0])
    speeds = {row.mode: row.tokens_per_second or 0.0 for row in rows if row.task == OVERALL}

    options = Options.resolve(cast(RequestOptions, request), loaded.manifest.sampling)
    comparable = "off" in names and (options.greedy or options.seed is not None)
    speculative = [name for name, mode in contenders.items() if mode.options["speculate"] != "off"]

    drafts = {name: models for name, mode in contenders.items() if (models := _drafting_models(mode))}
    verdict = None
    if drafts and speeds.get("lookup"):
        verdict = dataclasses.asdict(choose_draft({name: speeds[name] for name in drafts}, speeds["lookup"]))
    return {
        "target": loaded.manifest.target.source,
        "drafts": drafts,
        "provider": loaded.provider,
        "kernel": loaded.kernel,
        "reproducible": loaded.reproducible,
        "baseline": names[0],
        "summary": [dataclasses.asdict(row) for row in rows],
        "drafters": [dataclasses.asdict(row) for row in summarise_drafters(runs, names)],
        "differing_prompts": {name: differing(runs, name, "off") for name in speculative if comparable},
        "verdict": verdict,
        "runs": [dataclasses.asdict(run) for run in runs],
    }


def _describe(report: dict[str, Any]) -> str:
    header = (
        "task",
        "mode",
        "tokens/s",
        "speed-up",
        "tokens/round",
        "accepted",
        "first token",
        "peak memory",
    )
    rows = [
        (
            inert(row["task"]),
            inert(row["mode"]),
            cell(row["tokens_per_second"], "{:.1f}"),
            cell(row["speed_up"], "{:.2f}x"),
            cell(row["tokens_per_round"], "{:.2f}"),
            cell(row["acceptance"], "{:.0%}"),
            cell(row["time_to_first_token"], "{:.3f} s"),
            cell(ratio(row["peak_memory"], 1e9), "{:.2f} GB"),
        )
        for row in report["summary"]
    ]
    count = report["summary"][-1]["prompts"]
    where = report["provider"]
    if where == "cpu":
        where += f" ({report['kernel']} kernel)" if report["kernel"] else " (without specdec's kernel)"
    lines = [
        f"{report['target']} on {where}: {count} prompts, "
        f"up to {report['max_tokens']} new tokens, speed-up against {report['baseline']}.",
        "",
        table(header, rows),
        "",
    ]
    if report["drafters"]:
        lines += [_drafter_table(report["drafters"]), ""]
    for mode, others in report["differing_prompts"].items():
        which = f" Prompts that differ: {', '.join(map(str, others))}." if others else ""
        lines.append(
            f"{mode} gave the same tokens as off on {count - len(others)} of {count} prompts.{which}"
        )
    if verdict := report["verdict"]:
        best = f"{report['drafts'][verdict['best']]} ({verdict['best']})"
        lines.append(f"The draft {best} gives {verdict['gain']:.2f}x the speed of lookup alone.")
        lines.append("Keep that draft." if verdict["keep"] else "Lookup alone is the better choice.")
    return "\n".join(lines).rstrip()


def _drafter_table(rows: list[dict[str, Any]]) -> str:
    header = ("mode", "drafter", "guesses", "accepted", "first guesses", "first accepted", "share of tokens")
    cells = [
        (
            inert(row["mode"]),
            row["drafter"],
            str(row["drafted"]),
            cell(row["acceptance"], "{:.0%}"),
            str(row["first_drafted"]),
            cell(row["first_acceptance"], "{:.0%}"),
            cell(row["share_of_tokens"], "{:.0%}"),
        )
        for row in rows
    ]
    return table(header, cells)
