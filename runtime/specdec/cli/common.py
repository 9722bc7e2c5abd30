"""What several commands share: their groups of flags, and the way from a bundle's name to an engine."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from specdec.cli.flags import ENGINE_FLAGS, REQUEST_FLAGS, gather
from specdec.cli.terminal import note
from specdec.options import Options, Prompt, RequestOptions, SamplingDefaults

if TYPE_CHECKING:
    from specdec.engine import Engine

PREFIX_CACHE_OPTIONS = tuple(name for name in ENGINE_FLAGS if name.startswith("prefix_cache"))
"""Commands that measure the engine have no flags for these, since a cached prefix would skew the result."""

# Only a server has a queue and strangers. `choice` and `group` relate several requests. Logprobs need JSON.
engine_options = gather("load", ENGINE_FLAGS, without=("max_queue",))
request_options = gather(
    "request", REQUEST_FLAGS, without=("anonymous", "choice", "group", "logprobs", "prompt_logprobs")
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


def wrap_prompt(engine: "Engine", raw: bool, system: str | None) -> Callable[[str], Prompt]:
    """How a user's text becomes a prompt: as it is, or as a turn of a chat."""
    if not (raw or system is not None or engine.tokenizer.has_chat_template):
        note("This model has no chat template, so it completes the prompt as it is.")
        raw = True
    opening = [] if system is None else [{"role": "system", "content": system}]
    return lambda text: text if raw else [*opening, {"role": "user", "content": text}]
