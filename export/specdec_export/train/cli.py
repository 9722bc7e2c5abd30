"""The commands `specdec-export train-head` and `specdec-export distill`."""

import logging
from collections.abc import Callable
from typing import Any

import click

from specdec.cli.log import Notes
from specdec.cli.reporting import ShortErrors
from specdec.cli.terminal import note

_SETTINGS = {"help_option_names": ["-h", "--help"]}
_SHARED = (
    click.argument("target"),
    click.option(
        "-o", "--output", metavar="FOLDER", required=True, help="The folder to write, or to resume."
    ),
    click.option("--data", metavar="FILE", help="Prompts, as .txt or JSONL. Default: made up by the target."),
    click.option("--minutes", type=float, metavar="N", help="The time for all of it. Default: 60."),
    click.option("--revision", metavar="REV", help="The target's branch, tag or commit on the hub."),
    click.option("--cache-gb", type=float, metavar="N", help="Disk for the training set. Default: 8."),
    click.option(
        "--keep-state", is_flag=True, help="Keep the state at the end, to go on with more --minutes."
    ),
)


def _shared_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_SHARED):
        command = option(command)
    return command


@click.command("train-head", cls=ShortErrors, context_settings=_SETTINGS)
@_shared_options
@click.option("--kind", type=click.Choice(["eagle3", "dspark"]), help="The kind of head. Default: eagle3.")
@click.option("--draft-vocab", type=int, metavar="N", help="Tokens that the head can draft. Default: 16384.")
def train_head(**flags: Any) -> None:
    """Train a drafting head on the answers of TARGET, a hub id or a folder. Uses a GPU if there is one."""
    from specdec_export.train import api

    _train(api.train_head, flags)


@click.command("distill", cls=ShortErrors, context_settings=_SETTINGS)
@_shared_options
@click.option("--draft", metavar="DRAFT", help="The model to tune. Default: the draft of the bundle TARGET.")
@click.option("--draft-revision", metavar="REV", help="The draft's branch, tag or commit on the hub.")
def distill(**flags: Any) -> None:
    """Tune a draft model on the answers of TARGET: a bundle, a hub id or a checkpoint's folder.

    On a CPU a bundle answers fastest. Uses a GPU if there is one.
    """
    from specdec_export.train import api

    _train(api.distill, flags)


COMMANDS = {"train-head": train_head, "distill": distill}


def _train(function: Callable[..., list[dict[str, Any]]], flags: dict[str, Any]) -> None:
    logger, handler = logging.getLogger("specdec"), Notes()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    click.get_current_context().call_on_close(lambda: logger.removeHandler(handler))
    curve = function(**{name: value for name, value in flags.items() if value is not None}, progress=True)
    acceptance = curve[-1]["acceptance"][0]
    note(f"Wrote {flags['output']}. Its first draft token is accepted {acceptance:.1%} of the time.")
