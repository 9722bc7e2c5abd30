"""The flags and environment variables of the library's options, derived from their declarations."""

import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from specdec.declaration import Option, declared_options
from specdec.files import read_text
from specdec.options import Options
from specdec.settings import EngineSettings

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]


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


def _file_contents(ctx: click.Context, param: click.Parameter, path: str | None) -> str | None:
    return None if path is None else read_text(path)


def _parsing(option: Option) -> dict[str, Any]:
    """The arguments of `click.option` that turn the flag's text into the option's value."""
    match option.syntax:
        case "size":
            return {"type": Size()}
        case "folder":
            return {"type": click.Path(file_okay=False, readable=False)}
        case "file":
            return {"metavar": "FILE"}
        case "file contents":
            return {"metavar": "FILE", "callback": _file_contents}
        case "lark":
            return {"type": Document("LARK")}
        case "json":
            return {"type": Document("JSON", dict if Mapping in option.kinds else list)}
        case "biases":
            return {"metavar": "ID=BIAS", "multiple": True, "callback": _biases}
    if choices := option.choices or option.flag_choices:
        return {"type": click.Choice(choices)}
    if option.kinds == (Sequence,):
        return {"multiple": True}
    return {"type": option.kinds[0]}


def _help(option: Option, repeatable: bool) -> str:
    if repeatable:
        return f"{option.help} Repeatable."
    if option.default is None or "Default:" in option.help:
        return option.help
    if isinstance(option.default, bool):
        return f"{option.help} Default: {'on' if option.default else 'off'}."
    return f"{option.help} Default: {option.default}."


def _flag(option: Option, variable: str | None = None) -> Decorator:
    """A flag that is None unless given, so that the library alone fills in defaults and checks bounds."""
    word = option.name.replace("_", "-")
    spelling = f"--{word}/--no-{word}" if option.kinds == (bool,) else f"--{word}"
    parsing = _parsing(option)
    text = _help(option, repeatable="multiple" in parsing)
    return click.option(
        spelling, default=None, help=text, envvar=variable, show_envvar=bool(variable), **parsing
    )


ENGINE_FLAGS = {
    name: _flag(option, f"SPECDEC_{name.upper()}")
    for name, option in declared_options(EngineSettings).items()
}
REQUEST_FLAGS = {name: _flag(option) for name, option in declared_options(Options).items()}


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
