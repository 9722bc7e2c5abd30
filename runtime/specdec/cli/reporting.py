"""How a command reports failures. `specdec-export` does it the same way."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from specdec.cli.terminal import note, use_utf8_in_pipes
from specdec.errors import SpecdecError

# What a shell reports for a process that SIGINT or SIGPIPE ended.
INTERRUPTED = 130
PIPE_CLOSED = 141


@contextmanager
def short_errors() -> Iterator[None]:
    """End the process on any failure that is not a bug, with no traceback."""
    try:
        yield
    except click.exceptions.NoArgsIsHelpError:
        raise
    except click.UsageError as error:
        hint = f" See `{error.ctx.command_path} --help`." if error.ctx else ""
        note(f"Error: {error.format_message()}{hint}")
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except BrokenPipeError:
        _drop_stdout()
        sys.exit(PIPE_CLOSED)
    except OSError as error:  # such as a full disk behind stdout
        note(f"Error: {error}")
        _drop_stdout()
        sys.exit(1)
    except SpecdecError as error:
        note(f"Error: {error}")
        sys.exit(1)


class ShortErrors(click.Command):
    """A command, or a group, that parses and runs under `short_errors`."""

    def main(self, *args: Any, **settings: Any) -> Any:
        use_utf8_in_pipes()
        # On Windows, click would expand ~, %NAME%, * and ? in every argument, and so in a prompt.
        settings["windows_expand_args"] = False
        return super().main(*args, **settings)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with short_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with short_errors():
            return super().invoke(ctx)


def _drop_stdout() -> None:
    """Python flushes stdout once more on its way out, and would complain if that failed too."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
