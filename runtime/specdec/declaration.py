"""How an option is declared: as one field of a dataclass, with its type, default, help and bounds.

`Options` in options.py has the options of a request, and `EngineSettings` in settings.py those of the engine.
The checks here, the flags and environment variables in cli/flags.py, the server's shared fields, and the
keyword lists that tools/keywords.py writes for type checkers are all derived from those fields.
"""

import dataclasses
import functools
import math
import os
import types
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal

from specdec.errors import InvalidRequest

Syntax = Literal["size", "folder", "file", "file contents", "lark", "json", "biases"]
"""How a flag's value is written, where the option's type does not say. cli/flags.py reads each syntax."""

_ACCEPTED: dict[type, tuple[tuple[type, ...], str]] = {
    bool: ((bool,), "True or False"),
    str: ((str,), "a string"),
    os.PathLike: ((os.PathLike,), "a path"),
    Mapping: ((Mapping,), "a dict"),
    Sequence: ((list, tuple), "a list"),
}
"""For each declared type but the numbers: the classes that a value may have, and its name in an error."""


@dataclass(frozen=True)
class Option:
    """One option. `option` explains the fields that a declaration gives."""

    name: str
    kinds: tuple[type, ...]
    """The members of the declared type, without None and without their parameters."""
    optional: bool
    """Whether the declared type allows None."""
    default: Any
    help: str
    low: float
    high: float
    choices: tuple[str, ...]
    expected: str | None
    syntax: Syntax | None
    flag_choices: tuple[str, ...]
    server_field: str | None

    def check(self, value: Any) -> None:
        """Raise InvalidRequest unless `value` has the declared type and is within the bounds."""
        if value is None and self.optional:
            return
        if self.kinds in ((int,), (float,)):
            check_number(self.name, value, self.low, self.high, whole=self.kinds == (int,), required=True)
        elif self.choices:
            if not isinstance(value, str) or value not in self.choices:
                known = ", ".join(self.choices)
                raise InvalidRequest(f"{self.name} must be one of {known}, not {value!r:.40}.")
        elif not any(isinstance(value, _ACCEPTED[kind][0]) for kind in self.kinds):
            expected = self.expected or _ACCEPTED[self.kinds[-1]][1]
            raise InvalidRequest(f"{self.name} must be {expected}, not {type(value).__name__}.")


def option(
    default: Any,
    help: str,
    *,
    low: float = 0,
    high: float = math.inf,
    choices: tuple[str, ...] = (),
    expected: str | None = None,
    syntax: Syntax | None = None,
    flag_choices: tuple[str, ...] = (),
    server_field: str | None = None,
) -> Any:
    """Declare a dataclass field as an option.

    Args:
        default: The value when the caller gives none.
        help: What `--help` says. It adds the default, unless this text has a "Default:" of its own.
        low: The least value of a number.
        high: The greatest value of a number.
        choices: The only values that a string may have.
        expected: What an error says the value must be, where the type's own name would not do.
        syntax: How the flag's value is written.
        flag_choices: The values that the flag offers, for a name that the engine checks when it uses it.
        server_field: The field that sets this option in every protocol of the server.
    """
    details = {
        "help": help,
        "low": low,
        "high": high,
        "choices": choices,
        "expected": expected,
        "syntax": syntax,
        "flag_choices": flag_choices,
        "server_field": server_field,
    }
    return dataclasses.field(default=default, metadata={Option: details})


@functools.cache
def declared_options(owner: type) -> Mapping[str, Option]:
    """The options that the dataclass `owner` declares, by name and in their order."""
    options = {}
    for field in dataclasses.fields(owner):
        if Option not in field.metadata:
            continue
        is_union = typing.get_origin(field.type) in (typing.Union, types.UnionType)
        members: Sequence[Any] = typing.get_args(field.type) if is_union else [field.type]
        origins = [typing.get_origin(member) or member for member in members]
        # A Literal beside `str` only offers names for completion, so it adds no kind of value.
        kinds = tuple(origin for origin in origins if origin not in (types.NoneType, Literal))
        optional = types.NoneType in origins
        options[field.name] = Option(field.name, kinds, optional, field.default, **field.metadata[Option])
    return options


def check_options(instance: object) -> None:
    """Check each option of a dataclass instance against its declaration."""
    owner: type = type(instance)
    for name, declared in declared_options(owner).items():
        declared.check(getattr(instance, name))


def check_number(
    name: str, value: Any, low: float, high: float = math.inf, *, whole: bool = False, required: bool = False
) -> None:
    """Refuse a value that is not a number from `low` to `high`. None passes unless `required`.

    msgspec cannot do this check: it refuses NumPy's scalars, and a seed's upper bound is beyond its range.
    """
    if value is None and not required:
        return
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high):
        kind = "a whole number" if whole else "a number"
        bounds = f"of {low} or more" if high == math.inf else f"from {low} to {high}"
        shown = "one so long" if isinstance(value, int) and value.bit_length() > 128 else f"{value!r:.40}"
        raise InvalidRequest(f"{name} must be {kind} {bounds}, not {shown}.")
