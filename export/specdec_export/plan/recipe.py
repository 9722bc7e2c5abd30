"""A recipe: the arguments of an export, kept in a TOML file. The package ships some, in recipes/."""

import os
import tomllib
from pathlib import Path
from typing import Any

from specdec.errors import BundleError, InvalidRequest
from specdec.files import read_text

# A recipe's keys are the command's flags, and go to these arguments of `export_bundle`. It cannot allow
# pickle or replace a bundle, since it may come from a stranger.
_TEXTS = {name: name for name in ("target", "draft", "revision", "draft_revision")}
_LISTS = {"provider": "providers", "precision": "precision", "draft_precision": "draft_precision"}
_NUMBERS = {"max_context": "max_context"}
_SWITCHES = {name: name for name in ("long_rope", "text_only")}
_ARGUMENTS = _TEXTS | _LISTS | _NUMBERS | _SWITCHES
_KINDS = {int: "a whole number", bool: "true or false", str: "text in quotes"}
_REMARKS = ("run", "note")  # notes for whoever reads the recipe
_SHIPPED = Path(__file__).parents[1] / "recipes"


def shipped_recipes() -> dict[str, dict[str, Any]]:
    """The fields of each recipe in the package, remarks included, by its name."""
    paths = sorted(_SHIPPED.glob("*.toml"), key=lambda path: path.stem)
    return {path.stem: tomllib.loads(read_text(path)) for path in paths}


def recipe_for(target: str) -> str | None:
    """The shipped recipe of a hub id. Of several, the plain one, whose name sorts first."""
    recipes = shipped_recipes().items()
    return next((name for name, fields in recipes if fields["target"].lower() == target.lower()), None)


def _locate(recipe: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """The file of a recipe. A file at that path wins over a shipped recipe of the same name."""
    path = Path(recipe)
    if os.path.isfile(path):
        return recipe
    name = os.fspath(recipe)
    if name in shipped_recipes():
        return _SHIPPED / f"{name}.toml"
    if name == path.name and path.suffix != ".toml":
        raise BundleError(f"There is no recipe {name!r}. Give a file, or a name from --list-recipes.")
    return recipe


def read_recipe(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Keyword arguments for `export_bundle`, from a file or from the shipped recipe of that name."""
    path = _locate(path)
    name = repr(os.fspath(path))
    try:
        fields = tomllib.loads(read_text(path))
    except InvalidRequest as error:
        raise BundleError(str(error)) from error
    except (ValueError, RecursionError) as error:
        raise BundleError(
            f'The recipe {name} is not TOML: {error}. Write lines like target = "owner/name".'
        ) from error
    arguments: dict[str, Any] = {}
    for written, value in fields.items():
        key = written.replace("-", "_")
        if key in _REMARKS:
            continue
        if key not in _ARGUMENTS:
            raise BundleError(
                f"The recipe {name} has the unknown key {written!r}. Keys are {', '.join(_ARGUMENTS)}."
            )
        items = value if key in _LISTS and isinstance(value, list) else [value]
        kind = int if key in _NUMBERS else bool if key in _SWITCHES else str
        if any(type(item) is not kind for item in items):
            raise BundleError(f"In the recipe {name}, {written} is {value!r:.60}. It must be {_KINDS[kind]}.")
        arguments[_ARGUMENTS[key]] = value
    for key in ("target", "draft"):  # a relative folder is relative to the recipe
        if key in arguments and os.path.isdir(beside := Path(path).parent / arguments[key]):
            arguments[key] = beside
    return arguments
