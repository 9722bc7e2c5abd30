"""`specdec chat`."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from specdec.cli.answer import note_stats, stream_answer
from specdec.cli.common import (
    check_request,
    engine_options,
    image_option,
    load_engine,
    request_options,
    user_message,
)
from specdec.cli.terminal import note, write
from specdec.errors import ContextOverflow, InvalidAnswer, InvalidRequest


@click.command()
@click.argument("bundle")
@click.option("--system", help="A system message to begin with.")
@image_option
@click.option("--trace", is_flag=True, help="Colour tokens by origin, and show rejected draft tokens.")
@request_options
@engine_options
def chat(
    bundle: str,
    system: str | None,
    images: tuple[Path, ...],
    trace: bool,
    request: dict[str, Any],
    load: dict[str, Any],
) -> None:
    """Talk with a model, a line a turn. Ctrl-C drops an answer, /reset starts anew, and /exit leaves.

    "/image FILE" adds an image to the next turn.
    """
    check_request(request)
    opening = [] if system is None else [{"role": "system", "content": system}]
    with load_engine(bundle, load) as engine:
        if not engine.tokenizer.has_chat_template:
            raise InvalidRequest("This model has no chat template. Use `specdec generate`.")
        history: list[dict[str, Any]] = opening
        for line in _turns():
            if line.strip() == "/exit":
                break
            if line.strip() == "/reset":
                history, images = opening, ()
                continue
            if line.startswith("/image "):  # a terminal quotes a file that is dropped on it
                images = (*images, Path(line.removeprefix("/image ").strip().strip("'\"")).expanduser())
                continue
            # A turn joins the history only once it is answered, so a failed one loses nothing.
            asked = [*history, user_message(line, images)]
            images = ()
            try:
                result = stream_answer(engine, asked, request, trace)
            except ContextOverflow as error:
                note(f"Error: {error} /reset starts a new conversation.")
            except (InvalidRequest, InvalidAnswer) as error:
                if not sys.stdin.isatty():
                    raise
                note(f"Error: {error}")
            except KeyboardInterrupt:
                if not sys.stdin.isatty():
                    raise
                write("\n")
                note("[dropped]")
            else:
                history = [*asked, result.as_message()]
                note_stats(result)


def _turns() -> Iterator[str]:
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if interactive:
        note("/image FILE adds an image. /reset starts a new conversation. /exit leaves.")
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` line editing, where the platform has it)
    while True:
        try:
            line = input("> " if interactive else "").removeprefix("\ufeff").removesuffix("\r")
        except EOFError:
            return
        except UnicodeDecodeError as error:
            raise InvalidRequest(
                f"The input is not {error.encoding} text. Convert it and try again."
            ) from error
        if line.strip():
            yield line
