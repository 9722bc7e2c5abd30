"""The `specdec-export` command."""

import logging
import signal
import sys
from typing import Any, get_args

import click

from specdec.bundle import Precision, ProviderName
from specdec.cli.reporting import Notes, ShortErrors
from specdec.cli.terminal import note

_PRECISION = f"[PROVIDER=]{'|'.join(get_args(Precision))}"


@click.command("specdec-export", cls=ShortErrors, context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("target", required=False)
@click.option("--draft", metavar="DRAFT", help="A small model that guesses the target's next tokens.")
@click.option("-o", "--output", metavar="BUNDLE", required=True, help="The folder to write.")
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
    "--recipe", metavar="FILE.toml", help="Take the models and options from a file. Flags overrule it."
)
@click.option("--revision", metavar="REV", help="The target's branch, tag or commit on the hub.")
@click.option("--draft-revision", metavar="REV", help="The draft's.")
@click.option(
    "--max-context", type=int, metavar="N", help="Export for at most N tokens. Default: the model's limit."
)
@click.option("--allow-pickle", is_flag=True, help="Read pytorch_model.bin where there are no safetensors.")
@click.option("--force", is_flag=True, help="Replace the bundle at BUNDLE, once the new one is whole.")
@click.version_option(package_name="specdec-onnx")
@click.pass_context
def main(ctx: click.Context, /, recipe: str | None, **flags: Any) -> None:
    """Export TARGET and DRAFT, each a hub id or a folder, to a bundle for specdec. Needs no GPU."""
    from specdec_export.api import export_bundle
    from specdec_export.plan.recipe import read_recipe

    arguments = read_recipe(recipe) if recipe is not None else {}
    for model, revision in (("target", "revision"), ("draft", "draft_revision")):
        if flags[model] is not None:  # the recipe's revision belongs to the model that the flag replaces
            arguments.pop(revision, None)
    arguments |= {name: value for name, value in flags.items() if value not in (None, ())}
    if "target" not in arguments:
        raise click.UsageError("Name a TARGET, or a --recipe that has one.")

    logger, handler = logging.getLogger("specdec"), Notes()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    ctx.call_on_close(lambda: logger.removeHandler(handler))
    # `docker stop` and `timeout` send SIGTERM. As an exception, it lets the half-written folder be removed.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    ctx.call_on_close(lambda: signal.signal(signal.SIGTERM, before))

    manifest = export_bundle(**arguments, progress=True)
    size = sum(file.size for file in manifest.files.values())
    note(f"Wrote {arguments['output']} ({size / 1e6:,.0f} MB).")
