"""Flags that several commands share. Each decorator hands its command one dict of keyword arguments."""

import functools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click

from specdec.bundle import SamplingDefaults
from specdec.cli.terminal import note
from specdec.options import REASONING_EFFORTS, Options, Prompt, RequestOptions

if TYPE_CHECKING:
    from specdec.engine import Engine

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]

PROVIDERS = ("cpu", "cuda", "tensorrt", "webgpu")


class Size(click.ParamType):  # type: ignore[type-arg]
    """A number of bytes, such as 4GB or 512MiB."""

    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", str(value).lower())
        if not match:
            self.fail(f"{value!r:.40} is not a size such as 4GB or 512MiB.", param, ctx)
        number, unit, binary = match.groups()
        return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(unit or " "))


class Document(click.ParamType):  # type: ignore[type-arg]
    """Text or JSON, given in place or as @FILE."""

    def __init__(self, name: str, kind: type = str) -> None:
        self.name, self.kind = f"{name}|@FILE", kind

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value.startswith("@"):
            from specdec.files import read_text

            value = read_text(Path(value[1:]))
        if self.kind is str:
            return value
        try:
            tree = json.loads(value)
        except (ValueError, RecursionError) as error:
            self.fail(f"It is not JSON: {error}. For a file, write @FILE.", param, ctx)
        if not isinstance(tree, self.kind):
            self.fail(f"It must be a JSON {'object' if self.kind is dict else 'array'}.", param, ctx)
        return tree


def _biases(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> dict[int, float] | None:
    try:
        return {int(token): float(bias) for token, bias in (pair.split("=") for pair in pairs)} or None
    except ValueError:
        raise click.BadParameter("Write a token id, '=' and a number, as in 42=-5.") from None


def _text_file(ctx: click.Context, param: click.Parameter, path: str | None) -> str | None:
    if path is None:
        return None
    from specdec.files import read_text

    return read_text(path)


def _flag(name: str, kind: Any, text: str, **more: Any) -> tuple[str, Decorator]:
    """A flag that is None unless given, so that the engine alone holds defaults and checks ranges."""
    flag = name.replace("_", "-")
    spelling = f"--{flag}/--no-{flag}" if kind is bool else f"--{flag}"
    return name, click.option(spelling, type=kind, default=None, help=text, **more)


ENGINE_FLAGS = dict(
    [
        _flag("provider", click.Choice(["auto", *PROVIDERS]), "Where the target runs. Default: auto."),
        _flag("draft_provider", click.Choice(PROVIDERS), "Where the draft runs. Default: with the target."),
        _flag("threads", int, "CPU threads. Default: the cores that this process may use."),
        _flag("draft_threads", int, "CPU threads of the draft model."),
        _flag("device_id", int, "Which GPU. Default: 0."),
        _flag("max_context", int, "Tokens of prompt and answer together. Default: the model's limit."),
        _flag("max_sequences", int, "Requests that run at once."),
        _flag("memory_limit", Size(), "Memory budget, such as 4GB."),
        _flag("cache_dir", click.Path(file_okay=False, path_type=Path), "Where TensorRT engines are kept."),
        _flag(
            "reproducible",
            bool,
            "The same text at any cost. Default: on, but on a GPU only where it is free.",
        ),
        _flag("prefix_cache", bool, "Reuse the cache of a prompt's known beginning. Default: on."),
        _flag("graph_capture", bool, "Replay captured GPU graphs. Default: on."),
        _flag("paged_cache", bool, "On CUDA, take the cache in blocks as tokens arrive. Default: off."),
        _flag("chat_template", str, "A Jinja file that replaces the bundle's template.", metavar="FILE"),
        _flag("tool_call_parser", str, "The form of tool calls. Default: auto, from the chat template."),
        _flag("reasoning_parser", str, "The form of reasoning. Default: auto, from the chat template."),
    ]
)

SAMPLING_FLAGS = dict(
    [
        _flag("temperature", float, "0 is greedy. Sampling defaults are the model's own."),
        _flag("top_k", int, "Keep the K likeliest tokens."),
        _flag("top_p", float, "Keep the likeliest tokens that together reach P."),
        _flag("min_p", float, "Keep the tokens at least P times as likely as the best."),
        _flag("repetition_penalty", float, "Above 1, discourage tokens of the prompt and the answer."),
        _flag("presence_penalty", float, "Lower the logit of each token in the answer by this."),
        _flag("frequency_penalty", float, "The same, for each time that it appears."),
        _flag("seed", int, "The same seed gives the same text."),
    ]
)

REQUEST_FLAGS = dict(
    [
        _flag("max_tokens", int, "Most new tokens. Default: the context that is left."),
        _flag("min_tokens", int, "No end token comes before so many others."),
        _flag("ignore_eos", bool, "Go on past end tokens. Default: off."),
        *SAMPLING_FLAGS.items(),
        _flag(
            "logit_bias",
            str,
            "Add to a logit. Repeatable.",
            multiple=True,
            metavar="ID=BIAS",
            callback=_biases,
        ),
        _flag("stop", str, "End the answer before this text. Repeatable.", multiple=True),
        _flag(
            "speculate",
            click.Choice(["auto", "off", "draft", "head", "lookup", "prediction"]),
            "Who guesses. Default: auto.",
        ),
        _flag("draft_tokens", int, "Guesses a round. Default: the planner chooses."),
        _flag(
            "prediction", str, "A file that the answer will resemble.", metavar="FILE", callback=_text_file
        ),
        _flag("timeout", float, "End a request after this many seconds."),
        _flag("json_schema", Document("JSON", dict), "The answer follows this schema."),
        _flag("regex", str, "The answer matches this expression."),
        _flag("grammar", Document("LARK"), "The answer follows this grammar."),
        _flag("tools", Document("JSON", list), "The tools that the model may call."),
        _flag("tool_choice", str, "auto, none, required, or the name of a tool. Default: auto."),
        _flag("parallel_tool_calls", bool, "Allow several calls in one answer. Default: on."),
        _flag("reasoning_effort", click.Choice(REASONING_EFFORTS), "Default: the model's own."),
        _flag("reasoning_budget", int, "Most tokens of reasoning before the answer."),
        _flag("continue_final_message", bool, "Go on with the last message's text. Default: off."),
        _flag("template_args", Document("JSON", dict), "More variables for the chat template."),
        _flag("cache_key", str, "Share cached prefixes and earlier answers only within this key."),
    ]
)


def gather(argument: str, flags: dict[str, Decorator], without: tuple[str, ...] = ()) -> Decorator:
    """Add `flags` to a command, and pass it those that the user gave as the dict `argument`."""
    names = [name for name in flags if name not in without]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gathered(*args: Any, **values: Any) -> Any:
            given = {name: value for name in names if (value := values.pop(name)) not in (None, ())}
            return command(*args, **values, **{argument: given})

        decorated: Command = gathered
        for name in reversed(names):
            decorated = flags[name](decorated)
        return decorated

    return decorate


engine_options = gather("load", ENGINE_FLAGS)
request_options = gather("request", REQUEST_FLAGS)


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
