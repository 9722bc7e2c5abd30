"""What several commands share: their groups of flags, and the way from a bundle's name to an engine."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click

from specdec.cli.flags import ENGINE_FLAGS, REQUEST_FLAGS, gather
from specdec.cli.terminal import note
from specdec.errors import InvalidRequest
from specdec.options import Options, Prompt, RequestOptions, SamplingDefaults

if TYPE_CHECKING:
    from specdec.engine import Engine

Wrap = Callable[[str, Sequence[Path]], Prompt]

PREFIX_CACHE_OPTIONS = tuple(name for name in ENGINE_FLAGS if name.startswith("prefix_cache"))
"""Commands that measure the engine have no flags for these, since a cached prefix would skew the result."""

# Only a server has a queue and strangers. `choice` and `group` relate several requests. Logprobs need JSON.
engine_options = gather("load", ENGINE_FLAGS, without=("max_queue",))
request_options = gather(
    "request", REQUEST_FLAGS, without=("anonymous", "choice", "group", "logprobs", "prompt_logprobs")
)


image_option = click.option(
    "--image",
    "images",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    metavar="FILE",
    help="An image to put before the prompt. Repeatable.",
)


def find_bundle(name: str, load: dict[str, Any]) -> str:
    """A name that the engine can open. A checkpoint is exported first, unless the cache has its bundle."""
    from specdec.cli import first_run  # NumPy and ONNX Runtime, which `--help` should not wait for

    return first_run.find_bundle(name, load)


def load_engine(name: str, load: dict[str, Any]) -> "Engine":
    from specdec.engine import Engine

    return Engine.load(find_bundle(name, load), **load)


def check_request(request: dict[str, Any]) -> None:
    """Refuse a bad option before the wait for a model."""
    Options.resolve(cast(RequestOptions, request), SamplingDefaults())


def wrap_prompt(engine: "Engine", raw: bool, system: str | None) -> Wrap:
    """How a user's text, with any images, becomes a prompt: as it is, or as a turn of a chat."""
    if not (raw or system is not None or engine.tokenizer.has_chat_template):
        note("This model has no chat template, so it completes the prompt as it is.")
        raw = True
    opening = [] if system is None else [{"role": "system", "content": system}]

    def wrap(text: str, images: Sequence[Path]) -> Prompt:
        if raw and images:
            raise InvalidRequest(
                "An image needs a chat, and this prompt is raw. Leave the image, or --raw, out."
            )
        return text if raw else [*opening, user_message(text, images)]

    return wrap


def user_message(text: str, images: Sequence[Path]) -> dict[str, Any]:
    """The images come before the text, so that another question about them finds them in the cache."""
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
    return {"role": "user", "content": parts if images else text}
