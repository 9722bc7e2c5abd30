"""The `specdec-export train-head` command."""

import logging
from typing import Any

import click

from specdec.cli.reporting import Notes, ShortErrors
from specdec.cli.terminal import note


@click.command("train-head", cls=ShortErrors, context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("target")
@click.option("-o", "--output", metavar="HEAD", required=True, help="The folder to write, or to resume.")
@click.option("--kind", type=click.Choice(["eagle3", "dspark"]), help="The kind of head. Default: eagle3.")
@click.option("--data", metavar="FILE", help="Prompts, as .txt or JSONL. Default: made up by the target.")
@click.option("--minutes", type=float, metavar="N", help="The time for all of it. Default: 60.")
@click.option("--revision", metavar="REV", help="The target's branch, tag or commit on the hub.")
@click.option("--draft-vocab", type=int, metavar="N", help="Tokens that the head can draft. Default: 16384.")
@click.option("--cache-gb", type=float, metavar="N", help="Disk for hidden states. Default: 8.")
@click.option("--keep-state", is_flag=True, help="Keep the state at the end, to go on with more --minutes.")
@click.pass_context
def main(ctx: click.Context, /, **flags: Any) -> None:
    """Train a drafting head on the answers of TARGET, a hub id or a folder. Uses a GPU if there is one."""
    from specdec_export.train.api import train_head

    logger, handler = logging.getLogger("specdec"), Notes()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    ctx.call_on_close(lambda: logger.removeHandler(handler))
    curve = train_head(**{name: value for name, value in flags.items() if value is not None}, progress=True)
    acceptance = curve[-1]["acceptance"][0]
    note(f"Wrote {flags['output']}. Its first draft token is accepted {acceptance:.1%} of the time.")
