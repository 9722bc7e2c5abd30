"""The server's TOML file, which can hold every flag, and a table for each model."""

import difflib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from specdec.cli.flags import ENGINE_FLAGS
from specdec.declaration import declared_options
from specdec.errors import InvalidRequest
from specdec.files import read_text
from specdec.settings import EngineSettings

_PATHS = {
    *(
        name
        for name, option in declared_options(EngineSettings).items()
        if option.syntax in ("file", "folder")
    ),
    *("tls_cert", "tls_key"),
}


class ConfigFile:
    """Its keys are the flags' names, with dashes or underscores. Its paths start at its own folder."""

    def __init__(self, path: Path, context: click.Context) -> None:
        self._path, self._context = path, context
        self._flags = {
            p.name: p for p in context.command.params if isinstance(p, click.Option) and p.expose_value
        }
        del self._flags["config"]
        try:
            self._table = tomllib.loads(read_text(path))
        except tomllib.TOMLDecodeError as error:
            raise InvalidRequest(
                f"{str(path)!r} is not TOML: {error}. Write lines such as port = 8000, with text in quotes. "
                "A Windows path needs single quotes."
            ) from error

    def flags(self) -> dict[str, Any]:
        """Those at the top of the file, which hold for the server and for every model."""
        given = {key: value for key, value in self._table.items() if key not in ("models", "bundle")}
        return self._checked(given, self._flags, "")

    def models(self) -> list[tuple[str, str | None, tuple[str, ...], dict[str, Any]]]:
        """Each model's bundle, name, aliases and flags of the engine. A `bundle` at the top has no name."""
        tables = self._table.get("models", {})
        if not (isinstance(tables, dict) and all(isinstance(table, dict) for table in tables.values())):
            raise self._error("models must hold a table for each model, as in [models.NAME].")
        found: list[tuple[str, str | None, tuple[str, ...], dict[str, Any]]] = []
        if "bundle" in self._table:
            found.append((self._bundle(self._table, ""), None, (), {}))
        for name, table in tables.items():
            place = f"models.{name}."
            given = {
                key.replace("aliases", "alias"): value for key, value in table.items() if key != "bundle"
            }
            known = {flag: self._flags[flag] for flag in (*ENGINE_FLAGS, "alias")}
            bundle, load = self._bundle(table, place), self._checked(given, known, place)
            found.append((bundle, name, load.pop("alias", ()), load))
        return found

    def _bundle(self, table: Mapping[str, Any], place: str) -> str:
        if not isinstance(name := table.get("bundle"), str):
            hint = ' A name with a dot needs quotes, as in [models."v1.5"].' * bool(place)
            raise self._error(f"{place}bundle must be a folder or a hub id, in quotes.{hint}")
        beside = self._path.parent / Path(name).expanduser()
        return str(beside) if beside.exists() else name

    def _checked(
        self, given: Mapping[str, Any], known: Mapping[Any, click.Option], place: str
    ) -> dict[str, Any]:
        values = {}
        for key, value in given.items():
            if (name := key.replace("-", "_")) not in known:
                near = difflib.get_close_matches(name, list(map(str, known)), 1)
                cure = f"Did you mean {near[0].replace('_', '-')}?" if near else "See `specdec serve --help`."
                raise self._error(f"{place}{key} is no flag that can stand there. {cure}")
            if name in values:
                raise self._error(f"{place}{key} is given twice. Keep one.")
            values[name] = self._converted(known[name], value, place + key)
        return values

    def _converted(self, flag: click.Option, value: Any, place: str) -> Any:
        """Each value is read as the flag would read its text, so that 1.5 is no whole number."""
        items = value if isinstance(value, list) and flag.multiple else [value]
        if any(isinstance(item, list | dict) for item in items):
            raise self._error(f"{place} takes one value.")
        texts = [
            str(self._path.parent / Path(str(i)).expanduser()) if flag.name in _PATHS and i else str(i)
            for i in items
        ]
        try:
            converted = tuple(flag.type.convert(text, flag, self._context) for text in texts)
        except click.BadParameter as error:
            raise self._error(f"{place}: {error.message}") from error
        return converted if flag.multiple else converted[0]

    def _error(self, message: str) -> InvalidRequest:
        return InvalidRequest(f"In {str(self._path)!r}, {message}")
