"""The `specdec` group: it imports a command only when that is called."""

import importlib
import logging

import click

from specdec.cli.log import Notes
from specdec.cli.reporting import ShortErrors
from specdec.version import __version__

# Command NAME is the function NAME in cli/NAME.py. The summaries live here so that `--help` imports none.
COMMANDS = {
    "generate": "Answer a prompt, or a file of prompts.",
    "chat": "Talk with a model.",
    "serve": "Run an OpenAI-compatible server.",
    "bench": "Measure what speculation gains on this machine.",
    "doctor": "Check the installation and a bundle.",
    "warmup": "Build TensorRT engines ahead of time.",
    "pack": "Make a bundle from existing ONNX decoders.",
    "push": "Publish a bundle on the Hugging Face hub.",
}


class Commands(ShortErrors, click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(importlib.import_module(f"specdec.cli.{cmd_name}"), cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group("specdec", cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"]),
    default="info",
    help="How much of the engine's log goes to stderr.",
)
@click.pass_context
def main(ctx: click.Context, log_level: str) -> None:
    """Exact speculative decoding on ONNX Runtime.

    A BUNDLE is a folder or a hub id. An ordinary checkpoint in its place is exported once, into the cache.
    """
    logger, handler = logging.getLogger("specdec"), Notes()
    logger.setLevel(log_level.upper())
    logger.addHandler(handler)
    ctx.call_on_close(lambda: logger.removeHandler(handler))
