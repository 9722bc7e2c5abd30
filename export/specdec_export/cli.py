"""The `specdec-export` command."""

import logging
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from specdec.bundle import Precision, ProviderName
from specdec.bundle.hub.download import HubId
from specdec.cli.export_record import (
    ExportRecord,
    FolderSource,
    HubSource,
    exporter_lock,
    shipped_recipe,
    waiting_for,
)
from specdec.cli.log import Notes
from specdec.cli.reporting import ShortErrors
from specdec.cli.terminal import inert, note, write
from specdec.version import __version__
from specdec_export.train.cli import COMMANDS

if TYPE_CHECKING:
    from specdec_export.job import Job

_PRECISION = f"[PROVIDER=]{'|'.join(get_args(Precision))}"


class _Export(ShortErrors):
    """Hands over to `train-head` or `distill` if that is the first word. Any other is a TARGET."""

    def make_context(self, info_name: str | None, args: list[str], *more: Any, **extra: Any) -> click.Context:
        if args and args[0] in COMMANDS:
            return COMMANDS[args[0]].make_context(f"{info_name} {args[0]}", args[1:], *more, **extra)
        return super().make_context(info_name, args, *more, **extra)

    def invoke(self, ctx: click.Context) -> Any:
        return super().invoke(ctx) if ctx.command is self else ctx.command.invoke(ctx)


@click.command(
    "specdec-export",
    cls=_Export,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="To train a drafter for TARGET, see `specdec-export distill --help` and `train-head --help`.",
)
@click.argument("target", required=False)
@click.option("--draft", metavar="DRAFT", help="A small model, or a trained head, that drafts.")
@click.option("-o", "--output", metavar="BUNDLE", help="The folder to write. Required, but for --dry-run.")
@click.option(
    "--provider",
    "providers",
    multiple=True,
    type=click.Choice(get_args(ProviderName)),
    help="Write a graph for this provider. Repeatable. Default: cpu, and cuda if it loads here.",
)
@click.option(
    "--precision", multiple=True, metavar=_PRECISION, help="Repeatable. Default: int8 on cpu, fp16 on a GPU."
)
@click.option(
    "--draft-precision", multiple=True, metavar=_PRECISION, help="The same for the draft, set apart."
)
@click.option(
    "--recipe",
    metavar="NAME|FILE.toml|auto",
    help="Take the models and options from a recipe; auto is TARGET's own, if any. Flags overrule it.",
)
@click.option("--revision", metavar="REV", help="The target's branch, tag or commit on the hub.")
@click.option("--draft-revision", metavar="REV", help="The draft's.")
@click.option(
    "--max-context", type=int, metavar="N", help="Export for at most N tokens. Default: the model's limit."
)
@click.option(
    "--long-rope",
    is_flag=True,
    default=None,
    help="Let --max-context pass LongRoPE's switch. Shorter texts then differ from transformers'.",
)
@click.option("--text-only", is_flag=True, default=None, help="Leave a multimodal model's images out.")
@click.option("--allow-pickle", is_flag=True, help="Read pytorch_model.bin where there are no safetensors.")
@click.option("--force", is_flag=True, help="Replace the bundle at BUNDLE, once the new one is whole.")
@click.option(
    "--dry-run", is_flag=True, help="Say whether it would work and what it needs. Fetches no weight."
)
@click.option("--list-recipes", is_flag=True, help="List the recipes that --recipe can name.")
@click.option("--record", type=Path, hidden=True, help="For a first run: note the sources in this file.")
@click.version_option(__version__)
@click.pass_context
def main(
    ctx: click.Context,
    /,
    recipe: str | None,
    output: str | None,
    force: bool,
    dry_run: bool,
    list_recipes: bool,
    record: Path | None,
    **flags: Any,
) -> None:
    """Export TARGET and DRAFT, each a hub id or a folder, to a bundle for specdec. Needs no GPU."""
    if list_recipes:
        write(_recipe_table())
        return
    if output is None and not dry_run:
        raise click.UsageError("Missing option '-o' / '--output'.")
    optional = recipe == "auto" and flags["draft"] is None  # the user did not ask for that very model
    recipe = _own_recipe(flags["target"]) if recipe == "auto" else recipe
    arguments = _arguments(recipe, flags)
    from specdec_export.api import plan_jobs, run_jobs

    logger, handler = logging.getLogger("specdec"), Notes()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    ctx.call_on_close(lambda: logger.removeHandler(handler))
    # `docker stop` and `timeout` send SIGTERM. As an exception, it lets the half-written folder be removed.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    ctx.call_on_close(lambda: signal.signal(signal.SIGTERM, before))

    if record:
        ctx.with_resource(waiting_for(exporter_lock(record)))
    jobs = plan_jobs(
        **arguments, progress=True, optional_draft=optional, fetch_draft=optional and not dry_run
    )
    if dry_run or output is None:
        from specdec_export.dry_run import report

        write(inert(report(jobs, output, flags["allow_pickle"])) + "\n")
        return
    sources = _sources(jobs, recipe) if record else None  # before the weights are read, which takes long
    manifest = run_jobs(jobs, output, force=force)
    if record and sources:
        sources.write(record, Path(output))
    size = sum(file.size for file in manifest.files.values())
    note(f"Wrote {output} ({size / 1e6:,.0f} MB).")


def _sources(jobs: "Sequence[Job]", recipe: str | None) -> ExportRecord:
    sources = [source for job in jobs for source in job.sources]
    return ExportRecord(
        folders=tuple(FolderSource.of(s.asked_path, s.folder) for s in sources if s.asked_path),
        hub=tuple(HubSource(HubId(s.name, s.asked_revision), s.revision) for s in sources if s.revision),
        recipe=shipped_recipe(recipe) if recipe else None,
    )


def _own_recipe(target: str | None) -> str | None:
    from specdec_export.plan.recipe import recipe_for

    if target is None:
        raise click.UsageError("--recipe auto needs a TARGET.")
    recipe = recipe_for(target)
    note(f"Taking the recipe {recipe}." if recipe else "No recipe names a draft for this model.")
    return recipe


def _arguments(recipe: str | None, flags: dict[str, Any]) -> dict[str, Any]:
    """The recipe's arguments, overruled by the flags."""
    from specdec_export.plan.recipe import read_recipe

    arguments = read_recipe(recipe) if recipe is not None else {}
    for model, revision in (("target", "revision"), ("draft", "draft_revision")):
        if flags[model] is not None:  # the recipe's revision belongs to the model that the flag replaces
            arguments.pop(revision, None)
    arguments |= {name: value for name, value in flags.items() if value not in (None, ())}
    if "target" not in arguments:
        raise click.UsageError("Name a TARGET, or a --recipe that has one.")
    return arguments


def _recipe_table() -> str:
    from specdec_export.plan.recipe import shipped_recipes

    lines = []
    for name, fields in shipped_recipes().items():
        draft = f" + {fields['draft']}" if "draft" in fields else ""
        lines.append(f"{name:<24}{'run' if fields['run'] else 'not run':<9}{fields['target']}{draft}")
        if "note" in fields:
            lines.append(f"{'':<33}{fields['note']}")
    return "\n".join([*lines, ""])
